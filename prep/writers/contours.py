"""The outlines of a slice's voxels, such that filling them gives the same voxels again."""

from collections.abc import Iterator

import contourpy
import numpy as np

# A hair inside the half way between two centres. A reader that rounds each point to a voxel then
# lands on the structure's own, where it would else grow it by half a voxel.
_LEVEL = 0.52


def outlines(inside: np.ndarray) -> Iterator[np.ndarray]:
    """Rows of x and y in voxels: one closed outline for each island, with its holes joined to it.

    That is the standard's keyhole form. Some programs fill a hole that has an outline of its own.
    """
    generator = contourpy.contour_generator(z=np.pad(inside.T, 1), fill_type="OuterOffset")
    for points, offsets in zip(*generator.filled(_LEVEL, 2), strict=True):
        rings = np.split(np.asarray(points).round(6) - 1, np.asarray(offsets)[1:-1])
        outline, *holes = (ring[:-1] for ring in rings)
        for hole in sorted(holes, key=lambda ring: ring[:, 0].min()):
            outline = _with_hole(outline, hole)
        yield _without_straight_runs(outline)


def _with_hole(outline: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """By a channel of no width, from the hole's leftmost point to the next one in that row. All
    holes further left are part of `outline` already, so it crosses only the structure.
    """
    hole = np.roll(hole, -int(hole[:, 0].argmin()), axis=0)
    x, y = hole[0]
    in_row = np.flatnonzero((outline[:, 1] == y) & (outline[:, 0] < x))
    at = in_row[outline[in_row, 0].argmax()]
    # Bent, so that it passes through no voxel's centre.
    bend = [[(x + outline[at, 0]) / 2, y + 0.25]]
    return np.concatenate([outline[: at + 1], bend, hole, hole[:1], bend, outline[at:]])


def _without_straight_runs(ring: np.ndarray) -> np.ndarray:
    coming, going = ring - np.roll(ring, 1, axis=0), np.roll(ring, -1, axis=0) - ring
    return ring[(np.abs(coming - going) > 1e-6).any(axis=1)]
