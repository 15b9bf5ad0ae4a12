"""Guesses what went wrong with a mask, by trying on it the repair of each usual mistake."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from prep.findings import counted
from prep.pictures import busiest_point
from prep.scans.grid import Spacing
from train.config.targets import UNLABELLED

_MOST_POINTS = 50_000
_SIDES = (("left", "right"), ("back", "front"), ("foot", "head"))
_PLANES = ("sagittal", "coronal", "axial")
_MOST_STEPS = 20


class Repair(NamedTuple):
    """`dice` is the mean over labels after it."""

    dice: float
    kind: str
    detail: str


class Comparison:
    """A mask as a sample of its labelled voxels, so that a repair costs the same at any size."""

    def __init__(
        self, truth: np.ndarray, predicted: np.ndarray, classes: int, unknown: Sequence[int]
    ) -> None:
        unjudged = (truth == UNLABELLED) | np.isin(predicted, unknown)
        self._predicted = np.where(unjudged, 0, predicted)
        self._truth = np.where(unjudged | np.isin(truth, unknown), 0, truth)
        self._count = classes
        self._points, self._classes, self._weight = self._sample(self._truth)
        self._found, self._found_classes, self._found_weight = self._sample(self._predicted)
        self._true_sizes = self._sizes(self._classes) * self._weight
        self._found_sizes = self._sizes(self._found_classes) * self._found_weight

    def dice(self) -> float:
        return self._dice(self._points, self._classes)

    def worst_point(self) -> tuple[int, int, int] | None:
        """In the plane where the two differ most."""
        differs = self._truth != self._predicted
        return busiest_point(differs) if differs.any() else None

    def repairs(self, spacing_mm: Spacing, names: Sequence[str]) -> Iterator[Repair]:
        if len(self._points) and len(self._found):
            yield self._shifted(spacing_mm)
            yield from self._mirrored()
            yield from self._swapped(names)
            yield from self._gaps()

    def _shifted(self, spacing_mm: Spacing) -> Repair:
        def dice(shift: np.ndarray) -> float:
            return self._dice(self._points - shift, self._classes)

        shift = np.rint(self._points.mean(axis=0) - self._found.mean(axis=0)).astype(int)
        steps = [np.zeros(3, int), *np.eye(3, dtype=int), *-np.eye(3, dtype=int)]
        for _ in range(_MOST_STEPS):
            if not (step := max(steps, key=lambda step: dice(shift + step))).any():
                break
            shift += step
        parts = [
            f"{abs(voxels) * size:.3g} mm towards the {sides[int(voxels > 0)]}"
            for voxels, size, sides in zip(shift, spacing_mm, _SIDES, strict=True)
            if voxels
        ]
        return Repair(dice(shift), "shifted", f"it lies {' and '.join(parts)}")

    def _mirrored(self) -> Iterator[Repair]:
        last = np.array(self._truth.shape) - 1
        for axes in ((0,), (1,), (2,), (0, 1)):  # The last is LPS taken for RAS.
            flipped = np.where(np.isin(range(3), axes), last - self._points, self._points)
            sides = " and ".join(" to ".join(_SIDES[axis]) for axis in axes)
            yield Repair(self._dice(flipped, self._classes), "mirrored", f"it is flipped {sides}")

    def _swapped(self, names: Sequence[str]) -> Iterator[Repair]:
        confused = np.zeros((self._count, self._count))
        np.add.at(confused, (self._classes, self._at(self._points)), 1)
        both = np.triu(
            (confused + confused.T) / np.maximum(1, np.add.outer(*[confused.sum(axis=1)] * 2)), 1
        )
        both[0] = 0
        if both.any():
            first, second = divmod(int(both.argmax()), self._count)
            table = np.arange(self._count)
            table[[first, second]] = second, first
            dice = self._dice(self._points, table[self._classes], self._true_sizes[table])
            yield Repair(
                dice, "labels swapped", f"{names[first]} and {names[second]} have changed places"
            )

    def _gaps(self) -> Iterator[Repair]:
        for axis in range(3):
            others = tuple(other for other in range(3) if other != axis)
            is_blank = self._truth.max(axis=others) == 0
            skipped = is_blank[self._found[:, axis]]
            if skipped.any():
                sizes = self._sizes(self._found_classes[~skipped]) * self._found_weight
                dice = self._dice(self._points, self._classes, found_sizes=sizes)
                count = len(np.unique(self._found[skipped, axis]))
                slices = counted(count, f"{_PLANES[axis]} slice")
                yield Repair(dice, "slices missing", f"it is empty in {slices} with structures")

    def _dice(
        self,
        points: np.ndarray,
        classes: np.ndarray,
        true_sizes: np.ndarray | None = None,
        found_sizes: np.ndarray | None = None,
    ) -> float:
        shared = self._sizes(classes[self._at(points) == classes]) * self._weight
        sizes = self._true_sizes if true_sizes is None else true_sizes
        sizes = sizes + (self._found_sizes if found_sizes is None else found_sizes)
        return float(np.mean(2 * shared[sizes > 0] / sizes[sizes > 0])) if sizes.any() else 1.0

    def _at(self, points: np.ndarray) -> np.ndarray:
        within = points.clip(0, np.array(self._truth.shape) - 1)
        return np.asarray(self._predicted[tuple(within.T)] * (within == points).all(axis=1))

    def _sizes(self, classes: np.ndarray) -> np.ndarray:
        return np.bincount(classes, minlength=self._count).astype(float)

    @staticmethod
    def _sample(classes: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
        """Voxels with their classes, and how many each stands for."""
        places = np.flatnonzero(classes)
        weight = max(1.0, len(places) / _MOST_POINTS)
        if weight > 1:
            places = np.random.default_rng(0).choice(places, _MOST_POINTS, replace=False)
        points = np.unravel_index(places, classes.shape)
        return np.stack(points, axis=1), classes[points], weight
