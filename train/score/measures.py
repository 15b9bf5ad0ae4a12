"""Measures overlap, surface distances, volumes and lesions. docs/evaluating.md defines them.

The table of areas and the three formulas are those of `surface-distance`. Its distance transform
of each structure's whole box is far slower than the search here, among the surfaces' points alone.
"""

import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import msgspec
import numpy as np
import surface_distance
from scipy.spatial import KDTree
from surface_distance import lookup_tables

from prep.core import machine
from prep.core.grid import Grid
from prep.masks.annotation import Mask
from prep.voxels.components import Runs, padded, runs_of
from train.score.dice import dice_score

# The scores that have a mean, with their titles.
AVERAGED = {
    "dice": "Dice",
    "iou": "IoU",
    "precision": "Precision",
    "recall": "Recall",
    "hd95_mm": "HD95, mm",
    "assd_mm": "Mean distance, mm",
    "surface_dice": "Surface Dice",
    "volume_error": "Volume error",
}
# The most that each of them can be.
CEILINGS = [np.inf if name.endswith("_mm") else 1.0 for name in AVERAGED]
_CORNERS = list(itertools.product((0, 1), repeat=3))
# Spacings are rounded in headers, which must not move a whole voxel's step past the tolerance.
_ROUNDING = 1 + 1e-5
_area_table = lru_cache(maxsize=8)(lookup_tables.create_table_neighbour_code_to_surface_area)


class Measures(msgspec.Struct, frozen=True, gc=False):
    """Every score of one structure in one case."""

    dice: float
    iou: float
    precision: float
    # None where the truth has nothing to recall.
    recall: float | None
    hd95_mm: float
    assd_mm: float
    surface_dice: float
    volume_error: float
    volume_difference_ml: float
    truth_ml: float
    predicted_ml: float
    lesions_found: int
    lesions_missed: int
    lesions_invented: int


class Surface(NamedTuple):
    """The cells that a surface crosses, in ascending order, and which corners lie inside."""

    cells: np.ndarray
    codes: np.ndarray


class MaskGeometry:
    """A mask's runs of equal voxels and its borders, which are found once for all its structures.

    A border is a cell of 2 × 2 × 2 voxels that holds more than one class.
    """

    def __init__(self, mask: Mask) -> None:
        self._values = mask.values
        self._runs = runs_of(mask.classes)
        volume = padded(mask.classes)
        flat = volume.ravel("F")
        # Whether a cell's edge along x, then its face, then the whole of it is mixed.
        mixed = np.zeros(flat.size, bool)
        for step in (1, *volume.strides[1:]):
            mixed = mixed[:-step] | mixed[step:]
            mixed |= flat[: mixed.size] != flat[step : step + mixed.size]
        self._cells = np.flatnonzero(mixed)
        self._corners = [flat[self._cells + np.dot(corner, volume.strides)] for corner in _CORNERS]

    def runs(self, values: Sequence[int]) -> Runs:
        return self._runs.of_classes(self._classes(values))

    def surface(self, values: Sequence[int]) -> Surface:
        codes = np.zeros(len(self._cells), np.uint8)
        for corner, classes in zip(_CORNERS, self._corners, strict=True):
            bit = np.uint8(lookup_tables.ENCODE_NEIGHBOURHOOD_3D_KERNEL[corner])
            for number in self._classes(values):
                codes |= (classes == number) * bit
        crossed = np.flatnonzero((codes != 0) & (codes != 255))
        return Surface(self._cells[crossed], codes[crossed])

    def _classes(self, values: Sequence[int]) -> list[int]:
        return [number for number, value in enumerate(self._values) if value and value in values]


