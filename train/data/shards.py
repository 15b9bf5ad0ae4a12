"""The usual source of a run's cases: the shards of DATA, read in a seeded order."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from threading import Semaphore
from typing import Generic, TypeVar

import numpy as np

from prep.core import machine
from prep.core.findings import counted
from prep.core.grid import Shape
from prep.core.limits import record_bytes
from prep.core.manifest import Shard
from prep.core.plan import Plan
from prep.core.resample import Scale
from prep.core.storage import Storage
from prep.core.threads import prefetch
from prep.dataset.record import Record
from prep.dataset.shard import read_parsed
from train.backend.interface import Backend
from train.config.covariates import Row, encode
from train.config.lineage import CaseSplit
from train.config.run_folder import RunConfig
from train.data.dataset import Data, case_count
from train.data.pool import Pool, RefillSchedule, shuffled
from train.data.sampler import StoredCase, Volume, volume_of
from train.data.source import CaseToLabel

PATCHES_PER_CASE = 32
# So many shards are read at once. It decides the order, so it does not follow the machine's cores.
_LANES = 4
# Beside the pool's slots, cases are in memory while they are read, parsed, queued and cut.
_IN_FLIGHT = 8
T = TypeVar("T")


@dataclass(frozen=True)
class Shards:
    """Implements `CaseSource` for one fold of a converted data set."""

    data: Data
    fold: int | str
    with_unlabelled: bool = True
    left_out: frozenset[str] = frozenset()

    @property
    def storage(self) -> Storage:
        return self.data.storage

    @property
    def plan(self) -> Plan:
        return self.data.plan

    @property
    def digest(self) -> str:
        return self.data.training_digest(unlabelled=self.with_unlabelled)

    @property
    def training_cases(self) -> int:
        return len(self.training_shapes)

    @property
    def unlabelled_scans(self) -> int:
        return len(self._unlabelled)

    @cached_property
    def _unlabelled(self) -> set[str]:
        return set(self.data.manifest.unlabelled_shapes(self.fold) if self.with_unlabelled else ())

    @cached_property
    def training_shapes(self) -> list[Shape]:
        return [shape for shard in self.data.training(self.fold) for shape in shard.shapes]

    @property
    def held_out_shapes(self) -> list[Shape]:
        return list(self._held_out.values())

    @cached_property
    def _held_out(self) -> dict[str, Shape]:
        cases = (zip(s.cases, s.shapes, strict=True) for s in self.data.held_out(self.fold))
        return {id: shape for pairs in cases for id, shape in pairs if id not in self.left_out}

    @property
    def partly_labelled(self) -> bool:
        return any(shard.unlabelled for shard in self.data.manifest.shards)

    def describe(self) -> str:
        training = counted(self.training_cases, "case")
        held_out = len(self.held_out_shapes)
        more = f", {len(self.left_out):,} left out" if self.left_out else ""
        scans = ""
        if self.with_unlabelled and (count := case_count(self.data.manifest.unlabelled)):
            scans = f", and {counted(self.unlabelled_scans, 'unlabelled scan')}"
            if withheld := count - self.unlabelled_scans:
                scans += f" ({withheld:,} more are of held-out or test patients, and are not used)"
        if self.fold == "all" and self.data.has_none_to_spare:
            scans += ". With so few patients none is held out; cross-validate gives a score"
        return f"Fold {self.fold}: {training} to train on, {held_out:,} held out{more}{scans}"

    def cohort(self) -> CaseSplit:
        training, held_out = (
            [id for shard in shards for id in shard.cases]
            for shards in (self.data.training(self.fold), self.data.held_out(self.fold))
        )
        training += sorted(self._unlabelled)
        return CaseSplit(self.data.fingerprints, training, held_out, self.data.manifest)

    def without(self, held_out: Collection[str]) -> "Shards":
        return replace(self, left_out=frozenset(held_out))

    def held_out(self) -> Iterator[Record]:
        return self.data.records_of(self._held_out)

    def monitored(self) -> Iterator[Record]:
        if self._held_out:
            return self.held_out()
        return self.data.records(self.data.training(self.fold))

    def surveyed(self, count: int) -> Iterator[Record]:
        """Takes a few cases from each shard, as a shard's cases may all come from one site."""
        shards = self.data.training(self.fold)
        shards = [shards[index] for index in shuffled(len(shards), 0, 0)]
        places = sorted((n, at) for at, shard in enumerate(shards) for n in range(len(shard.cases)))
        readers = [
            itertools.islice(self.data.records([shards[at]]), taken)
            for at, taken in Counter(at for _, at in places[:count]).items()
        ]
        return prefetch(itertools.chain.from_iterable(readers))

    def covariates(self) -> tuple[Mapping[str, Row], Mapping[str, Row]]:
        data = self.data
        return data.covariates(data.training(self.fold)), data.covariates(data.held_out(self.fold))

    def pool(self, config: RunConfig, window: Shape, backend: Backend) -> Pool:
        """Makes a pool that holds every case if they fit, and else streams them."""
        shards, seed = self.data.training(self.fold), config.settings.seed
        covariates = self.data.covariates(shards) if config.encoding else {}

        def volume(case: StoredCase | Record, id: str) -> Volume:
            return volume_of(case, encode(config.encoding, covariates.get(id, {})), config, window)

        reader = ShardReader(self.data, shards, backend, volume)
        scales = [scale for scale in (config.scale, config.coarse_scale) if scale]
        refill = refill_schedule(self.data, shards, window, config.settings.pool_mb * 10**6, scales)
        if refill.patches_per_case is None:
            return Pool(lambda _: reader.one_pass(seed), refill, seed)
        return Pool(lambda first: prefetch(reader.passes(seed, first)), refill, seed)

    def count_to_label(self, *, is_scribbled: bool) -> int:
        return self.unlabelled_scans + (self.training_cases if is_scribbled else 0)

    def to_label(self, config: RunConfig, backend: Backend, first: int) -> Iterator[CaseToLabel]:
        is_scribbled = config.surveyed and config.surveyed.is_scribbled
        shards = [
            *self.data.manifest.unlabelled,
            *(self.data.training(self.fold) if is_scribbled else ()),
        ]
        withheld = {id for shard in self.data.manifest.unlabelled for id in shard.cases}
        withheld -= self._unlabelled
        covariates = {id: row for shard in shards for id, row in shard.covariates.items()}

        def item(case: StoredCase | Record, id: str) -> CaseToLabel:
            return CaseToLabel(
                case, covariates.get(id, {}), is_scribbled=id not in self._unlabelled
            )

        reader = ShardReader(self.data, shards, backend, item, withheld)
        return reader.passes(config.settings.seed, first)


