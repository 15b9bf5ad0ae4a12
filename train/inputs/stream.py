"""Feeds training from a Python iterable of cases.

The iterable is read in the training loop's own thread, never inside `tf.data`. So its exceptions
arrive as they were raised, a database connection stays in its thread, and no batch can be frozen
into a graph.
"""

import hashlib
import itertools
import sys
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from queue import Queue
from typing import Any

import numpy as np
import tensorflow as tf

from prep.ahead import ahead
from prep.findings import Finding, UsageError, counted
from prep.plan import Plan
from prep.records.record import Record, encode_record
from prep.scans.grid import Shape, as_shape
from prep.storage import Storage
from train.augment.augmenter import augmenter_of
from train.config.covariates import Row, covariate_warnings, encode
from train.config.run_folder import RunConfig
from train.inputs.batches import plain_drawer, window_drawer, window_shape
from train.inputs.elements import Element, element_of
from train.inputs.volumes import Volume, parse_volume

Cases = Iterable[Any] | Callable[[], Iterable[Any]]
_MIXED_CASES, _MOST_WARNINGS = 16, 5


def passes(cases: Cases) -> Generator[Element, None, None]:
    """Pass after pass, for as long as the source can start again."""
    while True:
        iterator, count = iter(cases if isinstance(cases, Iterable) else cases()), 0
        try:
            for count, given in enumerate(iterator, 1):
                yield element_of(count - 1, given)
        finally:
            if isinstance(iterator, Generator):
                iterator.close()
        if not count or isinstance(getattr(cases, "reader", cases), Iterator | Queue):
            return


class Stream:
    """A `Supply`. `first` are the elements that were read to plan, and `rest` those after them."""

    def __init__(
        self,
        storage: Storage,
        plan: Plan,
        first: Sequence[Element],
        rest: Iterator[Element],
        held_out: Sequence[Element],
        training_cases: int,
        patches_per_case: int,
    ) -> None:
        self.storage, self.plan, self.training_cases = storage, plan, training_cases
        self.digest = hashlib.sha256(plan.voxel_settings).hexdigest()[:32]
        self._rest, self._patches_per_case = rest, patches_per_case
        self._consumed, self._warned = 0, Counter[str]()
        self._first, self._held_out = (list(map(self._record, some)) for some in (first, held_out))
        self.held_out_shapes: list[Shape] = [as_shape(one.label.shape) for one in self._held_out]

    def describe(self) -> str:
        every, held_out = self._patches_per_case, len(self._held_out)
        return f"Cases: a new one for every {every} patches; {held_out:,} held out"

    def held_out(self) -> list[Record]:
        return self._held_out

    def covariates(self) -> tuple[Mapping[str, Row], Mapping[str, Row]]:
        first, held_out = (
            {one.case_id: one.covariates for one in some} for some in (self._first, self._held_out)
        )
        return first, held_out

    def batches(self, config: RunConfig, step: int) -> Iterator[Any]:
        settings, augmenter = config.settings, augmenter_of(config)
        window = window_shape(augmenter, [one.label.shape for one in self._first])

        def later(element: Element) -> Volume:
            with element.named_faults():
                self._warn(covariate_warnings(config.encoding, element.covariates), element)
            return _volume(self._record(element), config, window)

        first = (_volume(record, config, window) for record in self._first)
        volumes = self._mixed(itertools.chain(first, ahead(later, self._rest)), config)
        drawer = window_drawer(augmenter, window, settings.foreground_share or 0, settings.seed)
        draw = _for_any_size(drawer)
        drawn = step * config.settings.batch_size * settings.accumulate
        samples = (draw(np.int64(n), volume) for n, volume in enumerate(volumes, drawn))
        while True:
            batch = list(itertools.islice(samples, config.settings.batch_size))
            yield tf.nest.map_structure(lambda *parts: tf.stack(parts), *batch)

    def monitored_patches(self, config: RunConfig) -> Iterator[Any]:
        draw = plain_drawer(config.settings.patch, len(self.plan.channels), 1.0)
        for number, record in enumerate(self._held_out or self._first):
            yield draw(_volume(record, config, config.settings.patch), [0, number])

    def consumed(self, patches: int) -> int:
        return self._consumed

    def explain_failure(self) -> None:
        """No case has been near a file."""

    def _mixed(self, volumes: Iterator[Volume], config: RunConfig) -> Iterator[Volume]:
        """Patches come from the last few cases, and a new case joins every few patches."""
        random, pool = np.random.default_rng(config.settings.seed), deque[Volume]()
        budget = (config.settings.pool_mb or 0) * 1_000_000
        for volume in volumes:
            self._consumed += 1
            pool.append(volume)
            while len(pool) > _MIXED_CASES or (len(pool) > 1 and _bytes(pool) > budget):
                pool.popleft()
            yield volume
            for _ in range(self._patches_per_case - 1):
                yield pool[random.integers(len(pool))]
        raise UsageError(
            f"the cases ran out after {counted(self._consumed, 'case')}, before training's end. "
            "Give a list, or a function that starts them again; or fewer steps, or more "
            "patches_per_case."
        )

    def _record(self, element: Element) -> Record:
        record, findings = element.record(self.plan)
        self._warn(findings, element)
        return record

    def _warn(self, findings: Iterable[Finding], element: Element) -> None:
        for finding in findings:
            self._warned[finding.code] += 1
            if (count := self._warned[finding.code]) <= _MOST_WARNINGS:
                last = " No more of this kind are shown." if count == _MOST_WARNINGS else ""
                print(f"warning: {finding.of_case(str(element.case.case))}{last}", file=sys.stderr)


def _volume(record: Record, config: RunConfig, window: Shape) -> Volume:
    covariates = tf.constant(encode(config.encoding, record.covariates))
    channels = len(config.plan.channels)
    return parse_volume(encode_record(record), covariates, channels, config.targets, window)


def _bytes(volumes: Iterable[Volume]) -> int:
    return sum(
        2 * one.image.shape.num_elements() + one.label.shape.num_elements() for one in volumes
    )


def _for_any_size(draw: Callable[[Any, Volume], Any]) -> Callable[[Any, Volume], Any]:
    """Traced once, for a signature that the first volume gives and that leaves its sizes open."""
    traced = None

    def call(number: Any, volume: Volume) -> Any:
        nonlocal traced
        if traced is None:
            exact = Volume(*map(tf.TensorSpec.from_tensor, volume))
            spec = exact._replace(
                image=tf.TensorSpec([None] * 3, volume.image.dtype),
                label=tf.TensorSpec([None] * 3, volume.label.dtype),
                locations=tf.TensorSpec([None, 4], volume.locations.dtype),
            )
            signature = [tf.TensorSpec([], tf.int64), spec]
            traced = tf.function(draw, input_signature=signature, autograph=False)
        return traced(number, volume)

    return call
