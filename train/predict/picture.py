"""Draws masks that lie on a scan's own grid over its preprocessed image."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from prep.core.grid import Box, Grid, Shape, as_shape
from prep.core.pictures import box_around, busiest_point, jpeg_of, stacked, three_views
from train.config.targets import UNLABELLED

_PIXELS = 200
# More would not show in the picture.
_MOST_PER_AXIS = 256


def picture_of(
    image: np.ndarray,
    grid: Grid,
    crop: Box,
    masks: Sequence[np.ndarray],
    values: Sequence[int],
    point: Shape | None = None,
) -> bytes:
    """Draws a JPEG with a row of three slices through `point` for each mask, close around them all.

    `image` covers `crop` of `grid`, and the masks and `point` lie on `grid`.
    """
    point = point or busiest_point(masks[0])
    box = box_around(masks, grid)
    steps = [-(-(side.stop - side.start) // _MOST_PER_AXIS) for side in box]
    # Every step-th voxel, counted from the point, so that its slices are among them.
    lines = [
        np.arange(side.start + (at - side.start) % step, side.stop, step)
        for side, at, step in zip(box, point, steps, strict=True)
    ]
    stored = [
        ((line + 0.5 - side.start) * size / (side.stop - side.start)).astype(int).clip(0, size - 1)
        for line, side, size in zip(lines, crop, image.shape[:3], strict=True)
    ]
    at = as_shape([np.abs(line - index).argmin() for line, index in zip(lines, point, strict=True)])
    sampled = replace(grid, affine=grid.affine * [*steps, 1])
    shown = _three_planes(image[..., 0], stored, at)
    drawn = (_three_planes(mask, lines, at) for mask in masks)
    rows = [
        three_views(shown, mask * (mask != UNLABELLED), values, sampled, _PIXELS, at)
        for mask in drawn
    ]
    return jpeg_of(stacked(rows))


def _three_planes(volume: np.ndarray, lines: Sequence[np.ndarray], at: Shape) -> np.ndarray:
    """Samples `volume` at those indices, with only the three planes through `at` filled in."""
    result = np.zeros(list(map(len, lines)), volume.dtype)
    for axis in range(3):
        cut = tuple(slice(at[a], at[a] + 1) if a == axis else slice(None) for a in range(3))
        result[cut] = volume[np.ix_(*(line[part] for line, part in zip(lines, cut, strict=True)))]
    return result
