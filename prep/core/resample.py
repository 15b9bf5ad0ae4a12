"""Resamples volumes, for conversion, training and prediction alike.

Between two grids with the same outer faces, spline interpolation is linear in the voxels and
separable. So each axis is one banded matrix from `line_weights`, which gives the values of
`ndimage.zoom(grid_mode=True, mode="nearest")` at the speed of BLAS.
"""

import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from prep.core.grid import Box, Shape, Spacing, as_shape, as_spacing, bounding_box, whole

# The orders of splines. With MEAN a voxel is the mean of those that it covers, so noise falls and
# no thin structure slips between two samples.
NEAREST, LINEAR, CUBIC, MEAN = 0, 1, 3, -1
# Slices that are this many times thicker than the finest spacing are picked, and never mixed.
ANISOTROPY = 3.0
_BLOCK_ROWS = 48
_SLAB_VOXELS = 1 << 20
# Within this factor a scan keeps its own thick slices. It is over two, as shapes are rounded.
_OWN_SLICES = 2.1


class Scale(NamedTuple):
    """The resampling from the records' spacing to a network's. Arrays have z fastest in memory."""

    stored_mm: Spacing
    spacing_mm: Spacing

    def for_scan(self, stored: Sequence[int], scanned: Sequence[int]) -> "Scale":
        """Takes the scan's own thick slices, if they are within a factor of two of the spacing.

        Otherwise some would be shown twice, or never be predicted. `scanned` is its cropped shape.
        """
        thick = coarse_axis(self.stored_mm)
        if thick is None or self.spacing_mm[thick] <= self.stored_mm[thick]:
            return self
        own_mm = self.stored_mm[thick] * stored[thick] / min(stored[thick], scanned[thick])
        if not 1 / _OWN_SLICES <= own_mm / self.spacing_mm[thick] <= _OWN_SLICES:
            return self
        spacing = [own_mm if axis == thick else size for axis, size in enumerate(self.spacing_mm)]
        return Scale(self.stored_mm, as_spacing(spacing))

    def largest_shape(self, stored: Sequence[int]) -> Shape:
        """Returns the largest shape that `for_scan` can lead to."""
        shape, thick = list(self.shape(stored)), coarse_axis(self.stored_mm)
        if thick is not None and shape[thick] < stored[thick]:
            shape[thick] = min(stored[thick], math.ceil(_OWN_SLICES * (shape[thick] + 0.5)))
        return as_shape(shape)

    def shape(self, stored: Sequence[int]) -> Shape:
        """Returns the shape of a stored volume at the network's spacing."""
        return resampled_shape(stored[:3], self.stored_mm, self.spacing_mm)

    def _orders(self, finer: int, *, mix_slices: bool = False) -> list[int]:
        """Returns the order of `line_weights` for each axis, which is `finer` where one grows."""
        orders = [MEAN if new > old else finer for old, new in zip(*self, strict=True)]
        thick = coarse_axis(self.stored_mm)
        if thick is not None and not mix_slices:
            orders[thick] = NEAREST
        return orders

    def image(self, stored: np.ndarray, box: Box | None = None) -> np.ndarray:
        """Resamples a float16 X × Y × Z × C image. Only `box` of the result is computed."""
        shape = self.shape(stored.shape)
        box = box or whole(shape)
        if shape == stored.shape[:3]:
            return stored[box]
        weights = _volume_weights(stored.shape, shape, self._orders(CUBIC))
        rows = [matrix[side] for matrix, side in zip(weights, box, strict=True)]
        used = list(map(_used_columns, rows))
        parts = {2 - a: rows[a][:, used[a]] for a in range(3) if shape[a] != stored.shape[a]}
        result = np.empty((*map(len, rows), stored.shape[3]), np.float16)
        for channel in range(stored.shape[3]):
            values = apply_weights(stored[..., channel][tuple(used)].T, parts).T
            result[..., channel] = within_float16(values)
        return result

    def classes(
        self, stored: np.ndarray, unknown: int | None = None, *, mix_slices: bool = True
    ) -> np.ndarray:
        """Gives each voxel the class that fills most of it.

        `unknown` has no vote, and remains only where nothing else is, so that a lone annotated
        slice is never lost. Without `mix_slices`, each thick slice takes only its own annotation.
        """
        shape = self.shape(stored.shape)
        if shape == stored.shape:
            return stored
        if unknown is None or (known := np.not_equal(stored.T, unknown)).all():
            weights = _volume_weights(stored.shape, shape, self._orders(LINEAR))
            return vote(stored.T, weights[::-1]).T
        orders = self._orders(LINEAR, mix_slices=mix_slices)
        weights = _volume_weights(stored.shape, shape, orders)[::-1]
        voters = apply_weights(known, dict(enumerate(weights)))
        result = vote(stored.T * known, weights, voters)
        result[voters == 0] = unknown
        return result.T


