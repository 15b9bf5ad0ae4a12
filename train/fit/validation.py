"""Predicts a fold's whole scans from their records, and scores them on their original grids."""

import itertools
import logging
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from prep.core.findings import BadCase, JobError
from prep.core.grid import Box, Shape
from prep.core.logs import progress_bar
from prep.core.pictures import point_of_error
from prep.core.storage import Storage, read_json
from prep.core.threads import map_in_background, prefetch
from prep.dataset.record import Record
from prep.voxels.preprocess import row_major
from train.backend.interface import Backend
from train.config.run_folder import METRICS_FILE, RunConfig, Validated
from train.config.targets import UNLABELLED
from train.data.source import CaseSource
from train.fit.report import near_zero
from train.fit.stress_test import ShiftedResult, dice_by_class, shift_scores, stress_test
from train.fit.timing import seconds_of, shifted_copies, stress_test_deadline, validation_deadline
from train.predict.clean_up import rules_of
from train.predict.ensemble import Ensemble
from train.predict.expected_dice import Example, calibrate
from train.predict.inputs import record_input
from train.predict.picture import picture_of
from train.predict.predictor import Predictor, usual_view
from train.predict.runtime import predictor_on
from train.predict.segmentation import NIFTI, Segmentation
from train.predict.segmenter import Segmenter
from train.predict.task import NetworkGroup
from train.predict.windows import window_count
from train.score.dice import CaseScores, Scores, confusion_matrix, score_case, summarise, truth_of

logger = logging.getLogger(__name__)

# Reading a record, blending, resampling and counting, for each voxel of each channel and class.
_SECONDS_PER_VALUE = 2e-8
# A case's picture and scores, whatever its size.
_SECONDS_PER_CASE = 0.02
# The coarse view may rule out this share of a case's structures without having missed them.
_SLIVER = 0.01
# So many cases are predicted both with test-time augmentation and without.
_TRIED_BOTH_WAYS = 24
# Fewer cases than this settle nothing about how the model predicts.
_FEWEST_TO_TELL = 8
# A case is drawn if it is among so many of the worst until then, so the first ones all are.
_PICTURED = 60

# Takes a case's id, and its predicted mask as a NIfTI file in the plan's axis order.
KeepMask = Callable[[str, bytes], None]


class Validation(NamedTuple):
    """A fold's scores, what they settle about predicting, and JPEGs by id, and the stress test."""

    scores: Scores
    validated: Validated
    pictures: dict[str, bytes]
    shifted: Sequence[ShiftedResult] = ()


class _CaseResult(NamedTuple):
    scores: CaseScores
    confusion: np.ndarray
    is_cut_off: bool = False
    signs: np.ndarray | None = None
    mask: bytes = b""
    picture: bytes = b""


def validate(
    supply: CaseSource,
    config: RunConfig,
    backend: Backend,
    weights: Mapping[str, np.ndarray],
    keep_mask: KeepMask | None,
    spent: Callable[[], float],
) -> Validation:
    """Scores the held-out cases and shifted copies of them, and settles how the model predicts.

    `spent` gives the seconds of the budget that are gone. If the coarse view rules out a structure,
    the model predicts whole scans from then on, so the cases are scored again, however late it is.
    """
    held_out, deadline = len(supply.held_out_shapes), validation_deadline(config)
    validator = _Validator(config, keep_mask, lambda: spent() > deadline)
    validation = validator.run(supply, _predictors(backend, config, weights, held_out))
    if misses := validation.validated.coarse_view_misses:
        logger.info(
            "The coarse view ruled out a structure, so this model will predict whole scans."
        )
        settings = replace(config.settings, validate_cases=len(validation.scores.cases))
        config = replace(config, settings=settings)
        predictors = _predictors(backend, config, weights, held_out, whole_scan=True)
        validator = _Validator(config, keep_mask, lambda: False)
        validation = validator.run(supply, predictors)
    if not validator.examples:
        return validation
    copies = shifted_copies(config, supply.held_out_shapes)
    end = stress_test_deadline(config, spent())
    shifted = stress_test(supply, validator.chosen, copies, lambda: spent() > end)
    examples = [result.example for result in shifted]
    validated = replace(
        validation.validated,
        coarse_view_misses=misses,
        calibration=calibrate(validator.examples, examples, config.targets.values),
        shifts=shift_scores(shifted, {c.case: c.mean_dice for c in validation.scores.cases}),
    )
    return validation._replace(validated=validated, shifted=shifted)


