"""Runs `evaluate` and writes its results: the JSON, the tables, and a page of the worst cases."""

import base64
import logging
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec
import numpy as np

from prep.core import machine
from prep.core.findings import BadCase, Finding, UsageError, counted, first_few
from prep.core.grid import Grid, bounding_box, whole
from prep.core.logs import log_findings
from prep.core.pictures import colour, jpeg_of, point_of_error, three_views, with_context
from prep.core.storage import Storage, json_text, require_local
from prep.core.text import FINDINGS_FILE, csv_text, findings_csv, html_text
from prep.core.threads import map_in_background
from prep.io.align import place
from prep.io.formats import open_scan
from prep.io.scan import Scan, ScanRef
from prep.masks.annotation import Mask
from prep.outputs import Outputs, locked, page_path
from prep.sources.case import Labels, without_parts
from prep.voxels.load import faults_as_bad_case
from train.config.trained_on import left_out
from train.evaluate.cases import BYTES_PER_VOXEL, Scored, forget_ignored, score_pairs, structures_of
from train.evaluate.masks import load_prediction
from train.evaluate.pairs import Pairs, Request, find_pairs
from train.evaluate.summary import Evaluation, FolderScores, evaluation_of
from train.score.dice import ScoredStructure
from train.score.intervals import Estimate
from train.score.measures import AVERAGED, Measures

logger = logging.getLogger(__name__)

_FORMAT_VERSION = 1
_GROUPS_FILE = "groups.csv"
_MEAN_COLUMNS = ("name", "metric", *Estimate.__struct_fields__, "predictions")
_Rows = Iterator[Sequence[object]]
_MOST_PICTURES = 24
_MOST_FINDINGS = 200
_PIXELS = 256
# As values for `colour`: the truth is green, the first prediction red and the second yellow.
_COLOURS = (0, 4, 1, 3)


def evaluate(request: Request, *, overwrite: bool) -> int:
    """Scores the predictions, writes the results, and returns the number of rejected cases."""
    for path in (*request.predictions, request.truth, request.images or "", request.output):
        require_local(path)
    outputs = Outputs(Storage(), "evaluate", overwrite)
    specs = request.listing.structures, request.predicted_structures
    claim_report(outputs, request.output, request.truth, request.labels, *specs, by=request.by)
    request, pairs = find_pairs(outputs.storage, request)
    with locked(outputs.storage, request.output):
        request, results, warnings = score_pairs(request, pairs)
        pairs = pairs._replace(warnings=pairs.warnings + warnings)
        return write_report(outputs, request, pairs, results)


def claim_report(outputs: Outputs, folder: str, *inputs: str | None, by: Sequence[str]) -> None:
    """Refuses a folder in which the results would replace a foreign file or one of `inputs`."""
    paths = _result_paths(outputs, folder)
    if by:
        paths.append(os.path.join(folder, _GROUPS_FILE))
    outputs.claim(paths, inputs)


def write_report(
    outputs: Outputs, request: Request, pairs: Pairs, results: Sequence[Scored]
) -> int:
    """Writes and logs the results, and returns the number of rejected cases."""
    findings = list(pairs.warnings)
    for result in results:
        case = result.pair.case
        findings += [without_parts(f, case.hidden).of_case(case.id) for f in result.findings]
    findings.sort(key=lambda finding: not finding.rejects)
    # The page has a list of its own for the cases that were trained on.
    all_findings = [*findings, left_out(pairs.trained_on)] if pairs.trained_on else findings
    log_findings(all_findings)
    scored = [result for result in results if result.sides]
    if not scored and not pairs.trained_on:
        raise UsageError(f"no true mask of {request.truth} can be used, so nothing was scored.")

    keys = (key for case in scored for side in case.sides for key in side.measures)
    structures = structures_of(pairs.labels, (key for key in keys if isinstance(key, int)))
    evaluation = evaluation_of(scored, structures, request)
    rejected = len({finding.case for finding in findings if finding.rejects})
    facts = {
        "truth": request.truth,
        "tolerance_mm": request.tolerance_mm,
        "patients": len({case.patient for case in scored}),
        "rejected": rejected,
        "left_out": pairs.left_out,
        "trained_on": pairs.trained_on,
    }
    contents = (
        csv_text(_case_rows(evaluation, request.predictions)),
        csv_text([_MEAN_COLUMNS, *_mean_rows(evaluation.folders)]),
        findings_csv(all_findings),
        _page(request, evaluation, pairs.labels, findings, facts),
        json_text({"format_version": _FORMAT_VERSION} | facts | _metrics(evaluation)),
    )

    groups_path = os.path.join(request.output, _GROUPS_FILE)
    if evaluation.groups:
        outputs.write(groups_path, csv_text(_group_rows(evaluation)))
    elif outputs.owns(groups_path):  # It holds an earlier command's scores.
        outputs.delete(groups_path)
    for path, content in zip(_result_paths(outputs, request.output), contents, strict=True):
        outputs.write(path, content)

    _log_means(evaluation)
    reasons = {"with no prediction": pairs.left_out, "trained on and": len(pairs.trained_on)}
    others = "".join(f", {count:,} {why} left out" for why, count in reasons.items() if count)
    page = page_path(outputs, request.output)
    logger.info(f"{counted(len(scored), 'case')} scored, {rejected:,} rejected{others}. See {page}")
    return rejected


