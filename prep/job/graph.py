"""The Beam graph. It only wires: each step is a plain function from the other packages.

    list → survey each case → decide (plan, folds, shards) → write each shard → finish

For a large DICOM export, workers first read the headers that listing will need into its cache.
Only paths and summaries pass between steps, never voxels.
"""

import pickle
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any

import apache_beam as beam
import numpy as np
from threadpoolctl import threadpool_limits

from prep.assign.decide import Decision, SettledEarlier, decide
from prep.assign.shards import ShardTask
from prep.job.events import Events
from prep.job.finish import finish
from prep.job.retry import retrying
from prep.job.settings import Job
from prep.manifest import Shard
from prep.plan import Plan
from prep.records.shard import existing_shard, write_shard
from prep.sources.case import TEST, Case, Description
from prep.sources.headers import MOST_UNREAD, Batch, Headers, Unread
from prep.storage import json_text
from prep.survey.cache import Surveyed, cached_survey
from prep.survey.intensities import BINS, Histogram, HistogramKey

NAMESPACE = "voxshard"
Totals = dict[HistogramKey, np.ndarray]


def build_graph(pipeline: beam.Pipeline, job: Job, events: Events) -> None:
    one, each = beam.pvalue.AsSingleton, beam.pvalue.AsIter
    start, waits = pipeline | beam.Impulse(), []
    if job.reads_headers:
        unread = start | "Find headers" >> _step(_Find(job, events))
        read = _spread(unread.main, "headers") | "Read headers" >> _step(_Headers(job, events))
        waits = [each(read.main)]
    listed = start | "List" >> _step(_List(job, events), "description", "earlier", side=waits)
    description, earlier = one(listed.description), one(listed.earlier)
    surveys = _spread(listed.main, "cases") | "Survey" >> _step(
        _Survey(job, events), "histograms", side=[description]
    )
    totals = surveys.histograms | "Merge intensities" >> beam.CombineGlobally(_MergeHistograms())
    decided = totals | "Decide" >> _step(
        _Decide(job, events),
        "decision",
        "plan",
        side=[each(surveys.main), description, earlier],
    )
    shards = _spread(decided.main, "shards") | "Write" >> _step(
        _Write(job, events), side=[one(decided.plan), description]
    )
    decided.decision | "Finish" >> _step(
        _Finish(job, events), side=[each(shards.main), description, earlier]
    )


def _step(work: "_Step", *tags: str, side: Iterable[Any] = ()) -> Any:
    return beam.ParDo(work, *side).with_outputs(*tags, main="main")


def _spread(numbered: Any, name: str) -> Any:
    """Breaks fusion, which would leave one worker with everything that one element gave rise to.

    Unlike Reshuffle's random keys, numbers make the local runner deal the work out in turn.
    """
    return (
        numbered
        | f"Spread {name}" >> beam.GroupByKey()
        | f"Unpack {name}" >> beam.FlatMapTuple(_values)
    )


def _values(_: int, values: Iterable[Any]) -> Iterable[Any]:
    return values


class _Step(beam.DoFn):
    """Local runners never repeat a task, so a step does. Only the try that succeeds is counted."""

    def __init__(self, job: Job, events: Events) -> None:
        self.job, self.events = job, events

    def process(self, element, *side_inputs):  # type: ignore[no-untyped-def]  # Beam would enforce hints.
        def attempt() -> tuple[Counter[str], list[Any]]:
            counts: Counter[str] = Counter()
            return counts, list(self.run(counts, element, *side_inputs))

        stage, started = type(self).__name__.strip("_").lower(), time.monotonic()
        with self.events.reporting_errors():
            counts, outputs = retrying(attempt)
        counts["microseconds"] = round(1e6 * (time.monotonic() - started))
        for name, count in counts.items():
            beam.metrics.Metrics.counter(NAMESPACE, f"{stage}/{name}").inc(count)
        return outputs

    run: Any


class _Find(_Step):
    def run(self, counts: Counter[str], _: bytes) -> Iterator[Any]:
        self.job.claim_outputs()
        try:
            self.job.list_cases(MOST_UNREAD)
        except Unread as unread:
            self.events.send(
                "stage", ["Reading headers", sum(len(b.names) for b in unread.batches)]
            )
            yield from enumerate(unread.batches)


class _Headers(_Step):
    def run(self, counts: Counter[str], batch: Batch) -> Iterator[int]:
        Headers(self.job.storage, batch.keywords, self.job.listing.cache).read(batch)
        counts["files"] = len(batch.names)
        self.events.send("done", len(batch.names))
        yield len(batch.names)


