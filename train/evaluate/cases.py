"""Scores each case's predictions, and checks that they use the truth's label values."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np

from prep.core import machine
from prep.core.findings import BadCase, Finding, first_few
from prep.core.grid import Grid
from prep.core.logs import progress_bar
from prep.core.threads import map_in_background
from prep.masks.annotation import Mask
from prep.sources.case import Case, Labels
from train.evaluate.masks import load_prediction
from train.evaluate.matching import foreground
from train.evaluate.pairs import Pair, Pairs, Request
from train.score.dice import ScoredStructure, scored_structures
from train.score.measures import MaskGeometry, Measures, measure, worst_measures

# A mask as float64, both masks as classes, and the copies in which borders are sought.
BYTES_PER_VOXEL = 14
_UNDECLARED = "Declare them with --labels, or map a prediction's with --predicted-structures."
_MISSING = "Predict it. If it was never meant to be, pass --only-predicted."


class PredictionScores(NamedTuple):
    """One prediction's scores, by the key of each structure that either mask holds."""

    measures: dict[int | str, Measures]
    # If the prediction is missing or unusable: the scores of all other structures.
    absent: Measures | None
    # The values that the truth is not annotated for.
    unlabelled: tuple[int, ...]
    # The values that the prediction holds.
    values: tuple[int, ...]

    def of(self, structure: ScoredStructure) -> Measures | None:
        if set(structure.values) & set(self.unlabelled):
            return None
        return self.measures.get(structure.key, self.absent)


class Scored(NamedTuple):
    """A case's results. `sides` has an entry for each folder, or none if the truth is unusable."""

    pair: Pair
    sides: list[PredictionScores]
    findings: list[Finding]
    # The values that the truth holds.
    values: tuple[int, ...] = ()

    @property
    def patient(self) -> str:
        """Names the patient. A case with none is its own, whatever other patients are called."""
        case = self.pair.case
        return f"patient {case.patient}" if case.patient else f"case {case.id}"


def score_pairs(request: Request, pairs: Pairs) -> tuple[Request, list[Scored], list[Finding]]:
    """Scores all cases, and returns them with the request as it was followed, and warnings.

    Two binary sides are scored again as one label. All cases decide that together, as a single one
    may hold one label of several, and the wrong one.
    """
    scored = _score_all(request, pairs)
    request, warnings = _with_binary_matched(request, scored, pairs.labels)
    if warnings:
        scored = _score_all(request, pairs)
    return request, scored, warnings + _unmatched_values(request, scored, pairs.labels)


def score_pair(pair: Pair, labels: Labels, request: Request) -> Scored:
    """Scores one case's prediction in each folder."""
    case = pair.case
    # A case needs no image here.
    is_unsettled = case.structures is not None and case.fault and case.fault.code != "missing-file"
    if case.fault and (is_unsettled or not case.annotations):
        return Scored(pair, [], [case.fault])
    try:
        return _score_pair(pair, labels, request)
    except BadCase as error:
        return Scored(pair, [], [_with_outcome(error, "the case is left out")])


def structures_of(labels: Labels, values: Iterable[int]) -> list[ScoredStructure]:
    """Lists the declared labels, or else those of `values`, and then the regions."""
    names = labels.names or {value: f"label {value}" for value in sorted(set(values))}
    return scored_structures(foreground(Labels(names, ignore=labels.ignore)), labels.regions)


def forget_ignored(predicted: Mask, truth: Mask, labels: Labels) -> None:
    """Makes the prediction background wherever the truth has the ignore label."""
    if labels.ignore in truth.values:
        predicted.classes[truth.classes == truth.values.index(labels.ignore)] = 0


def _score_all(request: Request, pairs: Pairs) -> list[Scored]:
    scored = []
    with progress_bar("Scoring", len(pairs.pairs)) as bar:
        score = partial(score_pair, labels=pairs.labels, request=request)
        for case in map_in_background(score, pairs.pairs, machine.cores()):
            scored.append(case)
            bar.update()
    return scored


