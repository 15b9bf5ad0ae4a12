"""The input pipeline alone, beside one compressed record for each patch read by `tf.data`.

python -m benchmarks.inputs --work SCRATCH --backend jax
"""

import argparse
import dataclasses
import itertools
import time
from pathlib import Path

import numpy as np
import psutil
from msgspec.structs import replace

from benchmarks.inflation import inflating
from benchmarks.made_data import brain, write_data_set
from prep.core.machine import cores
from prep.core.process import reuse_freed_memory
from prep.dataset.tfrecord import encode_example, write_records
from train.backend.startup import BACKENDS, choose_backend, find_backend, require_tensorflow
from train.config.settings import Augmentation, Requested
from train.data.dataset import open_data

PATCH, POOL_MB, BATCH, CASES = (128, 128, 128), 600, 2, 24


def rate(batches, seconds):
    started, count = time.monotonic(), 0
    while time.monotonic() - started < seconds:
        next(batches)
        count += BATCH
    return count / (time.monotonic() - started)


def samples(data, backend, augmentation):
    from train.data.batches import sampler_of, samples_of
    from train.data.shards import Shards
    from train.fit.configure import new_config

    sizes = {"patch": PATCH, "batch_size": BATCH, "filters": 1, "pool_mb": POOL_MB}
    requested = Requested(fold="all", steps=1, augmentation=augmentation, **sizes)
    supply = Shards(data, requested.fold)
    config = new_config(supply, requested, backend)
    sampler = sampler_of(config, supply.training_shapes)
    return samples_of(supply.pool(config, sampler.window, backend), sampler)


def measure(name, drawn, backend, seconds):
    from train.data.batches import sent_batches

    batches = sent_batches(drawn, BATCH, backend)
    rate(batches, 5)  # Fills the pool.
    quarters = [(rate(batches, seconds / 4), psutil.Process().memory_info().rss) for _ in range(4)]
    rates, memory = zip(*quarters, strict=True)
    print(
        f"{name}: {np.mean(rates):.0f} patches/s; the process after each quarter: "
        f"{[round(used / 1e6) for used in memory]} MB"
    )
    return np.mean(rates)


def share_of_limits(folder, patches, ours):
    """Compares a rate with that of inflating the cases alone, and of also copying each patch."""
    from train.data.shards import PATCHES_PER_CASE

    size, seconds = inflating(folder.rglob("*.tfrecord.gz"))
    inflate = seconds / (CASES * PATCHES_PER_CASE)
    started = time.thread_time()
    for _ in range(64):
        np.stack([one.image for one in patches]), np.stack([one.label for one in patches])
    copy = (time.thread_time() - started) / (64 * len(patches))
    alone, with_copy = cores() / inflate, cores() / (inflate + copy)
    return (
        f"limit: a core inflates {size / seconds / 1e6:,.0f} MB/s, so {alone:,.0f} patches/s, of "
        f"which ours is {ours / alone:.0%}; with one copy of each patch {with_copy:,.0f}, of which "
        f"ours is {ours / with_copy:.0%}"
    )


def record_for_each_patch(drawn, folder):
    require_tensorflow("the baseline")
    import tensorflow as tf

    paths = [str(folder / f"patches{number}.tfrecord.gz") for number in range(4)]
    for path in paths:
        patches = itertools.islice(drawn, 8)
        examples = ({"image": one.image.tobytes(), "label": one.label.tobytes()} for one in patches)
        with open(path, "wb") as file:
            write_records(file, map(encode_example, examples))

    def parse(record):
        features = tf.io.parse_single_example(
            record, dict.fromkeys(("image", "label"), tf.io.FixedLenFeature([], tf.string))
        )
        image = tf.reshape(tf.io.decode_raw(features["image"], tf.float16), [*PATCH, 4])
        return image, tf.reshape(tf.io.decode_raw(features["label"], tf.uint8), PATCH)

    records = tf.data.TFRecordDataset(paths, "GZIP", 1 << 20, num_parallel_reads=2).repeat()
    return iter(
        records.map(parse, num_parallel_calls=2).batch(BATCH, drop_remainder=True).prefetch(2)
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--backend", choices=BACKENDS)
    parser.add_argument("--seconds", type=float, default=60, help="for each measurement")
    options = parser.parse_args()
    folder = write_data_set(options.work / "brains", brain, CASES)
    data = open_data(str(folder))
    reuse_freed_memory()  # As `python -m train` does.
    choose_backend(options.backend)
    backend = find_backend()
    # Each shard is listed ten times. The pipeline knows no difference, and inflates it each time.
    shards = data.manifest.shards * 10
    data = dataclasses.replace(data, manifest=replace(data.manifest, shards=shards))
    decoded = sum(9 * np.prod(shape) for shard in shards for shape in shard.shapes)
    print(f"{backend.name}: {decoded / 1e6:,.0f} MB of cases through a pool of {POOL_MB} MB")
    bare, seconds = Augmentation(rotate=0, turn=0, scale=0), options.seconds
    ours = measure("128³ × 4 patches", samples(data, backend, bare), backend, seconds)
    patches = list(itertools.islice(samples(data, backend, bare), 4))
    print(f"  {share_of_limits(folder, patches, ours)}")
    measure("with context to rotate and scale", samples(data, backend, "full"), backend, seconds)
    baseline = rate(record_for_each_patch(samples(data, backend, bare), options.work), seconds / 4)
    print(f"a record for each patch: {baseline:.1f} patches/s; ours is {ours / baseline:.1f} times")


if __name__ == "__main__":
    main()
