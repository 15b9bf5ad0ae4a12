"""Starts a conversion: checks what can be checked at once, then runs the graph."""

import logging
import os
from collections.abc import Sequence

from prep.findings import UsageError, counted
from prep.job.finish import Result
from prep.job.settings import Job
from prep.records.dataset import exclusive, remove_partial_files
from prep.sources.case import ListingOptions
from prep.storage import Storage

Path = str | os.PathLike[str]


def convert(
    source: Path,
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
    check_only: bool = False,
    beam_arguments: Sequence[str] = (),
) -> Result:
    """Does what `python -m prep` does, with the flags as arguments.

    Bad cases do not raise: see the result's `rejected` and `findings`.
    """
    job = Job(
        storage=Storage(),
        source=_local(source),
        output=_local(output),
        listing=ListingOptions(
            layout, tuple(image_patterns), label_pattern, tuple(drop_columns), _local(output)
        ),
        modalities=(modality,) if isinstance(modality, str) else tuple(modality),
        labels_file=_local(labels) if labels else None,
        splits_file=_local(splits) if splits else None,
        plan_file=_local(plan) if plan else None,
        replan=replan,
        align=align,
        check_only=check_only,
    )
    # The graph lists too, on a worker. Doing it here first stops a mistake before Beam loads.
    listed = job.list_cases()
    job.read_standing(listed.description)
    print(
        f"Found {counted(len(listed.cases), 'case')}; layout: {listed.description.layout}.",
        flush=True,
    )
    if listed.description.columns:
        print(
            f"Columns stored in the records: {', '.join(listed.description.columns)}.", flush=True
        )
    del listed

    logging.disable(logging.WARNING)  # Importing Beam warns of cloud libraries that are not needed.
    try:
        from prep.job.local import local_options, run_locally
    finally:
        logging.disable(logging.NOTSET)
    options = local_options(beam_arguments, workers)
    with exclusive(job.output):
        remove_partial_files(job.storage, job.output)
        return run_locally(job, options)


def _local(path: Path) -> str:
    if "://" in os.fspath(path):
        raise UsageError(f"{path} is not a local path, and buckets are not supported yet.")
    return os.path.abspath(path)
