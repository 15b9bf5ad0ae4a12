"""Starts a conversion: checks what can be checked at once, then runs the graph."""

import os
from collections.abc import Iterable, Sequence

import msgspec

from prep.assign.review import review_of
from prep.console import IF_ABSENT
from prep.findings import UsageError, counted
from prep.job.buckets import storage_with_buckets
from prep.job.finish import Result
from prep.job.options import import_beam
from prep.job.retry import retrying
from prep.job.runners import DATAFLOW, prepared, runner_of
from prep.job.settings import Job
from prep.machine import cache_folder
from prep.records.dataset import locked_data
from prep.remote import absolute, scheme_of
from prep.sources.arrays import SPOOL_TABLE, SPOOLED, spool
from prep.sources.case import ListingOptions
from prep.sources.headers import MOST_UNREAD, Unread
from prep.sources.spec import read_spec, spec_text
from prep.storage import Path, Storage, exclusive


def convert(
    source: Path | Iterable[object],
    output: Path,
    *,
    workers: int | None = None,
    splits: Path | None = None,
    modality: str | Sequence[str] = (),
    labels: Path | None = None,
    align: bool = False,
    plan: Path | None = None,
    replan: bool = False,
    layout: str | None = None,
    image_patterns: Sequence[str] = (),
    label_pattern: str | None = None,
    drop_columns: Sequence[str] = (),
    structures: Path | None = None,
    if_absent: str = "unlabelled",
    series: str | Sequence[str] = (),
    accept: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    overwrite: bool = False,
    check_only: bool = False,
    beam_arguments: Sequence[str] = (),
) -> Result | None:
    """Does what `python -m prep` does, with the flags as arguments.

    `source` may also be an iterable of `ArrayCase`, which is first spooled into `output`.
    Bad cases do not raise: see the result's `rejected` and `findings`. There is no result only if
    a job was submitted to Dataflow and not waited for.
    """
    is_dataflow = runner_of(beam_arguments, workers) == DATAFLOW
    if if_absent not in IF_ABSENT:
        raise UsageError(f"if_absent is {if_absent!r}. Use {' or '.join(IF_ABSENT)}.")
    table, storage = os.path.join(output, SPOOL_TABLE), storage_with_buckets(beam_arguments)
    spec = None if structures is None else os.fspath(structures)
    if spec and not scheme_of(spec):  # Read here, as a worker may lack the file.
        spec = spec_text(read_spec(storage, spec))
    job = Job(
        storage=storage,
        source=_whole(source if isinstance(source, str | os.PathLike) else table),
        output=_whole(output),
        listing=ListingOptions(
            layout,
            tuple(image_patterns),
            label_pattern,
            tuple(drop_columns),
            _whole(output),
            series=(series,) if isinstance(series, str) else tuple(series),
            structures=spec,
            absent_is_negative=if_absent == "negative",
            cache=cache_folder(),
        ),
        modalities=(modality,) if isinstance(modality, str) else tuple(modality),
        labels_file=_whole(labels) if labels else None,
        splits_file=_whole(splits) if splits else None,
        plan_file=_whole(plan) if plan else None,
        replan=replan,
        align=align,
        check_only=check_only,
        overwrite=overwrite,
        review=review_of(accept, exclude),
        structures_file=None if structures is None else os.fspath(structures),
    )
    if isinstance(source, str | os.PathLike):
        return _run(job, beam_arguments, workers)
    folder = os.path.dirname(job.source)
    if not is_dataflow:
        job.claim_outputs()
    with exclusive(folder):
        _delete_spool(job.storage, folder)
        spool(job.storage, source, job.source)
        if result := _run(job, beam_arguments, workers):
            _delete_spool(job.storage, folder)
    return result


def _delete_spool(storage: Storage, folder: str) -> None:
    for name in filter(SPOOLED.fullmatch, storage.list(folder).files):
        storage.delete(os.path.join(folder, name))


def _run(job: Job, beam_arguments: Sequence[str], workers: int | None) -> Result | None:
    if runner_of(beam_arguments, workers) == DATAFLOW:
        import_beam()
        from prep.job.dataflow import run_on_dataflow

        return run_on_dataflow(job, beam_arguments, workers)
    try:
        cases = retrying(lambda: _announce(job))
    except Unread as unread:
        # Each batch is a folder, or a part of one, and so about a series.
        job, cases = msgspec.structs.replace(job, reads_headers=True), len(unread.batches)
    run = prepared(beam_arguments, workers)
    from prep.job.graph import build_graph

    with locked_data(job.storage, job.output):
        found = run(lambda pipeline, events: build_graph(pipeline, job, events), job.output, cases)
    return msgspec.convert(found.result | {"counters": found.counters}, Result, str_keys=True)


def _announce(job: Job) -> int:
    """The graph lists too, on a worker. Doing it here first stops a mistake before Beam loads."""
    job.claim_outputs()
    listed = job.list_cases(MOST_UNREAD)
    description = listed.description
    job.read_earlier_choices(description)
    print(f"Found {counted(len(listed.cases), 'case')}; layout: {description.layout}.", flush=True)
    if description.columns:
        print(f"Columns stored in the records: {', '.join(description.columns)}.", flush=True)
    return len(listed.cases)


def _whole(path: Path) -> str:
    return absolute(os.fspath(path))
