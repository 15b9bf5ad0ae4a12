"""The DICOM node's listening side: it answers C-ECHO, and puts what C-STORE brings in the spool."""

import io
import ipaddress
import logging
import socket
import ssl
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pydicom import uid
from pynetdicom import AE, build_context, evt
from pynetdicom.service_class import StorageServiceClass, VerificationServiceClass
from pynetdicom.sop_class import uid_to_service_class

from pipelines.serve.model_process import without_identity
from pipelines.serve.series import has_its_pixels, sort_instance
from pipelines.serve.spool import Spool
from prep.core.findings import BadCase
from prep.io.dicom.file import LAST_TAG, dicom_errors, read_until
from prep.sources.chosen_series import SeriesFilter

logger = logging.getLogger(__name__)

IDLE_SECONDS = 60
MOST_ASSOCIATIONS = 32
MOST_INSTANCE_BYTES = 1_000_000_000
_STORED, _OUT_OF_RESOURCES, _CANNOT_UNDERSTAND = 0, 0xA700, 0xC000
_REJECTED_AS_UNKNOWN_CALLER = (1, 1, 3)
_VERIFICATION = "1.2.840.10008.1.1"
# Those that can be decoded, in the order of preference: the lossy ones come last.
_SYNTAXES = (
    uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian, uid.DeflatedExplicitVRLittleEndian,
    uid.RLELossless, uid.JPEGLosslessSV1, uid.JPEGLossless, uid.JPEGLSLossless,
    uid.JPEG2000Lossless, uid.ExplicitVRBigEndian, uid.JPEG2000, uid.JPEGLSNearLossless,
    uid.JPEGExtended12Bit, uid.JPEGBaseline8Bit,
)  # fmt: skip


class Caller(NamedTuple):
    """One entry of `--allow`. With no network, the title may call from any address."""

    title: str
    network: ipaddress.IPv4Network | ipaddress.IPv6Network | None

    def covers(self, title: str, address: str) -> bool:
        """Tells whether that caller is this one."""
        is_near = self.network is None or ipaddress.ip_address(address) in self.network
        return title == self.title and is_near


@dataclass
class _Transfer:
    """What one association has brought: the bytes of its next instance, and each series' time."""

    pending_bytes: int = 0
    heard: dict[str, float] = field(default_factory=dict)


class Receiver:
    """Listens until `close`. With no `callers`, anyone who can reach the address may send."""

    def __init__(
        self,
        address: tuple[str, int],
        title: str,
        spool: Spool,
        rules: Sequence[SeriesFilter],
        callers: Sequence[Caller],
        tls: ssl.SSLContext | None,
    ) -> None:
        self._spool, self._rules, self._callers, self._tls = spool, rules, callers, tls
        self._transfers = dict[Any, _Transfer]()
        self._entity = AE(title)
        self._entity.add_supported_context(_VERIFICATION)
        self._entity.maximum_associations = MOST_ASSOCIATIONS
        self._entity.maximum_pdu_size = 1 << 17
        self._entity.network_timeout = IDLE_SECONDS
        handlers: list[Any] = [
            (evt.EVT_CONN_OPEN, self._on_connection),
            (evt.EVT_REQUESTED, self._on_request),
            (evt.EVT_DATA_RECV, self._on_bytes),
            (evt.EVT_C_STORE, self._on_store),
            (evt.EVT_RELEASED, lambda event: self._close_series(event.assoc, time.monotonic())),
        ]
        server: Any = self._entity.start_server(address, block=False, evt_handlers=handlers)
        server.socket.listen(MOST_ASSOCIATIONS)
        self.port: int = server.server_address[1]

    def close(self) -> None:
        """Stops listening, and aborts the associations."""
        self._entity.shutdown()

    def _on_connection(self, event: Any) -> None:
        for association in list(self._transfers):
            if association.ident and not association.is_alive() and not association.dul.is_alive():
                self._transfers.pop(association, None)
        self._transfers[event.assoc] = _Transfer()
        link = event.assoc.dul.socket
        # pynetdicom would wait for ever in the middle of a message.
        link.socket.settimeout(IDLE_SECONDS)
        link.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if self._tls:  # Its own handshake would let one silent caller hold up all others.
            link.socket = self._tls.wrap_socket(link.socket, True, do_handshake_on_connect=False)

    def _on_request(self, event: Any) -> None:
        """Offers an allowed caller every storage class, so that no study's transfer fails."""
        request, address = event.assoc.requestor.primitive, event.assoc.requestor.address
        title = request.calling_ae_title.strip()
        if self._callers and not any(caller.covers(title, address) for caller in self._callers):
            logger.warning(f"Refused the caller {title!a} at {address}, which --allow lacks.")
            event.assoc.acse.send_reject(*_REJECTED_AS_UNKNOWN_CALLER)
            event.assoc.kill()
            return
        asked: dict[str, set[str]] = {}
        for context in request.presentation_context_definition_list:
            asked.setdefault(context.abstract_syntax, set()).update(context.transfer_syntax)
        event.assoc.acceptor.supported_contexts = [
            build_context(kind, [syntax for syntax in _SYNTAXES if syntax in syntaxes])
            for kind, syntaxes in asked.items()
            if uid_to_service_class(kind) in (StorageServiceClass, VerificationServiceClass)
            and not syntaxes.isdisjoint(_SYNTAXES)
        ]

    def _on_bytes(self, event: Any) -> None:
        transfer = self._transfers[event.assoc]
        transfer.pending_bytes += len(event.data)
        if transfer.pending_bytes > MOST_INSTANCE_BYTES:
            logger.warning(f"Refused an instance of over {MOST_INSTANCE_BYTES:,} bytes.")
            event.assoc.dul.socket.close()

    def _on_store(self, event: Any) -> int:
        transfer = self._transfers[event.assoc]
        transfer.pending_bytes = 0
        content, instance = event.encoded_dataset(), None
        try:
            with dicom_errors(""):
                data = read_until(io.BytesIO(content), "", LAST_TAG)
                caller = event.assoc.requestor.ae_title
                instance, why_not = sort_instance(data, caller, self._rules)
                if not why_not and not has_its_pixels(data):
                    raise ValueError("the pixels are cut short")
            if why_not:
                self._spool.pass_over(instance, why_not)
            else:
                self._spool.store(instance, content)
                transfer.heard[instance.code] = time.monotonic()
        except (BadCase, OSError, MemoryError) as error:
            is_damaged = isinstance(error, BadCase)
            why = "it is damaged" if is_damaged else f"there is no room ({without_identity(error)})"
            logger.warning(f"Refused an instance, as {why}.")
            if instance:
                self._spool.refuse(instance)
            elif transfer.heard:  # It may be the end of the series that came last.
                del transfer.heard[max(transfer.heard, key=transfer.heard.__getitem__)]
            return _CANNOT_UNDERSTAND if is_damaged else _OUT_OF_RESOURCES
        self._close_series(event.assoc, time.monotonic() - self._spool.quiet_seconds)
        return _STORED

    def _close_series(self, association: Any, before: float) -> None:
        """Takes an association as finished with the series that it last brought by then."""
        heard = self._transfers[association].heard
        for code in [code for code, when in heard.items() if when <= before]:
            del heard[code]
            others = self._transfers.copy().items()
            if not any(other.is_established and code in its.heard for other, its in others):
                self._spool.mark_closed(code)
