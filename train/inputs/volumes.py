"""A case in memory, at the network's spacing, ready to have windows cut from it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from prep.records.record import Record
from prep.scans.grid import Shape
from prep.voxels.locations import locate
from prep.voxels.rescale import Scale
from train.backend.interface import StoredCase
from train.config.run_folder import RunConfig
from train.config.targets import UNLABELLED

# On each side of the structures, training and prediction look this part of a patch further.
MARGINS_PER_PATCH = 8


class Volume(NamedTuple):
    """Padded evenly on both sides to at least one window. `corner` and `size` locate the scan."""

    image: np.ndarray
    label: np.ndarray
    corner: np.ndarray
    size: np.ndarray
    # For each class that is present, some of its voxels. All places count from `corner`.
    locations: list[np.ndarray]
    # The first and the last corner of the box around all classes.
    region: np.ndarray
    # If only a part of the scan is annotated, some voxels of that part.
    annotated: np.ndarray | None
    covariates: np.ndarray
    # The same case in the coarse view, if the run has one.
    coarse: "Volume | None" = None
    # As in a batch.
    unknown: np.ndarray = np.zeros(0, np.float32)

    @property
    def nbytes(self) -> int:
        return self.image.nbytes + self.label.nbytes + (self.coarse.nbytes if self.coarse else 0)


def even_padding(shape: Sequence[int], least: Shape) -> np.ndarray:
    """The voxels to add before and after each axis. Training and prediction must agree on it."""
    extra = np.maximum(np.subtract(least, shape), 0)
    return np.stack([extra // 2, extra - extra // 2], axis=1)


def volume_of(
    case: StoredCase | Record, covariates: np.ndarray, config: RunConfig, window: Shape
) -> Volume:
    targets = config.targets
    unknown = None if targets.ignore_label is None else UNLABELLED
    label = targets.class_table[case.label] if unknown else case.label

    scale = config.scale.for_scan(label.shape, case.scanned_shape)
    image, label = scale.image(case.image), scale.classes(label, unknown)
    lacks = np.zeros(len(targets.labels) * config.partly_labelled, np.float32)
    lacks[targets.unknown_in(case.unlabelled_classes)] = 1
    volume = padded_volume(image, label, covariates, window)._replace(unknown=lacks)
    if coarse := config.coarse_scale:
        # From the fine view, which for a large scan has far fewer voxels than the record.
        step = Scale(scale.spacing_mm, coarse.spacing_mm)
        image, label = step.image(image), step.classes(label, unknown)
        coarser = padded_volume(image, label, covariates, window)._replace(unknown=lacks)
        volume = volume._replace(coarse=coarser)
    return volume


def padded_volume(
    image: np.ndarray, label: np.ndarray, covariates: np.ndarray, window: Shape
) -> Volume:
    size, structures, annotated = np.array(label.shape), label, None
    if label.max() == UNLABELLED:
        known = label != UNLABELLED
        structures = label * known
        annotated = locate(known.view(np.uint8)).places.get(1)
    region, places, _ = locate(structures)
    locations = list(places.values())
    padding = even_padding(label.shape, window)
    if padding.any():
        image = np.pad(image, [*padding, (0, 0)])
        label = np.pad(label, padding, constant_values=UNLABELLED)
    return Volume(image, label, padding[:, 0], size, locations, region, annotated, covariates)
