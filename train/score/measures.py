"""Every score of one structure in one case. docs/predicting.md gives the rules."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from prep.scans.grid import Grid
from prep.structures.masks import Mask
from prep.voxels.run_lengths import runs_of
from train.score.surfaces import borders_of, compare_surfaces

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


class Measures(msgspec.Struct, frozen=True, gc=False):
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


class Structure(NamedTuple):
    """A label, whose key is its value, or a region, whose key is its name."""

    key: int | str
    name: str
    values: tuple[int, ...]


class Shapes:
    """What is found once in a mask, and then serves all its structures."""

    def __init__(self, mask: Mask) -> None:
        self._values = mask.values
        self.runs, self.borders = runs_of(mask.classes), borders_of(mask.classes)

    def classes(self, values: Sequence[int]) -> list[int]:
        return [number for number, value in enumerate(self._values) if value and value in values]


def worst(
    grid: Grid, truth_ml: float = 0.0, predicted_ml: float = 0.0, missed: int = 0, invented: int = 0
) -> Measures:
    """No two points of the scan are farther apart than its diagonal."""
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


def measure(
    truth: Shapes, predicted: Shapes, values: Sequence[int], grid: Grid, tolerance_mm: float
) -> Measures | None:
    """None if the structure is absent from both masks."""
    true_classes, classes = truth.classes(values), predicted.classes(values)
    true_runs, runs = truth.runs.of_classes(true_classes), predicted.runs.of_classes(classes)
    true_size, size = int(true_runs.lengths.sum()), int(runs.lengths.sum())
    if not true_size and not size:
        return None
    true_lesions, lesions = true_runs.components(), runs.components()
    in_truth, in_prediction, shared = true_runs.overlaps(runs)
    found, both = len(np.unique(true_lesions[in_truth])), int(shared.sum())
    missed = len(np.unique(true_lesions)) - found
    invented = len(np.unique(lesions)) - len(np.unique(lesions[in_prediction]))
    truth_ml, predicted_ml = true_size * grid.voxel_ml, size * grid.voxel_ml
    if not true_size or not size:
        return worst(grid, truth_ml, predicted_ml, missed, invented)
    surfaces = compare_surfaces(
        truth.borders.surface(true_classes), predicted.borders.surface(classes), grid, tolerance_mm
    )
    return Measures(
        dice=2 * both / (true_size + size),
        iou=both / (true_size + size - both),
        precision=both / size,
        recall=both / true_size,
        **surfaces._asdict(),
        volume_error=abs(size - true_size) / max(size, true_size),
        volume_difference_ml=(size - true_size) * grid.voxel_ml,
        truth_ml=truth_ml,
        predicted_ml=predicted_ml,
        lesions_found=found,
        lesions_missed=missed,
        lesions_invented=invented,
    )