def _result_paths(outputs: Outputs, folder: str) -> list[str]:
    tables = (os.path.join(folder, name) for name in ("cases.csv", "means.csv", FINDINGS_FILE))
    return [*tables, page_path(outputs, folder), os.path.join(folder, "metrics.json")]


def _metrics(evaluation: Evaluation) -> dict[str, object]:
    def as_json(summaries: Sequence[FolderScores]) -> dict[str, object]:
        others = dict(zip(("baseline", "difference"), summaries[1:], strict=False))
        return msgspec.structs.asdict(summaries[0]) | others

    by = {
        column: {
            value: as_json([msgspec.structs.replace(summary, cases=()) for summary in summaries])
            for value, summaries in groups.items()
        }
        for column, groups in evaluation.groups.items()
    }
    return as_json(evaluation.folders) | ({"by": by} if by else {})


def _case_rows(evaluation: Evaluation, folders: Sequence[str]) -> _Rows:
    fields = Measures.__struct_fields__
    yield "case", "label", "name", *fields, "predicted", "predictions"
    for case in evaluation.scored:
        for folder, side in zip(folders, case.sides, strict=True):
            for structure in evaluation.structures:
                measures = side.of(structure)
                cells = [getattr(measures, field, None) for field in fields]
                label = None if structure.is_region else structure.key
                yield case.pair.case.id, label, structure.name, *cells, not side.absent, folder


def _mean_rows(summaries: Sequence[FolderScores]) -> _Rows:
    for summary in summaries:
        for row in summary.rows:
            for metric, estimate in row.means.items():
                yield row.name, metric, *msgspec.structs.astuple(estimate), summary.predictions


def _group_rows(evaluation: Evaluation) -> _Rows:
    yield "column", "value", *_MEAN_COLUMNS
    for column, groups in evaluation.groups.items():
        for value, summaries in groups.items():
            yield from ((column, value, *row) for row in _mean_rows(summaries))


def _log_means(evaluation: Evaluation) -> None:
    if not evaluation.scored:
        logger.info("Nothing was scored: no usable case is new to the model.")
        return
    for summary in evaluation.folders:
        logger.info(f"{summary.predictions}:")
        for row in summary.rows:
            dice = row.means["dice"]
            text = _score_text(dice.mean)
            if dice.low is not None:
                text += f" ({_score_text(dice.low)} to {_score_text(dice.high)})"
            distance = _score_text(row.means["hd95_mm"].mean, "hd95_mm")
            cases = counted(dice.count, "case")
            logger.info(f"  {row.name}: Dice {text}, HD95 {distance} mm, over {cases}")
    for column, groups in evaluation.groups.items():
        for value, summaries in groups.items():
            logger.info(f"  {column} {value}: {_group_text(summaries, evaluation.folders[0])}")


def _group_text(summaries: Sequence[FolderScores], whole: FolderScores) -> str:
    dice = [_score_text(summary.mean_dice) for summary in summaries]
    text = f"mean Dice {dice[-1]}"
    if len(dice) > 1:
        text += f" ({dice[0]} minus {dice[1]})"
    text += f", over {counted(len(summaries[0].cases), 'case')}"
    if lacking := summaries[0].lacking(whole):
        text += f"; it has no {first_few(lacking)}, for which the mean of all cases counts"
    return text


class _RankedCase(NamedTuple):
    """A case with its mean Dice, and the structure that it does worst on."""

    dice: float
    scored: Scored
    structure: ScoredStructure