def expected_seconds(
    supply: CaseSource, config: RunConfig, backend: Backend, weights: Mapping[str, np.ndarray]
) -> list[float]:
    """Estimates each held-out case's time, and compiles what validation will need."""
    shapes = supply.held_out_shapes
    if not shapes or config.settings.validate_cases == 0:
        return []
    first, *others = _predictors(backend, config, weights, len(shapes))
    seconds = np.array(_case_seconds(shapes, first))
    for predictor in others:
        seconds[:_TRIED_BOTH_WAYS] += _case_seconds(shapes[:_TRIED_BOTH_WAYS], predictor)
    return seconds.tolist()


def read_scores(storage: Storage, run: str) -> Scores:
    """Reads a finished run's held-out scores."""
    return read_json(storage, os.path.join(run, METRICS_FILE), Scores)


class _Validator:
    """One pass over the held-out cases. It leaves the `chosen` segmenter, and its `examples`."""

    chosen: Segmenter

    def __init__(
        self, config: RunConfig, keep_mask: KeepMask | None, is_late: Callable[[], bool]
    ) -> None:
        self._config = config
        self._targets = config.targets
        self._ensemble = Ensemble((), (config,), (), rules_of([config]))
        self._keep_mask = keep_mask
        self._is_late = is_late
        self._results: list[_CaseResult] = []
        self.examples: list[Example] = []
        self._lowest_dice: list[float] = []
        # Why each case that has no prediction has none.
        self._failures: list[str] = []

    def run(self, supply: CaseSource, predictors: Sequence[Predictor]) -> Validation:
        """Tries all `predictors` on the first cases, and scores every case with the better one."""
        held_out, most = len(supply.held_out_shapes), self._config.settings.validate_cases
        count = held_out if most is None else min(most, held_out)
        records = prefetch(itertools.islice(supply.held_out(), count))
        segmenters = list(map(self._segmenter, predictors))
        bar: Any = progress_bar("Validating", count) if count else nullcontext()
        with bar:
            tried = list(self._scored(itertools.islice(records, _TRIED_BOTH_WAYS), segmenters, bar))
            validated = Validated(self._mirror_gain(tried))
            chosen = 0 if validated.mirroring_pays else 1
            self.chosen = segmenters[chosen]
            for results in tried:
                self._keep(results[chosen])
            if not self._is_late():
                for (result,) in self._scored(records, [self.chosen], bar):
                    self._keep(result)
        if self._failures and len(self._failures) == len(self._results):
            raise JobError(f"no held-out case could be predicted: {self._failures[0]}")
        if len(self._results) < count:
            logger.info(
                "The time ran out while scoring. --validate-cases sets the number of cases."
            )
        return self._summary(validated, held_out)

    def _segmenter(self, predictor: Predictor) -> Segmenter:
        return Segmenter.of(self._ensemble, lambda: predictor)

    def _scored(
        self, records: Iterable[Record], segmenters: Sequence[Segmenter], bar: Any
    ) -> Iterator[list[_CaseResult]]:

        def score(case: tuple[Record, list[Segmentation]]) -> list[_CaseResult]:
            record, masks = case
            if not masks:
                return [self._missed(record)] * len(segmenters)
            return [self._compared(record, mask) for mask in masks]

        # While the network has one scan, a thread reads the next and another scores the last.
        for results in map_in_background(score, self._predicted(records, segmenters)):
            bar.update()
            yield results

    def _predicted(
        self, records: Iterable[Record], segmenters: Sequence[Segmenter]
    ) -> Iterator[tuple[Record, list[Segmentation]]]:
        for record in records:
            source = record_input(record)
            try:
                masks = [segmenter.segment(source, record.covariates) for segmenter in segmenters]
            except BadCase as error:
                self._failures.append(str(error.finding.of_case(record.case_id)))
                masks = []
            yield record, masks
            if masks and self._is_late():
                return

    def _missed(self, record: Record) -> _CaseResult:
        """Scores 0 for every annotated structure, as `evaluate` does where a mask is missing."""
        classes = len(self._targets.labels)
        all_missed = np.zeros((classes, classes), np.int64)
        all_missed[:, 0] = 1
        return _CaseResult(self._case_scores(record, all_missed), np.zeros_like(all_missed))

    def _compared(self, record: Record, mask: Segmentation) -> _CaseResult:
        truth = truth_of(record, self._targets)
        classes = row_major(mask.cleaned.classes)
        confusion = confusion_matrix(truth, classes, len(self._targets.labels))
        scores = self._case_scores(record, confusion)
        return _CaseResult(
            scores,
            confusion,
            _is_cut_off(truth, record.crop, mask.prediction.box),
            mask.signs,
            mask.encode(NIFTI) if self._keep_mask else b"",
            self._picture(record, truth, classes, scores),
        )

    def _case_scores(self, record: Record, confusion: np.ndarray) -> CaseScores:
        unknown = self._targets.unknown_in(record.unlabelled_classes)
        return score_case(record.case_id, confusion, self._targets, unknown, record.patient)

    def _picture(
        self, record: Record, truth: np.ndarray, classes: np.ndarray, scores: CaseScores
    ) -> bytes:
        """Draws where the case's worst label goes wrong, if the case is among the worst so far."""
        dice, lowest = scores.mean_dice, self._lowest_dice
        if dice is None or (len(lowest) == _PICTURED and dice >= lowest[-1]):
            return b""
        self._lowest_dice = sorted([*lowest, dice])[:_PICTURED]
        values = self._targets.values
        by_value = {value: score for value, score in scores.dice.items() if score is not None}
        worst = values.index(min(by_value, key=by_value.__getitem__))
        point = point_of_error(truth == worst, classes == worst)
        masks = truth, classes
        return picture_of(record.image, record.source_grid, record.crop, masks, values, point)

    def _mirror_gain(self, tried: Sequence[Sequence[_CaseResult]]) -> float | None:
        if len(tried) < _FEWEST_TO_TELL or len(tried[0]) < 2:
            return None
        mirrored, plain = (
            summarise([result.scores for result in results], self._targets, len(tried)).mean_dice
            for results in zip(*tried, strict=True)
        )
        return round((mirrored or 0) - (plain or 0), 4)

    def _keep(self, result: _CaseResult) -> None:
        if self._keep_mask and result.mask:
            self._keep_mask(result.scores.case, result.mask)
        if result.signs is not None:
            self.examples.append(Example(result.signs, dice_by_class(result.scores)))
        self._results.append(result._replace(mask=b""))

    def _summary(self, validated: Validated, held_out: int) -> Validation:
        results = self._results
        misses = any(result.is_cut_off for result in results)
        validated = replace(validated, coarse_view_misses=misses)

        scores = summarise([result.scores for result in results], self._targets, held_out)
        classes = len(self._targets.labels)
        confusion = sum((r.confusion for r in results), np.zeros((classes, classes), np.int64))
        warnings = [f"Dice is 0 for {failure}" for failure in self._failures]
        warnings += near_zero(
            self._config, [mean.mean_dice for mean in scores.structures], confusion
        )
        pictures = {result.scores.case: result.picture for result in results if result.picture}
        return Validation(replace(scores, warnings=tuple(warnings)), validated, pictures)


