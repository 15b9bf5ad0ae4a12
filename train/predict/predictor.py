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
from prep.plan import Plan
from prep.scans.grid import Box, Grid, Shape, as_shape
from prep.voxels.restore import Planes, Restored, restore
from train.config.covariates import Row
from train.config.run_folder import RunConfig
from train.predict.windows import in_batches, slide, sliding_axis, window_count


class WindowFunction(Protocol):
    config: RunConfig
    most_windows: int

    def __call__(self, windows: Any, covariates: Row) -> Any:
        """Logits; or the features before the head, where `head_comes_last`."""

    def head(self, covariates: Row) -> tuple[np.ndarray, np.ndarray]:
        """The matrix and the bias that turn features into logits."""


class Group(NamedTuple):
    """The networks that share a patch, and so their windows."""

    patch: Shape
    windows_per_batch: int
    networks: Sequence[WindowFunction]


@dataclass(frozen=True)
class Task:
    """One scan to predict. `image` covers `crop` of `grid`."""

    image: np.ndarray
    grid: Grid
    crop: Box
    covariates: Row
    plan: Plan
    groups: Sequence[Group]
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
    """The mean logits of one or more runs. `on_device` may take a task, or leave it to the host."""

    def __init__(
        self,
        networks: Sequence[WindowFunction],
        on_device: Callable[[Task], Restored | None] = lambda task: None,
    ) -> None:
        configs = [network.config for network in networks]
        self.plan, self.targets, self._on_device = configs[0].plan, configs[0].targets, on_device
        self._head_last = head_comes_last(configs)
        self.channels = min(_filters(configs), len(self.targets.output_names))
        self.groups = []
        for patch in dict.fromkeys(config.settings.patch for config in configs):
            own = [one for one in networks if one.config.settings.patch == patch]
            # A scan's last batch is filled up, which must stay a small part of its work.
            usual = window_count(self.plan.cohort.median_shape, patch)
            size = max(1, min(usual // 4, *(one.most_windows for one in own)))
            self.groups.append(Group(patch, size, own))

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
        heads = [one.head(covariates) for group in self.groups for one in group.networks]
        kernel, bias = np.concatenate([k for k, _ in heads]), sum(b for _, b in heads)

        def scores_of(values: np.ndarray) -> np.ndarray:
            if self._head_last:
                values = values @ kernel
                values += bias
            return self.targets.class_scores(values / len(heads) if len(heads) > 1 else values)

        classes = len(self.targets.labels) if probabilities else 0
        _require_room(0, classes * math.prod(grid.shape))
        task = Task(
            image,
            grid,
            crop,
            covariates,
            self.plan,
            self.groups,
            self._head_last,
            self.channels,
            scores_of,
            classes,
        )
        return self._on_device(task) or _streamed(task)


def _filters(configs: Sequence[RunConfig]) -> int:
    return sum(config.settings.network.widths[0] for config in configs)


def _streamed(task: Task) -> Restored:
    """On the host, holding one layer of windows at a time."""
    shape = as_shape(task.image.shape[:3])
    axis = sliding_axis(shape, task.groups[0].patch)
    layers = sum(min(1, group.patch[axis] / shape[axis]) for group in task.groups)
    probabilities = task.probabilities * math.prod(task.grid.shape)
    _require_room(layers * math.prod(shape) * task.channels, probabilities)

    def joined(parts: Sequence[np.ndarray]) -> np.ndarray:
        if len(parts) == 1:
            return parts[0]
        return np.concatenate(parts, axis=-1) if task.side_by_side else sum(parts[1:], parts[0])

    def answers(group: Group, windows: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        def answer(batch: np.ndarray) -> np.ndarray:
            return joined([np.asarray(one(batch, task.covariates)) for one in group.networks])

        batches = in_batches(windows, group.windows_per_batch)
        found = itertools.chain.from_iterable(ahead(answer, batches))
        # Not the answers to the windows that only fill up the last batch.
        return itertools.islice(found, window_count(shape, group.patch))

    streams = [slide(task.image, one.patch, axis, partial(answers, one)) for one in task.groups]
    planes = Planes(map(joined, zip(*streams, strict=True)), shape, axis)
    return restore(planes, task.grid, task.crop, task.plan, task.scores_of, task.probabilities)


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
