"""Plain patches in epochs, for `train.load_dataset`."""

import itertools
import threading
from collections.abc import Iterator
from typing import Any

import numpy as np

from train.backend.interface import StoredCase
from train.config.covariates import width_of
from train.config.settings import USUAL_FOREGROUND_SHARE
from train.inputs.data import case_count
from train.inputs.patches import Sampler, plain_patch
from train.inputs.pool import default_pool_mb
from train.inputs.shards import ShardReader
from train.inputs.volumes import volume_of


class Epochs:
    """Each call gives `count` patches: new ones for training, or else one fixed for each case."""

    def __init__(self, reader: ShardReader, seed: int, *, training: bool) -> None:
        self._reader, self._training, self._seed = reader, training, seed % 2**64
        share = USUAL_FOREGROUND_SHARE if training else 1.0
        self._sampler = Sampler(reader.window, reader.window, share, self._seed)
        self._budget_bytes = default_pool_mb() * 10**6
        self._pool = reader.pool(self._budget_bytes, self._seed)
        self._epochs, self._lock = itertools.count(), threading.Lock()
        self._visits = self._pool.turnover.patches_per_case if training else None
        self.count = case_count(reader.shards) * (self._visits or 1)
        if training and not self._visits:
            # Found later, a damaged shard would be reported inside an error of TensorFlow's.
            reader.data.check_digests(reader.shards)

    def example(self) -> Any:
        """A patch with the types and shapes of all."""
        reader = self._reader
        image = np.zeros((1, 1, 1, len(reader.data.plan.channels)), np.float16)
        case = StoredCase(image, np.zeros((1, 1, 1), np.uint8), np.zeros((0, 4), int))
        row = np.zeros(width_of(reader.encoding), np.float32)
        return plain_patch(
            self._sampler.draw(0, volume_of(case, row, reader.targets, reader.window))
        )

    def __call__(self) -> Iterator[Any]:
        if not self._training:
            for number, volume in enumerate(self._reader.volumes(self._reader.shards)):
                yield plain_patch(self._sampler.draw(number, volume))
            return
        first = next(self._epochs) * self.count
        # Epochs may be read side by side, and a pool that streams cannot go back.
        pool = self._reader.pool(self._budget_bytes, self._seed) if self._visits else self._pool
        for number in range(first, first + self.count):
            with self._lock:
                volume = pool.volume(number)
            yield plain_patch(self._sampler.draw(number, volume))
