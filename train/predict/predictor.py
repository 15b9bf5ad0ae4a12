"""Turns a preprocessed image into classes on the scan's grid, from coarse to fine.

It knows no framework: it is handed functions from windows to logits. A *region* is two corners, as
shares of the scan's extent, and so means the same on every grid.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from prep.core.grid import Box, Grid, Shape, as_shape, bounding_box, corners_of
from prep.core.resample import Scale, coarse_axis, linear_weights
from train.config.covariates import Row
from train.config.levels import with_usual_levels
from train.config.run_folder import RunConfig
from train.data.sampler import MARGINS_PER_PATCH
from train.predict.clean_up import CleanUpRule, rules_of, worth_following
from train.predict.task import NetworkGroup, PredictionTask, View, WindowFunction, require_room
from train.predict.uncertainty import Uncertainty
from train.predict.windows import window_count

_WHOLE_SCAN = np.array([[0.0] * 3, [1.0] * 3])
# A region that has had to grow so often gives way to the whole scan.
_MOST_ROUNDS = 4
# Of the windows of a coarse view that looks only for organs.
_OVERLAP_TO_FIND = 0.25


class Prediction(NamedTuple):
    """Holds the classes before any clean-up, the box that was predicted, and the uncertainty."""

    classes: np.ndarray
    probabilities: np.ndarray | None
    box: Box
    uncertainty: Uncertainty


class Predictor:
    """Predicts with the mean logits of one or more networks.

    Runs that have a coarse view look at that first, unless `whole_scan` is set or their validation
    showed it to miss a structure. An unsure second piece of an organ there is not followed up, so
    `rules` must be the clean-up of the final mask. By default they are the runs' own.
    """

    def __init__(
        self,
        networks: Sequence[WindowFunction],
        *,
        whole_scan: bool = False,
        rules: Mapping[int, CleanUpRule] | None = None,
    ) -> None:
        configs = [network.config for network in networks]
        self.targets = configs[0].targets
        self.groups = _grouped(networks)
        self._channels = configs[0].plan.channels
        # An ensemble's runs share one image, so all must know its levels.
        levels = [config.surveyed.levels if config.surveyed else () for config in configs]
        self._levels = levels[0] if all(levels) else ()
        cleaned = list(rules_of(configs) if rules is None else rules)
        surveyed = configs[0].surveyed
        # With no clean-up at all, every piece is followed.
        organs = surveyed.organs if cleaned and surveyed else ()
        self._is_one_piece = np.isin(self.targets.values, [*cleaned, *organs])
        self.coarse_groups: list[NetworkGroup] = []
        if whole_scan or not all(config.looks_coarsely_first for config in configs):
            return
        # An organ need only be found, as its region grows to hold it. A lesion is easily missed.
        if self._is_one_piece[1:].all():
            groups = _grouped([network.unmirrored() for network in networks], coarse=True)
            self.coarse_groups = [group._replace(overlap=_OVERLAP_TO_FIND) for group in groups]
        else:
            self.coarse_groups = _grouped(networks, coarse=True)

    def predict(
        self,
        image: np.ndarray,
        grid: Grid,
        crop: Box,
        covariates: Row,
        *,
        probabilities: bool = False,
    ) -> Prediction:
        """Predicts indices into the targets' labels on `grid`, of which `image` covers `crop`."""
        classes = len(self.targets.labels) if probabilities else 0
        require_room(0, classes * math.prod(grid.shape))
        image = with_usual_levels(image, self._channels, self._levels)
        region = self._coarse_region(image, covariates) if self.coarse_groups else _WHOLE_SCAN
        for rounds in itertools.count(1):
            views, part = _views(self.groups, image, grid.cropped(crop), region)
            x, y, z = (
                slice(outer.start + side.start, outer.start + side.stop)
                for outer, side in zip(crop, part, strict=True)
            )
            uncertainty = Uncertainty(len(self.targets.labels))
            answer = PredictionTask(views, covariates, uncertainty).run(grid, (x, y, z), classes)
            larger = None if (x, y, z) == crop else _grown(answer.classes[crop], part)
            if larger is None:
                break
            region = larger if rounds < _MOST_ROUNDS else _WHOLE_SCAN
        return Prediction(*answer, uncertainty)

    def _coarse_region(self, image: np.ndarray, covariates: Row) -> np.ndarray:
        """Finds the region around the foreground of the coarse view."""
        scale = self.coarse_groups[0].scale
        grid = Grid(scale.shape(image.shape), np.diag([*scale.spacing_mm, 1]))
        views, box = _views(self.coarse_groups, image, grid, _WHOLE_SCAN)
        answer = PredictionTask(views, covariates, None).run(grid, box, len(self._is_one_piece))
        assert answer.probabilities is not None
        followed = worth_following(answer.probabilities, self._is_one_piece, grid.voxel_ml)
        foreground = bounding_box(followed)
        # A view that finds nothing may have missed it, so it rules out nothing.
        return corners_of(foreground) / grid.shape if foreground else _WHOLE_SCAN


