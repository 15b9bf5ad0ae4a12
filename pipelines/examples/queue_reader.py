"""A reader of a binary format fills a queue from its own thread, and training takes from it."""

import os
import queue
from typing import Any

import numpy as np

import train
from pipelines.examples.balls import AFFINE, ball, options

_SHAPE = (16, 16, 16)
_RECORD = np.dtype([("image", "<f4", _SHAPE), ("mask", "u1", _SHAPE)])


def existing_reader(path: str, cases: queue.Queue[Any]) -> None:
    """It knows nothing of training. `put` waits while the queue is full, and raises at the end."""
    with open(path, "rb") as file:
        while content := file.read(_RECORD.itemsize):
            (record,) = np.frombuffer(content, _RECORD)
            cases.put((record["image"], record["mask"], AFFINE))


def main() -> None:
    given = options(__doc__, steps=100)
    os.makedirs(given.output, exist_ok=True)
    path = f"{given.output}/scans.bin"
    np.array([ball(seed, _SHAPE) for seed in range(60)], _RECORD).tofile(path)

    train.train_on(
        train.QueueReader(lambda cases: existing_reader(path, cases), size=4, timeout=30),
        f"{given.output}/run",
        validation=[(*ball(seed), AFFINE) for seed in (100, 101)],
        patches_per_case=2,
        steps=given.steps,
        patch=(12, 12, 12),
        filters=4,
    )
    print(f"For cases_consumed and input_wait_share: tensorboard --logdir {given.output}/run")


if __name__ == "__main__":
    main()
