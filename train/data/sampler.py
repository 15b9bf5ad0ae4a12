"""Cuts windows of a static shape from volumes, as a function of the seed and the patch's number."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from prep.core.grid import Shape, Spacing, bounding_box, box_between, corners_of
from prep.core.resample import Scale
from prep.dataset.record import Record
from prep.voxels.components import locate
from train.augment.batch import Batch
from train.config.run_folder import RunConfig
from train.config.targets import UNLABELLED

# On each side of the structures, training and prediction look this part of a patch further.
MARGINS_PER_PATCH = 8
# A structure may reach past the box around all scribbles by this share of its longest side.
_AROUND_STROKES = 0.25


class StoredCase(NamedTuple):
    """Holds the part of a record that patches are cut from."""

    image: np.ndarray
    label: np.ndarray
    # Rows of class, x, y, z, for `load_dataset`. Training finds its own, at the run's spacing.
    locations: np.ndarray
    scanned_shape: Sequence[int]
    unlabelled_classes: Sequence[int]


class Volume(NamedTuple):
    """Holds a case, padded evenly to at least one window. `corner` and `size` locate the scan."""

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
    # 1 for each class that the case is not annotated for, as in a `Batch`.
    unknown: np.ndarray = np.zeros(0, np.float32)

    @property
    def nbytes(self) -> int:
        """Counts the bytes of its voxels, in both views."""
        return self.image.nbytes + self.label.nbytes + (self.coarse.nbytes if self.coarse else 0)


def even_padding(shape: Sequence[int], least: Shape) -> np.ndarray:
    """Returns the voxels to add before and after each axis, in training and prediction alike."""
    extra = np.maximum(np.subtract(least, shape), 0)
    return np.stack([extra // 2, extra - extra // 2], axis=1)


def volume_of(
    case: StoredCase | Record, covariates: np.ndarray, config: RunConfig, window: Shape
) -> Volume:
    """Resamples a stored case to the run's spacing, and to its coarse view if it has one."""
    image, label, scale = at_run_spacing(case, config)
    assert label is not None
    lacking = config.targets.unknown_in(case.unlabelled_classes)
    return volume_from(image, label, scale, covariates, config, window, lacking)


def at_run_spacing(
    case: StoredCase | Record, config: RunConfig, *, with_label: bool = True
) -> tuple[np.ndarray, np.ndarray | None, Scale]:
    """Returns a case's image and training classes as the network sees them, and that resampling."""
    scale = config.scale.for_scan(case.label.shape, case.scanned_shape)
    if not with_label:
        label = None
    elif config.targets.ignore_label is None:
        label = scale.classes(case.label)
    else:
        # A stroke that came from the next slice would often lie in another structure.
        is_scribbled = bool(config.surveyed and config.surveyed.is_scribbled)
        label = config.targets.class_table[case.label]
        label = scale.classes(label, UNLABELLED, mix_slices=not is_scribbled)
        if is_scribbled:
            label = _with_far_background(label, scale.spacing_mm)
    return scale.image(case.image), label, scale


def _with_far_background(label: np.ndarray, spacing_mm: Spacing) -> np.ndarray:
    """Makes background of all that lies well outside every stroke, as nobody scribbles there."""
    strokes = bounding_box(label != UNLABELLED)
    if strokes is None:
        return label
    first, last = corners_of(strokes)
    margin = np.ceil(_AROUND_STROKES * max((last - first) * spacing_mm) / np.array(spacing_mm))
    near = box_between(np.maximum(first - margin.astype(int), 0), last + margin.astype(int))
    result = np.zeros_like(label)
    result[near] = label[near]
    return result