def usual_view(config: RunConfig, stored: Shape) -> Shape:
    """Estimates the shape that the network is shown in detail, of a scan of that stored shape."""
    shape = config.scale.shape(stored)
    if not (config.looks_coarsely_first and config.surveyed):
        return shape
    region = _WHOLE_SCAN * config.surveyed.region_mm / config.scale.spacing_mm / shape
    box = _box_around(region, shape, config.settings.patch)
    return as_shape([side.stop - side.start for side in box])


def _grouped(networks: Sequence[WindowFunction], *, coarse: bool = False) -> list[NetworkGroup]:
    by_window: dict[tuple[Scale, Shape], list[WindowFunction]] = {}
    for network in networks:
        config = network.config
        scale = (config.coarse_scale if coarse else None) or config.scale
        by_window.setdefault((scale, config.settings.patch), []).append(network)
    groups = []
    for (scale, patch), members in by_window.items():
        # A scan's last batch is filled up, which must stay a small part of its work.
        config = members[0].config
        usual = window_count(usual_view(config, config.plan.cohort.median_shape), patch)
        size = max(1, min(usual // 4, *(network.most_windows for network in members)))
        groups.append(NetworkGroup(scale, patch, size, members))
    return groups


def _views(
    groups: Sequence[NetworkGroup], image: np.ndarray, grid: Grid, region: np.ndarray
) -> tuple[list[View], Box]:
    """Cuts `region` out of an image that covers `grid`, for each group at its own spacing.

    It also returns the box of `grid` that those views fill.
    """
    scales = {group.scale: group.scale.for_scan(image.shape, grid.shape) for group in groups}
    placed = {}
    for scale, for_scan in scales.items():
        shape = for_scan.shape(image.shape)
        alike = [group for group in groups if group.scale == scale]
        patch = as_shape(np.max([group.patch for group in alike], axis=0))
        sizes = [side.stop - side.start for side in _box_around(region, shape, patch)]
        # A window that has grown is filled with more of the scan, and not with padding.
        window = as_shape(np.max([group.fitted(sizes).patch for group in alike], axis=0))
        weights = linear_weights(shape, grid.shape, coarse_axis(grid.spacing_mm, *scale))
        placed[scale] = weights, _box_around(region, shape, window)
    filled = _filled_by(list(placed.values()))
    if any(side.start == side.stop for side in filled):  # It lies between two voxels of the grid.
        return _views(groups, image, grid, _WHOLE_SCAN)
    images = {scale: scales[scale].image(image, box) for scale, (_, box) in placed.items()}
    views = []
    for group in groups:
        shown = images[group.scale]
        weights, box = placed[group.scale]
        cut = [matrix[new, old] for matrix, new, old in zip(weights, filled, box, strict=True)]
        views.append(View(group.fitted(shown.shape[:3]), shown, cut))
    return views, filled


def _box_around(region: np.ndarray, shape: Shape, patch: Shape) -> Box:
    """Returns the region in voxels with a margin, and at least one patch where there is room."""
    first, last = region * shape
    size = np.ceil(last - first + 2 * np.divide(patch, MARGINS_PER_PATCH))
    size = np.minimum(np.maximum(size, patch), shape).astype(int)
    start = np.clip(np.rint((first + last - size) / 2), 0, shape - size).astype(int)
    x, y, z = map(slice, start.tolist(), (start + size).tolist())
    return x, y, z


def _filled_by(views: Sequence[tuple[Sequence[np.ndarray], Box]]) -> Box:
    """Finds the voxels of the result that need nothing outside the boxes, given their weights."""
    sides = []
    for axis in range(3):
        shares = [weights[axis][:, box[axis]].sum(axis=1) for weights, box in views]
        rows = np.flatnonzero(np.min(shares, axis=0) > 1 - 1e-5).tolist()
        sides.append(slice(rows[0], rows[-1] + 1) if rows else slice(0, 0))
    return sides[0], sides[1], sides[2]


def _grown(classes: np.ndarray, box: Box) -> np.ndarray | None:
    """Returns a larger region if a structure runs into a face of the box, and so may go on."""
    foreground = bounding_box(classes[box])
    if foreground is None:
        return None
    corners = corners_of(box)
    meets = corners_of(foreground) + corners[0] == corners
    cut = meets & (corners != _WHOLE_SCAN * classes.shape)
    if not cut.any():
        return None
    # By half the box, so that a few rounds reach the scan's own faces.
    steps = cut * [[-1], [1]] * (corners[1] - corners[0]) / 2
    return np.clip((corners + steps) / classes.shape, 0, 1)
