"""The two `tf.data` pipelines: plain patches for anyone, and windows for the training step."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from prep import machine
from prep.records.manifest import Shard
from prep.scans.grid import Shape, as_shape
from train.inputs.data import Data
from train.inputs.patches import Sampler, Window
from train.inputs.volumes import Pool, Volume
from train.model.augment import Augmenter
from train.targets import UNLABELLED, Targets

_LARGEST_POOL_MB = 16_000


def default_pool_mb() -> int:
    """The pool's size sets the order of cases, so free memory has a say only when it is short."""
    room = min(machine.total_bytes() // 4, machine.available_bytes() // 2)
    return min(_LARGEST_POOL_MB, room // 1_000_000)


def window_shape(augmenter: Augmenter, shards: Sequence[Shard]) -> Shape:
    """What the augmentation can reach, but no more than the largest scan holds."""
    largest = np.max([shape for shard in shards for shape in shard.shapes], axis=0)
    return as_shape(np.maximum(augmenter.patch, np.minimum(augmenter.reach, largest)))


def training_batches(
    pool: Pool,
    augmenter: Augmenter,
    batch_size: int,
    foreground_share: float,
    seed: int,
    drawn: int = 0,
) -> tf.data.Dataset:
    """Batches of (window, random numbers for its augmentation), going on after `drawn` patches."""
    sampler = Sampler(
        augmenter.patch, pool.window, augmenter.channels, foreground_share, shifts=True
    )
    # Skipping in memory is free and makes a resumed run exact. A stream would have to be read
    # again.
    volumes = (
        pool.shuffled(seed).skip(drawn) if pool.holds_everything else pool.shuffled(seed + drawn)
    )

    def draw(number: Any, volume: Volume) -> tuple[Window, Any]:
        place, change = (
            tf.stack([tf.constant(2 * seed + part, tf.int64), number]) for part in (0, 1)
        )
        return sampler.draw(volume, place), tf.random.stateless_uniform(
            [augmenter.random_count], change
        )

    return _batched(volumes.enumerate(drawn).map(draw, num_parallel_calls=2), batch_size)


def plain_patches(
    data: Data,
    shards: Sequence[Shard],
    targets: Targets,
    patch: Shape,
    foreground_share: float,
    seed: int,
    *,
    shuffle: bool,
) -> tf.data.Dataset:
    """(image, label, weight): one pass over the cases, with new patches each time if shuffled."""
    pool = Pool(data, shards, targets, patch, default_pool_mb() * 1_000_000)
    sampler = Sampler(patch, patch, len(data.plan.channels), foreground_share, shifts=False)
    volumes = pool.shuffled(seed) if shuffle else pool.in_order()
    seeds = tf.data.Dataset.random(seed, rerandomize_each_iteration=shuffle).batch(
        2, drop_remainder=True
    )

    def draw(volume: Volume, seed: Any) -> tuple[Any, Any, Any]:
        window = sampler.draw(volume, seed)
        labelled = window.label != UNLABELLED
        label = tf.where(labelled, tf.cast(window.label, tf.int32), 0)
        return tf.cast(window.image, tf.float32), label, tf.cast(labelled, tf.float32)

    count = pool.draws_per_pass if shuffle else sum(len(shard.cases) for shard in shards)
    patches = tf.data.Dataset.zip(volumes, seeds).take(count).map(draw)
    return patches.apply(tf.data.experimental.assert_cardinality(count))


def _batched(patches: tf.data.Dataset, batch_size: int) -> tf.data.Dataset:
    options = tf.data.Options()
    # The tuner would enlarge buffers of whole volumes, up to half of the machine's memory.
    options.autotune.enabled = False
    options.experimental_optimization.inject_prefetch = False
    options.threading.max_intra_op_parallelism = 1
    return patches.batch(batch_size, drop_remainder=True).prefetch(2).with_options(options)