def resampled_shape(shape: Sequence[int], spacing_mm: Spacing, target_mm: Spacing) -> Shape:
    """Returns the shape that covers the same extent at another spacing."""
    sizes = zip(shape, spacing_mm, target_mm, strict=True)
    return as_shape([max(1, round(size * (old / new))) for size, old, new in sizes])


def coarse_axis(*spacings_mm: Spacing) -> int | None:
    """Finds the one axis, if any, whose slices are too far apart to interpolate between."""
    for spacing in spacings_mm:
        if max(spacing) > ANISOTROPY * min(spacing):
            return spacing.index(max(spacing)) if spacing.count(max(spacing)) == 1 else None
    return None


def resample_image(voxels: np.ndarray, shape: Shape, coarse: int | None) -> np.ndarray:
    """Resamples cubically within the source's range of values, with whole slices along `coarse`."""
    if voxels.shape == shape:
        return voxels
    smooth = tuple(axis for axis in range(3) if axis != coarse)
    low, high = voxels.min(axis=smooth, keepdims=True), voxels.max(axis=smooth, keepdims=True)
    resized = [axis for axis in smooth if voxels.shape[axis] != shape[axis]]
    voxels = apply_weights(
        voxels, {axis: line_weights(voxels.shape[axis], shape[axis], CUBIC) for axis in resized}
    )
    np.clip(voxels, low, high, out=voxels)
    if coarse is not None and voxels.shape[coarse] != shape[coarse]:
        voxels = voxels.T.take(_nearest(voxels.shape[coarse], shape[coarse]), axis=2 - coarse).T
    return voxels


def resample_classes(classes: np.ndarray, shape: Shape, coarse: int | None) -> np.ndarray:
    """Gives each voxel the class with the largest linear weight. Foreground wins a tie."""
    if classes.shape == shape:
        return classes
    return vote(classes, linear_weights(classes.shape, shape, coarse))


def resample_affine(
    voxels: np.ndarray, to_source: np.ndarray, shape: Shape, *, order: int, fill: float
) -> np.ndarray:
    """Resamples onto a grid that may be shifted or turned, which no matrix for each axis can do.

    `to_source` maps the new indices to the old. Whatever lies outside the source becomes `fill`.
    """

    def sample(source: np.ndarray, order: int, mode: str) -> np.ndarray:
        result = np.empty(shape, source.dtype, order="F")
        ndimage.affine_transform(source, to_source, output=result, order=order, mode=mode)
        return result

    result = sample(voxels.astype(np.float32) if order else voxels, order, "nearest")
    result[sample(np.ones(voxels.shape, np.uint8), NEAREST, "grid-constant") == 0] = fill
    return result


