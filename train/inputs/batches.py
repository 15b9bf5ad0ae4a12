"""The two `tf.data` pipelines: plain patches for anyone, and windows for the training step."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from prep import machine
from prep.manifest import Shard
from prep.scans.grid import Shape, as_shape
from train.augment.augmenter import Augmenter
from train.config.covariates import Encoding
from train.config.targets import UNLABELLED, Targets
from train.inputs.data import Data
from train.inputs.patches import Sampler
from train.inputs.volumes import Pool, Volume
from train.model.unet import inputs_of

_LARGEST_POOL_MB = 16_000


def default_pool_mb() -> int:
    """The pool's size sets the order of cases, so free memory has a say only when it is short."""
    room = min(machine.total_bytes() // 4, machine.available_bytes() // 2)
    return min(_LARGEST_POOL_MB, room // 1_000_000)


def window_shape(augmenter: Augmenter, shapes: Sequence[Sequence[int]]) -> Shape:
    """What the augmentation can reach, but no more than the largest scan holds."""
    return as_shape(np.maximum(augmenter.patch, np.minimum(augmenter.reach, np.max(shapes, 0))))


def window_drawer(
    augmenter: Augmenter, window: Shape, foreground_share: float, seed: int
) -> Callable[[Any, Volume], tuple[Any, ...]]:
    """From a patch's number and a volume: a window, its random numbers, and any covariates."""
    sampler = Sampler(augmenter.patch, window, augmenter.channels, foreground_share, shifts=True)

    def draw(number: Any, volume: Volume) -> tuple[Any, ...]:
        place, change = (
            tf.stack([tf.constant(2 * seed + part, tf.int64), number]) for part in (0, 1)
        )
        random = tf.random.stateless_uniform([augmenter.random_count], change)
        covariates = [volume.covariates] if volume.covariates.shape[0] else []
        return sampler.draw(volume, place), random, *covariates

    return draw


def plain_drawer(
    patch: Shape, channels: int, foreground_share: float
) -> Callable[[Volume, Any], tuple[Any, Any, Any]]:
    """From a volume and a seed: the network's inputs, the label and the weight."""
    sampler = Sampler(patch, patch, channels, foreground_share, shifts=False)

    def draw(volume: Volume, seed: Any) -> tuple[Any, Any, Any]:
        window = sampler.draw(volume, seed)
        labelled = window.label != UNLABELLED
        label = tf.where(labelled, tf.cast(window.label, tf.int32), 0)
        inputs = inputs_of(tf.cast(window.image, tf.float32), volume.covariates)
        return inputs, label, tf.cast(labelled, tf.float32)

    return draw


def training_batches(
    pool: Pool,
    augmenter: Augmenter,
    batch_size: int,
    foreground_share: float,
    seed: int,
    drawn: int = 0,
) -> tf.data.Dataset:
    """Batches of what `window_drawer` gives, going on after `drawn` patches."""
    # Skipping in memory is free and makes a resumed run exact. A stream would have to be read
    # again.
    volumes = (
        pool.shuffled(seed).skip(drawn) if pool.holds_everything else pool.shuffled(seed + drawn)
    )
    draw = window_drawer(augmenter, pool.window, foreground_share, seed)
    return _batched(volumes.enumerate(drawn).map(draw, num_parallel_calls=2), batch_size)


def plain_patches(
    data: Data,
    shards: Sequence[Shard],
    targets: Targets,
    patch: Shape,
    foreground_share: float,
    seed: int,
    encoding: Encoding = (),
    *,
    shuffle: bool,
) -> tf.data.Dataset:
    """(inputs, label, weight): one pass over the cases, with new patches each time if shuffled."""
    pool = Pool(data, shards, targets, patch, default_pool_mb() * 1_000_000, encoding)
    draw = plain_drawer(patch, len(data.plan.channels), foreground_share)
    volumes = pool.shuffled(seed) if shuffle else pool.in_order()
    seeds = tf.data.Dataset.random(seed, rerandomize_each_iteration=shuffle).batch(
        2, drop_remainder=True
    )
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
