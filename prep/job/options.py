"""Loads Beam quietly, and checks the options that are passed on to it."""

import importlib.util
import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from prep.core.buckets import Buckets
from prep.core.findings import UsageError
from prep.core.storage import Storage

# Beam loads these if it can, which takes most of its start-up. A local job uses none of them, as
# `Storage` reaches buckets by itself.
BEAM_CONNECTORS = (
    "apache_beam.io.aws",
    "apache_beam.io.azure",
    "apache_beam.io.gcp.bigquery",
    "apache_beam.io.gcp.gcsfilesystem",
    "apache_beam.io.hadoopfilesystem",
    "apitools",
    "bson",
    "google.cloud.dataflow",
    "pyarrow",
)
# Changes to logging that running jobs share: how many jobs need each, and how to undo it.
_changing = threading.Lock()
_users: Counter[str] = Counter()
_undo: dict[str, Callable[[], None]] = {}


def import_beam() -> None:
    """Imports Beam, which the slim install lacks and most commands do without."""
    if not importlib.util.find_spec("apache_beam"):
        raise UsageError("this needs Beam, which the slim install lacks. Run: pip install .")

    def is_kept(record: logging.LogRecord) -> bool:
        return "apache_beam" not in record.pathname

    # It warns of cloud libraries that are not needed, also through the root logger.
    logging.root.addFilter(is_kept)
    try:
        with quiet_loggers("apache_beam"):
            importlib.import_module("apache_beam")
    finally:
        logging.root.removeFilter(is_kept)


def checked_options(beam_arguments: Sequence[str]) -> Any:
    """Parses Beam's options, and refuses unknown ones, which Beam itself would ignore."""
    if unknown := unknown_arguments(beam_arguments):
        raise UsageError(f"neither voxshard nor Beam knows {' '.join(unknown)}. See --help.")
    from apache_beam.options.pipeline_options import PipelineOptions

    with quiet_loggers():
        return PipelineOptions(list(beam_arguments))


def unknown_arguments(beam_arguments: Sequence[str]) -> list[str]:
    """Returns the words that belong to none of Beam's options."""
    import_beam()
    from apache_beam.options.pipeline_options import PipelineOptions

    if any(word.startswith("--dask_") for word in beam_arguments) and has_dask():
        importlib.import_module("apache_beam.runners.dask.dask_runner")  # It declares them.
    parsers: list[Any] = []
    with quiet_loggers():
        PipelineOptions([]).get_all_options(add_extra_args_fn=parsers.append)
    (parser,) = parsers
    parser.exit_on_error = False
    try:
        return parser.parse_known_args(beam_arguments)[1]
    except Exception as error:  # A known option with a wrong value.
        raise UsageError(f"{error}.") from None


def has_dask() -> bool:
    """Says whether the dask extra is installed."""
    return importlib.util.find_spec("distributed") is not None


def storage_for(beam_arguments: Sequence[str], *, check: bool = True) -> Storage:
    """Makes a storage that heeds Beam's options for S3, such as `--s3_endpoint_url`."""
    if check and beam_arguments:
        checked_options(beam_arguments)
    if any(word.startswith(("--s3_", "--aws_")) for word in beam_arguments):
        return Storage(Buckets(_S3Settings(tuple(beam_arguments))))
    return Storage()


@dataclass(frozen=True)
class _S3Settings:
    beam_arguments: tuple[str, ...]

    def __call__(self) -> dict[str, Any]:
        options = checked_options(self.beam_arguments)
        from apache_beam.io.aws.clients.client_options import get_client_kwargs
        from apache_beam.options.pipeline_options import S3Options

        settings = get_client_kwargs(options, S3Options)
        settings["api_version"] = options.view_as(S3Options).s3_api_version
        return {name: value for name, value in settings.items() if value is not None}


@contextmanager
def quiet_loggers(*names: str) -> Iterator[None]:
    """Silences those loggers for a while, and keeps Beam from configuring the root logger.

    Beam and Dask log each failure from several threads, and the launcher tells it once.
    """
    with ExitStack() as held:
        held.enter_context(_shared("root", _add_root_handler))
        for name in names:
            held.enter_context(_shared(name, partial(_silence, name)))
        yield


@contextmanager
def _shared(name: str, change: Callable[[], Callable[[], None]]) -> Iterator[None]:
    """Makes a change for the first of the jobs that overlap, and undoes it after the last."""
    with _changing:
        if not _users[name]:
            _undo[name] = change()
        _users[name] += 1
    try:
        yield
    finally:
        with _changing:
            _users[name] -= 1
            if not _users[name]:
                _undo.pop(name)()


def _silence(name: str) -> Callable[[], None]:
    logger = logging.getLogger(name)
    undo = partial(logger.setLevel, logger.level)
    logger.setLevel(logging.CRITICAL)
    return undo


def _add_root_handler() -> Callable[[], None]:
    # Beam calls `logging.basicConfig`, after which the program's own call would do nothing. It
    # leaves a root logger alone that has a handler, and this one shows what Python would show.
    handler = logging.StreamHandler()
    handler.setLevel(logging.WARNING)
    if not logging.root.handlers:
        logging.root.addHandler(handler)
    return partial(logging.root.removeHandler, handler)
