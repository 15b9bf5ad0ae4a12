"""The `tf.data` pipeline behind `train.load_dataset`.

It goes into users' programs, so it has a sampler of its own, with no Python inside. Otherwise its
iterator could not be saved, and one that is still prefetching would hang the interpreter's exit.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from prep.core.grid import Shape
from train.augment.augmenter import Augmenter
from train.config.settings import USUAL_FOREGROUND_SHARE
from train.config.targets import UNLABELLED, Targets
from train.data.tf_reader import parse_record, records_in
from train.model.unet import inputs_of


class _PaddedCase(NamedTuple):
    """Holds a case, padded to at least one patch. Z and the channels are one axis, to copy rows."""

    image: Any
    label: Any
    # Rows of class, x, y, z.
    locations: Any
    covariates: Any


@dataclass(frozen=True)
class Epochs:
    """Makes data sets of (inputs, label, weight). `covariates` has a row for each case."""

    paths: Sequence[str]
    cases_in_each: Sequence[int]
    covariates: np.ndarray
    channels: int
    targets: Targets
    patch: Shape
    seed: int

    def validation(self) -> tf.data.Dataset:
        """Gives one fixed patch on the foreground of each case."""
        return self._patches(self._in_order(), len(self.covariates), 1.0, anew=False)

    def training(self, slots: int, patches_per_case: int | None) -> tf.data.Dataset:
        """Gives new patches in each epoch. With `patches_per_case`, cases stream through slots."""
        cases = len(self.covariates)
        seed = self.seed
        if patches_per_case is None:
            # One more than the cases, so that the first pass reaches the end and the cache is kept.
            volumes = self._in_order().cache().shuffle(cases + 1, seed).repeat()
            return self._patches(volumes, cases, USUAL_FOREGROUND_SHARE, anew=True)

        def visit(number: Any, volume: _PaddedCase) -> tf.data.Dataset:
            # The first cases leave one after another, or all slots would refill at the same step.
            first = 1 + number * patches_per_case // slots
            return tf.data.Dataset.from_tensors(volume).repeat(tf.minimum(first, patches_per_case))

        files = self._files().shuffle(len(self.paths), seed).repeat()
        read = files.interleave(_records, cycle_length=2).map(self._volume, 2).prefetch(1)
        volumes = read.enumerate().interleave(visit, slots).shuffle(min(slots, 4), seed)
        return self._patches(volumes, cases * patches_per_case, USUAL_FOREGROUND_SHARE, anew=True)

    def _files(self) -> tf.data.Dataset:
        counts = np.array(self.cases_in_each, np.int64)
        table = tf.constant(self.covariates)
        files = tf.data.Dataset.from_tensor_slices((self.paths, counts, counts.cumsum() - counts))
        return files.map(lambda path, count, first: (path, count, table[first : first + count]))

    def _in_order(self) -> tf.data.Dataset:
        return self._files().flat_map(_records).map(self._volume, 2)

    def _volume(self, record: Any, covariates: Any) -> _PaddedCase:
        _, (image, label, locations, _, unlabelled) = parse_record(record)
        size = tf.shape(label)
        locations = tf.cast(locations, tf.int32)
        if self.targets.ignore_label is not None:
            table = tf.constant(self.targets.class_table)
            label = tf.gather(table, tf.cast(label, tf.int32))
            locations = tf.boolean_mask(locations, tf.gather(table, locations[:, 0]) != UNLABELLED)
        # A weight cannot spare one class, and here the background may hide a structure.
        label = tf.where((label == 0) & (tf.size(unlabelled) > 0), np.uint8(UNLABELLED), label)
        extra = tf.maximum(self.patch - size, 0)
        rows = np.array([1, 1, self.channels], np.int32)
        padding = tf.stack([extra // 2, extra - extra // 2], axis=1)
        image = tf.pad(tf.reshape(image, size * rows), padding * rows[:, None])
        label = tf.pad(label, padding, constant_values=UNLABELLED)
        return _PaddedCase(image, label, locations, covariates)

    def _patches(
        self, volumes: tf.data.Dataset, count: int, foreground_share: float, *, anew: bool
    ) -> tf.data.Dataset:
        patch = np.array(self.patch, np.int32)
        rows = np.array([1, 1, self.channels], np.int32)

        def cut(volume: _PaddedCase, seed: Any) -> tuple[Any, Any, Any]:
            random = tf.random.stateless_uniform([6], seed)
            slack = tf.shape(volume.label) - patch
            start = tf.cond(
                (random[5] < foreground_share) & (tf.size(volume.locations) > 0),
                lambda: _around_foreground(volume.locations, patch, random),
                lambda: _below(slack + 1, random[:3]),
            )
            start = tf.clip_by_value(start, 0, slack)
            if self.targets.ignore_label is not None:
                start = tf.cond(
                    tf.reduce_any(tf.slice(volume.label, start, patch) != UNLABELLED),
                    lambda: start,
                    lambda: _annotated_voxel(volume.label, random) - patch // 2,
                )
                start = tf.clip_by_value(start, 0, slack)
            image = tf.slice(volume.image, start * rows, patch * rows)
            image = tf.cast(tf.reshape(image, [*self.patch, self.channels]), tf.float32)
            label = tf.ensure_shape(tf.slice(volume.label, start, patch), self.patch)
            labelled = label != UNLABELLED
            classes = tf.where(labelled, tf.cast(label, tf.int32), 0)
            return inputs_of(image, volume.covariates), classes, tf.cast(labelled, tf.float32)

        seeds = tf.data.Dataset.random(self.seed, rerandomize_each_iteration=anew).batch(2, True)
        patches = tf.data.Dataset.zip(volumes, seeds).take(count).map(cut)
        return patches.apply(tf.data.experimental.assert_cardinality(count))


def augmented(windows: tf.data.Dataset, augmenter: Augmenter, seed: int) -> tf.data.Dataset:
    """Cuts an augmented patch out of each of the larger windows."""

    @tf.function(jit_compile=True, autograph=False)
    def changed(image: Any, label: Any, random: Any) -> tuple[Any, Any, Any]:
        slack = np.subtract(label.shape[1:], augmenter.patch)
        offset = _below(slack.astype(np.int32) + 1, random[:, :3])
        return augmenter.apply(image, label, offset, augmenter.draw(random[:, 3:]))

    def cut(window: tuple[Any, Any, Any], seed: Any) -> tuple[Any, Any, Any]:
        inputs, classes, weight = window
        image, *row = tf.nest.flatten(inputs)
        label = tf.cast(tf.where(weight > 0, classes, UNLABELLED), tf.uint8)
        random = tf.random.stateless_uniform([1, 3 + augmenter.random_count], seed)
        image, classes, weight = (part[0] for part in changed(image[None], label[None], random))
        return (image, *row) if row else image, tf.cast(classes, tf.int32), weight

    seeds = tf.data.Dataset.random(seed + 1, rerandomize_each_iteration=True).batch(2, True)
    patches = tf.data.Dataset.zip(windows, seeds).map(cut)
    return patches.apply(tf.data.experimental.assert_cardinality(windows.cardinality()))


def _records(path: Any, count: Any, covariates: Any) -> tf.data.Dataset:
    # A damaged stream can look like one that ends early, which must not pass as the end.
    records = records_in(path).apply(tf.data.experimental.assert_cardinality(count))
    return tf.data.Dataset.zip(records, tf.data.Dataset.from_tensor_slices(covariates))


def _below(count: Any, random: Any) -> Any:
    """Turns a uniform number into a whole one from 0 to `count` - 1."""
    return tf.minimum(tf.cast(random * tf.cast(count, tf.float32), tf.int32), count - 1)


def _annotated_voxel(label: Any, random: Any) -> Any:
    """Draws an annotated voxel by plane, row and column, as listing them all is slow."""
    known = label != UNLABELLED
    place = []
    for axis in range(3):
        holding = tf.reduce_any(known, axis=list(range(1, 3 - axis)))
        # With none at all, the first is as good as any.
        indices = tf.concat([tf.cast(tf.where(holding)[:, 0], tf.int32), [0]], 0)
        place.append(indices[_below(tf.maximum(1, tf.size(indices) - 1), random[axis])])
        known = known[place[-1]]
    return tf.stack(place)


def _around_foreground(locations: Any, patch: np.ndarray, random: Any) -> Any:
    """Draws a patch's start as training's sampler does: a class, a voxel, and a shift."""
    present = tf.unique(locations[:, 0]).y
    chosen = present[_below(tf.size(present), random[3])]
    places = tf.boolean_mask(locations[:, 1:], locations[:, 0] == chosen)
    place = places[_below(tf.shape(places)[0], random[4])]
    return place - patch // 4 - _below(patch // 2 + 1, random[:3])
