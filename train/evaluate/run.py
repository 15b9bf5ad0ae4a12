"""`python -m train evaluate`: scores every case, and writes the JSON, the tables and the report."""

import os
from collections.abc import Iterator, Sequence

import msgspec

from prep import machine
from prep.ahead import ahead
from prep.console import print_findings, progress_bar
from prep.findings import UsageError, counted
from prep.outputs.pages import page_path
from prep.outputs.rule import Outputs, locked
from prep.report.text import FINDINGS_FILE, csv_text, findings_csv
from prep.sources.case import without_parts
from prep.storage import Storage, json_text
from train.evaluate.cases import Scored, score_pair, structures_of
from train.evaluate.groups import Groups, by_columns
from train.evaluate.means import Estimate
from train.evaluate.pairs import Pairs, Request, find_pairs
from train.evaluate.report import number, render_report
from train.evaluate.summary import FolderScores, summarise
from train.score.measures import Measures, Structure

_FORMAT_VERSION = 1
_GROUPS_FILE = "groups.csv"


def evaluate(request: Request, *, overwrite: bool) -> int:
    """Returns the number of cases whose truth or prediction is missing or unusable."""
    outputs = Outputs(Storage(), "evaluate", overwrite)
    claim_report(
        outputs,
        request.output,
        request.truth,
        request.labels,
        request.listing.structures,
        request.predicted_structures,
        by=request.by,
    )
    request, found = find_pairs(outputs.storage, request)
    with locked(outputs.storage, request.output):
        return score_and_report(outputs, request, found)


def claim_report(outputs: Outputs, folder: str, *inputs: str | None, by: Sequence[str]) -> None:
    outputs.claim(
        [*_paths(outputs, folder), *[os.path.join(folder, _GROUPS_FILE)] * bool(by)], inputs
    )


def _paths(outputs: Outputs, folder: str) -> list[str]:
    tables = (os.path.join(folder, name) for name in ("cases.csv", "means.csv", FINDINGS_FILE))
    return [*tables, page_path(outputs, folder), os.path.join(folder, "metrics.json")]


def score_and_report(outputs: Outputs, request: Request, found: Pairs) -> int:
    pairs, labels, findings, left_out = found
    scored = []
    with progress_bar("Scoring", len(pairs)) as bar:
        for one in ahead(lambda pair: score_pair(pair, labels, request), pairs, machine.cores()):
            case = one.pair.case
            findings += [without_parts(f, case.hidden).of_case(case.id) for f in one.findings]
            scored += [one] if one.sides else []
            bar.update()
    findings.sort(key=lambda finding: not finding.rejects)
    print_findings(findings)
    if not scored:
        raise UsageError(f"no true mask of {request.truth} can be used, so nothing was scored.")
    keys = (key for one in scored for side in one.sides for key in side.measures)
    structures = structures_of(labels, (key for key in keys if isinstance(key, int)))
    summaries = summarise(scored, structures, request.predictions)
    rejected = len({finding.case for finding in findings if finding.rejects})
    facts = {
        "truth": request.truth,
        "tolerance_mm": request.tolerance_mm,
        "patients": len({one.patient for one in scored}),
        "rejected": rejected,
        "left_out": left_out,
    }
    groups = by_columns(scored, structures, request)
    shown = facts | {"groups": groups}
    report = render_report(request, summaries, scored, structures, labels, findings, shown)
    metrics = {"format_version": _FORMAT_VERSION} | facts | msgspec.structs.asdict(summaries[0])
    metrics |= dict(zip(("baseline", "difference"), summaries[1:], strict=False))
    table = os.path.join(request.output, _GROUPS_FILE)
    if groups:
        metrics["by"] = {
            column: {value: msgspec.structs.replace(own[0], cases=()) for value, own in one.items()}
            for column, one in groups.items()
        }
        outputs.write(table, csv_text(_group_rows(groups)))
    elif outputs.owns(table):  # It is of an earlier command's scores.
        outputs.delete(table)
    contents = (
        csv_text(_case_rows(scored, structures, request.predictions)),
        csv_text(_mean_rows(summaries)),
        findings_csv(findings),
        report,
        json_text(metrics),
    )
    for path, content in zip(_paths(outputs, request.output), contents, strict=True):
        outputs.write(path, content)
    _print(summaries)
    for column, found_groups in groups.items():
        for value, (own, *_) in found_groups.items():
            cases = counted(len(own.cases), "case")
            print(f"  {column} {value}: mean Dice {number(own.mean_dice)}, over {cases}")
    unasked = f", {left_out:,} with no prediction left out" if left_out else ""
    print(
        f"{counted(len(scored), 'case')} scored, {rejected:,} rejected{unasked}. See "
        f"{page_path(outputs, request.output)}"
    )
    return rejected


def _case_rows(
    scored: Sequence[Scored], structures: Sequence[Structure], folders: Sequence[str]
) -> Iterator[Sequence[object]]:
    fields = Measures.__struct_fields__
    yield "case", "label", "name", *fields, "predicted", "predictions"
    for one in scored:
        for folder, side in zip(folders, one.sides, strict=True):
            for structure in structures:
                found = side.of(structure)
                cells = [getattr(found, field, None) for field in fields]
                label = structure.key if isinstance(structure.key, int) else None
                yield one.pair.case.id, label, structure.name, *cells, not side.absent, folder


def _mean_rows(summaries: Sequence[FolderScores]) -> Iterator[Sequence[object]]:
    yield "name", "metric", *Estimate.__struct_fields__, "predictions"
    for summary in summaries:
        for row in summary.rows:
            for metric, estimate in row.means.items():
                yield row.name, metric, *msgspec.structs.astuple(estimate), summary.predictions


def _group_rows(groups: Groups) -> Iterator[Sequence[object]]:
    yield "column", "value", *next(_mean_rows(()))
    for column, found in groups.items():
        for value, summaries in found.items():
            _, *rows = _mean_rows(summaries)
            yield from ((column, value, *row) for row in rows)


def _print(summaries: Sequence[FolderScores]) -> None:
    for summary in summaries:
        print(f"{summary.predictions}:")
        for row in summary.rows:
            dice, distance = row.means["dice"], row.means["hd95_mm"].mean
            interval = "" if dice.low is None else f" ({number(dice.low)} to {number(dice.high)})"
            print(
                f"  {row.name}: Dice {number(dice.mean)}{interval}, HD95 "
                f"{number(distance, '_mm')} mm, over {counted(dice.count, 'case')}"
            )
