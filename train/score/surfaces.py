"""Distances between two surfaces, as DeepMind's `surface-distance` defines them.

Its table of areas and its three formulas are used as they are. Its distance transform of each
structure's whole box is far slower than the search here, among the surface's points alone.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import surface_distance
from scipy.spatial import KDTree
from surface_distance import lookup_tables

from prep import machine
from prep.scans.grid import Grid, Shape, as_shape
from prep.voxels.run_lengths import padded

_CORNERS = list(itertools.product((0, 1), repeat=3))
_areas = lru_cache(maxsize=8)(lookup_tables.create_table_neighbour_code_to_surface_area)
# Spacings are rounded in headers, which must not move a whole voxel's step past the tolerance.
_ROUNDING = 1 + 1e-5


class Surface(NamedTuple):
    """The cells that it crosses, in ascending order, and which of their corners lie inside."""

    cells: np.ndarray
    codes: np.ndarray


class SurfaceScores(NamedTuple):
    hd95_mm: float
    assd_mm: float
    surface_dice: float


@dataclass(frozen=True)
class Borders:
    """Every cell of 2 × 2 × 2 voxels that holds more than one class, with those eight classes."""

    cells: np.ndarray
    corners: np.ndarray

    def surface(self, classes: Sequence[int]) -> Surface:
        codes = np.zeros(len(self.cells), np.uint8)
        for corner, found in zip(_CORNERS, self.corners, strict=True):
            bit = np.uint8(lookup_tables.ENCODE_NEIGHBOURHOOD_3D_KERNEL[corner])
            for number in classes:
                codes |= (found == number) * bit
        crossed = np.flatnonzero((codes != 0) & (codes != 255))
        return Surface(self.cells[crossed], codes[crossed])


def borders_of(classes: np.ndarray) -> Borders:
    volume = padded(classes)
    flat, (_, row, plane) = volume.ravel("F"), volume.strides
    # Whether a cell's edge along x, then its face, then the whole of it is mixed.
    mixed = np.zeros(flat.size, bool)
    for step in (1, row, plane):
        mixed = mixed[:-step] | mixed[step:]
        mixed |= flat[: mixed.size] != flat[step : step + mixed.size]
    cells = np.flatnonzero(mixed)
    return Borders(cells, np.stack([flat[cells + np.dot(c, volume.strides)] for c in _CORNERS]))


def compare_surfaces(
    truth: Surface, predicted: Surface, grid: Grid, tolerance_mm: float
) -> SurfaceScores:
    """Neither surface may be empty."""
    shape, measured = as_shape(np.add(grid.shape, 2)), {}
    points = [_points_mm(one.cells, shape, grid) for one in (truth, predicted)]
    for name, other_name, own, other, (start, target) in (
        ("gt", "pred", truth, predicted, points),
        ("pred", "gt", predicted, truth, points[::-1]),
    ):
        distances = np.zeros(len(own.cells))
        apart = ~np.isin(own.cells, other.cells, assume_unique=True, kind="sort")
        if apart.any():
            tree = KDTree(target, leafsize=32, balanced_tree=False, compact_nodes=False)
            distances[apart] = tree.query(start[apart], workers=machine.cores())[0]
        order = np.argsort(distances)
        measured[f"distances_{name}_to_{other_name}"] = distances[order]
        measured[f"surfel_areas_{name}"] = _areas(grid.spacing_mm)[own.codes[order]]
    areas = [measured[f"surfel_areas_{name}"].sum() for name in ("gt", "pred")]
    both_ways = surface_distance.compute_average_surface_distance(measured)
    return SurfaceScores(
        float(surface_distance.compute_robust_hausdorff(measured, 95)),
        float(np.average(both_ways, weights=areas)),
        float(
            surface_distance.compute_surface_dice_at_tolerance(measured, tolerance_mm * _ROUNDING)
        ),
    )


def _points_mm(cells: np.ndarray, shape: Shape, grid: Grid) -> np.ndarray:
    return np.column_stack(np.unravel_index(cells, shape, order="F")) @ grid.affine[:3, :3].T
