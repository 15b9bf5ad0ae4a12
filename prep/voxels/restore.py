"""The inverse of preprocessing: the network's scores become classes on the scan's own grid."""

from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import numpy as np
from scipy import special

from prep.plan import Plan
from prep.scans.grid import Box, Grid, Shape
from prep.voxels.resample import coarse_axis, resample_planes


class Planes(NamedTuple):
    """A volume of `shape` with channels last, which comes one plane at a time along `axis`."""

    planes: Iterable[np.ndarray]
    shape: Shape
    axis: int


class Restored(NamedTuple):
    """uint8 X × Y × Z, and float32 X × Y × Z × classes if asked for."""

    classes: np.ndarray
    probabilities: np.ndarray | None


def background(grid: Grid, probabilities: int, order: Literal["C", "F"] = "C") -> Restored:
    """What lies outside the crop is certain to be background."""
    shares = None
    if probabilities:
        shares = np.zeros((*grid.shape, probabilities), np.float32, order="F")
        shares[..., 0] = 1
    return Restored(np.zeros(grid.shape, np.uint8, order=order), shares)


def restore(
    volume: Planes,
    grid: Grid,
    box: Box,
    plan: Plan,
    scores_of: Callable[[np.ndarray], np.ndarray] = np.asarray,
    probabilities: int = 0,
) -> Restored:
    """The best class of each voxel of `grid`, of which `volume` covers `box`.

    `scores_of` turns voxels × channels into voxels × classes. It must be linear, as it is applied
    after resampling. `probabilities` is the number of classes, if theirs are wanted.
    """
    cropped, axis = grid.cropped(box), volume.axis
    coarse = coarse_axis(cropped.spacing_mm, plan.spacing_mm)
    classes, shares = background(grid, probabilities, "F" if axis == 2 else "C")
    planes = resample_planes(volume.planes, volume.shape, cropped.shape, coarse, axis)
    for index, plane in enumerate(planes):
        scores = scores_of(plane.reshape(-1, plane.shape[2])).reshape(*plane.shape[:2], -1)
        np.moveaxis(classes[box], axis, 0)[index] = scores.argmax(axis=-1)
        if shares is not None:
            np.moveaxis(shares[box], axis, 0)[index] = special.softmax(scores, axis=-1)
    return Restored(classes, shares)
