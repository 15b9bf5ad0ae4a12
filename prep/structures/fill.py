"""Fills contours: a voxel is inside if its centre is."""

from collections.abc import Sequence

import numpy as np


def filled(
    contours: Sequence[np.ndarray], slices: Sequence[int], size: tuple[int, int]
) -> tuple[np.ndarray, np.ndarray]:
    """A boolean volume, and the voxel of the grid at which it starts.

    Each contour has rows of x and y in voxels, and lies on its entry of `slices`. A centre is
    inside if a ray from it crosses an odd number of edges, so a contour within another is a hole.
    One on an edge is inside on the low side only, so that two neighbours never share it.
    """
    start = np.concatenate(contours)
    end = np.concatenate([np.roll(one, -1, axis=0) for one in contours])
    z = np.repeat(slices, list(map(len, contours)))
    # Each edge runs upwards, so that it crosses at the same place in either direction.
    falls = start[:, 1:] > end[:, 1:]
    low, high = np.where(falls, end, start), np.where(falls, start, end)
    first_row, last_row = (np.ceil(one[:, 1].clip(0, size[1])).astype(int) for one in (low, high))
    counts = last_row - first_row
    edge = np.repeat(np.arange(len(counts)), counts)
    if not len(edge):
        return np.zeros((0, 0, 0), bool), np.zeros(3, int)
    y = np.arange(len(edge)) + (last_row - np.cumsum(counts))[edge]
    run, rise = (high - low)[edge].T
    x = low[edge, 0] + (y - low[edge, 1]) * run / rise
    places = np.stack([np.ceil(x.round(6).clip(0, size[0])).astype(int), y, z[edge]])
    first = places.min(axis=1)
    crossed = np.zeros(places.max(axis=1) + 1 - first, np.uint8, order="F")
    np.bitwise_xor.at(crossed, tuple(places - first[:, None]), 1)
    np.bitwise_xor.accumulate(crossed, axis=0, out=crossed)
    return crossed[:-1].view(bool), first
