"""Runs the networks on the views of a scan, blends their windows and chooses the classes.

Everything streams plane by plane, so no volume of scores is ever held.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from prep.core import machine
from prep.core.findings import BadCase
from prep.core.grid import Box, Grid, Shape
from prep.core.resample import Scale
from prep.core.threads import map_in_background
from train.config.covariates import Row
from train.config.run_folder import RunConfig
from train.predict.planes import Plane, Restored, resample_planes, restore
from train.predict.uncertainty import Uncertainty
from train.predict.windows import (
    OVERLAP,
    PlacedWindow,
    air_test,
    background_answer,
    in_batches,
    placed_windows,
    slide,
    sliding_axis,
    window_for,
)

_SAMPLED_PER_PLANE = 1 << 14


class WindowFunction(Protocol):
    """Describes a trained network on any runtime, which takes up to `most_windows` at once."""

    config: RunConfig
    most_windows: int

    def __call__(self, windows: Any, covariates: Row, copies: list[Any] | None = None) -> Any:
        """Returns logits, or the features before the head where `head_comes_last`.

        `copies` gets the answer of each mirrored copy, on the windows' `lattice`.
        """

    def head(self, covariates: Row) -> tuple[np.ndarray, np.ndarray]:
        """Returns the matrix and the bias that turn features into logits."""

    def unmirrored(self) -> "WindowFunction":
        """Returns the same network with no mirrored copies."""

    @property
    def in_float32(self) -> "WindowFunction | None":
        """Gives the same network at full precision, or None if it has that already."""


class NetworkGroup(NamedTuple):
    """Holds the networks that share a spacing and a patch, and so their windows."""

    scale: Scale
    patch: Shape
    windows_per_batch: int
    networks: Sequence[WindowFunction]
    overlap: float = OVERLAP

    def fitted(self, shape: Sequence[int]) -> "NetworkGroup":
        """Returns the group with one larger window for that shape, if all its networks take it."""
        window, *others = {window_for(shape, network.config) for network in self.networks}
        if others or window == self.patch:
            return self
        return self._replace(patch=window, windows_per_batch=1)


class View(NamedTuple):
    """Holds what a group is shown. `weights` resample its answer to the task's box, by axis."""

    group: NetworkGroup
    image: np.ndarray
    weights: Sequence[np.ndarray]


