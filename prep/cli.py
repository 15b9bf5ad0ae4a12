"""The commands of `python -m prep`. Each imports its work when it runs, so `--help` is instant."""

import gc
import sys
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any, Literal

from prep.commands.options import (
    CLUSTER_HELP,
    ConvertOptions,
    ExtractOptions,
    ListOptions,
    UpkeepOptions,
)
from prep.commands.shell import MISUSED, Command, dispatch
from prep.core.advice import as_typed
from prep.core.findings import counted, first_few
from prep.core.logs import log_findings, progress_bar
from prep.core.machine import kept_out
from prep.core.process import collect_garbage_rarely, load_libraries, reuse_freed_memory
from prep.job.options import BEAM_CONNECTORS, storage_for

if TYPE_CHECKING:
    from prep.core.plan import Plan


def main(argv: Sequence[str] | None = None, program: str = "python -m prep") -> int:
    """Runs the command that the arguments name, and returns its exit status."""
    return dispatch(argv, program, CONVERT, COMMANDS)


def convert(
    options: ConvertOptions,
    *,
    check_only: bool = False,
    keep_records: bool | Literal["labelled"] = False,
) -> int:
    """Converts, or only audits, and prints the plan, the findings and a summary."""
    load_libraries("prep.job.launch")
    from prep.cohort.audit import count_by_kind
    from prep.job import launch

    reuse_freed_memory()
    collect_garbage_rarely()
    arguments = {field.name: getattr(options, field.name) for field in fields(ConvertOptions)}
    del arguments["max_rejected"]
    with kept_out(*(() if options.beam_arguments else BEAM_CONNECTORS)):
        result = launch.convert(**arguments, check_only=check_only, keep_records=keep_records)
    gc.freeze()  # Or Python would search all of Beam for cycles as it exits.
    if result is None:
        return 0
    if result.plan is not None:
        _print_plan(result.plan, is_new=result.plan_is_new)
    _print_counters(result.counters)
    log_findings(result.findings)
    if result.excluded:
        print(f"Excluded: {first_few(result.excluded)}. --accept takes a case back.")
    if result.findings:
        print(f"Findings, worst first: {count_by_kind(result.findings)}.")
    if result.test_cases:
        print(f"The test set has {counted(result.test_cases, 'case')}, which no run trains on.")
    if result.changes is not None:
        print(f"Since the last conversion: {str(result.changes) or 'no case has changed'}.")
    cases = counted(result.cases, "case")
    if result.unlabelled:
        cases += f" and {counted(result.unlabelled, 'unlabelled scan')}"
    if result.withheld:
        scans = counted(result.withheld, "unlabelled scan")
        print(f"{scans} may be of labelled patients, and cannot train while those are held out.")
    if result.unlabelled and not result.cases:
        print(
            as_typed("No case is labelled yet. `voxshard suggest` picks the scans to label first.")
        )
    written = f"in {counted(result.shards, 'shard')} ({result.shards_written:,} newly written)"
    warnings = sum(not finding.rejects for finding in result.findings)
    print(
        f"{cases} {'can be converted' if check_only else written}, "
        f"{result.rejected:,} rejected, {counted(warnings, 'warning')}. See {result.report}"
    )
    return options.status(result.rejected)


def _print_plan(plan: "Plan", *, is_new: bool) -> None:
    from prep.cohort.report import plan_rows

    print("Plan:" if is_new else "Plan (kept as it stands; --replan derives a new one):")
    for name, value, reason in plan_rows(plan):
        is_explained = is_new and name.startswith(("axes", "spacing", "channel", "labels"))
        print(f"  {name}: {value}. {reason}" if is_explained else f"  {name}: {value}")


def _print_counters(counters: Mapping[str, int]) -> None:
    print(f"{'Stage':8}{'cases':>9}{'reused':>9}{'MB':>11}{'worker seconds':>16}")
    for stage in ("list", "survey", "decide", "write", "finish"):
        cases, reused, size, time = (
            counters.get(f"{stage}/{name}", 0)
            for name in ("cases", "reused", "bytes", "microseconds")
        )
        print(f"{stage:8}{cases:9,}{reused:9,}{size / 1e6:11,.1f}{time / 1e6:16,.1f}")
    for name, count in sorted(counters.items()):
        if code := name.partition("/rejected/")[2]:
            print(f"Rejected as {code}: {count:,}")
    sys.stdout.flush()  # The findings follow on standard error.


def _check(options: ConvertOptions) -> int:
    return convert(options, check_only=True)


def _list(options: ListOptions) -> int:
    from prep.commands.case_list import write_list

    collect_garbage_rarely()
    storage = storage_for(options.beam_arguments)
    write_list(storage, options.source, options.output, options.listing(), options.overwrite)
    return 0


def _verify(options: UpkeepOptions) -> int:
    from concurrent.futures import ThreadPoolExecutor
    from functools import partial

    from prep.core.machine import cores
    from prep.core.manifest import read_manifest
    from prep.dataset.shard import verify_shard

    storage = storage_for(options.beam_arguments)
    manifest = read_manifest(storage, options.data)
    shards = manifest.all_shards
    faults = []
    with ThreadPoolExecutor(min(4, cores())) as pool, progress_bar("Verifying", len(shards)) as bar:
        for fault in pool.map(partial(verify_shard, storage, options.data), shards):
            if fault:
                faults.append(fault)
            bar.update()
    for fault in faults:
        print(f"error: {fault}", file=sys.stderr)
    if faults:
        print(f"{len(faults):,} of {counted(len(shards), 'shard')} damaged.")
        return MISUSED
    cases = counted(len(manifest.case_ids), "case")
    print(f"{counted(len(shards), 'shard')} with {cases} match the manifest.")
    return 0


def _extract(options: ExtractOptions) -> int:
    from prep.dataset.shard import extract

    storage = storage_for(options.beam_arguments)
    record = extract(storage, options.data, options.case, options.output, options.overwrite)
    print(f"Wrote image.nii.gz and label.nii.gz to {options.output}: {record.grid}.")
    return 0


def _prune(options: UpkeepOptions) -> int:
    from prep.cohort.report import forget_withdrawn
    from prep.dataset.shard import locked_data, prune
    from prep.outputs import Outputs

    storage = storage_for(options.beam_arguments)
    count, size = prune(storage, options.data)
    with locked_data(storage, options.data):
        forget_withdrawn(Outputs(storage, "prep"), options.data)
    print(f"Deleted {counted(count, 'shard')}, {size / 1e6:,.1f} MB.")
    return 0


CONVERT = Command(
    convert,
    ConvertOptions,
    "convert scans and masks to sharded TFRecords",
    "--input pacs --output data --structures 'liver,tumour=GTV*'",
    CLUSTER_HELP,
)
COMMANDS: dict[str, Command[Any]] = {
    "list": Command(
        _list,
        ListOptions,
        "write the cases as understood to a CSV, which you can correct and give as --input",
        "--input pacs --output cases.csv",
    ),
    "check": Command(
        _check,
        ConvertOptions,
        "audit only: findings and report, no shards",
        "--input pacs --output audit",
        CLUSTER_HELP,
    ),
    "verify": Command(
        _verify, UpkeepOptions, "check every shard against the manifest", "--data data"
    ),
    "extract": Command(
        _extract,
        ExtractOptions,
        "write one case's stored image and label as NIfTI",
        "--data data --case liver_003 --output look",
    ),
    "prune": Command(
        _prune,
        UpkeepOptions,
        "delete the shards and thumbnails that the last conversion no longer uses",
        "--data data",
    ),
}
