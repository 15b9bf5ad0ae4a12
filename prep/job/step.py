"""Builds a chain of steps that every runner can run: Create, then GroupByKey and ParDo in turn.

Beam's DaskRunner has no Impulse, tagged outputs or metrics, and computes a side input again for
each task that reads it. So all that a later step needs travels along the chain, with the counts.
"""

import pickle
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import apache_beam as beam

from prep.core.findings import JobError, UsageError
from prep.core.storage import retrying
from prep.job.events import Events, JobOutput

T = TypeVar("T")

NAMESPACE = "voxshard"
# The label of a GroupByKey starts with this if its groups go to many workers.
SPREAD = "Spread"
# The most tasks in one stage, and so the most workers that it can keep busy.
MOST_PARCELS = 2048


class Carried(NamedTuple):
    """Values that the steps for single tasks hand on unopened, to the next step that gathers."""

    pickled: bytes

    @classmethod
    def of(cls, *values: object) -> "Carried":
        """Packs the values."""
        return cls(pickle.dumps(values))

    @property
    def values(self) -> Any:
        """Unpacks the values."""
        return pickle.loads(self.pickled)


class GraphStep(beam.DoFn):
    """One stage of a chain. A subclass fills in `run`.

    A step that `gathers` gets all that the step before gave, and each of its outputs becomes a
    task of the next. Any other step gets one such output, and gives one. Local runners never
    repeat a task, so a step retries by itself, and counts only the try that succeeds.
    """

    gathers = False

    def __init__(self, events: Events) -> None:
        self.events = events
        self.stage = type(self).__name__.strip("_").lower()

    def run(self, counts: Counter[str], inputs: Iterator[Any]) -> Iterable[Any]:
        """Turns inputs into outputs, and adds to the stage's `counts`."""
        raise NotImplementedError

    def process(self, element):  # type: ignore[no-untyped-def]  # Beam would enforce hints.
        """Runs one task, and gives its outputs the keys that send them to the next step."""
        key, messages = element
        started = time.monotonic()
        try:
            totals, counts, outputs = retrying(lambda: self._attempt(messages))
        except (UsageError, JobError, OSError, MemoryError) as error:
            self.events.send("error", error)
            raise
        counts["microseconds"] = round(1e6 * (time.monotonic() - started))
        for name, count in counts.items():
            beam.metrics.Metrics.counter(NAMESPACE, f"{self.stage}/{name}").inc(count)
            totals[f"{self.stage}/{name}"] += count
        # Only the first output carries the totals, so that none is counted twice.
        return [
            (
                number if self.gathers else 0,
                _packed((key, number), {} if number else totals, output),
            )
            for number, output in enumerate(outputs)
        ]

    def _attempt(self, messages: Iterable[bytes]) -> tuple[Counter[str], Counter[str], list[Any]]:
        """Returns the counts of earlier steps, those of this task, and its outputs."""
        self.events.check_worker()
        totals: Counter[str] = Counter()
        counts: Counter[str] = Counter()
        inputs = _unpacked(messages, totals)
        if not self.gathers:
            (content,) = inputs
            if isinstance(content, Carried):
                return totals, counts, [content]
            inputs = iter([content])
        return totals, counts, list(self.run(counts, inputs))


def chain(
    pipeline: beam.Pipeline, steps: Sequence[GraphStep], inputs: Sequence[object] = ()
) -> None:
    """Adds the steps to a pipeline. The first gathers `inputs`, and the last gives the result."""
    messages = [_packed((0, number), {}, content) for number, content in enumerate(inputs)]
    flow = pipeline | beam.Create([(0, messages)])
    for step in steps:
        if step is not steps[0]:
            # It also breaks fusion, which would leave one worker with all the work. Unlike
            # Reshuffle's random keys, numbers make the local runner deal the work out in turn.
            flow |= f"{'Gather' if step.gathers else SPREAD} for {step.stage}" >> beam.GroupByKey()
        flow |= step.stage.title() >> beam.ParDo(step)
    flow | "Deliver" >> beam.ParDo(_Deliver(steps[-1].events))


def in_parcels(items: Sequence[T], least: int = 1) -> list[Sequence[T]]:
    """Cuts items into parcels, each the work of one task."""
    size = max(least, -(-len(items) // MOST_PARCELS))
    return [items[start : start + size] for start in range(0, len(items), size)]


class _Deliver(beam.DoFn):
    def __init__(self, events: Events) -> None:
        self.events = events

    def process(self, element):  # type: ignore[no-untyped-def]
        _, counts, result = pickle.loads(element[1])
        return self.events.deliver(JobOutput(result, dict(counts)))


def _packed(origin: tuple[int, int], counts: dict[str, int], content: object) -> bytes:
    # As bytes, because Beam and Dask weigh an element by walking every object in it.
    return pickle.dumps((origin, counts, content))


def _unpacked(messages: Iterable[bytes], totals: Counter[str]) -> Iterator[Any]:
    """Yields each message's content once, as a runner that repeats a task may deliver it twice."""
    seen = set()
    for origin, counts, content in map(pickle.loads, messages):
        if origin not in seen:
            seen.add(origin)
            totals.update(counts)
            yield content
