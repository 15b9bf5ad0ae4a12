"""Shift, rotation, scale, mirroring and deformation as one map, and so one interpolation."""

import itertools
import math
from collections.abc import Collection

import numpy as np
from keras import ops

from prep.core.grid import Shape, Spacing
from prep.core.resample import CUBIC, line_weights
from train.config.targets import UNLABELLED
from train.model.layers import Tensor


def voxel_matrix(angles: Tensor, stretch: Tensor, spacing_mm: Spacing) -> Tensor:
    """Makes the 3 × 3 map from a patch's steps to its window's. It rotates in millimetres."""
    matrix = np.eye(3, dtype=np.float32) * stretch[:, None, :]
    for axis in range(3):
        first, second = (axis + 1) % 3, (axis + 2) % 3
        cos, sin = ops.cos(angles[:, axis, None]), ops.sin(angles[:, axis, None])
        rows = [matrix[:, row] for row in range(3)]
        # Not a matrix product, which a GPU would round to ten bits.
        rows[first], rows[second] = (
            cos * rows[first] - sin * rows[second],
            sin * rows[first] + cos * rows[second],
        )
        matrix = ops.stack(rows, axis=1)
    return matrix * (np.array(spacing_mm) / np.array(spacing_mm)[:, None]).astype(np.float32)


def smooth_field(knots: Tensor, patch: Shape) -> Tensor:
    """Interpolates batch × fields × a coarse grid of values to each voxel of the patch."""
    for axis, size in zip("xyz", patch, strict=True):
        weights = line_weights(knots.shape[2 + "xyz".index(axis)], size, CUBIC)
        knots = ops.einsum(f"n{axis},bcxyz->bc{'xyz'.replace(axis, 'n')}", weights, knots)
    return knots


def crop(image: Tensor, label: Tensor, shares: Tensor, axes: list[int]) -> tuple[Tensor, Tensor]:
    """Makes padding of a share of the patch at each of its faces, as a tight field of view does."""
    inside: Tensor = True
    for axis in axes:
        shape = [-1 if other == axis else 1 for other in range(3)]
        place = np.linspace(0, 1, label.shape[axis + 1], dtype=np.float32).reshape(shape)
        before, after = (shares[:, 2 * axis + side, None, None, None] for side in range(2))
        inside = (place >= before) & (place <= 1 - after) & inside
    # A sparsely annotated patch keeps what little it has.
    is_left = ops.any(inside & (label != UNLABELLED), axis=(1, 2, 3), keepdims=True)
    inside = inside | ~is_left
    return ops.where(inside[..., None], image, 0.0), ops.where(inside, label, UNLABELLED)


def sample(
    image: Tensor,
    label: Tensor,
    offset: Tensor,
    matrix: Tensor,
    patch: Shape,
    field: Tensor | None = None,
    smooth_axes: Collection[int] = (0, 1, 2),
) -> tuple[Tensor, Tensor]:
    """Samples the image linearly and the label by nearest voxel. Outside the window is padding.

    Along any but the `smooth_axes`, every place must be a whole voxel, which halves the work.
    """
    batch, *window, channels = image.shape
    half = (np.array(patch, np.float32) - 1) / 2
    steps = np.ix_(
        *(
            np.arange(size, dtype=np.float32) - middle
            for size, middle in zip(patch, half, strict=True)
        )
    )
    centre = ops.cast(offset, "float32") + half
    places = [
        centre[:, axis, None, None, None]
        + sum(matrix[:, axis, other, None, None, None] * steps[other] for other in range(3))
        for axis in range(3)
    ]
    if field is not None:
        places = [place + field[:, axis] for axis, place in enumerate(places)]
    starts = (np.arange(batch, dtype=np.int32) * math.prod(window))[:, None, None, None]

    def flat(indices: list[Tensor]) -> Tensor:
        x, y, z = (
            ops.clip(index, 0, size - 1) for index, size in zip(indices, window, strict=True)
        )
        return starts + (x * window[1] + y) * window[2] + z

    nearest = [ops.cast(ops.floor(place + 0.5), "int32") for place in places]
    x, y, z = ((index >= 0) & (index < size) for index, size in zip(nearest, window, strict=True))
    inside = x & y & z
    classes = ops.cast(ops.take(ops.reshape(label, (-1,)), flat(nearest)), "int32")

    below = [ops.floor(place) for place in places]
    ups = [(0, 1) if axis in smooth_axes else (0,) for axis in range(3)]
    voxels = ops.reshape(image, (-1, channels))
    values = 0.0
    for corner in itertools.product(*ups):
        share: Tensor = math.prod(
            place - low if up else 1 - (place - low)
            for place, low, up in zip(places, below, corner, strict=True)
        )
        index = flat([ops.cast(low, "int32") + up for low, up in zip(below, corner, strict=True)])
        values += share[..., None] * ops.cast(ops.take(voxels, index, axis=0), "float32")
    return ops.where(inside[..., None], values, 0.0), ops.where(inside, classes, UNLABELLED)
