"""Checks the flags of `serve`, starts the parts of the server, and stops them in reverse."""

import ipaddress
import logging
import os
import re
import ssl
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from typing import TYPE_CHECKING

import platformdirs

import train.cli
from pipelines.serve.guard import guarded_app, is_loopback, listening
from pipelines.serve.labelling import WORK_FOLDER, LabellingLoop, can_train, newest_model
from pipelines.serve.model_process import ModelProcess, without_identity
from pipelines.serve.node import Destination, Node
from pipelines.serve.receiver import Caller, Receiver
from pipelines.serve.routes import add_routes, labelling_routes
from pipelines.serve.series import NodeSettings, rules_for
from pipelines.serve.spool import open_spool
from pipelines.serve.studies import Studies
from pipelines.serve.uploads import Uploads
from prep.core.findings import UsageError, counted
from prep.core.storage import Storage, exclusive
from train.config.covariates import require_columns
from train.predict.ensemble import open_ensemble

if TYPE_CHECKING:
    from pipelines.serve.command import ServeOptions

logger = logging.getLogger(__name__)

TOKEN_VARIABLE = "VOXSHARD_TOKEN"
_TOKEN = re.compile(r"[!-<>-~]{16,}=*")
_TITLE = r"[!-?A-\[\]-~][ -?A-\[\]-~]{0,15}"
_MOST_PORT = 65535
_STOP_SECONDS = 5


def serve(options: "ServeOptions") -> None:
    """Serves until Ctrl-C or SIGTERM."""
    _keep_identities_private()
    token = os.environ.get(TOKEN_VARIABLE, "")
    with suppress(KeyboardInterrupt), started(options, token) as uploads:
        while True:
            time.sleep(1)
            uploads.trim()
    logger.info("Stopped. The same command goes on with what is unfinished.")


@contextmanager
def started(options: "ServeOptions", token: str) -> Iterator[Uploads]:
    """Runs the server in the background for as long as the block lasts."""
    _check(options, token)
    callers, destination = list(map(_caller, options.allow)), _destination(options)
    given = ensemble = open_ensemble(Storage(), options.model)
    if destination or options.studies:
        require_columns(given.configs[0].encoding, [], "Send them over HTTP, without --studies.")
    with ExitStack() as stack:
        if destination:
            rules = rules_for(given.plan, options.series)
            state = os.path.join(platformdirs.user_state_dir("voxshard"), "spool")
            folder = os.path.abspath(options.spool or f"{state}-{options.dicom_port}")
            spool = stack.enter_context(open_spool(folder, options.quiet_seconds))
        if options.studies:
            stack.enter_context(exclusive(os.path.join(options.studies, WORK_FOLDER)))
            ensemble = newest_model(options.studies, given)
        model = ModelProcess(ensemble, train.cli.run_options_of(options))
        stack.enter_context(closing(model))
        app, uploads, node, loop = guarded_app(options.host, token), Uploads(), None, None
        stack.callback(uploads.trim, 0)
        if options.studies:
            loop = _labelling_loop(Studies(options.studies, model), model, given.id)
            stack.callback(loop.stop)
            app.register_blueprint(labelling_routes(loop, model, has_token=bool(token)))
        if destination and options.dicom_port is not None:
            address, title = (options.host, options.dicom_port), options.ae_title
            tls = _tls(options, ssl.Purpose.CLIENT_AUTH, options.tls_ca)
            with _binding("--dicom-port", address):
                receiver = Receiver(address, title, spool, rules, callers, tls)
            stack.enter_context(closing(receiver))
            settings = NodeSettings(rules, options.format, options.align)
            node = stack.enter_context(closing(Node(spool, model, settings, title, destination)))
            logger.info(
                f"DICOM: {title} on port {receiver.port} takes {' and '.join(map(str, rules))}, "
                f"and sends {options.format} to {destination}. Its spool is {spool.folder}"
            )
        add_routes(app, model, uploads, node, loop, align=options.align)
        tls = _tls(options, ssl.Purpose.CLIENT_AUTH, None)
        with _binding("--port", (options.host, options.port)):
            port = stack.enter_context(listening(app, options.host, options.port, tls))
        # The web server stops only once its requests have ended, so these hurry them.
        last_call = threading.Timer(_STOP_SECONDS, model.close)
        last_call.daemon = True
        stack.callback(last_call.start)
        if loop:
            stack.callback(loop.stop)
        host = f"[{options.host}]" if ":" in options.host else options.host
        logger.info(f"Serving {ensemble.name} at {'https' if tls else 'http'}://{host}:{port}/")
        yield uploads


