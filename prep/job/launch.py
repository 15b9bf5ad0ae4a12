"""Starts a conversion: checks what can be checked at once, then runs the graph."""

import logging
import os
from collections.abc import Iterable, Sequence
from typing import Literal

import msgspec

from prep.cohort.cache import are_tiny
from prep.cohort.choices import selection_of
from prep.core.findings import UsageError, counted
from prep.core.machine import cache_folder
from prep.core.manifest import NO_MASK, SHARD_FOLDER
from prep.core.secret import own_secret
from prep.core.storage import Path, Storage, absolute, exclusive, retrying, scheme_of
from prep.dataset.shard import locked_data
from prep.job.finish import Result
from prep.job.options import import_beam, storage_for
from prep.job.runners import DATAFLOW, Runner
from prep.job.settings import Job
from prep.outputs import Outputs
from prep.sources.arrays import SPOOL_TABLE, SPOOLED, spool
from prep.sources.case import ListingOptions, Source
from prep.sources.spec import read_spec, spec_text
from prep.sources.table import column_name

logger = logging.getLogger(__name__)


def convert(
    source: Path | Iterable[object] | None,
    output: Path,
    *,
    unlabelled: Path | None = None,
    masks: Path | Sequence[Path] = (),
    workers: int | None = None,
    splits: Path | None = None,
    test_fraction: float | None = None,
    stratify: str | None = None,
    modality: str | Sequence[str] = (),
    labels: Path | None = None,
    align: bool = False,
    plan: Path | None = None,
    replan: bool = False,
    layout: str | None = None,
    image_patterns: Sequence[str] = (),
    label_pattern: str | None = None,
    table: Path | None = None,
    drop_columns: Sequence[str] = (),
    keep_columns: Sequence[str] = (),
    structures: Path | None = None,
    if_absent: str | None = None,
    series: str | Sequence[str] = (),
    accept: str | Sequence[str] = (),
    exclude: str | Sequence[str] = (),
    overwrite: bool = False,
    check_only: bool = False,
    keep_records: bool | Literal["labelled"] = False,
    beam_arguments: Sequence[str] = (),
) -> Result | None:
    """Converts scans and masks to sharded TFRecords, as `voxshard prep` does.

    A bad case does not raise: it is left out, and named in the result's `findings`. A second call
    with the same `output` does only the work that has changed.

    Args:
        source: A folder or a CSV, on a disk or in a bucket, or an iterable of `ArrayCase`. It is
            None if there are only unlabelled scans.
        output: The data set's folder.
        unlabelled: A folder or a CSV of scans that have no masks.
        masks: A folder, or several, with masks that were drawn or corrected for those scans.
        workers: How many cases are worked on at once. By default, one for each core.
        splits: A JSON file of folds, in nnU-Net's form.
        test_fraction: The share of the patients to draw as a test set. Later calls keep that set.
        stratify: The column to balance the test set and the folds by.
        modality: The modality of each channel, such as "CT". By default it is inferred.
        labels: A JSON file of the labels' values and names.
        align: Whether to resample a mask or channel that lies on another grid.
        plan: The plan.json of another data set, to apply here.
        replan: Whether to derive a new plan, in place of the one that `output` has.
        layout: "paired", "folders", "scans" or "dicom", where the layout is ambiguous.
        image_patterns: The file of each channel, such as "*_t1.nii.gz".
        label_pattern: The mask's file likewise, or each structure's, as "{structure}.nii.gz".
        table: A CSV whose columns are joined to the cases, by case or by patient.
        drop_columns: Columns of the CSV not to store.
        keep_columns: Columns of the CSV to store although they may be personal.
        structures: The labels, such as "liver,tumour=GTV*", or a file with that.
        if_absent: What a label is in a case that lacks it: "unlabelled" or "negative".
        series: The DICOM series of each channel, such as "Modality=CT".
        accept: The ids of cases to convert in spite of the audit.
        exclude: The ids of cases to leave out.
        overwrite: Whether to replace files that conversion did not write, or that were edited.
        check_only: Whether to audit and report without writing shards.
        keep_records: Whether to refuse, before any shard is written, if the cases to train on
            have changed. With "labelled", the unlabelled scans may change.
        beam_arguments: Beam's own options, such as `["--runner", "DaskRunner"]`.

    Returns:
        The counts of cases and shards, the findings, the plan and the report's path. It is None
        only for a job that was submitted to Dataflow and not waited for.

    Raises:
        UsageError: The arguments or SOURCE cannot be used.
        JobError: The machine failed, as with a full disk.

    Example:
        >>> import tempfile
        >>> import numpy as np
        >>> import prep
        >>> image = np.random.default_rng(0).normal(size=(16, 16, 16))
        >>> label = np.pad(np.ones((8, 8, 8), np.uint8), 4)
        >>> with tempfile.TemporaryDirectory() as data:
        ...     result = prep.convert([prep.ArrayCase(image, label, np.eye(4))], data, workers=1)
        >>> result.cases, result.rejected, result.shards
        (1, 0, 1)
    """
    runner = Runner.of(beam_arguments, workers)
    if if_absent not in (None, "unlabelled", "negative"):
        raise UsageError(f"if_absent is {if_absent!r}. Use unlabelled or negative.")
    if source is None and not unlabelled:
        raise UsageError("no scans are given. Name them with --input, or with --unlabelled.")
    if not isinstance(unlabelled, str | os.PathLike | None):
        raise UsageError("unlabelled must be the path of a folder or a CSV.")
    if not 0 <= (test_fraction or 0) < 1:
        raise UsageError(f"--test-fraction is {test_fraction}. Give a share below 1, such as 0.2.")
    storage = storage_for(beam_arguments, check=False)  # The runner checks them.
    structures_file = None if structures is None else os.fspath(structures)
    spec = structures_file
    if spec and not scheme_of(spec):  # Read here, as a worker may lack the file.
        spec = spec_text(read_spec(storage, spec))
    folders = [masks] if isinstance(masks, str | os.PathLike) else masks
    spooled = os.path.join(output, SPOOL_TABLE)
    path = source if isinstance(source, str | os.PathLike | None) else spooled
    job = Job(
        storage=storage,
        source="" if path is None else _whole(path),
        output=_whole(output),
        listing=ListingOptions(
            layout=layout,
            image_patterns=tuple(image_patterns),
            label_pattern=label_pattern,
            table=None if table is None else os.fspath(table) and _whole(table),
            drop_columns=tuple(drop_columns),
            keep_columns=tuple(keep_columns),
            output=_whole(output),
            series=(series,) if isinstance(series, str) else tuple(series),
            structures=spec,
            if_absent=if_absent,
            cache=cache_folder(),
            secret=own_secret(),
            unlabelled=_whole(unlabelled) if unlabelled else "",
            masks=tuple(_whole(path) if path else "" for path in folders),
        ),
        modalities=(modality,) if isinstance(modality, str) else tuple(modality),
        labels_file=_whole(labels) if labels else None,
        splits_file=_whole(splits) if splits else None,
        plan_file=_whole(plan) if plan else None,
        replan=replan,
        align=align,
        check_only=check_only,
        overwrite=overwrite,
        keeps_records=keep_records,
        selection=selection_of(accept, exclude),
        structures_file=structures_file,
        test_fraction=test_fraction,
        stratify=column_name(stratify or ""),
    )
    # On Dataflow a worker claims them, as the launcher may have no access to the bucket.
    outputs = None if runner.name == DATAFLOW else retrying(job.claim_outputs)
    if source is None or isinstance(source, str | os.PathLike):
        return _run(job, runner, outputs)
    folder = os.path.dirname(job.source)
    with exclusive(folder):
        _delete_spool(storage, folder)
        spool(storage, source, job.source)
        if result := _run(job, runner, outputs):
            _delete_spool(storage, folder)
    return result


