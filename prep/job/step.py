"""A chain of steps that every runner can run: Create, then GroupByKey and ParDo in turn.

Beam's DaskRunner has no Impulse, tagged outputs or metrics, and computes a side input again for
each task that reads it. So all that a later step needs travels along the chain, with the counts.
"""

import pickle
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import apache_beam as beam

from prep.job.events import Events
from prep.job.retry import retrying

NAMESPACE = "voxshard"
SPREAD = "Spread"


class Carried(NamedTuple):
    """What workers hand on untouched, to the next step that sees everything."""

    pickled: bytes

    @classmethod
    def of(cls, *values: object) -> "Carried":
        return cls(pickle.dumps(values))

    @property
    def values(self) -> Any:
        return pickle.loads(self.pickled)


class Step(beam.DoFn):
    """Takes a key with its parcels. Local runners never repeat a task, so a step does, and only
    the try that succeeds is counted.

    A step that `gathers` gets all that the one before gave, and each of its outputs becomes a task
    of the next. Any other gets one such output, and gives one.
    """

    gathers = False

    def __init__(self, events: Events) -> None:
        self.events, self.stage = events, type(self).__name__.strip("_").lower()

    def run(self, counts: Counter[str], contents: Iterator[Any]) -> Iterable[Any]:
        raise NotImplementedError

    def process(self, element):  # type: ignore[no-untyped-def]  # Beam would enforce hints.
        key, parcels = element

        def attempt() -> tuple[Counter[str], Counter[str], list[Any]]:
            self.events.enter_worker()
            before, counts = Counter[str](), Counter[str]()
            contents = _unpacked(parcels, before)
            if not self.gathers:
                (content,) = contents
                if isinstance(content, Carried):
                    return before, counts, [content]
                contents = iter([content])
            return before, counts, list(self.run(counts, contents))

        started = time.monotonic()
        with self.events.reporting_errors():
            totals, counts, outputs = retrying(attempt)
        # A step whose work was begun before it has counted that time itself.
        counts["microseconds"] = counts["microseconds"] or round(1e6 * (time.monotonic() - started))
        for name, count in counts.items():
            beam.metrics.Metrics.counter(NAMESPACE, f"{self.stage}/{name}").inc(count)
            totals[f"{self.stage}/{name}"] += count
        # As bytes, because Beam and Dask weigh an element by walking every object in it.
        return [
            (n if self.gathers else 0, pickle.dumps(((key, n), {} if n else totals, content)))
            for n, content in enumerate(outputs)
        ]


def chain(pipeline: beam.Pipeline, steps: Sequence[Step]) -> None:
    """The first and the last of `steps` gather. The last gives one output, the job's result."""
    flow = pipeline | beam.Create([(0, [])])
    for step in steps:
        if step is not steps[0]:
            # It also breaks fusion, which would leave one worker with all the work. Unlike
            # Reshuffle's random keys, numbers make the local runner deal the work out in turn.
            flow |= f"{'Gather' if step.gathers else SPREAD} for {step.stage}" >> beam.GroupByKey()
        flow |= step.stage.title() >> beam.ParDo(step)
    flow | "Tell" >> beam.ParDo(_Tell(steps[-1].events))


class _Tell(beam.DoFn):
    def __init__(self, events: Events) -> None:
        self.events = events

    def process(self, element):  # type: ignore[no-untyped-def]
        _, counts, result = pickle.loads(element[1])
        return self.events.deliver(result, counts)


def _unpacked(parcels: Iterable[bytes], totals: Counter[str]) -> Iterator[Any]:
    """A runner that repeats a task may deliver its parcel twice."""
    seen = set()
    for origin, counts, content in map(pickle.loads, parcels):
        if origin not in seen:
            seen.add(origin)
            totals.update(counts)
            yield content