def _keep_identities_private() -> None:
    """Silences libraries, which quote tags and requests, and keeps new files from other users."""
    os.umask(0o077)
    warnings.simplefilter("ignore")
    for name in ("pynetdicom", "pydicom"):
        logging.getLogger(name).setLevel(logging.CRITICAL + 1)
    threading.excepthook = lambda fault: logger.warning(
        f"A connection has failed: {without_identity(fault.exc_value or Exception())}."
    )


def _check(options: "ServeOptions", token: str) -> None:
    is_node = options.dicom_port is not None
    if is_node != bool(options.send_to):
        raise UsageError("a DICOM node needs both --dicom-port N and --send-to AET@HOST:PORT.")
    if (token or not is_loopback(options.host)) and not _TOKEN.fullmatch(token):
        raise UsageError(
            f"any address but loopback needs a token. Set the variable {TOKEN_VARIABLE} to 16 or "
            "more letters and digits, as `openssl rand -hex 16` makes them."
        )
    if is_node and not is_loopback(options.host) and not options.allow:
        raise UsageError(
            "any address but loopback needs its DICOM callers. Add --allow AET@ADDRESS."
        )
    if not re.fullmatch(_TITLE, options.ae_title):
        raise UsageError("--ae-title must be up to 16 ASCII characters, with no @ or backslash.")
    if max(options.port, options.dicom_port or 0) > _MOST_PORT or not options.quiet_seconds > 0:
        raise UsageError(f"a port is at most {_MOST_PORT}, and --quiet-seconds is above 0.")
    if (options.tls_key or options.tls_ca) and not options.tls_cert:
        raise UsageError("--tls-key and --tls-ca need --tls-cert.")
    if options.studies and not os.path.isdir(options.studies):
        raise UsageError(f"--studies names {options.studies}, which is no folder.")


def _caller(text: str) -> Caller:
    title, has_address, address = text.partition("@")
    with suppress(ValueError):
        if re.fullmatch(_TITLE, title):
            return Caller(
                title.strip(), ipaddress.ip_network(address, False) if has_address else None
            )
    raise UsageError(f"--allow {text} is not like PACS, PACS@10.0.0.5 or PACS@10.0.0.0/24.")


def _destination(options: "ServeOptions") -> Destination | None:
    if not options.send_to:
        return None
    parts = re.fullmatch(rf"({_TITLE})@\[?([\w.:-]+?)\]?:(\d+)", options.send_to)
    if not parts or not 0 < int(parts[3]) <= _MOST_PORT:
        raise UsageError(f"--send-to {options.send_to} is not like PACS@10.0.0.5:104.")
    if is_loopback(parts[2]) and int(parts[3]) == options.dicom_port:
        raise UsageError("--send-to names this node, which drops its own results. Name the PACS.")
    tls = _tls(options, ssl.Purpose.SERVER_AUTH, options.tls_ca)
    return Destination(parts[1], parts[2], int(parts[3]), tls)


def _tls(
    options: "ServeOptions", purpose: ssl.Purpose, authority: str | None
) -> ssl.SSLContext | None:
    """Makes the context for one side of a connection. With `authority`, the peer is checked."""
    if not options.tls_cert:
        return None
    try:
        context = ssl.create_default_context(purpose, cafile=authority)
        context.load_cert_chain(options.tls_cert, options.tls_key, password="")
    except OSError as error:
        raise UsageError(
            f"the files for TLS cannot be used ({error.strerror}). Give PEM with no password."
        ) from None
    if authority:
        context.verify_mode = ssl.CERT_REQUIRED
    return context


@contextmanager
def _binding(flag: str, address: tuple[str, int]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = f"port {address[1]} of {address[0]}"
        raise UsageError(f"cannot listen on {where} ({error}). Give another {flag}.") from None


def _labelling_loop(studies: Studies, model: ModelProcess, given_id: str) -> LabellingLoop:
    scans = studies.scans()
    logger.info(
        f"The studies hold {counted(len(scans), 'scan')}, {len(studies.masks()):,} labelled."
    )
    if not can_train():
        logger.warning(
            "Choosing the next scan and training need the full install. Masks are saved, and "
            "scans are offered in the order of their names."
        )
    return LabellingLoop(studies, model, given_id)
