"""Parses records into volumes, and serves them from a pool that is bounded in bytes.

A TFRecord has no random access, and inflating a case takes far longer than cutting a patch from
it. So a data set that fits the pool is decoded once. A larger one streams through the pool, and
each case gives many patches before it makes room for the next.
"""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from prep.limits import record_bytes
from prep.manifest import Shard
from prep.scans.grid import Shape
from train.config.covariates import Encoding, encode, width_of
from train.config.targets import UNLABELLED, Targets
from train.inputs.data import Data, case_count

PATCHES_PER_VISIT = 32
# Beside the pool's slots, cases are in memory while they are read, parsed, queued and cut.
_IN_FLIGHT = 8
_READ_BUFFER_BYTES = 1 << 20
_FEATURES = {
    "shape": tf.io.FixedLenFeature([4], tf.int64),
    **{name: tf.io.FixedLenFeature([], tf.string) for name in ("image", "label", "locations")},
}


class Volume(NamedTuple):
    """A case, padded evenly on both sides to at least one window. `corner` and `size` locate it."""

    image: Any
    label: Any
    corner: Any
    size: Any
    # Rows of class, x, y, z, counted from `corner`.
    locations: Any
    covariates: Any


@dataclass(frozen=True)
class Pool:
    data: Data
    shards: Sequence[Shard]
    targets: Targets
    window: Shape
    budget_bytes: int
    encoding: Encoding = ()

    def _case_bytes(self) -> list[int]:
        shapes = np.maximum([shape for shard in self.shards for shape in shard.shapes], self.window)
        return [record_bytes(shape, len(self.data.plan.channels)) for shape in shapes.tolist()]

    @property
    def holds_everything(self) -> bool:
        return sum(self._case_bytes()) <= self.budget_bytes

    @property
    def slots(self) -> int:
        sizes = sorted(self._case_bytes(), reverse=True)
        fitting = int(np.searchsorted(np.cumsum(sizes), self.budget_bytes, side="right"))
        return max(2, fitting - _IN_FLIGHT)

    @property
    def draws_per_pass(self) -> int:
        """After this many volumes, every case has had about an equal turn."""
        return case_count(self.shards) * (1 if self.holds_everything else PATCHES_PER_VISIT)

    def in_order(self) -> tf.data.Dataset:
        """Each case once, with none kept."""
        return self._parsed(self._files().flat_map(self._records))

    def shuffled(self, seed: int) -> tf.data.Dataset:
        """Volumes without end, each case as often as any other."""
        if self.holds_everything:
            self.data.check_digests(self.shards)
            # One more than the cases, so that the first pass reaches the end and the cache is kept.
            return self.in_order().cache().shuffle(case_count(self.shards) + 1, seed).repeat()
        files = self._files().shuffle(len(self.shards), seed).repeat()
        volumes = self._parsed(files.interleave(self._records, cycle_length=2)).prefetch(1)
        slots = self.slots

        def visit(number: Any, volume: Volume) -> tf.data.Dataset:
            # The first cases leave one after another, or all slots would refill at the same step.
            patches = tf.where(
                number < slots, 1 + number * PATCHES_PER_VISIT // slots, PATCHES_PER_VISIT
            )
            return tf.data.Dataset.from_tensors(volume).repeat(patches)

        return (
            volumes.enumerate().interleave(visit, cycle_length=slots).shuffle(min(slots, 4), seed)
        )

    def _files(self) -> tf.data.Dataset:
        paths = [os.path.join(self.data.path, shard.path) for shard in self.shards]
        counts = np.array([len(shard.cases) for shard in self.shards], np.int64)
        rows = np.zeros((counts.sum(), width_of(self.encoding)), np.float32)
        if self.encoding:
            rows[:] = [encode(self.encoding, r) for r in self.data.covariates(self.shards).values()]
        table = tf.constant(rows)
        files = tf.data.Dataset.from_tensor_slices((paths, counts, counts.cumsum() - counts))
        return files.map(lambda path, count, first: (path, count, table[first : first + count]))

    def _records(self, path: Any, count: Any, covariates: Any) -> tf.data.Dataset:
        records = tf.data.TFRecordDataset(path, self.data.manifest.compression, _READ_BUFFER_BYTES)
        # A damaged stream can look like one that ends early, which must not pass as the end.
        records = records.apply(tf.data.experimental.assert_cardinality(count))
        return tf.data.Dataset.zip(records, tf.data.Dataset.from_tensor_slices(covariates))

    def _parsed(self, records: tf.data.Dataset) -> tf.data.Dataset:
        def parse(record: Any, covariates: Any) -> Volume:
            channels = len(self.data.plan.channels)
            return parse_volume(record, covariates, channels, self.targets, self.window)

        return records.map(parse, num_parallel_calls=2)


def parse_volume(
    record: Any, covariates: Any, channels: int, targets: Targets, window: Shape
) -> Volume:
    features = tf.io.parse_single_example(record, _FEATURES)
    size = tf.cast(features["shape"][:3], tf.int32)
    image = tf.io.decode_raw(features["image"], tf.float16)
    label = tf.io.decode_raw(features["label"], tf.uint8)
    locations = tf.reshape(
        tf.cast(tf.io.decode_raw(features["locations"], tf.uint16), tf.int32), [-1, 4]
    )
    if targets.ignore_label is not None:
        table = tf.constant(targets.class_table)
        label = tf.gather(table, tf.cast(label, tf.int32))
        locations = tf.boolean_mask(locations, tf.gather(table, locations[:, 0]) != UNLABELLED)
    extra = tf.maximum(window - size, 0)
    padding = tf.stack([extra // 2, extra - extra // 2], axis=1)
    # Z and the channels are one axis here and when cutting, so that whole rows are copied.
    image = tf.pad(tf.reshape(image, size * [1, 1, channels]), padding * [[1], [1], [channels]])
    label = tf.pad(tf.reshape(label, size), padding, constant_values=UNLABELLED)
    return Volume(image, label, padding[:, 0], size, locations, covariates)
