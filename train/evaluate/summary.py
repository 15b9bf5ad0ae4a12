"""Summarises every measure for each folder of predictions, their difference, and each group."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import msgspec
import numpy as np

from train.evaluate.cases import Scored
from train.evaluate.groups import column_of, groups_of
from train.evaluate.pairs import Request
from train.evaluate.ranking import RankedCase, by_change
from train.score.dice import (
    CaseScores,
    Mean,
    ScoredStructure,
    Summary,
    averaged_structures,
    by_kind,
    first_cases,
    row_names,
)
from train.score.intervals import CohortMeans, cohort_means, estimates
from train.score.measures import AVERAGED, CEILINGS, Measures


class Lesions(msgspec.Struct, frozen=True):
    """Counts of connected components, summed over the cases."""

    found: int
    missed: int
    invented: int


class MeanMeasures(Mean, frozen=True, kw_only=True):
    """One structure's means of all measures."""

    lesions: Lesions


class CaseMeasures(CaseScores, frozen=True, kw_only=True):
    """All measures of one case. `predicted` is false if the prediction is missing or unusable."""

    predicted: bool
    labels: dict[int, Measures | None]
    regions: dict[str, Measures | None]


class FolderScores(Summary, frozen=True):
    """The scores of one folder of predictions, or the first folder's minus the second's."""

    labels: Mapping[int, MeanMeasures]
    regions: Mapping[str, MeanMeasures]
    cases: tuple[CaseMeasures, ...]
    predictions: str
    overall: MeanMeasures

    @property
    def rows(self) -> list[MeanMeasures]:
        """Lists all means. A region that is just one label, under its name, comes once."""
        labels = [label for label in self.labels.values() if label not in self.regions.values()]
        return [*labels, *self.regions.values(), self.overall]

    def lacking(self, whole: "FolderScores") -> list[str]:
        """Names the structures in the mean of the `whole` cohort that no case of this group has."""
        both = zip(self.structures, whole.structures, strict=True)
        return [mean.name for mean, in_whole in both if in_whole.count and not mean.count]


@dataclass(frozen=True)
class Evaluation:
    """The cases that were scored, and their means.

    `folders` has a summary of each folder and, with two, a third of their difference. `groups` has
    the same by column and value, with ranges in order, and else the lowest mean Dice or difference
    first. With two folders, `changes` has the cases, from the first's largest loss on.
    """

    scored: Sequence[Scored]
    structures: Sequence[ScoredStructure]
    folders: list[FolderScores]
    groups: dict[str, dict[str, list[FolderScores]]]
    changes: list[RankedCase]


def evaluation_of(
    scored: Sequence[Scored], structures: Sequence[ScoredStructure], request: Request
) -> Evaluation:
    """Averages the scores over all cases, and over each group that `request.by` makes."""
    folders = request.titles
    whole = [_cohort_means(scored, structures, side, None) for side in range(len(folders))]

    def of_groups(by: str) -> dict[str, list[FolderScores]]:
        summaries, order = {}, {}
        for value, members, rank in groups_of([case.pair.case for case in scored], by):
            cases = [scored[place] for place in members]
            means = [_cohort_means(cases, structures, *side) for side in enumerate(whole)]
            summaries[value] = _summaries(cases, structures, folders, means)
            order[value] = rank, summaries[value][-1].mean_dice or 0, value
        return {value: summaries[value] for value in sorted(order, key=order.__getitem__)}

    groups: dict[str, dict[str, list[FolderScores]]] = {}
    for by in request.by if scored else ():
        groups[by if column_of(by) in groups else column_of(by)] = of_groups(by)
    summaries = _summaries(scored, structures, folders, whole)
    changes = by_change(scored, structures) if len(folders) == 2 else []
    return Evaluation(scored, structures, summaries, groups, changes)


def _cohort_means(
    scored: Sequence[Scored],
    structures: Sequence[ScoredStructure],
    side: int,
    whole: CohortMeans | None,
) -> CohortMeans:
    table = _table(scored, structures, side, list(AVERAGED))
    patients = [case.patient for case in scored]
    return cohort_means(table, patients, averaged_structures(structures), whole)


def _table(
    scored: Sequence[Scored], structures: Sequence[ScoredStructure], side: int, fields: list[str]
) -> np.ndarray:
    """Returns one folder's measures as cases × structures × fields, with NaN for no score."""
    cells = (case.sides[side].of(structure) for case in scored for structure in structures)
    rows = [[getattr(cell, name, None) for name in fields] for cell in cells]
    return np.array(rows, float).reshape(len(scored), len(structures), len(fields))


def _summaries(
    scored: Sequence[Scored],
    structures: Sequence[ScoredStructure],
    folders: Sequence[str],
    means: Sequence[CohortMeans],
) -> list[FolderScores]:
    summaries = []
    lesions = [_lesions(scored, structures, side) for side in range(len(folders))]
    patients = first_cases([case.pair.case.id for case in scored], [c.patient for c in scored])
    for side, folder in enumerate(folders):
        cases = tuple(
            _case_measures(case, patient, structures, side)
            for case, patient in zip(scored, patients, strict=True)
        )
        summaries.append(_summary(folder, structures, means[side], None, lesions[side], cases))
    if len(folders) == 2:
        title = " minus ".join(folders)
        summaries.append(_summary(title, structures, means[0], means[1], np.subtract(*lesions), ()))
    return summaries


def _lesions(
    scored: Sequence[Scored], structures: Sequence[ScoredStructure], side: int
) -> np.ndarray:
    """Counts the lesions of each structure, and in a last row those of the averaged ones."""
    fields = [f"lesions_{name}" for name in Lesions.__struct_fields__]
    counts = np.nansum(_table(scored, structures, side, fields), axis=0)
    return np.vstack([counts, counts[averaged_structures(structures)].sum(axis=0)]).astype(int)


def _case_measures(
    case: Scored, patient: str, structures: Sequence[ScoredStructure], side: int
) -> CaseMeasures:
    row = [case.sides[side].of(structure) for structure in structures]
    dice = by_kind(structures, [measures.dice if measures else None for measures in row])
    labels, regions = by_kind(structures, row)
    is_predicted = case.sides[side].absent is None
    return CaseMeasures(
        case.pair.case.id, *dice, patient, predicted=is_predicted, labels=labels, regions=regions
    )


def _summary(
    title: str,
    structures: Sequence[ScoredStructure],
    cohort: CohortMeans,
    minus: CohortMeans | None,
    lesions: np.ndarray,
    cases: tuple[CaseMeasures, ...],
) -> FolderScores:
    rows = []
    estimated = estimates(cohort, minus, CEILINGS)
    for name, row, counts in zip(row_names(structures), estimated, lesions.tolist(), strict=True):
        means = dict(zip(AVERAGED, row, strict=True))
        dice = means["dice"]
        rows.append(MeanMeasures(name, dice.mean, dice.count, means, lesions=Lesions(*counts)))
    overall = rows.pop()
    return FolderScores(overall.mean_dice, *by_kind(structures, rows), cases, title, overall)
