"""Augmentation of a whole batch on the device, as a pure function of given random numbers.

Drawing is apart from applying: the input pipeline sends each window with uniform numbers, so a
sample is changed alike on any device and in any batch. Shapes are static and there are no
branches, so XLA compiles it once.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from keras import ops

from prep.core.grid import Shape, Spacing, as_shape
from prep.core.plan import Channel, Intensities
from prep.core.resample import ANISOTROPY, coarse_axis
from train.augment import intensity, warp
from train.augment.batch import Batch, Patches
from train.config.run_folder import RunConfig
from train.config.settings import Augmentation
from train.config.targets import UNLABELLED
from train.model.layers import Tensor

# The uniform numbers that `draw` takes for a sample and for each channel, besides those of fields.
_PER_SAMPLE, _PER_CHANNEL = 38, 7
# Each smooth field is given at so many places along an axis.
_BIAS_KNOTS, _TISSUE_KNOTS, _DEFORM_KNOTS = 3, 6, 5
# A tight field of view takes up to this share of a patch at each face.
_MOST_CROP = 0.3
# A ghost has up to this share of the signal.
_MOST_GHOST = 0.25
# In CT, 100 HU stand for a z-scored channel's standard deviation. A contrast agent changes a
# tissue there by only this share of what another MRI sequence does.
_CT_UNIT, _ABSOLUTE_TISSUE = 100, 1 / 5
# Rotation and scale at once reach further than either. More context would cost more than it shows.
_REACH_ALLOWANCE = 1.1


class Changes(NamedTuple):
    """Says what is done to each sample."""

    # A column for each axis, or for each of its two faces.
    angles: Tensor
    zoom: Tensor
    signs: Tensor
    resolution: Tensor
    crop: Tensor
    ghosting: Tensor
    # A column for each channel.
    noise: Tensor
    outliers: Tensor
    blur: Tensor
    brightness: Tensor
    contrast: Tensor
    inverted_gamma: Tensor
    gamma: Tensor
    # An offset for each class and channel.
    tissue: Tensor
    noise_start: Tensor
    # The knots of smooth fields. Those of the deformation are displacements in voxels.
    tissue_extent: Tensor
    bias_field: Tensor
    knots: Tensor


@dataclass(frozen=True)
class Augmenter:
    """Turns a batch of windows into augmented patches."""

    settings: Augmentation
    patch: Shape
    spacing_mm: Spacing
    # For each channel that keeps its absolute values, the size of a clear difference in them.
    # None for a z-scored one.
    units: tuple[float | None, ...]
    # For each class, whether `tissue` may change it.
    tissues: tuple[bool, ...]
    mirror_axes: tuple[int, ...]
    # What each class becomes in a mirror image from left to right, if any changes.
    mirrored_classes: tuple[int, ...] | None = None

    @property
    def random_count(self) -> int:
        """Counts the uniform numbers that a sample needs."""
        per_channel = _PER_CHANNEL + len(self.tissues) + _BIAS_KNOTS**3
        fields = _TISSUE_KNOTS**3 + 3 * _DEFORM_KNOTS**3
        return _PER_SAMPLE + fields + per_channel * len(self.units)

    @property
    def _smooth_axes(self) -> list[int]:
        """Lists the axes along which voxels may be mixed.

        Thick slices are turned, scaled and blurred only within their plane. So is a thin slab,
        which any other turn would take out of the scan.
        """
        extent, flat = np.multiply(self.patch, self.spacing_mm), coarse_axis(self.spacing_mm)
        if flat is None and ANISOTROPY * extent.min() < np.median(extent):
            flat = int(extent.argmin())
        return [axis for axis in range(3) if axis != flat]

    @property
    def reach(self) -> Shape:
        """Returns the window in which a patch still sees real voxels when turned or scaled."""
        settings, extent = self.settings, np.multiply(self.patch, self.spacing_mm)
        degrees = max(
            settings.rotate_degrees if settings.rotate else 0,
            settings.turn_degrees if settings.turn else 0,
        )
        angles = np.radians(np.linspace(0, min(degrees, 90), 10))
        zoom = max(1, *settings.scale_range) if settings.scale else 1
        needed = extent.copy()
        for axis in self._smooth_axes:
            across = max(extent[other] for other in self._smooth_axes if other != axis)
            turned = (extent[axis] * np.cos(angles) + across * np.sin(angles)).max()
            needed[axis] = max(turned, zoom * extent[axis]) * (
                _REACH_ALLOWANCE if settings.rotate else 1
            )
        return as_shape([math.ceil(size - 1e-6) for size in needed / self.spacing_mm])

    def __call__(self, batch: Batch) -> Patches:
        changes, unknown = self.draw(batch.random), batch.unknown
        if self.mirrored_classes and unknown.shape[1]:
            swapped = ops.take(unknown, np.array(self.mirrored_classes, np.int32), axis=1)
            unknown = ops.where(changes.signs[:, :1] < 0, swapped, unknown)
        changed = self.apply(batch.image, batch.label, batch.offset, changes)
        return Patches(*changed, batch.covariates, unknown)

    def draw(self, random: Tensor) -> Changes:
        """Turns each sample's uniform numbers into the changes that are made to it."""
        settings, channels = self.settings, len(self.units)
        used = 0

        def uniform(count: int = 1, low: float = 0.0, high: float = 1.0) -> Tensor:
            nonlocal used
            used += count
            return low + (high - low) * random[:, used - count : used]

        def sometimes(probability: Any, value: Tensor, otherwise: Any) -> Tensor:
            return ops.where(uniform() < probability, value, otherwise)

        def factor(probability: float, bounds: tuple[float, float]) -> Tensor:
            """Draws a factor, which is 1 for a channel that keeps its absolute values."""
            value = ops.exp(uniform(channels, *np.log(bounds).tolist()))
            return sometimes(probability * relative, value, 1.0)

        def knots(probability: float, sizes: Any, side: int) -> Tensor:
            values = sometimes(probability, uniform(len(sizes) * side**3, -1, 1), 0.0)
            shaped = ops.reshape(values, (-1, len(sizes), side, side, side))
            return shaped * np.array(sizes, np.float32)[:, None, None, None]

        relative = np.array([unit is None for unit in self.units], np.float32)
        units = np.array([unit or 1 for unit in self.units], np.float32)
        smooth = np.isin(np.arange(3), self._smooth_axes)
        normal = np.arange(3) == 2 if smooth.all() else ~smooth
        tilts = math.radians(settings.rotate_degrees) * (smooth.all() | normal).astype(np.float32)
        turns = math.radians(settings.turn_degrees) * normal.astype(np.float32)
        mirrors = settings.mirror * np.isin(np.arange(3), self.mirror_axes).astype(np.float32)
        angles = sometimes(settings.rotate, uniform(3, -1, 1) * tilts, 0.0)
        zoom = sometimes(settings.scale, uniform(1, *settings.scale_range), 1.0)
        tissue = sometimes(settings.tissue, uniform(len(self.tissues) * channels, -1, 1), 0.0)
        tissue_sizes = settings.tissue_strength * np.maximum(relative, _ABSOLUTE_TISSUE) * units
        tissue_sizes = np.outer(self.tissues, tissue_sizes).astype(np.float32)
        return Changes(
            angles=sometimes(settings.turn, uniform(1, -1, 1) * turns, angles),
            zoom=ops.where(smooth, zoom, 1.0),
            signs=ops.where(uniform(3) < mirrors, -1.0, 1.0),
            crop=sometimes(settings.crop, uniform(6, -_MOST_CROP, _MOST_CROP), 0.0),
            tissue=ops.reshape(tissue, (-1, *tissue_sizes.shape)) * tissue_sizes,
            tissue_extent=knots(1.0, [1.0], _TISSUE_KNOTS),
            bias_field=knots(
                settings.bias_field, settings.bias_field_strength * relative, _BIAS_KNOTS
            ),
            ghosting=sometimes(settings.ghosting * relative.min(), uniform(3, 0, _MOST_GHOST), 0.0),
            noise_start=uniform(),
            noise=sometimes(settings.noise, settings.noise_sigma * units * uniform(channels), 0.0),
            outliers=sometimes(settings.outliers, uniform(channels), 0.0),
            blur=sometimes(settings.blur, uniform(channels, *settings.blur_sigma_range), 0.0),
            resolution=sometimes(
                settings.low_resolution, uniform(3, *settings.low_resolution_range), 1.0
            ),
            brightness=factor(settings.brightness, settings.brightness_range),
            contrast=factor(settings.contrast, settings.contrast_range),
            inverted_gamma=factor(settings.inverted_gamma, settings.gamma_range),
            gamma=factor(settings.gamma, settings.gamma_range),
            knots=knots(
                settings.deform, settings.deform_reach * smooth * self.patch, _DEFORM_KNOTS
            ),
        )

    def apply(
        self, image: Tensor, label: Tensor, offset: Tensor, changes: Changes
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Returns the changed patch of each window: its image, its classes and their weights."""
        # What never happens is left out of the graph.
        settings = self.settings
        matrix = warp.voxel_matrix(changes.angles, changes.zoom * changes.signs, self.spacing_mm)
        field = warp.smooth_field(changes.knots, self.patch) if settings.deform else None
        image, label = warp.sample(
            image, label, offset, matrix, self.patch, field, self._smooth_axes
        )
        if settings.crop:
            image, label = warp.crop(image, label, changes.crop, self._smooth_axes)
        labelled = label != UNLABELLED
        classes = ops.where(labelled, label, 0)
        # An ignored voxel is unlabelled but real. Padding is unlabelled and zero, and stays zero.
        real = ops.cast(
            labelled[..., None] | ops.any(image != 0, axis=-1, keepdims=True), "float32"
        )
        if settings.tissue:
            extent = warp.smooth_field(changes.tissue_extent, self.patch)
            image = intensity.change_tissues(image, classes, changes.tissue, extent)
        if settings.bias_field:
            image = intensity.add_bias(image, warp.smooth_field(changes.bias_field, self.patch))
        if settings.ghosting:
            image = intensity.add_ghosts(image, changes.ghosting, self._smooth_axes)
        if settings.blur or settings.low_resolution:
            image = intensity.soften(image, changes.blur, changes.resolution, self._smooth_axes)
        image = image * intensity.per_channel(changes.brightness)
        if settings.contrast:
            image = intensity.change_contrast(image, changes.contrast, real)
        if settings.inverted_gamma:
            image = -intensity.change_gamma(-image, changes.inverted_gamma, real)
        if settings.gamma:
            image = intensity.change_gamma(image, changes.gamma, real)
        if settings.noise or settings.outliers:
            image = intensity.add_noise(image, changes.noise, changes.outliers, changes.noise_start)
        if self.mirrored_classes:
            swapped = ops.take(np.array(self.mirrored_classes, np.int32), classes)
            classes = ops.where(changes.signs[:, :1, None, None] < 0, swapped, classes)
        # Not int32, which TensorFlow would take to the host on its way to the next program.
        return image * real, ops.cast(classes, "uint8"), ops.cast(labelled, "float32")


def augmenter_of(config: RunConfig) -> Augmenter:
    """Makes the augmenter that a run's settings ask for."""
    # A lesion may be known by its brightness alone, and one label by itself may be a lesion. Among
    # several organs, each also has its place and its shape.
    organs = config.surveyed.organs if config.surveyed else ()
    tissues = (0, *organs) if len(organs) > 1 else ()
    return Augmenter(
        config.settings.augmentation,
        config.settings.patch,
        config.scale.spacing_mm,
        tuple(map(_unit, config.plan.channels, config.plan.cohort.intensities)),
        tuple(value in tissues for value in config.targets.values),
        config.settings.mirror_axes,
        config.mirrored_classes,
    )


def _unit(channel: Channel, usual: Intensities) -> float | None:
    if channel.normalisation == "ct" and channel.window:
        return _CT_UNIT / channel.window.std
    return (usual.high - usual.low) / 10 if channel.keeps_scale else None
