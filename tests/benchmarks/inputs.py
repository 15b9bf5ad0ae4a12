"""The input pipeline alone, beside one compressed record for each patch; then within training.

    python -m tests.benchmarks.inputs --brain DATA --hippocampus DATA --work SCRATCH

Both data sets are left by `conversion.py`, under its work folder's `ours/`.
"""

import argparse
import time
from pathlib import Path

import msgspec
import numpy as np
import psutil
import tensorflow as tf

from prep.machine import reuse_freed_memory
from prep.records.example import encode_example
from prep.records.tfrecord import write_records
from train.backend.device import find_device
from train.backend.step import Trainer
from train.config.settings import Augmentation, Requested
from train.fit.run import new_config
from train.inputs.data import Data, open_data
from train.inputs.shards import Shards

PATCH, POOL_MB, BATCH = (128, 128, 128), 600, 2


def rate(batches, seconds):
    started, count = time.monotonic(), 0
    while time.monotonic() - started < seconds:
        next(batches)
        count += BATCH
    return count / (time.monotonic() - started)


def brain_batches(data, **settings):
    requested = Requested(
        fold="all", steps=1, patch=PATCH, batch_size=BATCH, filters=1, pool_mb=POOL_MB, **settings
    )
    supply = Shards(data, requested.fold)
    batches = iter(supply.batches(new_config(supply, requested, find_device())))
    rate(batches, 5)  # Fills the pool.
    return batches


def record_for_each_patch(batches, folder):
    paths = [str(folder / f"patches{number}.tfrecord.gz") for number in range(4)]
    for path in paths:
        windows = [next(batches)[0] for _ in range(4)]
        pairs = [
            pair
            for window in windows
            for pair in zip(window.image.numpy(), window.label.numpy(), strict=True)
        ]
        with open(path, "wb") as file:
            write_records(
                file,
                (
                    encode_example({"image": image.tobytes(), "label": label.tobytes()})
                    for image, label in pairs
                ),
            )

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


def share_spent_waiting(data, steps=60):
    config = new_config(Shards(data, 0), Requested(steps=steps), find_device())
    trainer, batches = Trainer(config, find_device()), iter(Shards(data, 0).batches(config))
    float(trainer.step([next(batches)], 1e-4))
    waited, started = 0.0, time.monotonic()
    for _ in range(steps):
        asked = time.monotonic()
        batch = next(batches)
        waited += time.monotonic() - asked
        float(trainer.step([batch], 1e-4))
    return waited / (time.monotonic() - started)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--brain", required=True)
    parser.add_argument("--hippocampus")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--seconds", type=float, default=15)
    options = parser.parse_args()
    reuse_freed_memory()  # As `python -m train` does.
    # Each shard is listed ten times. The pipeline knows no difference, and inflates it anew each
    # time.
    brain = open_data(options.brain)
    brain = Data(
        brain.path,
        msgspec.structs.replace(brain.manifest, shards=brain.manifest.shards * 10),
        brain.plan,
        brain.storage,
    )
    decoded = sum(9 * np.prod(shape) for shard in brain.manifest.shards for shape in shard.shapes)
    print(f"{decoded / 1e6:,.0f} MB of cases through a pool of {POOL_MB} MB")

    before = psutil.Process().memory_info().rss
    batches = brain_batches(brain)
    samples = [
        (rate(batches, options.seconds), psutil.Process().memory_info().rss - before)
        for _ in range(4)
    ]
    print(
        f"patches with their context for augmentation: {np.mean([one for one, _ in samples]):.0f} "
        "patches/s"
    )
    print(
        "memory over start-up's, after each quarter of that run: "
        f"{[round(used / 1e6) for _, used in samples]} MB"
    )
    batches = brain_batches(brain, augmentation=Augmentation(rotate=0, scale=0))
    ours = rate(batches, options.seconds)
    batches = record_for_each_patch(batches, options.work)
    baseline = rate(batches, options.seconds)
    print(
        f"128³ × 4 patches: {ours:.0f} patches/s; a record for each patch: {baseline:.1f}; "
        f"{ours / baseline:.1f} times"
    )
    del batches
    if options.hippocampus:
        print(
            "share of a Hippocampus step spent waiting for input: "
            f"{share_spent_waiting(open_data(options.hippocampus)):.2%}"
        )


if __name__ == "__main__":
    main()