def _predictors(
    backend: Backend,
    config: RunConfig,
    weights: Mapping[str, np.ndarray],
    held_out: int,
    *,
    whole_scan: bool = False,
) -> list[Predictor]:
    """Makes one with test-time augmentation and, if enough cases can compare them, one without."""
    config = replace(config, validated=Validated())
    cases = min(held_out, config.settings.validate_cases or held_out)
    compares = config.settings.mirror_axes and cases >= _FEWEST_TO_TELL
    return [
        predictor_on(backend, [config], [weights], mirror=mirror, whole_scan=whole_scan)
        for mirror in ((True, False) if compares else (True,))
    ]


def _is_cut_off(truth: np.ndarray, crop: Box, box: Box) -> bool:
    """Tells whether more than a sliver of the true structures lies outside the predicted `box`."""
    if box == crop:
        return False
    whole, inside = (
        np.count_nonzero(part) - np.count_nonzero(part == UNLABELLED)
        for part in (truth[crop], truth[box])
    )
    return bool(inside < (1 - _SLIVER) * whole)


def _case_seconds(shapes: Sequence[Shape], predictor: Predictor) -> list[float]:
    """Estimates the time for scans of those shapes, from that of one batch of windows."""
    (group,) = predictor.groups
    config = group.networks[0].config
    channels, classes = len(config.plan.channels), len(config.plan.labels)

    @cache
    def batch_seconds(network: Any, size: int, window: Shape) -> float:
        windows = np.zeros((size, *window, channels), np.float16)
        # One number is fetched. On a GPU, the rest stays there.
        return seconds_of(lambda: float(network(windows, {}, [])[0, 0, 0, 0, 0]))

    def view_seconds(group: NetworkGroup, view: Shape) -> float:
        network: Any
        _, window, size, (network,), overlap = group.fitted(view)
        batches = math.ceil(window_count(view, window, overlap) / size)
        return batches * batch_seconds(network, size, window)

    def seconds(stored: Shape) -> float:
        shown = usual_view(config, stored)
        views = [
            (group, shown),
            *((one, one.scale.shape(stored)) for one in predictor.coarse_groups),
        ]
        share = math.prod(shown) / math.prod(config.scale.shape(stored))
        values = math.prod(stored) * (channels + max(1, share * classes))
        return (
            sum(itertools.starmap(view_seconds, views))
            + _SECONDS_PER_CASE
            + _SECONDS_PER_VALUE * values
        )

    return list(map(seconds, shapes))