def _score_pair(pair: Pair, labels: Labels, request: Request) -> Scored:
    opened = pair.truth()
    grid = opened.reference[0].grid.in_ras_order()
    sides = []
    with machine.gate().reserve(BYTES_PER_VOXEL * math.prod(grid.shape)):
        truth, findings = opened.load(request.align)
        findings += _undeclared(truth, labels, opened.path)
        geometry = MaskGeometry(truth)
        for side, path in enumerate(pair.paths):
            absent = None
            try:
                if path is None:
                    folder = request.predictions[side]
                    raise BadCase("no-prediction", "the prediction is missing", _MISSING, folder)
                predicted, warnings = load_prediction(
                    pair.predictions[side],
                    pair.case,
                    opened.reference,
                    request.mappings[side],
                    request.align,
                )
                findings += [*set(warnings), *_undeclared(predicted, labels, path)]
            except BadCase as error:
                findings.append(_with_outcome(error, "it gets the worst scores"))
                predicted = Mask(np.zeros_like(truth.classes), (0,))
                # Even where the truth is empty: the lost mask may have invented something.
                absent = worst_measures(grid)
            forget_ignored(predicted, truth, labels)
            structures = structures_of(labels, (*truth.values, *predicted.values))
            measures = _measures(geometry, MaskGeometry(predicted), structures, grid, request)
            unlabelled = _unlabelled(pair.case, truth, (*labels.names, *predicted.values))
            sides.append(PredictionScores(measures, absent, unlabelled, predicted.values))
    return Scored(pair, sides, findings, truth.values)


def _measures(
    truth: MaskGeometry,
    predicted: MaskGeometry,
    structures: Sequence[ScoredStructure],
    grid: Grid,
    request: Request,
) -> dict[int | str, Measures]:
    return {
        structure.key: measures
        for structure in structures
        if (measures := measure(truth, predicted, structure.values, grid, request.tolerance_mm))
    }


def _unlabelled(case: Case, truth: Mask, known: tuple[int, ...]) -> tuple[int, ...]:
    """Lists those of the `known` values that the truth is not annotated for."""
    if case.choice and truth.is_partial:
        return case.choice.unlabelled_in(truth.values, known)
    return truth.unlabelled


def _with_outcome(error: BadCase, outcome: str) -> Finding:
    return msgspec.structs.replace(error.finding, cause=f"{error.finding.cause}, so {outcome}")


def _undeclared(mask: Mask, labels: Labels, path: str) -> list[Finding]:
    extra = sorted(set(mask.values) - {*labels.names, labels.ignore}) if labels.names else []
    cause = f"the mask holds undeclared values, which count as background: {first_few(extra)}"
    return [Finding("mask-values", cause, _UNDECLARED, path)] if extra else []


def _with_binary_matched(
    request: Request, scored: Sequence[Scored], labels: Labels
) -> tuple[Request, list[Finding]]:
    """Has the predictions' value read as the truth's, where both sides have one label."""
    mappings = list(request.mappings)
    warnings = []
    for side, folder in enumerate(request.predictions):
        in_truth, predicted = _values(scored, side, labels)
        true = set(foreground(labels)) or in_truth
        is_binary = len(predicted) == 1 or predicted == {1, 255}
        if len(true) == 1 and is_binary and predicted != true and mappings[side].may_be_binary:
            (value,) = true
            mappings[side] = replace(mappings[side], renumbered=dict.fromkeys(predicted, value))
            cause = (
                f"both sides are binary, so the predictions' {first_few(predicted - true)} is "
                f"scored as the truth's {value}"
            )
            remedy = "If they are different structures, declare both with --labels."
            warnings.append(Finding("mask-values", cause, remedy, folder))
    return replace(request, mappings=tuple(mappings)), warnings


def _unmatched_values(request: Request, scored: Sequence[Scored], labels: Labels) -> list[Finding]:
    """Warns of each folder that seems to hold another value in place of one of the truth's."""
    warnings = []
    for side, folder in enumerate(request.predictions):
        true, predicted = _values(scored, side, labels)
        never, only = sorted(true - predicted), sorted(predicted - true)
        if never and only:
            cause = (
                f"the predictions hold {first_few(only)}, which no true mask does, and never the "
                f"truth's {first_few(never)}"
            )
            spec = ",".join(f"{value}={other}" for value, other in zip(never, only, strict=False))
            remedy = f"If only the numbers differ, map them as in --predicted-structures {spec}."
            warnings.append(Finding("mask-values", cause, remedy, folder))
    return warnings


def _values(scored: Sequence[Scored], side: int, labels: Labels) -> tuple[set[int], set[int]]:
    """Returns the values in any true mask, and those in any of one folder's predictions."""
    true = {value for case in scored for value in case.values}
    predicted = {value for case in scored if case.sides for value in case.sides[side].values}
    return true - {0, labels.ignore}, predicted - {0}
