"""A record's voxels at another spacing, so that one data set serves every budget.

Training and prediction both come through here. A coarser voxel is the mean of those that it covers,
so noise falls and no thin structure slips between two samples.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from prep.scans.grid import Box, Shape, Spacing, as_shape, as_spacing, whole
from prep.voxels.resample import (
    CUBIC,
    LINEAR,
    NEAREST,
    coarse_axis,
    line_weights,
    resampled_shape,
    through,
    vote,
    within_float16,
)

# A little over two, as shapes are rounded.
_OWN_SLICES = 2.1


class Scale(NamedTuple):
    """From the spacing of the records to that of a network. Arrays have z fastest in memory."""

    stored_mm: Spacing
    spacing_mm: Spacing

    def for_scan(self, stored: Sequence[int], scanned: Sequence[int]) -> "Scale":
        """With the scan's own thick slices, if they are within a factor of two of the spacing.

        Else some would be shown twice, or never be predicted. `scanned` is its cropped shape.
        """
        thick = coarse_axis(self.stored_mm)
        if thick is None or self.spacing_mm[thick] <= self.stored_mm[thick]:
            return self
        own_mm = self.stored_mm[thick] * stored[thick] / min(stored[thick], scanned[thick])
        if not 1 / _OWN_SLICES <= own_mm / self.spacing_mm[thick] <= _OWN_SLICES:
            return self
        spacing = [own_mm if axis == thick else size for axis, size in enumerate(self.spacing_mm)]
        return Scale(self.stored_mm, as_spacing(spacing))

    def most_shape(self, stored: Sequence[int]) -> Shape:
        """The largest that `for_scan` can give."""
        shape, thick = list(self.shape(stored)), coarse_axis(self.stored_mm)
        if thick is not None and shape[thick] < stored[thick]:
            shape[thick] = min(stored[thick], math.ceil(_OWN_SLICES * (shape[thick] + 0.5)))
        return as_shape(shape)

    def shape(self, stored: Sequence[int]) -> Shape:
        return resampled_shape(stored[:3], self.stored_mm, self.spacing_mm)

    def image(self, stored: np.ndarray, box: Box | None = None) -> np.ndarray:
        """float16 X × Y × Z × C. Only `box` of the result is computed."""
        shape = self.shape(stored.shape)
        box = box or whole(shape)
        if shape == stored.shape[:3]:
            return stored[box]
        weights = _weights(stored.shape, shape, coarse_axis(self.stored_mm), CUBIC)
        rows = [matrix[side] for matrix, side in zip(weights, box, strict=True)]
        used = [slice(*np.flatnonzero(one.any(axis=0))[[0, -1]] + [0, 1]) for one in rows]
        parts = {2 - a: rows[a][:, used[a]] for a in range(3) if shape[a] != stored.shape[a]}
        result = np.empty((*map(len, rows), stored.shape[3]), np.float16)
        for channel in range(stored.shape[3]):
            values = through(stored[..., channel][tuple(used)].T, parts).T
            result[..., channel] = within_float16(values)
        return result

    def classes(self, stored: np.ndarray, unknown: int | None = None) -> np.ndarray:
        """Each voxel takes the class that fills most of it. `unknown` has no vote, and remains
        only where nothing else is: a lone annotated slice is never lost.
        """
        shape = self.shape(stored.shape)
        if shape == stored.shape:
            return stored
        if unknown is None or (known := np.not_equal(stored.T, unknown)).all():
            weights = _weights(stored.shape, shape, coarse_axis(self.stored_mm), LINEAR)
            return vote(stored.T, weights[::-1]).T
        weights = _weights(stored.shape, shape, None, LINEAR)[::-1]
        voters = through(known, dict(enumerate(weights)))
        result = vote(stored.T * known, weights, voters)
        result[voters == 0] = unknown
        return result.T


def _weights(old: Sequence[int], new: Shape, thick: int | None, finer: int) -> list[np.ndarray]:
    """Thick slices are picked, and never mixed. `finer` is the order for an axis that grows."""
    return [
        line_weights(old[a], new[a], NEAREST if a == thick else finer)
        if a == thick or new[a] >= old[a]
        else _means(old[a], new[a])
        for a in range(3)
    ]


def _means(old: int, new: int) -> np.ndarray:
    # In whole numbers, so that voxels which only touch share exactly nothing.
    coarse, fine = old * np.arange(new)[:, None], new * np.arange(old)
    shared = np.minimum(coarse + old, fine + new) - np.maximum(coarse, fine)
    return (np.maximum(shared, 0) / old).astype(np.float32)
