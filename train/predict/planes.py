"""Takes a network's scores, plane by plane, back to classes on the scan's grid."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from prep.core.grid import Box, Grid

# No class has this number.
_UNDECIDED = 255
# From … × channels to … × classes. It must be linear, as it is applied before or after resampling.
ScoresOf = Callable[[np.ndarray], np.ndarray]


class Line(NamedTuple):
    """Interpolates one axis: each new voxel lies `share` of the way from `first` to `last`."""

    first: np.ndarray
    last: np.ndarray
    share: np.ndarray

    @classmethod
    def of(cls, weights: np.ndarray) -> Self:
        """Reads one matrix of `linear_weights`."""
        first = (weights != 0).argmax(axis=1)
        last = first + np.count_nonzero(weights, axis=1) - 1
        return cls(first, last, weights[np.arange(len(weights)), last])

    def at(self, chosen: slice | np.ndarray) -> "Line":
        """Keeps only those of the new voxels."""
        return Line(self.first[chosen], self.last[chosen], self.share[chosen])

    @property
    def interpolates(self) -> bool:
        """Tells whether any new voxel lies between two old ones."""
        return bool((self.first != self.last).any())

    def resample(self, plane: np.ndarray, axis: int) -> np.ndarray:
        """Resamples the rows or the columns of a plane, which has its channels last."""
        first = plane.take(self.first, axis)
        if not self.interpolates:
            return first
        # NumPy is slow to broadcast along a short last axis.
        share = np.tile(self.share[:, None], plane.shape[2]) if axis else self.share[:, None, None]
        return _between(first, plane.take(self.last, axis), share)


class Plane(NamedTuple):
    """Holds rows × columns × channels, and the lines that would take them to the scan's grid."""

    values: np.ndarray
    down: Line
    across: Line

    @classmethod
    def on_grid(cls, values: np.ndarray) -> Self:
        """Wraps values that lie on the scan's grid already."""
        rows, columns = (np.arange(size) for size in values.shape[:2])
        return cls(values, *(Line(line, line, np.zeros(len(line))) for line in (rows, columns)))

    @property
    def voxels(self) -> int:
        """Counts the plane's voxels on the scan's grid."""
        return len(self.down.first) * len(self.across.first)

    def resampled(self, step: int = 1) -> np.ndarray:
        """Returns the values on the scan's grid, at every `step`-th row and column."""
        down, across = (line.at(slice(None, None, step)) for line in (self.down, self.across))
        return across.resample(down.resample(self.values, 0), 1)

    def classes(self, scores_of: ScoresOf) -> np.ndarray:
        """Returns the class with the best score in each voxel of the scan's grid.

        A class that leads in four neighbours leads everywhere between them, so the scores are
        interpolated only along the structures' outlines.
        """
        best = scores_of(self.values).argmax(axis=-1).astype(np.uint8)
        if self.down.interpolates:
            best[:-1][best[:-1] != best[1:]] = _UNDECIDED
        if self.across.interpolates:
            best[:, :-1][best[:, :-1] != best[:, 1:]] = _UNDECIDED
        classes = best.take(self.across.first, 1).take(self.down.first, 0)
        rows, columns = np.divmod(np.flatnonzero(classes == _UNDECIDED), classes.shape[1])
        down, across = self.down.at(rows), self.across.at(columns)
        left, right = (
            _between(self.values[down.first, at], self.values[down.last, at], down.share[:, None])
            for at in (across.first, across.last)
        )
        classes[rows, columns] = scores_of(_between(left, right, across.share[:, None])).argmax(1)
        return np.asarray(classes)


class Restored(NamedTuple):
    """A prediction on the scan's grid, of which only `box` was shown to the network.

    `classes` is uint8 X × Y × Z, and `probabilities`, if asked for, float32 X × Y × Z × classes.
    """

    classes: np.ndarray
    probabilities: np.ndarray | None
    box: Box


def resample_planes(
    planes: Iterable[np.ndarray], weights: Sequence[np.ndarray], axis: int
) -> Iterator[Plane]:
    """Applies `linear_weights` to a volume that comes plane by plane along `axis`, channels last.

    Only two planes are held, so memory does not grow with the volume's length.
    """
    lines = list(map(Line.of, weights))
    along = lines.pop(axis)
    source = enumerate(planes)
    held: dict[int, np.ndarray] = {}
    for first, last, share in zip(*along, strict=True):
        while last not in held:
            index, plane = next(source)
            held = {n: earlier for n, earlier in held.items() if n >= first} | {index: plane}
        values = held[first] if first == last else _between(held[first], held[last], share)
        yield Plane(values, *lines)


def restore(
    planes: Iterable[Plane],
    axis: int,
    grid: Grid,
    box: Box,
    scores_of: ScoresOf = np.asarray,
    probabilities: int = 0,
) -> Restored:
    """Chooses the best class of each voxel of `grid`, from the planes of `box` along `axis`.

    `probabilities` is the number of classes, if theirs are wanted.
    """
    classes = np.zeros(grid.shape, np.uint8, order="F" if axis == 2 else "C")
    shares = None
    if probabilities:
        shares = np.zeros((*grid.shape, probabilities), np.float32, order="F")
        shares[..., 0] = 1  # Whatever lies outside the box is certain to be background.
    for index, plane in enumerate(planes):
        np.moveaxis(classes[box], axis, 0)[index] = plane.classes(scores_of)
        if shares is not None:
            scores = scores_of(plane.resampled())
            np.moveaxis(shares[box], axis, 0)[index] = special.softmax(scores, axis=-1)
    return Restored(classes, shares, box)


def _between(first: np.ndarray, last: np.ndarray, share: np.ndarray) -> np.ndarray:
    values = last - first
    values *= share
    values += first
    return np.asarray(values)
