"""Makes the page of scores, with pictures of the worst cases or of the largest changes."""

import base64
import math
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np

from prep.core import machine
from prep.core.findings import BadCase, Finding, counted
from prep.core.grid import Grid
from prep.core.pictures import box_around, colour, jpeg_of, point_of_error, three_views
from prep.core.text import html_text
from prep.core.threads import map_in_background
from prep.io.align import place
from prep.io.formats import open_scan
from prep.io.scan import Scan, ScanRef
from prep.masks.annotation import Mask
from prep.sources.case import Labels
from prep.voxels.load import faults_as_bad_case
from train.evaluate.cases import BYTES_PER_VOXEL, forget_ignored
from train.evaluate.masks import load_prediction
from train.evaluate.pairs import Request
from train.evaluate.ranking import RankedCase, count_changes, worst_first
from train.evaluate.summary import Evaluation
from train.score.dice import ScoredStructure, interval_text
from train.score.measures import AVERAGED

_MOST_PICTURES = 24
# Of the gains, and again of the losses.
_MOST_CHANGES = 6
_MOST_FINDINGS = 200
_PIXELS = 256
# As values for `colour`: the truth is green, the first prediction red and the second blue.
_COLOURS = (0, 4, 1, 2)


def verdict(evaluation: Evaluation) -> list[str]:
    """Says by how much two models differ, which is better, and in how many cases."""
    first, second, difference = evaluation.folders
    one, other, dice = first.predictions, second.predictions, difference.overall.dice
    if dice.mean is None:
        return ["Neither has a mean Dice to compare"]
    headline = f"{difference.predictions}: {dice.mean:+.3f} mean Dice"
    if dice.low is None or dice.high is None:
        meaning = "One patient gives no interval, and cannot show which is better."
    else:
        headline += f" (95% interval {interval_text(dice, '+.3f')})"
        patients = counted(first.patient_count, "patient")
        meaning = f"The interval holds zero, so these {patients} do not show which is better."
        if dice.low * dice.high > 0:
            meaning = f"{one if dice.mean > 0 else other} is better, on {patients}."
    changes = count_changes(evaluation.changes)
    cases = (
        f"{one} scores {score_text(first.mean_dice)} against {score_text(second.mean_dice)}. It is "
        f"better in {counted(changes.better, 'case')}, worse in {changes.worse:,} and the same in "
        f"{changes.same:,}."
    )
    return [headline, meaning, cases]


def render_page(
    request: Request,
    evaluation: Evaluation,
    labels: Labels,
    findings: Sequence[Finding],
    facts: Mapping[str, object],
) -> bytes:
    """Renders the page. `facts` say what was scored, as in `metrics.json`."""

    def drawn(cases: Sequence[RankedCase]) -> list[tuple[RankedCase, tuple[str, bool]]]:
        pictures = map_in_background(
            lambda case: _picture(case, labels, request), cases, machine.cores()
        )
        return list(zip(cases, pictures, strict=True))

    is_paired = len(request.predictions) == 2
    legend = zip(("truth", *request.titles), map(colour, _COLOURS[1:]), strict=False)
    context = {
        **facts,
        "summaries": evaluation.folders,
        "groups": evaluation.groups,
        "titles": AVERAGED,
        "findings": findings,
        "most_findings": _MOST_FINDINGS,
        "verdict": verdict(evaluation) if is_paired else None,
        "galleries": {title: drawn(cases) for title, cases in _galleries(evaluation).items()},
        "legend": list(legend),
        "number": score_text,
    }
    return html_text("train.evaluate", "report.html.jinja", context)


def score_text(value: float | None, metric: str = "dice") -> str:
    """Formats a score, or a dash for none."""
    if value is None:
        return "–"
    return f"{value:.2f}" if metric.endswith("_mm") else f"{value:.3f}"


def _galleries(evaluation: Evaluation) -> dict[str, list[RankedCase]]:
    if len(evaluation.folders) == 1:
        ranked = worst_first(evaluation.scored, evaluation.structures)
        return {"Cases, the worst first": ranked[:_MOST_PICTURES]}
    first, second, _ = (summary.predictions for summary in evaluation.folders)
    gains = [case for case in reversed(evaluation.changes) if case.change > 0]
    losses = [case for case in evaluation.changes if case.change < 0]
    return {
        f"Where {first} gains most": gains[:_MOST_CHANGES],
        f"Where {first} loses most to {second}": losses[:_MOST_CHANGES],
    }


def _picture(ranked: RankedCase, labels: Labels, request: Request) -> tuple[str, bool]:
    """Draws a case's structure. Returns a JPEG in base 64, and whether the scan is in it."""
    pair = ranked.scored.pair
    opened = pair.truth()
    grid = opened.reference[0].grid.in_ras_order()
    with machine.gate().reserve(BYTES_PER_VOXEL * math.prod(grid.shape)):
        truth, _ = opened.load(request.align)
        outlines = [_inside(truth, ranked.structure)]
        for side, parts in enumerate(pair.predictions):
            if ranked.scored.sides[side].absent:
                outlines.append(np.zeros_like(outlines[0]))
                continue
            predicted, _ = load_prediction(
                parts, pair.case, opened.reference, request.mappings[side], request.align
            )
            forget_ignored(predicted, truth, labels)
            outlines.append(_inside(predicted, ranked.structure))
        image = _scan_on(grid, opened.image) if opened.image else None
        jpeg = _drawn(outlines, image, grid)
    return base64.b64encode(jpeg).decode(), image is not None


def _drawn(outlines: Sequence[np.ndarray], image: np.ndarray | None, grid: Grid) -> bytes:
    """Draws the truth's outline, which is the first, and the predictions' on three slices."""
    box = box_around(outlines, grid)
    outlines = [inside[box] for inside in outlines]
    truth, *others = (inside * np.uint8(n) for n, inside in enumerate(outlines, 1))
    shown = np.zeros_like(truth) if image is None else _windowed(image[box], np.any(outlines, 0))
    # Two predictions are shown where they differ from each other.
    point = point_of_error(*outlines[-2:])
    return jpeg_of(
        three_views(shown, truth, _COLOURS, grid.cropped(box), _PIXELS, point, others[::-1])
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