@lru_cache(maxsize=32)
def line_weights(old: int, new: int, order: int) -> np.ndarray:
    """Returns the `new` × `old` matrix that resamples a line. It is cached, so never change it."""
    if order == NEAREST or old == new:
        return np.eye(old, dtype=np.float32)[_nearest(old, new)]
    if order == MEAN:
        # In whole numbers, so that voxels which only touch share exactly nothing.
        coarse, fine = old * np.arange(new)[:, None], new * np.arange(old)
        shared = np.minimum(coarse + old, fine + new) - np.maximum(coarse, fine)
        return (np.maximum(shared, 0) / old).astype(np.float32)
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    weights = np.zeros((new, old), np.float32)
    # A voxel's influence falls below float32's precision within 16 voxels, so impulses 40 apart
    # do not meet, and one interpolation yields every 40th column.
    period = min(old, 40)
    for first in range(period):
        comb = np.zeros(old)
        comb[first::period] = 1
        response = ndimage.map_coordinates(comb, [centres], order=order, mode="nearest")
        teeth = np.clip(np.rint((centres - first) / period), 0, (old - 1 - first) // period)
        weights[np.arange(new), first + period * teeth.astype(int)] = response
    weights[np.abs(weights) < 1e-8] = 0
    return weights


def linear_weights(old: Sequence[int], new: Shape, coarse: int | None) -> list[np.ndarray]:
    """Returns each axis's matrix for linear interpolation, with whole slices along `coarse`."""
    return _volume_weights(old, new, [NEAREST if axis == coarse else LINEAR for axis in range(3)])


def apply_weights(voxels: np.ndarray, weights: Mapping[int, np.ndarray]) -> np.ndarray:
    """Resamples a volume by a matrix for each of the given axes."""
    in_plane = [axis for axis in (0, 1) if axis in weights]
    if in_plane:
        # Slab by slab, which stays in the cache and spares a volume-sized intermediate.
        shape = [
            len(weights[axis]) if axis in in_plane else size
            for axis, size in enumerate(voxels.shape)
        ]
        result = np.empty(shape, np.float32, order="F")
        step = max(1, _SLAB_VOXELS // (shape[0] * shape[1]))
        for z in range(0, shape[2], step):
            slab = voxels[:, :, z : z + step]
            for axis in in_plane:
                slab = apply_axis_weights(slab, weights[axis], axis)
            result[:, :, z : z + step] = slab
        voxels = result
    return apply_axis_weights(voxels, weights[2], 2) if 2 in weights else voxels


def apply_axis_weights(voxels: np.ndarray, weights: np.ndarray, axis: int) -> np.ndarray:
    """Resamples one axis, multiplying only the band of the matrix that is not zero."""
    source = np.asfortranarray(voxels, np.float32).T
    slower, faster = math.prod(voxels.shape[axis + 1 :]), math.prod(voxels.shape[:axis])
    source = source.reshape(slower, voxels.shape[axis], faster)
    result = np.empty((slower, len(weights), faster), np.float32)
    for start in range(0, len(weights), _BLOCK_ROWS):
        rows = slice(start, start + _BLOCK_ROWS)
        band = _used_columns(weights[rows])
        if faster == 1:
            np.matmul(source[:, band, 0], weights[rows, band].T, out=result[:, rows, 0])
        else:
            np.matmul(weights[rows, band], source[:, band], out=result[:, rows])
    shape = [len(weights) if other == axis else size for other, size in enumerate(voxels.shape)]
    return result.reshape(shape[::-1]).T


def vote(
    classes: np.ndarray, weights: Sequence[np.ndarray], voters: np.ndarray | None = None
) -> np.ndarray:
    """Picks the class with most weight. `voters` is the weight of all classes, if it is not 1."""
    shape = tuple(map(len, weights))
    result = np.zeros(shape, np.uint8, order="F")
    # Zeroed pages cost nothing until touched, and each class touches only its own box.
    best, foreground = (np.zeros(shape, np.float32, order="F") for _ in range(2))
    reached = []
    for number, box in class_boxes(classes):
        rows = [
            np.flatnonzero(w[:, side].any(axis=1)) for w, side in zip(weights, box, strict=True)
        ]
        if not all(indices.size for indices in rows):
            continue
        target = tuple(slice(indices[0], indices[-1] + 1) for indices in rows)
        parts = [w[new, old] for w, new, old in zip(weights, target, box, strict=True)]
        share = apply_weights(classes[box] == number, dict(enumerate(parts)))
        np.copyto(result[target], number, where=share > best[target])
        np.maximum(best[target], share, out=best[target])
        foreground[target] += share
        reached.append(target)
    for target in reached:
        total = 1 if voters is None else voters[target]
        np.copyto(result[target], 0, where=best[target] + foreground[target] < total - 1e-5)
    return result


def class_boxes(classes: np.ndarray) -> list[tuple[int, Box]]:
    """Lists each foreground class that is present, with the box around it."""
    outer = bounding_box(classes)  # Far quicker than `find_objects` over a mostly empty volume.
    if outer is None:
        return []

    def placed(box: Box) -> Box:
        x, y, z = (
            slice(o.start + b.start, o.start + b.stop)
            for o, b in zip(outer, box[::-1], strict=True)
        )
        return x, y, z

    boxes = ndimage.find_objects(classes[outer].T)
    return [(number, placed(box)) for number, box in enumerate(boxes, 1) if box is not None]


def within_float16(values: np.ndarray) -> np.ndarray:
    """Clips values in place, as a larger one would be stored as infinite."""
    most = float(np.finfo(np.float16).max)
    return values.clip(-most, most, out=values)


def _volume_weights(old: Sequence[int], new: Shape, orders: Sequence[int]) -> list[np.ndarray]:
    return [line_weights(old[axis], new[axis], orders[axis]) for axis in range(3)]


def _nearest(old: int, new: int) -> np.ndarray:
    return (2 * np.arange(new) + 1) * old // (2 * new)


def _used_columns(weights: np.ndarray) -> slice:
    used = np.flatnonzero(weights.any(axis=0))
    return slice(used[0], used[-1] + 1)
