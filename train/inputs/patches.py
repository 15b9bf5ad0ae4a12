"""Cuts windows of a static shape from volumes, as a function of the seed and the patch's number."""

from dataclasses import dataclass

import numpy as np

from prep.scans.grid import Shape
from train.augment.augmenter import Batch
from train.config.targets import UNLABELLED
from train.inputs.volumes import MARGINS_PER_PATCH, Volume


@dataclass(frozen=True)
class Sampler:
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
        """One sample. Its voxels are a view of the volume, and are first copied into the batch."""
        random = np.random.default_rng([self.seed, number])
        patch, window = np.array(self.patch), np.array(self.window)
        if volume.coarse and random.random() < self.coarse_share:
            volume = volume.coarse
        start = volume.corner + self._annotated(self._start(volume, random), volume, random)
        first = np.clip(start - (window - patch) // 2, 0, volume.label.shape - window)
        box = tuple(map(slice, first, first + window))
        offset, changes = (start - first).astype(np.float32), random.random(self.random_count, "f4")
        return Batch(
            volume.image[box], volume.label[box], offset, changes, volume.covariates, volume.unknown
        )

    def _start(self, volume: Volume, random: np.random.Generator) -> np.ndarray:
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
        patch, place = np.array(self.patch), places[random.integers(len(places))]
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
