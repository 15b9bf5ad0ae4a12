"""Dice for each case and structure, and the means of every `metrics.json`.

A structure that is missed or invented scores 0. One that is absent from both masks has no score
and is left out, so a miss never improves a mean.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from prep.core.findings import counted
from prep.dataset.record import Record
from prep.voxels.preprocess import row_major
from train.config.targets import UNLABELLED, Targets
from train.score.intervals import Estimate, cohort_means, estimates

_VOXELS_AT_ONCE = 1 << 22


class ScoredStructure(NamedTuple):
    """A label, whose key is its value, or a region, whose key is its name."""

    key: int | str
    name: str
    values: tuple[int, ...]

    @property
    def is_region(self) -> bool:
        return isinstance(self.key, str)


class CaseScores(msgspec.Struct, frozen=True):
    """One case's Dice: `dice` is keyed by label value, and `region_dice` by region name."""

    case: str
    dice: dict[int, float | None]
    region_dice: dict[str, float | None] = {}
    # Cases that share it are one patient's. In a summary it is the id of the first of them.
    patient: str = ""

    @property
    def mean_dice(self) -> float | None:
        """Averages the regions' Dice or, with no regions, the labels'."""
        return mean_of_known((self.region_dice or self.dice).values())


class Mean(msgspec.Struct, frozen=True):
    """One structure's mean Dice over the `count` cases that had a score.

    `means` has each metric's interval and spread.
    """

    name: str
    mean_dice: float | None
    count: int
    means: dict[str, Estimate] = {}

    @property
    def dice(self) -> Estimate:
        return self.means.get("dice", Estimate(self.mean_dice, self.count))


class Summary(msgspec.Struct, frozen=True):
    """What every `metrics.json` holds.

    `mean_dice` is the mean of the regions' means or, with no regions, of the labels'.
    """

    mean_dice: float | None
    labels: Mapping[int, Mean]
    regions: Mapping[str, Mean]
    cases: tuple[CaseScores, ...]

    @property
    def structures(self) -> list[Mean]:
        """Lists the structures that count in `mean_dice`."""
        return list((self.regions or self.labels).values())

    @property
    def patient_count(self) -> int:
        return len({case.patient or case.case for case in self.cases})

    def dice_table(self) -> np.ndarray:
        """Returns the Dice of cases × `structures`, with NaN for no score."""
        rows = [list((case.region_dice or case.dice).values()) for case in self.cases]
        return np.array(rows, float).reshape(len(self.cases), len(self.structures))


class Scores(Summary, frozen=True):
    """The scores of a run's held-out cases.

    `held_out` counts the fold's cases, of which `cases` were scored. It leaves out those in
    `trained_on`, whose patients the model has seen.
    """

    held_out: int
    warnings: tuple[str, ...] = ()
    trained_on: tuple[str, ...] = ()
    # The mean of the structures. Earlier releases did not store it.
    overall: Mean | None = None


def dice_score(shared: float, sizes: float) -> float | None:
    """Returns the Dice of two masks that have `sizes` voxels together, and `shared` in common."""
    return float(2 * shared / sizes) if sizes else None


def mean_of_known(scores: Iterable[float | None]) -> float | None:
    """Averages the scores that are not None."""
    known = [score for score in scores if score is not None]
    return float(np.mean(known)) if known else None


def dice_text(dice: float | None) -> str:
    """Formats a Dice for a message."""
    return "undefined" if dice is None else f"{dice:.4f}"


def interval_text(estimate: Estimate, spec: str = ".3f") -> str:
    """Formats the limits of a 95% interval, or returns an empty text if there are none."""
    return "" if estimate.low is None else f"{estimate.low:{spec}} to {estimate.high:{spec}}"


def uncertainty(scores: Scores) -> str:
    """Says in a sentence how far the mean Dice may be from that of all such patients."""
    if scores.overall is None or scores.mean_dice is None:
        return "It has no interval."
    if limits := interval_text(scores.overall.dice):
        return f"Its 95% interval is {limits}, from {counted(scores.patient_count, 'patient')}."
    return (
        "It rests on one patient, so it has no interval, and others may score far better or "
        "worse: cross-validate scores every patient."
    )


def first_cases(ids: Sequence[str], patients: Sequence[str]) -> list[str]:
    """Names each case's patient by the first of their cases' ids, which identifies nobody anew."""
    first = dict(sorted(zip(patients, ids, strict=True), reverse=True))
    return [first[patient] if patient else id for id, patient in zip(ids, patients, strict=True)]


def scored_structures(
    names: Mapping[int, str], regions: Mapping[str, Sequence[int]]
) -> list[ScoredStructure]:
    """Lists the foreground labels in `names`, and then the regions."""
    return [
        *(ScoredStructure(value, name, (value,)) for value, name in names.items()),
        *(ScoredStructure(name, name, tuple(values)) for name, values in regions.items()),
    ]


