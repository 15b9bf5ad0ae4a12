"""What a run needs from its data, and the usual source of it: the shards of DATA."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import tensorflow as tf

from prep.findings import counted
from prep.plan import Plan
from prep.records.record import Record
from prep.scans.grid import Shape
from prep.storage import Storage
from train.augment.augmenter import augmenter_of
from train.config.covariates import Row
from train.config.run_folder import RunConfig
from train.inputs.batches import plain_patches, training_batches, window_shape
from train.inputs.data import Data, case_count
from train.inputs.volumes import Pool


class Supply(Protocol):
    @property
    def storage(self) -> Storage: ...

    @property
    def plan(self) -> Plan: ...

    @property
    def digest(self) -> str:
        """A run is resumed only while this is unchanged."""

    @property
    def training_cases(self) -> int: ...

    @property
    def held_out_shapes(self) -> list[Shape]: ...

    def describe(self) -> str: ...

    def held_out(self) -> Iterable[Record]: ...

    def covariates(self) -> tuple[Mapping[str, Row], Mapping[str, Row]]:
        """By case: those to train on, and those held out."""

    def batches(self, config: RunConfig, step: int) -> Iterable[Any]:
        """Without end: a window, its random numbers and, if there are any, its covariates."""

    def monitored_patches(self, config: RunConfig) -> Iterable[Any]:
        """Fixed patches of the held-out cases, or else of training cases."""

    def consumed(self, patches: int) -> int:
        """The cases that have been taken, by the time of that many patches."""

    def explain_failure(self) -> None:
        """Raises if the data is to blame for an error of TensorFlow's."""


@dataclass(frozen=True)
class Shards:
    data: Data
    fold: int | str

    @property
    def storage(self) -> Storage:
        return self.data.storage

    @property
    def plan(self) -> Plan:
        return self.data.plan

    @property
    def digest(self) -> str:
        return self.data.digest

    @cached_property
    def training_cases(self) -> int:
        return case_count(self.data.training(self.fold))

    @property
    def held_out_shapes(self) -> list[Shape]:
        return [shape for shard in self.data.held_out(self.fold) for shape in shard.shapes]

    def describe(self) -> str:
        training, held_out = counted(self.training_cases, "case"), len(self.held_out_shapes)
        return f"Fold {self.fold}: {training} to train on, {held_out:,} held out"

    def held_out(self) -> Iterator[Record]:
        return self.data.records(self.data.held_out(self.fold))

    def covariates(self) -> tuple[Mapping[str, Row], Mapping[str, Row]]:
        data = self.data
        return data.covariates(data.training(self.fold)), data.covariates(data.held_out(self.fold))

    def batches(self, config: RunConfig, step: int = 0) -> tf.data.Dataset:
        settings, augmenter = config.settings, augmenter_of(config)
        shards = self.data.training(self.fold)
        window = window_shape(augmenter, [shape for shard in shards for shape in shard.shapes])
        budget = (settings.pool_mb or 0) * 1_000_000
        pool = Pool(self.data, shards, config.targets, window, budget, config.encoding)
        drawn, share = (
            step * config.settings.batch_size * settings.accumulate,
            settings.foreground_share,
        )
        return training_batches(
            pool, augmenter, config.settings.batch_size, share or 0, settings.seed, drawn
        )

    def monitored_patches(self, config: RunConfig) -> tf.data.Dataset:
        shards = self.data.held_out(self.fold) or self.data.training(self.fold)
        return plain_patches(
            self.data,
            shards,
            config.targets,
            config.settings.patch,
            1.0,
            0,
            config.encoding,
            shuffle=False,
        )

    def consumed(self, patches: int) -> int:
        return min(patches, self.training_cases)

    def explain_failure(self) -> None:
        self.data.check_digests(self.data.manifest.shards)