def measure(
    truth: MaskGeometry,
    predicted: MaskGeometry,
    values: Sequence[int],
    grid: Grid,
    tolerance_mm: float,
) -> Measures | None:
    """Scores the structure that `values` make, or returns None if both masks lack it."""
    true_runs, runs = truth.runs(values), predicted.runs(values)
    true_size, size = int(true_runs.lengths.sum()), int(runs.lengths.sum())
    in_truth, in_prediction, overlaps = true_runs.overlaps(runs)
    shared = int(overlaps.sum())
    dice = dice_score(shared, true_size + size)
    if dice is None:
        return None
    true_lesions, lesions = true_runs.components(), runs.components()
    detected = len(np.unique(true_lesions[in_truth]))
    missed = len(np.unique(true_lesions)) - detected
    invented = len(np.unique(lesions)) - len(np.unique(lesions[in_prediction]))
    truth_ml, predicted_ml = true_size * grid.voxel_ml, size * grid.voxel_ml
    if not true_size or not size:
        return worst_measures(grid, truth_ml, predicted_ml, missed, invented)
    hd95_mm, assd_mm, surface_dice = _compare_surfaces(
        truth.surface(values), predicted.surface(values), grid, tolerance_mm
    )
    return Measures(
        dice=dice,
        iou=shared / (true_size + size - shared),
        precision=shared / size,
        recall=shared / true_size,
        hd95_mm=hd95_mm,
        assd_mm=assd_mm,
        surface_dice=surface_dice,
        volume_error=abs(size - true_size) / max(size, true_size),
        volume_difference_ml=(size - true_size) * grid.voxel_ml,
        truth_ml=truth_ml,
        predicted_ml=predicted_ml,
        lesions_found=detected,
        lesions_missed=missed,
        lesions_invented=invented,
    )


def worst_measures(
    grid: Grid, truth_ml: float = 0.0, predicted_ml: float = 0.0, missed: int = 0, invented: int = 0
) -> Measures:
    """Scores a missed or invented structure. No distance can exceed the scan's diagonal."""
    edges = np.multiply([(1, 1, 1), (-1, 1, 1), (1, -1, 1), (1, 1, -1)], grid.shape)
    diagonal = float(np.linalg.norm(edges @ grid.affine[:3, :3].T, axis=1).max())
    return Measures(
        dice=0.0,
        iou=0.0,
        precision=0.0,
        recall=0.0 if truth_ml else None,
        hd95_mm=diagonal,
        assd_mm=diagonal,
        surface_dice=0.0,
        volume_error=1.0,
        volume_difference_ml=predicted_ml - truth_ml,
        truth_ml=truth_ml,
        predicted_ml=predicted_ml,
        lesions_found=0,
        lesions_missed=missed,
        lesions_invented=invented,
    )


def _compare_surfaces(
    truth: Surface, predicted: Surface, grid: Grid, tolerance_mm: float
) -> tuple[float, float, float]:
    """Returns HD95, the mean distance and surface Dice. Neither surface may be empty."""
    true_points, points = _points_mm(truth, grid), _points_mm(predicted, grid)
    measured = {}
    for name, other_name, surface, other, starts, targets in (
        ("gt", "pred", truth, predicted, true_points, points),
        ("pred", "gt", predicted, truth, points, true_points),
    ):
        distances = np.zeros(len(surface.cells))
        apart = ~np.isin(surface.cells, other.cells, assume_unique=True, kind="sort")
        if apart.any():
            tree = KDTree(targets, leafsize=32, balanced_tree=False, compact_nodes=False)
            distances[apart] = tree.query(starts[apart], workers=machine.cores())[0]
        order = np.argsort(distances)
        measured[f"distances_{name}_to_{other_name}"] = distances[order]
        measured[f"surfel_areas_{name}"] = _area_table(grid.spacing_mm)[surface.codes[order]]
    areas = [measured[f"surfel_areas_{name}"].sum() for name in ("gt", "pred")]
    both_ways = surface_distance.compute_average_surface_distance(measured)
    tolerance_mm *= _ROUNDING
    return (
        float(surface_distance.compute_robust_hausdorff(measured, 95)),
        float(np.average(both_ways, weights=areas)),
        float(surface_distance.compute_surface_dice_at_tolerance(measured, tolerance_mm)),
    )


def _points_mm(surface: Surface, grid: Grid) -> np.ndarray:
    padded_shape = [size + 2 for size in grid.shape]
    indices = np.column_stack(np.unravel_index(surface.cells, padded_shape, order="F"))
    return indices @ grid.affine[:3, :3].T
