"""Cuts windows of a static shape from volumes. Each draw is a pure function of its seed."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from prep.scans.grid import Shape
from train.inputs.volumes import Volume


class Window(NamedTuple):
    """A patch with the context around it. `offset` is the patch's first voxel within the window."""

    image: Any
    label: Any
    offset: Any


@dataclass(frozen=True)
class Sampler:
    patch: Shape
    window: Shape
    channels: int
    foreground_share: float
    # Whether a patch may lie off centre on a small scan, and a little past the edge of any.
    shifts: bool

    def draw(self, volume: Volume, seed: Any) -> Window:
        random = tf.random.stateless_uniform([6], seed)
        patch, window = np.array(self.patch, np.int32), np.array(self.window, np.int32)
        slack = volume.size - patch
        if self.shifts:
            low, high = tf.minimum(slack, 0) - patch // 16, tf.maximum(slack, 0) + patch // 16
        else:
            centred = -(tf.maximum(-slack, 0) // 2)
            low, high = centred, tf.maximum(slack, centred)

        def anywhere() -> Any:
            return low + _below(high - low + 1, random[:3])

        def around_foreground() -> Any:
            # Off centre by up to a quarter, or the network would learn that lesions lie in the
            # middle.
            place = _pick_location(volume.locations, random[3], random[4])
            return tf.clip_by_value(
                place - patch // 4 - _below(patch // 2 + 1, random[:3]), low, high
            )

        wants_foreground = (random[5] < self.foreground_share) & (tf.size(volume.locations) > 0)
        start = volume.corner + tf.cond(wants_foreground, around_foreground, anywhere)
        first = tf.clip_by_value(start - (window - patch) // 2, 0, tf.shape(volume.label) - window)
        rows = [1, 1, self.channels]
        image = tf.reshape(
            tf.slice(volume.image, first * rows, window * rows), [*self.window, self.channels]
        )
        label = tf.ensure_shape(tf.slice(volume.label, first, window), self.window)
        return Window(image, label, tf.ensure_shape(start - first, [3]))


def _below(count: Any, random: Any) -> Any:
    """A whole number from 0 to `count` - 1."""
    return tf.minimum(tf.cast(random * tf.cast(count, tf.float32), tf.int32), count - 1)


def _pick_location(locations: Any, class_random: Any, voxel_random: Any) -> Any:
    """A class first, then one of its voxels, so a rare label is met as often as a large one."""
    present = tf.unique(locations[:, 0]).y
    chosen = present[_below(tf.size(present), class_random)]
    places = tf.boolean_mask(locations[:, 1:], locations[:, 0] == chosen)
    return places[_below(tf.shape(places)[0], voxel_random)]