class _List(_Step):
    def run(self, counts: Counter[str], *_: object) -> Iterator[Any]:
        self.job.claim_outputs()
        source = self.job.list_cases()
        yield beam.pvalue.TaggedOutput("description", source.description)
        yield beam.pvalue.TaggedOutput("earlier", self.job.read_earlier_choices(source.description))
        counts["cases"] = len(source.cases)
        self.events.send("stage", ["Surveying", len(source.cases)])
        yield from enumerate(source.cases)


class _Survey(_Step):
    def run(self, counts: Counter[str], case: Case, description: Description) -> Iterator[Any]:
        job, settings = self.job, self.job.survey_settings(description)
        key, survey, size = cached_survey(job.storage, job.output, case, settings)
        counts.update(cases=1, bytes=size, reused=int(bool(key) and not size))
        self.events.send("done", 1)
        # As bytes, because Beam weighs a side input by walking every object in it.
        yield pickle.dumps(Surveyed(case, key, survey.summary, survey.findings))
        for keyed in survey.histograms if case.fold != TEST else ():
            yield beam.pvalue.TaggedOutput("histograms", keyed)


class _MergeHistograms(beam.CombineFn):
    def create_accumulator(self) -> Totals:
        return {}

    def add_input(self, totals: Totals, element: Any) -> Totals:
        histogram: Histogram = element[1]
        histogram.add_to(self._total(totals, element[0]))
        return totals

    def merge_accumulators(self, accumulators: Any) -> Totals:
        merged: Totals = {}
        for totals in accumulators:
            for key, total in totals.items():
                self._total(merged, key)[:] += total
        return merged

    def extract_output(self, totals: Totals) -> Any:
        return totals

    @staticmethod
    def _total(totals: Totals, key: HistogramKey) -> np.ndarray:
        if key not in totals:
            totals[key] = np.zeros(BINS, np.int64)
        return totals[key]


class _Decide(_Step):
    def run(
        self,
        counts: Counter[str],
        totals: Totals,
        surveyed: Iterable[bytes],
        description: Description,
        earlier: SettledEarlier,
    ) -> Iterator[Any]:
        job, settings = self.job, self.job.survey_settings(description)
        decision = decide(
            list(map(pickle.loads, surveyed)),
            totals,
            description,
            earlier,
            lambda one: cached_survey(job.storage, job.output, one.case, settings)[1].histograms,
        )
        counts["cases"] = sum(len(task.members) for task in decision.tasks)
        counts.update(f"rejected/{one.code}" for one in decision.findings if one.rejects)
        yield beam.pvalue.TaggedOutput("decision", decision)
        yield beam.pvalue.TaggedOutput("plan", decision.plan)
        if decision.tasks and not self.job.check_only:
            self.events.send("stage", ["Converting", counts["cases"]])
            yield from enumerate(decision.tasks)


class _Write(_Step):
    def setup(self) -> None:
        # The workers are the parallelism; BLAS's own threads would only fight them.
        threadpool_limits(1, "blas")

    def run(
        self, counts: Counter[str], task: ShardTask, plan: Plan, description: Description
    ) -> Iterator[tuple[Shard, bool]]:
        job, counts["cases"] = self.job, len(task.members)
        if shard := existing_shard(job.storage, job.output, task, plan):
            counts["reused"] = len(task.members)
            self.events.send("skipped", len(task.members))
            yield shard, False
        else:
            settings, done = job.survey_settings(description), partial(self.events.send, "done", 1)
            shard = write_shard(job.storage, job.output, task, plan, settings, done)
            counts["bytes"] = shard.size
            yield shard, True


class _Finish(_Step):
    def run(
        self,
        counts: Counter[str],
        decision: Decision,
        done: Iterable[tuple[Shard, bool]],
        description: Description,
        earlier: SettledEarlier,
    ) -> Iterator[Any]:
        result = finish(self.job, decision, list(done), description, earlier)
        counts["cases"] = result.cases
        self.events.send("result", result)
        if self.job.result_file:
            self.job.storage.write(self.job.result_file, json_text(result))
        yield from ()


def counters_of(outcome: Any) -> dict[str, int]:
    """Of a finished pipeline, as `<stage>/<what>`."""
    found = outcome.metrics().query(beam.metrics.MetricsFilter().with_namespace(NAMESPACE))
    totals: Counter[str] = Counter()
    for counter in found["counters"]:
        totals[counter.key.metric.name] += counter.result
    return dict(totals)
