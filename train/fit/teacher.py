"""Makes model-labelled cases: a network's own masks, cleaned up and rated, to be trained on.

It is not `Predictor`, which must miss nothing and so looks further wherever it is in doubt. A young
network is always in doubt. Here the work for one scan is bounded, and a poor mask is just not used.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from scipy import ndimage

from prep.core.grid import Box, Shape, bounding_box, box_between, corners_of, whole
from prep.core.resample import Scale, coarse_axis
from train.backend.forward import Forward
from train.backend.interface import Backend
from train.config.covariates import Row, encode
from train.config.levels import with_usual_levels
from train.config.run_folder import RunConfig
from train.config.targets import UNLABELLED
from train.data.sampler import Volume, at_run_spacing, volume_from
from train.data.source import CaseToLabel
from train.predict.clean_up import CleanUpRule, clean_up
from train.predict.uncertainty import Uncertainty
from train.predict.windows import slide, sliding_axis

# The structures are sought within so many times their usual box.
_REACH = 1.5
# A box that is at most so much larger than a patch is cut to one window.
_ONE_WINDOW = 1.2
# A voxel whose best class is less likely than this is left unlabelled.
_CONFIDENT = 0.8


class ModelLabelled(NamedTuple):
    """A case with the model's mask. `certainty` runs from 0 to 1, like the Dice that it guesses."""

    volume: Volume
    certainty: float