def refill_schedule(
    data: Data,
    shards: Sequence[Shard],
    window: Shape,
    budget_bytes: int,
    scales: Sequence[Scale] = (),
) -> RefillSchedule:
    """Fits cases into a budget. Each is held once for each of `scales`, or else as stored."""
    stored = [shape for shard in shards for shape in shard.shapes]
    views = [list(map(scale.largest_shape, stored)) for scale in scales] or [stored]
    voxels = np.maximum(views, window).prod(axis=2).sum(axis=0)
    sizes = voxels * record_bytes((1,), len(data.plan.channels))
    fitting = int(np.searchsorted(np.cumsum(sorted(sizes)[::-1]), budget_bytes, side="right"))
    if fitting == len(sizes):
        return RefillSchedule(fitting, fitting, None)
    slots = max(2, fitting - _IN_FLIGHT)
    return RefillSchedule(slots, slots, PATCHES_PER_CASE)


@dataclass(frozen=True)
class ShardReader(Generic[T]):
    """Reads shards, several at once. `prepare` takes each case with its id, in the same thread."""

    data: Data
    shards: Sequence[Shard]
    backend: Backend
    prepare: Callable[[StoredCase | Record, str], T]
    passed_over: Container[str] = ()
    # A case takes several times its size while it is decoded, and more threads than cores gain
    # nothing.
    _decoding: Semaphore = field(default_factory=lambda: Semaphore(machine.cores()))

    def passes(self, seed: int, first: int) -> Iterator[T]:
        """Yields the cases without end, in another order each time, from the `first` on."""
        done, skipped = divmod(first, self._count(self.shards))
        for turn in itertools.count(done):
            yield from self.one_pass(seed, turn, skipped if turn == done else 0)

    def one_pass(self, seed: int, turn: int = 0, skipped: int = 0) -> Iterator[T]:
        """Deals the shuffled shards into lanes, which give a case each in turn."""
        shards = [self.shards[index] for index in shuffled(len(self.shards), seed, turn)]
        lanes = [shards[lane::_LANES] for lane in range(_LANES)]
        counts = list(map(self._count, lanes))
        order = [lane for n in range(max(counts)) for lane in range(_LANES) if n < counts[lane]]
        readers = [
            prefetch(self._prepared(dealt, order[:skipped].count(lane)))
            for lane, dealt in enumerate(lanes)
        ]
        return (next(readers[lane]) for lane in order[skipped:])

    def _count(self, shards: Sequence[Shard]) -> int:
        return sum(id not in self.passed_over for shard in shards for id in shard.cases)

    def _prepared(self, shards: Sequence[Shard], skipped: int) -> Iterator[T]:
        """Yields the cases in their stored order, without the first `skipped`."""
        for shard in shards:
            ids = [id for id in shard.cases if id not in self.passed_over]
            if wanted := set(ids[skipped:]):
                cases = self._read(shard)
                for id in shard.cases:
                    with self._decoding:
                        if id not in wanted:
                            next(cases)
                            continue
                        prepared = self.prepare(next(cases), id)
                    yield prepared
                next(cases, None)  # Lets the reader check the end of the shard.
            skipped = max(0, skipped - len(ids))

    def _read(self, shard: Shard) -> Iterator[StoredCase | Record]:
        if self.backend.name != "TensorFlow":
            return self.data.records([shard])
        from train.data.tf_reader import parse_case

        # TensorFlow's own reader would inflate the shard with zlib, which is slower than ISA-L.
        return read_parsed(self.data.storage, self.data.path, shard, parse_case)