def learned_structures(targets: Targets) -> list[ScoredStructure]:
    """Lists the labels and regions that a model learns."""
    names = {label.value: label.name for label in targets.labels[1:]}
    return scored_structures(names, targets.regions)


def by_kind(
    structures: Sequence[ScoredStructure], items: Sequence[Any]
) -> tuple[dict[int, Any], dict[str, Any]]:
    """Sorts one item for each structure into the labels' by value, and the regions' by name."""
    keyed = [(structure.key, item) for structure, item in zip(structures, items, strict=True)]
    return (
        {key: item for key, item in keyed if isinstance(key, int)},
        {key: item for key, item in keyed if isinstance(key, str)},
    )


def confusion_matrix(truth: np.ndarray, predicted: np.ndarray, classes: int) -> np.ndarray:
    """Counts voxels by true and predicted class, leaving out those whose truth is unlabelled."""
    counts = np.zeros((UNLABELLED + 1) * classes, np.int64)
    truth, predicted = truth.ravel(), predicted.ravel()
    for start in range(0, truth.size, _VOXELS_AT_ONCE):
        part = slice(start, start + _VOXELS_AT_ONCE)
        cells = truth[part].astype(np.int32) * classes + predicted[part]
        counts += np.bincount(cells, minlength=counts.size)
    return counts.reshape(-1, classes)[:classes]


def dice_of(confusion: np.ndarray, classes: Sequence[int]) -> float | None:
    """Returns the Dice of the union of `classes`."""
    chosen = list(classes)
    sizes = confusion[chosen].sum() + confusion[:, chosen].sum()
    return dice_score(confusion[np.ix_(chosen, chosen)].sum(), sizes)


def score_case(
    case: str,
    confusion: np.ndarray,
    targets: Targets,
    unknown: Sequence[int] = (),
    patient: str = "",
) -> CaseScores:
    """Scores each structure but those with an `unknown` class, which nobody annotated here."""
    structures, values = learned_structures(targets), targets.values
    classes = [list(map(values.index, structure.values)) for structure in structures]
    dice = [None if set(part) & set(unknown) else dice_of(confusion, part) for part in classes]
    return CaseScores(case, *by_kind(structures, dice), patient)


def truth_of(record: Record, targets: Targets) -> np.ndarray:
    """Returns a record's classes to learn, or UNLABELLED, on its source grid."""
    return targets.class_table[record.source_label()]


def score_record(record: Record, predicted: np.ndarray, targets: Targets) -> CaseScores:
    """Scores classes that were predicted on a record's source grid."""
    truth = truth_of(record, targets)
    confusion = confusion_matrix(truth, row_major(predicted), len(targets.labels))
    unknown = targets.unknown_in(record.unlabelled_classes)
    return score_case(record.case_id, confusion, targets, unknown, record.patient)


def averaged_structures(structures: Sequence[ScoredStructure]) -> slice:
    """Selects what makes the overall mean: the regions, which come last, or else the labels."""
    labels = sum(not structure.is_region for structure in structures)
    return slice(labels, None) if labels < len(structures) else slice(labels)


def row_names(structures: Sequence[ScoredStructure]) -> list[str]:
    """Names the structures, and then their overall mean."""
    kind = "regions" if any(structure.is_region for structure in structures) else "labels"
    return [*(structure.name for structure in structures), f"mean of {kind}"]


def summarise(cases: Sequence[CaseScores], targets: Targets, held_out: int) -> Scores:
    """Averages the Dice of those of a fold's `held_out` cases that were scored."""
    structures = learned_structures(targets)
    keyed: list[dict[int | str, float | None]] = [case.dice | case.region_dice for case in cases]
    rows = [[dice[structure.key] for structure in structures] for dice in keyed]
    dice = np.array(rows, float).reshape(len(cases), len(structures), 1)
    patients = first_cases([case.case for case in cases], [case.patient for case in cases])
    estimated = estimates(cohort_means(dice, patients, averaged_structures(structures)))
    *means, overall = (
        Mean(name, estimate.mean, estimate.count, {"dice": estimate})
        for name, (estimate,) in zip(row_names(structures), estimated, strict=True)
    )
    named = (replace(case, patient=name) for case, name in zip(cases, patients, strict=True))
    in_order = tuple(sorted(named, key=lambda case: case.case))
    return Scores(
        overall.mean_dice, *by_kind(structures, means), in_order, held_out, overall=overall
    )


def pooled(folds: Sequence[Scores], targets: Targets) -> Scores:
    """Averages several folds' cases together, and keeps the warnings that all folds give."""
    cases = [case for fold in folds for case in fold.cases]
    scores = summarise(cases, targets, sum(fold.held_out for fold in folds))
    trained_on = sorted(case for fold in folds for case in fold.trained_on)
    warnings = [text for text in folds[0].warnings if all(text in fold.warnings for fold in folds)]
    return replace(scores, trained_on=tuple(trained_on), warnings=tuple(warnings))
