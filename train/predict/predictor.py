"""From a preprocessed image to classes on the scan's grid. Validation and `predict` share it.

It knows no framework: it is handed functions from windows to logits.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from prep import machine
from prep.ahead import ahead
from prep.findings import BadCase
from prep.scans.grid import Box, Grid, Shape, as_shape
from prep.voxels.resample import coarse_axis, linear_weights
from prep.voxels.rescale import Scale
from prep.voxels.restore import Restored, resample_planes, restore
from train.config.covariates import Row
from train.config.run_folder import RunConfig
from train.predict.clean_up import cleaned, rules_of
from train.predict.region import EVERYTHING, box_around, grown, reached, region_of, usual_view
from train.predict.windows import in_batches, slide, sliding_axis, window_count

# A region that has had to grow so often gives way to the whole scan.
_MOST_ROUNDS = 4


class WindowFunction(Protocol):
    config: RunConfig
    most_windows: int

    def __call__(self, windows: Any, covariates: Row) -> Any:
        """Logits; or the features before the head, where `head_comes_last`."""

    def head(self, covariates: Row) -> tuple[np.ndarray, np.ndarray]:
        """The matrix and the bias that turn features into logits."""


class Group(NamedTuple):
    """The networks that share a spacing and a patch, and so their windows."""

    scale: Scale
    patch: Shape
    windows_per_batch: int
    networks: Sequence[WindowFunction]


class View(NamedTuple):
    """What a group is shown. `weights` take its answer to the task's box, an axis at a time."""

    group: Group
    image: np.ndarray
    weights: Sequence[np.ndarray]


@dataclass(frozen=True)
class Task:
    """To predict `box` of `grid`."""

    views: Sequence[View]
    grid: Grid
    box: Box
    covariates: Row
    # The networks' answers lie side by side if they are features, and are added if they are logits.
    side_by_side: bool
    channels: int
    # Linear, from voxels × channels to voxels × classes.
    scores_of: Callable[[np.ndarray], np.ndarray]
    # The number of classes, if their probabilities are wanted.
    probabilities: int


def head_comes_last(configs: Sequence[RunConfig]) -> bool:
    """Blending and resampling are linear, and so is a network's head. With more classes than
    filters, applying it last spares most of the memory and the work.
    """
    return _filters(configs) < len(configs[0].targets.output_names)


class Predictor:
    """The mean logits of one or more runs. `on_device` may take a task, or leave it to the host.

    Runs that have a coarse view look at that first, unless `whole_scan` is set. With `clean_up`,
    a piece that their rules would drop in the end is not followed up.
    """

    def __init__(
        self,
        networks: Sequence[WindowFunction],
        on_device: Callable[[Task], Restored | None] = lambda task: None,
        *,
        whole_scan: bool = False,
        clean_up: bool = True,
    ) -> None:
        configs = [network.config for network in networks]
        self.targets, self._on_device = configs[0].targets, on_device
        self._head_last, self._rules = (
            head_comes_last(configs),
            rules_of(configs) if clean_up else {},
        )
        self.channels = min(_filters(configs), len(self.targets.output_names))
        self.groups = _grouped(networks)
        self.coarse_groups: list[Group] = []
        if not whole_scan and all(config.coarse_scale for config in configs):
            self.coarse_groups = _grouped(networks, coarse=True)

    def predict(
        self,
        image: np.ndarray,
        grid: Grid,
        crop: Box,
        covariates: Row,
        *,
        probabilities: bool = False,
    ) -> Restored:
        """Indices into the targets' labels, on `grid`, of which `image` covers `crop`."""
        classes = len(self.targets.labels) if probabilities else 0
        _require_room(0, classes * math.prod(grid.shape))
        region = self._find(image, covariates) if self.coarse_groups else EVERYTHING
        for rounds in itertools.count(1):
            views, part = _views(self.groups, image, grid.cropped(crop), region)
            x, y, z = (
                slice(outer.start + side.start, outer.start + side.stop)
                for outer, side in zip(crop, part, strict=True)
            )
            found = self._answer(views, grid, (x, y, z), covariates, classes)
            if (x, y, z) == crop or (larger := grown(found.classes[crop], part)) is None:
                break
            region = larger if rounds < _MOST_ROUNDS else EVERYTHING
        return found

    def _find(self, image: np.ndarray, covariates: Row) -> np.ndarray:
        scale = self.coarse_groups[0].scale
        grid = Grid(scale.shape(image.shape), np.diag([*scale.spacing_mm, 1]))
        views, box = _views(self.coarse_groups, image, grid, EVERYTHING)
        classes = self._answer(views, grid, box, covariates, 0).classes
        return region_of(cleaned(classes, self.targets.values, self._rules, grid.voxel_ml))

    def _answer(
        self, views: Sequence[View], grid: Grid, box: Box, covariates: Row, probabilities: int
    ) -> Restored:
        heads = [one.head(covariates) for view in views for one in view.group.networks]
        kernel, bias = np.concatenate([k for k, _ in heads]), sum(b for _, b in heads)

        def scores_of(values: np.ndarray) -> np.ndarray:
            if self._head_last:
                values = values @ kernel
                values += bias
            return self.targets.class_scores(values / len(heads) if len(heads) > 1 else values)

        task = Task(
            views, grid, box, covariates, self._head_last, self.channels, scores_of, probabilities
        )
        return self._on_device(task) or _streamed(task)


