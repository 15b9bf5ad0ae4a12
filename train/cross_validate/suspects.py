"""The cases whose held-out prediction disagrees most with their mask, as a table and a page."""

import base64
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from prep.pictures import colour
from prep.records.record import Record
from prep.report.text import csv_text, html_text
from train.config.targets import Targets
from train.cross_validate.mistakes import Comparison, Repair
from train.predict.picture import picture_of
from train.score.dice import Scores, truth_of

SUSPECTS_TABLE, SUSPECTS_PAGE = "suspect-masks.csv", "suspect-masks.html"
_EXAMINED, _PICTURED = 100, 30
# In deviations of a structure's Dice over the cohort.
_UNUSUAL, _LEAST_DEVIATION = 3.0, 0.01


@dataclass(frozen=True)
class Agreement:
    """How far a case's Dice is below the typical one, in deviations: for its worst structure, its
    best, and their mean. `typical` is the mean Dice that its structures usually get.
    """

    case: str
    dice: float
    typical: float
    worst: float
    best: float
    mean: float
    structure: str

    @property
    def shortfall(self) -> float:
        return (self.worst + self.mean) / 2


@dataclass(frozen=True)
class Suspect:
    agreement: Agreement
    score: float
    kind: str = ""
    detail: str = ""
    repaired: float | None = None
    jpeg_base64: str = ""


def agreements(scores: Scores) -> list[Agreement]:
    """The worst first. A case with nothing in either mask has none."""
    names = [one.name for one in scores.structures]
    dice = np.array([list((one.region_dice or one.dice).values()) for one in scores.cases], float)
    dice = dice.reshape(len(scores.cases), len(names))
    typical, deviation = np.zeros((2, len(names)))
    for column, values in enumerate(dice.T):
        if len(known := values[~np.isnan(values)]):
            # Dice has a long tail towards 0, so only that side says how much is usual.
            low, typical[column] = np.quantile(known, (0.16, 0.5))
            deviation[column] = max(typical[column] - low, _LEAST_DEVIATION)
    found = []
    for case, own in zip(scores.cases, dice, strict=True):
        if len(known := np.flatnonzero(~np.isnan(own))):
            below = (typical[known] - own[known]) / deviation[known]
            figures = (
                own[known].mean(),
                typical[known].mean(),
                below.max(),
                below.min(),
                below.mean(),
            )
            mean, usual, worst, best, middle = map(float, figures)
            found.append(
                Agreement(case.case, mean, usual, worst, best, middle, names[known[below.argmax()]])
            )
    return sorted(found, key=lambda one: (-one.shortfall, one.case))


def to_examine(ranked: Sequence[Agreement]) -> set[str]:
    return {one.case for one in ranked[: max(_EXAMINED, len(ranked) // 20)]}


def suspects(
    ranked: Sequence[Agreement], held_out: Iterable[tuple[Record, np.ndarray]], targets: Targets
) -> list[Suspect]:
    """`held_out` has the cases `to_examine`, each with its predicted classes."""
    found = {one.case: Suspect(one, one.shortfall) for one in ranked}
    for record, predicted in held_out:
        found[record.case_id] = _examined(
            found[record.case_id].agreement, record, predicted, targets
        )
    return sorted(found.values(), key=lambda one: (-one.score, one.agreement.case))


def _examined(
    agreement: Agreement, record: Record, predicted: np.ndarray, targets: Targets
) -> Suspect:
    truth, names = truth_of(record, targets), [label.name for label in targets.labels]
    comparison = Comparison(
        truth, predicted, len(names), targets.unknown_in(record.unlabelled_classes)
    )
    best = max(comparison.repairs(record.source_grid.spacing_mm, names), default=Repair(0, "", ""))
    point = comparison.worst_point()
    jpeg = picture_of(
        record.image, record.source_grid, record.crop, (truth, predicted), targets.values, point
    )
    picture = base64.b64encode(jpeg).decode()
    gain, lacking = best.dice - comparison.dice(), agreement.typical - agreement.dice
    # The share of the lost Dice that the repair brings back. A model's own errors seldom have one.
    explained = float(np.clip(gain / lacking, 0, 1)) if lacking > 0 else 0.0
    score = agreement.shortfall * (1 + explained)
    if agreement.worst < _UNUSUAL:
        return Suspect(agreement, score, jpeg_base64=picture)
    if explained > 0.75:
        return Suspect(agreement, score, best.kind, best.detail, agreement.dice + gain, picture)
    if agreement.best > _UNUSUAL and agreement.mean > 2 * _UNUSUAL and len(np.unique(truth)) > 1:
        detail = "no structure fits, wherever the mask is moved; or the scan is unlike the others"
        return Suspect(agreement, score, "wrong scan", detail, None, picture)
    detail = f"{agreement.structure} is drawn otherwise than in most cases, or is hard to see"
    return Suspect(agreement, score, "unclear", detail, None, picture)


def table_of(found: Sequence[Suspect]) -> bytes:
    def rounded(value: float | None) -> float | None:
        return None if value is None else round(value, 4)

    rows = [
        (
            one.agreement.case,
            one.kind,
            one.detail,
            *map(rounded, (one.agreement.dice, one.agreement.typical, one.repaired, one.score)),
        )
        for one in found
    ]
    return csv_text(
        [
            ("case", "likely_kind", "detail", "dice", "typical_dice", "dice_if_repaired", "score"),
            *rows,
        ]
    )


def page_of(found: Sequence[Suspect], targets: Targets) -> bytes:
    context = {
        "shown": found[:_PICTURED],
        "cases": len(found),
        "unusual": sum(bool(one.kind) for one in found),
        "legend": [(label.name, colour(label.value)) for label in targets.labels[1:]],
        "table": SUSPECTS_TABLE,
    }
    return html_text("train.cross_validate", "suspects.html.jinja", context)
