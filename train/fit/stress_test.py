"""Predicts shifted copies of the held-out cases, to show what a model withstands."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import nibabel
import numpy as np

from prep.core.findings import UsageError
from prep.core.grid import Grid, whole
from prep.core.logs import progress_bar
from prep.core.pictures import point_of_error
from prep.core.plan import Channel
from prep.core.resample import coarse_axis, resample_image
from prep.dataset.record import Record
from prep.voxels.preprocess import row_major
from train.config.run_folder import ShiftScore
from train.config.targets import Targets
from train.data.source import CaseSource
from train.predict.expected_dice import Example
from train.predict.picture import picture_of
from train.predict.segmenter import Segmenter
from train.score.dice import CaseScores, confusion_matrix, score_case, truth_of
from train.score.shifts import LabelledScan, Shift, shifted, shifts_for

# Each case is shifted in so many ways, and then in all of them at once and more severely. A robust
# model seldom fails, and the expected Dice must learn what a failure looks like.
_SHIFTS_PER_CASE, _SEVERE = 3, 2.0


class ShiftedResult(NamedTuple):
    """One shifted copy of a case. `shift` is empty for a severe mix of several."""

    shift: str
    scores: CaseScores
    example: Example
    picture: bytes


def stress_test(
    supply: CaseSource, segmenter: Segmenter, copies: int, is_late: Callable[[], bool]
) -> list[ShiftedResult]:
    """Scores up to `copies` shifted copies, with each kind of shift in turn."""
    results: list[ShiftedResult] = []
    if not copies or not supply.held_out_shapes or is_late():
        return results
    with progress_bar("Trying other scanners", copies) as bar:
        for record, name, scan in itertools.islice(_shifted_copies(supply, segmenter), copies):
            if result := _scored(segmenter, record, name, scan):
                results.append(result)
            bar.update()
            if is_late():
                break
    return results


def shift_scores(
    results: Sequence[ShiftedResult], clean: Mapping[str, float | None]
) -> dict[str, ShiftScore]:
    """Sums up each kind of shift. `clean` has each case's Dice without one."""
    pairs: dict[str, list[tuple[float, float]]] = {}
    for result in results:
        before, after = clean.get(result.scores.case), result.scores.mean_dice
        if result.shift and before is not None and after is not None:
            pairs.setdefault(result.shift, []).append((after, after - before))
    return {
        name: ShiftScore(len(rows), *np.mean(rows, axis=0).round(4).tolist())
        for name, rows in pairs.items()
    }


def dice_by_class(scores: CaseScores) -> np.ndarray:
    """Returns a case's Dice for each class, with NaN for the background and for no score."""
    return np.array([None, *scores.dice.values()], float)


def _shifted_copies(
    supply: CaseSource, segmenter: Segmenter
) -> Iterator[tuple[Record, str, LabelledScan]]:
    channels, targets = supply.plan.channels, segmenter.ensemble.targets
    kinds = shifts_for([channel.normalisation == "ct" for channel in channels])
    shifts: Iterator[tuple[str, Shift]] = itertools.cycle(kinds.items())
    records = (record for _ in itertools.count() for record in supply.held_out())
    for seed, record in enumerate(records):
        scan = severe = _as_scanned(record, channels, targets)
        for name, shift in itertools.islice(shifts, _SHIFTS_PER_CASE):
            yield record, name, shifted(scan, shift, 1.0, seed)
            severe = shifted(severe, shift, _SEVERE, seed)
        yield record, "", severe


def _as_scanned(record: Record, channels: Sequence[Channel], targets: Targets) -> LabelledScan:
    """Undoes a record's preprocessing, as far as that can be done."""
    grid = record.source_grid.cropped(record.crop)
    thick = coarse_axis(grid.spacing_mm, record.grid.spacing_mm)
    image = np.empty((*grid.shape, len(channels)), np.float32)
    for index, channel in enumerate(channels):
        values = record.image[..., index].astype(np.float32)
        if channel.normalisation == "ct" and channel.window:
            values = values * channel.window.std + channel.window.mean
        elif not channel.keeps_scale:
            is_blank = (values == 0) & (channel.normalisation == "zscore_nonzero")
            values = np.where(is_blank, 0, values - values.min() + 1e-3)
        image[..., index] = resample_image(np.asfortranarray(values), grid.shape, thick)
    is_ct = tuple(channel.normalisation == "ct" for channel in channels)
    return LabelledScan(image, truth_of(record, targets)[record.crop], grid.spacing_mm, is_ct)


def _scored(
    segmenter: Segmenter, record: Record, name: str, scan: LabelledScan
) -> ShiftedResult | None:
    """Predicts a copy as `predict` would. A copy that it would reject tells nothing."""
    targets, affine = segmenter.ensemble.targets, record.source_grid.affine
    images = [nibabel.Nifti1Image(channel, affine) for channel in np.moveaxis(scan.image, 3, 0)]
    try:
        result = segmenter.run(images, record.covariates)
    except UsageError:
        return None
    grid = Grid(scan.mask.shape, affine, record.source_grid.is_oriented)
    in_ras_order = result.source.orientation.undo(result.cleaned.classes)
    classes, truth = row_major(grid.orientation_to().undo(in_ras_order)), row_major(scan.mask)
    confusion = confusion_matrix(truth, classes, len(targets.labels))
    unknown = targets.unknown_in(record.unlabelled_classes)
    scores = score_case(record.case_id, confusion, targets, unknown)
    dice, picture = dice_by_class(scores), b""
    if name and not np.isnan(dice).all():
        worst = int(np.nanargmin(dice))
        point = point_of_error(truth == worst, classes == worst)
        masks = truth, classes
        picture = picture_of(scan.image, grid, whole(grid.shape), masks, targets.values, point)
    return ShiftedResult(name, scores, Example(result.signs, dice), picture)