def _run(job: Job, runner: Runner, outputs: Outputs | None) -> Result | None:
    if outputs is None:
        import_beam()
        from prep.job.dataflow import run_on_dataflow

        return run_on_dataflow(job, runner.beam_arguments, runner.workers)
    start = retrying(lambda: job.start(outputs))
    source = start.source
    if source is not None:
        # The graph reads them under the lock. A mistake is told here, before anything is made.
        retrying(lambda: job.read_earlier_choices(source.description))
        _announce(source)
    # A batch of headers is a folder, or a part of one, and so about a series.
    items = len(source.cases if source else start.unread)
    with (
        runner.started(for_tiny_scans=source is not None and are_tiny(source.cases)) as runner,
        locked_data(job.storage, job.output),
    ):
        from prep.job.graph import build_graph

        result, counters = runner.run(
            lambda pipeline, events: build_graph(pipeline, job, events, start), job.output, items
        )
        if not scheme_of(job.output):  # A cluster goes on without a worker that was killed.
            job.storage.delete_partial_files(os.path.join(job.output, SHARD_FOLDER))
    return msgspec.structs.replace(result, counters=counters)


def _announce(source: Source) -> None:
    description = source.description
    unlabelled = sum(case.fold == NO_MASK for case in source.cases)
    found = counted(len(source.cases) - unlabelled, "case")
    if unlabelled:
        found += f" and {counted(unlabelled, 'unlabelled scan')}"
    logger.info(f"Found {found}; layout: {description.layout}.")
    if description.columns:
        logger.info(f"Columns stored in the records: {', '.join(description.columns)}.")


def _delete_spool(storage: Storage, folder: str) -> None:
    for name in filter(SPOOLED.fullmatch, storage.list(folder).files):
        storage.delete(os.path.join(folder, name))


def _whole(path: Path) -> str:
    return absolute(os.fspath(path))
