"""The content of evaluation's `metrics.json`, which extends that of validation."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from train.evaluate.cases import Scored
from train.evaluate.means import Estimate, Resampled
from train.score.measures import AVERAGED, Measures, Structure


class Lesions(msgspec.Struct, frozen=True):
    found: int
    missed: int
    invented: int


class Means(msgspec.Struct, frozen=True):
    name: str
    mean_dice: float | None
    count: int
    means: dict[str, Estimate]
    lesions: Lesions


class CaseMeasures(msgspec.Struct, frozen=True):
    """`predicted` is false if the prediction is missing or unusable."""

    case: str
    predicted: bool
    dice: dict[int, float | None]
    region_dice: dict[str, float | None]
    labels: dict[int, Measures | None]
    regions: dict[str, Measures | None]


class FolderScores(msgspec.Struct, frozen=True):
    """Of one folder, or the first minus the second.

    `overall` is the mean of the regions' means or, with no regions, of the labels'.
    """

    predictions: str
    mean_dice: float | None
    overall: Means
    labels: dict[int, Means]
    regions: dict[str, Means]
    cases: tuple[CaseMeasures, ...]

    @property
    def rows(self) -> list[Means]:
        """A region that is just one label, under that label's name, is listed once."""
        labels = [one for one in self.labels.values() if one not in self.regions.values()]
        return [*labels, *self.regions.values(), self.overall]


def summarise(
    scored: Sequence[Scored], structures: Sequence[Structure], folders: Sequence[str]
) -> list[FolderScores]:
    """One for each folder and, with two, a third for their difference."""
    patients = [one.patient for one in scored]
    labels = sum(isinstance(structure.key, int) for structure in structures)
    averaged = slice(labels, None) if labels < len(structures) else slice(labels)
    summaries, parts = [], []
    for side, folder in enumerate(folders):
        table = [[one.sides[side].of(structure) for structure in structures] for one in scored]
        resampled = Resampled(_numbers(table, list(AVERAGED)), patients, averaged)
        lesions = np.nansum(_numbers(table, [f"lesions_{n}" for n in Lesions.__struct_fields__]), 0)
        lesions = np.vstack([lesions, lesions[averaged].sum(axis=0)]).astype(int)
        cases = tuple(
            CaseMeasures(
                one.pair.case.id,
                one.sides[side].absent is None,
                *_by_kind(structures, [found and found.dice for found in row]),
                *_by_kind(structures, row),
            )
            for one, row in zip(scored, table, strict=True)
        )
        summaries.append(_summary(folder, structures, resampled, None, lesions, cases))
        parts.append((resampled, lesions))
    if len(parts) == 2:
        (first, ours), (second, theirs) = parts
        title = " minus ".join(folders)
        summaries.append(_summary(title, structures, first, second, ours - theirs, ()))
    return summaries


def _numbers(table: list[list[Measures | None]], fields: list[str]) -> np.ndarray:
    rows = [[getattr(one, name, None) for one in row for name in fields] for row in table]
    return np.array(rows, float).reshape(len(table), len(table[0]), len(fields))


def _by_kind(
    structures: Sequence[Structure], values: Sequence[Any]
) -> tuple[dict[int, Any], dict[str, Any]]:
    pairs = [(one.key, value) for one, value in zip(structures, values, strict=True)]
    return (
        {key: value for key, value in pairs if isinstance(key, int)},
        {key: value for key, value in pairs if isinstance(key, str)},
    )


def _summary(
    title: str,
    structures: Sequence[Structure],
    resampled: Resampled,
    minus: Resampled | None,
    lesions: np.ndarray,
    cases: tuple[CaseMeasures, ...],
) -> FolderScores:
    rows, kind = [], "regions" if any(isinstance(one.key, str) for one in structures) else "labels"
    for row, name in enumerate([*(structure.name for structure in structures), f"mean of {kind}"]):
        means = {key: resampled.estimate(row, n, minus) for n, key in enumerate(AVERAGED)}
        dice = means["dice"]
        rows.append(Means(name, dice.mean, dice.count, means, Lesions(*lesions[row].tolist())))
    overall = rows.pop()
    return FolderScores(title, overall.mean_dice, overall, *_by_kind(structures, rows), cases)
