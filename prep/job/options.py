"""Beam's own options, checked. Beam is imported only when it is needed: that takes seconds."""

import argparse
import gc
import importlib.util
import logging
from collections.abc import Sequence
from typing import Any

from prep.findings import UsageError


def import_beam() -> None:
    collects = gc.isenabled()
    logging.disable(logging.WARNING)  # It warns of cloud libraries that are not needed.
    try:
        if not importlib.util.find_spec("apache_beam"):
            raise UsageError("this needs Beam, which the slim install lacks. Run: pip install .")
        gc.disable()  # Searching what is loading for cycles takes a quarter of the time.
        importlib.import_module("apache_beam")
    finally:
        if collects:
            gc.enable()
        logging.disable(logging.NOTSET)


def has_dask() -> bool:
    return importlib.util.find_spec("distributed") is not None


def unknown_arguments(beam_arguments: Sequence[str]) -> list[str]:
    import_beam()
    from apache_beam.options.pipeline_options import PipelineOptions

    if any(word.startswith("--dask_") for word in beam_arguments) and has_dask():
        importlib.import_module("apache_beam.runners.dask.dask_runner")  # It declares them.
    parser = argparse.ArgumentParser(
        allow_abbrev=False, conflict_handler="resolve", usage=argparse.SUPPRESS
    )
    parser.add_value_provider_argument = parser.add_argument  # type: ignore[attr-defined]
    for group in PipelineOptions.__subclasses__() if beam_arguments else ():
        group._add_argparse_args(parser)
    return parser.parse_known_args(beam_arguments)[1]


def checked_options(beam_arguments: Sequence[str]) -> Any:
    """Beam ignores what it does not know, and a misspelt --splits must not go unnoticed."""
    if unknown := unknown_arguments(beam_arguments):
        raise UsageError(f"neither voxshard nor Beam knows {' '.join(unknown)}. See --help.")
    from apache_beam.options.pipeline_options import PipelineOptions

    return PipelineOptions(list(beam_arguments))
