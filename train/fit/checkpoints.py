"""The two newest states of a run, each one file that appears whole or not at all."""

import logging
import os
import re
from collections.abc import Mapping
from contextlib import suppress

import msgspec
import numpy as np

from prep.core.findings import UsageError
from prep.core.storage import Storage
from train.config.run_folder import DamagedArrays, read_arrays, write_arrays

logger = logging.getLogger(__name__)

_FOLDER = "checkpoints"
_NAME = re.compile(r"step-\d{9,}\.npz")
_KEPT = 2


class Round(msgspec.Struct, array_like=True):
    """A round of self-training: its first step, how many masks it used, and how sure all were."""

    step: int
    masks_used: int
    certainty: float


class Position(msgspec.Struct):
    """Where a run stands, besides its weights."""

    step: int = 0
    seconds: float = 0.0
    pace: list[int] = []
    monitored_dice: list[float] = []
    # For the run's page: steps, each with the mean loss since the one before.
    losses: list[tuple[int, float]] = []
    rounds: list[Round] = []


class Checkpoints:
    """The checkpoints of the folder `run`."""

    def __init__(self, storage: Storage, run: str) -> None:
        self._storage = storage
        self._folder = os.path.join(run, _FOLDER)

    def paths(self) -> list[str]:
        """Lists the checkpoints, the newest first."""
        names = list(filter(_NAME.fullmatch, self._storage.list(self._folder).files))
        return [os.path.join(self._folder, name) for name in reversed(names)]

    def save(self, state: Mapping[str, np.ndarray], position: Position) -> None:
        """Writes a checkpoint, and deletes all but the one before it."""
        path = os.path.join(self._folder, f"step-{position.step:09}.npz")
        encoded = np.frombuffer(msgspec.json.encode(position), np.uint8)
        with self._storage.create(path) as file:
            write_arrays(file, {**state, "position": encoded})
        # Any later one is the damaged checkpoint that this run resumed from before.
        paths = self.paths()
        kept = [other for other in paths if other <= path][:_KEPT]
        for stale in set(paths).difference(kept):
            self._storage.delete(stale)
        self._storage.delete_partial_files(self._folder)

    def last_position(self) -> Position:
        """Reads the newest position for a report, in which damaged checkpoints only cost curves."""
        with suppress(UsageError):
            if saved := self.newest():
                return saved[1]
        return Position()

    def newest(self) -> tuple[dict[str, np.ndarray], Position] | None:
        """Reads the newest checkpoint that is not damaged, if any was written."""
        paths = self.paths()
        for path in paths:
            try:
                state = read_arrays(self._storage, path)
            except DamagedArrays as error:
                logger.warning(f"{path} is damaged ({error}); trying the checkpoint before it.")
                continue
            return state, msgspec.json.decode(state.pop("position").tobytes(), type=Position)
        if paths:
            raise UsageError(
                f"every checkpoint in {self._folder} is damaged. Delete that folder to start anew."
            )
        return None