class Teacher:
    """Labels scans with the weights that it was last given."""

    def __init__(self, config: RunConfig, backend: Backend, window: Shape) -> None:
        assert config.surveyed
        self._config = config
        self._survey = config.surveyed
        self._window = window
        # Each mask is the mean of two copies, turned or else mirrored, and so better than the
        # network's own answer. It can only be shown what it has been trained on.
        self._plane = _turning_plane(config)
        settings = replace(config.settings, mirror_axes=config.settings.mirror_axes[:1])
        self._forward = Forward(
            replace(config, settings=settings),
            backend.first_devices(1),
            settings.precision,
            mirror=not self._plane,
        )

    def load(self, weights: Mapping[str, np.ndarray]) -> None:
        self._forward.load(weights)

    def label(self, item: CaseToLabel, number: int = 0) -> ModelLabelled:
        """Predicts a case, in which any scribbles stand. `number` chooses the copy's angle."""
        config = self._config
        image, drawn, scale = at_run_spacing(item.case, config, with_label=item.is_scribbled)
        if drawn is None:  # As prediction will show it. The training scans define those levels.
            image = with_usual_levels(image, config.plan.channels, self._survey.levels)
        box = self._box(image, drawn, scale, item.covariates)
        probabilities = self._probabilities(image[box], item.covariates)
        if plane := self._plane:
            turns = 1 + number % 3
            turned = self._probabilities(np.rot90(image[box], turns, plane), item.covariates)
            probabilities = (probabilities + np.rot90(turned, -turns, plane)) / 2
        predicted = probabilities.argmax(axis=-1).astype(np.uint8)
        if drawn is None:
            rules = dict.fromkeys(self._survey.organs, CleanUpRule(keep_largest=True))
            cleaned = clean_up(predicted, config.targets.values, rules, 1.0).classes
        else:
            cleaned = _on_scribbles(predicted, drawn[box])
        label = np.zeros(image.shape[:3], np.uint8)
        _mark_unseen(label, box, cleaned, config.settings.patch)
        is_doubtful = (probabilities.max(axis=-1) < _CONFIDENT) & (cleaned == predicted)
        label[box] = np.where(is_doubtful, UNLABELLED, cleaned)
        if drawn is not None:
            label = np.where(drawn == UNLABELLED, label, drawn)
        row = encode(config.encoding, item.covariates)
        lacking = config.targets.unknown_in(item.case.unlabelled_classes)
        if drawn is None and config.unknown_columns:
            # Else a label that the network is slow to learn would be taught as absent, and so stay.
            lacking = np.setdiff1d(range(1, config.unknown_columns), cleaned).tolist()
        volume = volume_from(image, label, scale, row, config, self._window, lacking)
        return ModelLabelled(volume, self._certainty(probabilities, predicted, cleaned))

    def _box(
        self, image: np.ndarray, drawn: np.ndarray | None, scale: Scale, covariates: Row
    ) -> Box:
        """Finds the part to predict: around the scribbles, or what the coarse view shows."""
        shape = image.shape[:3]
        if drawn is not None:
            marked = (drawn > 0) & (drawn != UNLABELLED)
        elif coarse := self._config.coarse_scale:
            small = Scale(scale.spacing_mm, coarse.spacing_mm).image(image)
            usual = np.divide(self._survey.region_mm, coarse.spacing_mm)
            marked = _likeliest_place(1 - self._probabilities(small, covariates)[..., 0], usual)
        else:
            return whole(shape)
        first, last = corners_of(bounding_box(marked) or whole(marked.shape)) / marked.shape * shape
        patch = np.array(self._config.settings.patch)
        size = np.ceil(last - first + patch // 8)
        size = np.minimum(np.where(size > _ONE_WINDOW * patch, size, patch), shape)
        start = np.clip(np.rint((first + last - size) / 2), 0, shape - size)
        return box_between(start.astype(int), (start + size).astype(int))

    def _probabilities(self, image: np.ndarray, covariates: Row) -> np.ndarray:
        def answers(windows: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
            return (np.asarray(self._forward(window[None], covariates))[0] for window in windows)

        patch = self._config.settings.patch
        axis = sliding_axis(image.shape[:3], patch)
        logits = np.stack(list(slide(image, patch, axis, answers)), axis)
        # NumPy is slow along a short last axis.
        scores = np.moveaxis(self._config.targets.class_scores(logits), -1, 0).copy()
        odds = np.exp(scores - scores.max(axis=0))
        return np.moveaxis(odds / odds.sum(axis=0), 0, -1)

    def _certainty(
        self, probabilities: np.ndarray, predicted: np.ndarray, cleaned: np.ndarray
    ) -> float:
        """Rates a mask by its least certain label. One that is empty, or lacks an organ, gets 0."""
        values = self._config.targets.values
        uncertainty = Uncertainty(len(values))
        uncertainty.add_probabilities(probabilities[probabilities[..., 0] < 0.99])
        before, after = (
            np.bincount(mask.ravel(), None, len(values)) for mask in (predicted, cleaned)
        )
        by_class = np.nan_to_num(uncertainty.certainty) * after / np.maximum(before, 1)
        expected = [value in self._survey.in_every_case for value in values]
        return float(min(by_class[1:][((after > 0) | expected)[1:]], default=0))


def _turning_plane(config: RunConfig) -> tuple[int, int] | None:
    """Returns the axes of the slices, if those have square pixels and are learned at any angle."""
    augmentation, spacing = config.settings.augmentation, config.scale.spacing_mm
    if not augmentation.turn or augmentation.turn_degrees < 180:
        return None
    across = coarse_axis(spacing)
    first, second = (axis for axis in range(3) if axis != (2 if across is None else across))
    return (first, second) if math.isclose(spacing[first], spacing[second], rel_tol=0.05) else None


def _likeliest_place(foreground: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Marks the foreground around the box of the `usual` size that holds most of it."""
    sums = ndimage.uniform_filter(foreground, np.maximum(1, usual.astype(int)), mode="constant")
    middle = np.array(np.unravel_index(sums.argmax(), sums.shape))
    first, last = (middle + side * np.ceil(_REACH * usual / 2).astype(int) for side in (-1, 1))
    near = box_between(np.maximum(first, 0), last + 1)
    marked = np.zeros(foreground.shape, bool)
    marked[near] = foreground[near] > 0.5
    return marked


def _on_scribbles(predicted: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """Drops each piece of a class that no scribble of that class touches."""
    result = predicted.copy()
    for number in np.unique(predicted[predicted > 0]):
        pieces, _ = ndimage.label(predicted == number, np.ones((3, 3, 3)))
        result[(pieces > 0) & ~np.isin(pieces, pieces[drawn == number])] = 0
    return result


def _mark_unseen(label: np.ndarray, box: Box, classes: np.ndarray, patch: Shape) -> None:
    """Leaves the voxels beyond a face of `box` unlabelled, if a structure runs into that face."""
    if foreground := bounding_box(classes):
        corners = corners_of(box)
        meets = corners_of(foreground) + corners[0] == corners
        first, last = corners + meets * [[-1], [1]] * (np.array(patch) // 2)
        label[box_between(np.maximum(first, 0), last)] = UNLABELLED