def volume_from(
    image: np.ndarray,
    label: np.ndarray,
    scale: Scale,
    covariates: np.ndarray,
    config: RunConfig,
    window: Shape,
    lacking: Sequence[int] = (),
) -> Volume:
    """Makes the volume of a resampled case, which is not annotated for the classes `lacking`."""
    unknown = np.zeros(config.unknown_columns, np.float32)
    unknown[list(lacking)] = 1
    volume = padded_volume(image, label, covariates, window)._replace(unknown=unknown)
    if coarse := config.coarse_scale:
        # From the fine view, which for a large scan has far fewer voxels than the record.
        step = Scale(scale.spacing_mm, coarse.spacing_mm)
        image, label = step.image(image), step.classes(label, UNLABELLED)
        coarser = padded_volume(image, label, covariates, window)._replace(unknown=unknown)
        volume = volume._replace(coarse=coarser)
    return volume


def padded_volume(
    image: np.ndarray, label: np.ndarray, covariates: np.ndarray, window: Shape
) -> Volume:
    """Pads a case to at least one window, and locates its classes."""
    size = np.array(label.shape)
    structures = label
    annotated = None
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


@dataclass(frozen=True)
class Sampler:
    """Chooses where each patch lies, and cuts the window around it."""

    patch: Shape
    window: Shape
    foreground_share: float
    seed: int
    # Whether a patch may lie off centre on a small scan, and a little past the edge of any.
    shifts: bool = False
    # How many uniform numbers the augmentation takes.
    random_count: int = 0
    # Of a volume that has a coarse view, so many patches come from that.
    coarse_share: float = 0.0

    def draw(self, number: int, volume: Volume) -> Batch:
        """Draws one sample. Its voxels are a view of the volume, until they are batched."""
        random = np.random.default_rng([self.seed, number])
        patch, window = np.array(self.patch), np.array(self.window)
        if volume.coarse and random.random() < self.coarse_share:
            volume = volume.coarse
        start = volume.corner + self._annotated(self._start(volume, random), volume, random)
        first = np.clip(start - (window - patch) // 2, 0, volume.label.shape - window)
        box = tuple(map(slice, first, first + window))
        offset = (start - first).astype(np.float32)
        changes = random.random(self.random_count, np.float32)
        return Batch(
            volume.image[box], volume.label[box], offset, changes, volume.covariates, volume.unknown
        )

    def _start(self, volume: Volume, random: np.random.Generator) -> np.ndarray:
        """Draws a patch's first voxel: anywhere, or for a share of patches on the foreground."""
        patch = np.array(self.patch)
        slack = volume.size - patch
        if self.shifts:
            low, high = np.minimum(slack, 0) - patch // 16, np.maximum(slack, 0) + patch // 16
        else:
            low = -(np.maximum(-slack, 0) // 2)
            high = np.where(slack > 0, slack, low)
        if random.random() >= self.foreground_share or not volume.locations:
            return random.integers(low, high, endpoint=True)
        # A class first, then one of its voxels, so a rare label is met as often as a large one.
        start = self._around(volume.locations[random.integers(len(volume.locations))], random)
        if volume.coarse:
            # Prediction will place its windows on the region that the coarse view finds.
            margin = patch // MARGINS_PER_PATCH
            first, last = volume.region[0] - margin, volume.region[1] + margin - patch
            middle = (first + last) // 2
            start = np.clip(start, np.minimum(first, middle), np.maximum(last, middle))
            start += random.integers(-margin, margin, endpoint=True)
        return np.clip(start, low, high)

    def _around(self, places: np.ndarray, random: np.random.Generator) -> np.ndarray:
        # Off centre by up to a quarter, or the network would learn that lesions lie in the middle.
        patch = np.array(self.patch)
        place = places[random.integers(len(places))]
        return place - patch // 4 - random.integers(patch // 2, endpoint=True)

    def _annotated(
        self, start: np.ndarray, volume: Volume, random: np.random.Generator
    ) -> np.ndarray:
        """Moves a patch that has no annotated voxel in its middle, which no zoom takes away."""
        if volume.annotated is None or not self.shifts:
            return start
        patch = np.array(self.patch)
        ends = volume.corner + start + [patch // 4, patch - patch // 4]
        if (volume.label[tuple(map(slice, *np.maximum(ends, 0)))] != UNLABELLED).any():
            return start
        return self._around(volume.annotated, random)