class PredictionTask:
    """Blends the answers to one view for each group of networks, and adds to `uncertainty`."""

    def __init__(
        self, views: Sequence[View], covariates: Row, uncertainty: Uncertainty | None
    ) -> None:
        self.views = views
        self.covariates = covariates
        self.uncertainty = uncertainty
        networks = [network for view in views for network in view.group.networks]
        configs = [network.config for network in networks]
        self._targets = configs[0].targets
        # Answers lie side by side if they are features, and are added if they are logits.
        self.side_by_side = head_comes_last(configs)
        self._channels = min(_filters(configs), len(self._targets.output_names))
        kernels, self._biases = zip(
            *(network.head(covariates) for network in networks), strict=True
        )
        self._kernel = np.concatenate(kernels)
        # `_scores_of` is linear, so what it does to zero and to each channel describes it.
        (bias,) = self._scores_of(np.zeros((1, self._channels), np.float32))
        matrix = self._scores_of(np.eye(self._channels, dtype=np.float32)) - bias
        if not (np.isfinite(matrix).all() and np.isfinite(bias).all()):
            raise _not_finite()
        # Side by side, one group's answer for air cannot be chosen without those of the others.
        is_shared = self.side_by_side and len(views) > 1
        self._for_air = None if is_shared else background_answer(matrix, bias)

    def run(self, grid: Grid, box: Box, probabilities: int) -> Restored:
        """Predicts `box` of `grid`. `probabilities` is the number of classes, if wanted."""
        first = self.views[0]
        axis = sliding_axis(first.image.shape[:3], first.group.patch)
        layer_voxels = sum(
            min(1, view.group.patch[axis] / view.image.shape[axis]) * view.image[..., 0].size
            for view in self.views
        )
        require_room(layer_voxels * self._channels, probabilities * math.prod(grid.shape))
        by_view = [self._planes(view, axis) for view in self.views]
        planes = map(self._noted, map(self._merged, zip(*by_view, strict=True)))
        return restore(planes, axis, grid, box, self._scores_of, probabilities)

    def _scores_of(self, values: np.ndarray) -> np.ndarray:
        """Turns … × channels into … × classes."""
        if self.side_by_side:
            values = values @ self._kernel
            values += sum(self._biases)
        count = len(self._biases)
        return self._targets.class_scores(values / count if count > 1 else values)

    def _planes(self, view: View, axis: int) -> Iterator[Plane]:
        answers = partial(self._answers, view, axis)
        blended = slide(view.image, view.group.patch, axis, answers, view.group.overlap)
        return resample_planes(blended, view.weights, axis)

    def _answers(
        self, view: View, axis: int, windows: Iterable[np.ndarray]
    ) -> Iterator[np.ndarray]:
        """Yields an answer for each window. The networks are not asked about those of air."""
        group, for_air = view.group, self._for_air
        placed = placed_windows(view.image.shape[:3], group.patch, axis, group.overlap)
        is_air = air_test(group.networks[0].config.plan, view.image)
        needed = [for_air is None or not is_air(view.image[window.box]) for window in placed]
        answers = self._ask(
            group, itertools.compress(windows, needed), itertools.compress(placed, needed)
        )
        for is_needed in needed:
            if is_needed or for_air is None:
                yield next(answers)
            else:
                yield np.broadcast_to(for_air, (*group.patch, len(for_air)))

    def _ask(
        self, group: NetworkGroup, windows: Iterable[np.ndarray], placed: Iterator[PlacedWindow]
    ) -> Iterator[np.ndarray]:
        """Yields the group's answer for each window, and then for those that fill up the batch."""

        def answer(batch: np.ndarray) -> tuple[np.ndarray, list[list[Any]]]:
            pairs = [_finite_answer(network, batch, self.covariates) for network in group.networks]
            return self._joined([mean for mean, _ in pairs]), [copies for _, copies in pairs]

        size = group.windows_per_batch
        for answers, copies in map_in_background(answer, in_batches(windows, size)):
            self._compare(group, copies, list(itertools.islice(placed, size)))
            yield from answers

    def _merged(self, planes: Sequence[Plane]) -> Plane:
        """Joins the views' planes, which have only the scan's grid in common."""
        if len(planes) == 1:
            return planes[0]
        return Plane.on_grid(self._joined([plane.resampled() for plane in planes]))

    def _joined(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        if len(parts) == 1:
            return parts[0]
        return np.concatenate(parts, axis=-1) if self.side_by_side else sum(parts[1:], parts[0])

    def _compare(
        self, group: NetworkGroup, copies: Sequence[list[Any]], windows: Sequence[PlacedWindow]
    ) -> None:
        """Notes how well the copies agree on one batch. `copies` has a list from each network."""
        if self.uncertainty is None or sum(map(len, copies)) < 2:
            return
        votes = []
        for network, samples in zip(group.networks, copies, strict=True):
            kernel, bias = network.head(self.covariates)
            for sample in map(np.asarray, samples):
                logits = sample @ kernel + bias if self.side_by_side else sample
                votes.append(network.config.targets.class_scores(logits).argmax(axis=-1))
        for classes, window in zip(np.stack(votes, axis=1), windows, strict=False):
            self.uncertainty.add_copies(classes, window.weights)

    def _noted(self, plane: Plane) -> Plane:
        """Notes the probabilities of a sample of the plane's voxels, and returns the plane."""
        if self.uncertainty:
            step = math.ceil((plane.voxels / _SAMPLED_PER_PLANE) ** 0.5)
            scores = self._scores_of(plane.resampled(step))
            self.uncertainty.add_scores(scores.reshape(-1, scores.shape[2]))
        return plane


def head_comes_last(configs: Sequence[RunConfig]) -> bool:
    """Tells whether the networks' last convolution is applied after blending and resampling.

    All three are linear. With more classes than filters, this spares most of the memory and work.
    """
    return _filters(configs) < len(configs[0].targets.output_names)


def require_room(blended: float, probabilities: int) -> None:
    """Raises `BadCase` if so many float32 values do not fit in the machine's memory.

    The system would else kill the command, with the scans after this one undone.
    """
    needed, total = 4 * (blended + probabilities), machine.total_bytes()
    if needed > 0.8 * total:
        remedy = "Leave out --probabilities" if probabilities else "Crop the scan"
        raise BadCase(
            "too-large",
            f"its scores need {needed / 1e9:.0f} GB, and the machine has {total / 1e9:.0f} GB",
            f"{remedy}, or use a machine with more memory.",
        )


def _filters(configs: Sequence[RunConfig]) -> int:
    """Counts the features before the heads. A user's network shows only its logits."""
    return sum(
        len(config.targets.output_names)
        if config.settings.own
        else config.settings.network.widths[0]
        for config in configs
    )


def _finite_answer(
    network: WindowFunction, windows: np.ndarray, covariates: Row
) -> tuple[np.ndarray, list[Any]]:
    """Returns the answer and its copies' samples, in float32 if a lower precision overflows."""
    copies: list[Any] = []
    answer = np.asarray(network(windows, covariates, copies))
    if np.isfinite(answer).all():
        return answer, copies
    exact = network.in_float32
    if exact is None:
        raise _not_finite()
    return _finite_answer(exact, windows, covariates)


def _not_finite() -> BadCase:
    return BadCase(
        "non-finite-output",
        "the network's scores are NaN or infinite, even in float32",
        "Check the scan's intensities and covariates. If every scan fails, train the model again "
        "with a lower --learning-rate.",
    )