def _grouped(networks: Sequence[WindowFunction], *, coarse: bool = False) -> list[Group]:
    members: dict[tuple[Scale, Shape], list[WindowFunction]] = {}
    for network in networks:
        config = network.config
        scale = (config.coarse_scale if coarse else None) or config.scale
        members.setdefault((scale, config.settings.patch), []).append(network)
    groups = []
    for (scale, patch), own in members.items():
        # A scan's last batch is filled up, which must stay a small part of its work.
        config = own[0].config
        usual = window_count(usual_view(config, config.plan.cohort.median_shape), patch)
        size = max(1, min(usual // 4, *(one.most_windows for one in own)))
        groups.append(Group(scale, patch, size, own))
    return groups


def _views(
    groups: Sequence[Group], image: np.ndarray, grid: Grid, region: np.ndarray
) -> tuple[list[View], Box]:
    """Of `region` in an image that covers `grid`. Also gives the box of `grid` that they fill."""
    own, placed = {one.scale: one.scale.for_scan(image.shape, grid.shape) for one in groups}, {}
    for scale in own:
        shape, thick = own[scale].shape(image.shape), coarse_axis(grid.spacing_mm, *scale)
        patch = as_shape(np.max([one.patch for one in groups if one.scale == scale], axis=0))
        placed[scale] = linear_weights(shape, grid.shape, thick), box_around(region, shape, patch)
    filled = reached(list(placed.values()))
    if any(side.start == side.stop for side in filled):  # It lies between two voxels of the grid.
        return _views(groups, image, grid, EVERYTHING)
    shown = {
        scale: (
            own[scale].image(image, box),
            [one[new, old] for one, new, old in zip(weights, filled, box, strict=True)],
        )
        for scale, (weights, box) in placed.items()
    }
    return [View(group, *shown[group.scale]) for group in groups], filled


def _filters(configs: Sequence[RunConfig]) -> int:
    return sum(config.settings.network.widths[0] for config in configs)


def _streamed(task: Task) -> Restored:
    """On the host, holding one layer of windows at a time."""
    first = task.views[0]
    axis = sliding_axis(first.image.shape[:3], first.group.patch)
    layers = sum(
        min(1, view.group.patch[axis] / view.image.shape[axis]) * view.image[..., 0].size
        for view in task.views
    )
    probabilities = task.probabilities * math.prod(task.grid.shape)
    _require_room(layers * task.channels, probabilities)

    def joined(parts: Sequence[np.ndarray]) -> np.ndarray:
        if len(parts) == 1:
            return parts[0]
        return np.concatenate(parts, axis=-1) if task.side_by_side else sum(parts[1:], parts[0])

    def answers(view: View, windows: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        def answer(batch: np.ndarray) -> np.ndarray:
            return joined([np.asarray(one(batch, task.covariates)) for one in view.group.networks])

        batches = in_batches(windows, view.group.windows_per_batch)
        found = itertools.chain.from_iterable(ahead(answer, batches))
        # Not the answers to the windows that only fill up the last batch.
        return itertools.islice(found, window_count(view.image.shape[:3], view.group.patch))

    def planes(view: View) -> Iterator[np.ndarray]:
        blended = slide(view.image, view.group.patch, axis, partial(answers, view))
        return resample_planes(blended, view.weights, axis)

    together = map(joined, zip(*map(planes, task.views), strict=True))
    return restore(together, axis, task.grid, task.box, task.scores_of, task.probabilities)


def _require_room(blended: float, probabilities: int) -> None:
    """The system would kill the command unasked, with the scans after this one undone."""
    needed, total = 4 * (blended + probabilities), machine.total_bytes()
    if needed > 0.8 * total:
        remedy = "Leave out --probabilities" if probabilities else "Crop the scan"
        raise BadCase(
            "too-large",
            f"its scores need {needed / 1e9:.0f} GB, and the machine has {total / 1e9:.0f} GB",
            f"{remedy}, or use a machine with more memory.",
        )
