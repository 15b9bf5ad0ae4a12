"""A case in memory, ready to have windows cut from it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from prep.records.record import Record
from prep.scans.grid import Shape
from train.backend.interface import StoredCase
from train.config.targets import UNLABELLED, Targets


class Volume(NamedTuple):
    """Padded evenly on both sides to at least one window. `corner` and `size` locate the scan."""

    image: np.ndarray
    label: np.ndarray
    corner: np.ndarray
    size: np.ndarray
    # For each class that is present, some of its voxels, counted from `corner`.
    locations: list[np.ndarray]
    covariates: np.ndarray

    @property
    def nbytes(self) -> int:
        return self.image.nbytes + self.label.nbytes


def even_padding(shape: Sequence[int], least: Shape) -> np.ndarray:
    """The voxels to add before and after each axis. Training and prediction must agree on it."""
    extra = np.maximum(np.subtract(least, shape), 0)
    return np.stack([extra // 2, extra - extra // 2], axis=1)


def volume_of(
    case: StoredCase | Record, covariates: np.ndarray, targets: Targets, window: Shape
) -> Volume:
    image, label, table = case.image, case.label, targets.class_table
    size, classes = np.array(label.shape), case.locations[:, 0]
    if targets.ignore_label is not None:
        label = table[label]
    locations = [
        case.locations[classes == number, 1:]
        for number in np.unique(classes)
        if table[number] != UNLABELLED
    ]
    padding = even_padding(label.shape, window)
    if padding.any():
        image = np.pad(image, [*padding, (0, 0)])
        label = np.pad(label, padding, constant_values=UNLABELLED)
    return Volume(image, label, padding[:, 0], size, locations, covariates)