def _page(
    request: Request,
    evaluation: Evaluation,
    labels: Labels,
    findings: Sequence[Finding],
    facts: Mapping[str, object],
) -> bytes:
    worst = _ranked(evaluation)[:_MOST_PICTURES]
    pictures = map_in_background(
        lambda case: _picture(case, labels, request), worst, machine.cores()
    )
    legend = zip(("truth", *request.predictions), map(colour, _COLOURS[1:]), strict=False)
    context = {
        **facts,
        "summaries": evaluation.folders,
        "groups": evaluation.groups,
        "titles": AVERAGED,
        "findings": findings,
        "most_findings": _MOST_FINDINGS,
        "worst": list(zip(worst, pictures, strict=True)),
        "legend": list(legend),
        "number": _score_text,
    }
    return html_text("train.evaluate", "report.html.jinja", context)


def _score_text(value: float | None, metric: str = "dice") -> str:
    if value is None:
        return "–"
    return f"{value:.2f}" if metric.endswith("_mm") else f"{value:.3f}"


def _ranked(evaluation: Evaluation) -> list[_RankedCase]:
    """Sorts the cases by the first folder's mean Dice over the labels, the worst first."""
    ranked = []
    for case in evaluation.scored:
        dice = {
            structure: measures.dice
            for structure in evaluation.structures
            if (measures := case.sides[0].of(structure))
        }
        if dice:
            mean = np.mean([dice[structure] for structure in dice if not structure.is_region])
            ranked.append(_RankedCase(float(mean), case, min(dice, key=dice.__getitem__)))
    # The findings name the cases with no prediction, which would else fill the gallery.
    return sorted(ranked, key=lambda case: (case.scored.sides[0].absent is not None, case.dice))


def _picture(ranked: _RankedCase, labels: Labels, request: Request) -> tuple[str, bool]:
    """Draws a case's worst structure. Returns a JPEG in base 64, and whether the scan is in it."""
    pair = ranked.scored.pair
    opened = pair.truth()
    grid = opened.reference[0].grid.in_ras_order()
    with machine.gate().reserve(BYTES_PER_VOXEL * math.prod(grid.shape)):
        truth, _ = opened.load(request.align)
        outlines = [_inside(truth, ranked.structure)]
        for side, path in enumerate(pair.predictions):
            if path is None or ranked.scored.sides[side].absent:
                outlines.append(np.zeros_like(outlines[0]))
                continue
            predicted, _ = load_prediction(
                path, pair.case, opened.reference, request.mappings[side], request.align
            )
            forget_ignored(predicted, truth, labels)
            outlines.append(_inside(predicted, ranked.structure))
        image = _scan_on(grid, opened.image) if opened.image else None
        jpeg = _drawn(outlines, image, grid)
    return base64.b64encode(jpeg).decode(), image is not None


def _drawn(outlines: Sequence[np.ndarray], image: np.ndarray | None, grid: Grid) -> bytes:
    """Draws the truth's outline, which is the first, and the predictions' on three slices."""
    box = with_context(bounding_box(outlines[0] | outlines[1]) or whole(grid.shape), grid)
    truth, *others = (inside[box] * np.uint8(n) for n, inside in enumerate(outlines, 1))
    is_true, is_predicted = outlines[0][box], outlines[1][box]
    shown = np.zeros_like(truth) if image is None else _windowed(image[box], is_true | is_predicted)
    point = point_of_error(is_true, is_predicted)
    return jpeg_of(
        three_views(shown, truth, _COLOURS, grid.spacing_mm, _PIXELS, point, others[::-1])
    )


def _windowed(image: np.ndarray, inside: np.ndarray) -> np.ndarray:
    """Clips a scan around the structure's values: air and bone would leave soft tissue one grey."""
    values = image[inside]
    if not values.size:
        return image
    low, high = np.percentile(values[:: values.size // 65536 + 1], [2, 98])
    if low == high:
        return image
    reach = 1.5 * (high - low)
    return np.clip(image, np.float32(low - reach), np.float32(high + reach))


def _inside(mask: Mask, structure: ScoredStructure) -> np.ndarray:
    inside = np.zeros(mask.classes.shape, bool, order="F")
    for value in set(structure.values) & set(mask.values[1:]):
        inside |= mask.classes == mask.values.index(value)
    return inside


def _scan_on(grid: Grid, image: ScanRef | Scan) -> np.ndarray | None:
    """Reads a scan onto `grid`, or returns None if that fails: it is only a backdrop."""
    with suppress(BadCase, PermissionError), faults_as_bad_case(""):
        scan = image if isinstance(image, Scan) else open_scan(image)
        placement, _ = place(scan, "image", scan, grid, align=True)
        return placement.apply(np.nan_to_num(scan.read()[..., 0], copy=False), order=1, fill=0)
    return None
