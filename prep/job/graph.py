"""Wires conversion's steps into a Beam graph. Each is a plain function of another package.

    list → survey each case → decide (plan, folds, shards) → write each shard → finish

For a large DICOM export, workers first read the headers that listing will need into its cache.
Only paths and summaries pass between steps, never voxels.
"""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec

from prep.cohort.cache import are_tiny, cached_survey, survey_image, survey_parcel
from prep.cohort.decide import Decision, EarlierChoices, decide
from prep.cohort.intensities import Totals, merge
from prep.core import machine
from prep.core.findings import UsageError
from prep.core.manifest import NO_MASK
from prep.dataset.shard import existing_shard, write_shard
from prep.job.events import Events
from prep.job.finish import finish
from prep.job.settings import RECORDS_WOULD_CHANGE, Job, JobStart
from prep.job.step import Carried, GraphStep, chain, in_parcels
from prep.outputs import note_named_results
from prep.sources.case import TEST
from prep.sources.headers import Headers

_TINY_PARCEL = 8


def build_graph(pipeline: Any, job: Job, events: Events, start: JobStart | None = None) -> None:
    """Adds a conversion to a pipeline. Without `start`, a worker makes that too."""
    kinds: list[type[_JobStep]] = [_List, _Survey, _Decide, _Write, _Finish]
    if start is None or start.source is None:
        kinds = [_Find, _Headers, *kinds]
    inputs = [Carried.of(start)] if start else []
    chain(pipeline, [kind(job, events) for kind in kinds], inputs)


class _JobStep(GraphStep):
    def __init__(self, job: Job, events: Events) -> None:
        super().__init__(events)
        self.job = job


class _Find(_JobStep):
    """Deals out the DICOM headers that the cache lacks."""

    gathers = True

    def run(self, counts: Counter[str], inputs: Iterator[Any]) -> Iterator[Any]:
        carried, _ = _gathered(inputs)
        (start,) = carried or [self.job.start(self.job.claim_outputs())]
        yield Carried.of(msgspec.structs.replace(start, unread=[]))
        if start.unread:
            files = sum(len(batch.names) for batch in start.unread)
            self.events.send("stage", ["Reading headers", files])
            yield from in_parcels(start.unread)


class _Headers(_JobStep):
    """Reads a parcel of headers into the cache."""

    def run(self, counts: Counter[str], inputs: Iterator[Any]) -> Iterator[None]:
        for batch in next(inputs):
            Headers(self.job.storage, batch.keywords, self.job.listing.cache).read(batch)
            counts["files"] += len(batch.names)
            self.events.send("done", len(batch.names))
        yield None


class _List(_JobStep):
    """Deals out the cases, which it lists unless that is done."""

    gathers = True

    def run(self, counts: Counter[str], inputs: Iterator[Any]) -> Iterator[Any]:
        (start,), _ = _gathered(inputs)
        source = start.source or self.job.list_cases(start.outputs)
        description = source.description
        counts["cases"] = len(source.cases)
        yield Carried.of(start.outputs, description, self.job.read_earlier_choices(description))
        self.events.send("stage", ["Surveying", len(source.cases)])
        settings = self.job.survey_settings(description)
        # Handing a task to a process costs a good part of a tiny scan's survey.
        least = _TINY_PARCEL if are_tiny(source.cases) else 1
        yield from ((cases, settings) for cases in in_parcels(source.cases, least))


class _Survey(_JobStep):
    """Measures a parcel of cases."""

    def run(self, counts: Counter[str], inputs: Iterator[Any]) -> Iterator[Any]:
        cases, settings = next(inputs)
        arguments = (self.job.storage, self.job.output, cases, settings)
        # No case's size is known yet, but a runner has processes only if a sample was tiny.
        surveys = self.events.compute(survey_parcel, *arguments, is_tiny=True)
        counts.update(surveys.counts)
        self.events.send("done", len(cases))
        yield surveys


class _Decide(_JobStep):
    """Audits the cohort, settles its plan and folds, and deals out the shards."""

    gathers = True

    def run(self, counts: Counter[str], inputs: Iterator[Any]) -> Iterator[Any]:
        job = self.job
        surveyed = []
        totals = Totals()
        # One by one, as each parcel's histograms are large.
        for content in inputs:
            if isinstance(content, Carried):
                outputs, description, earlier = content.values
            else:
                surveyed += content.surveyed
                merge(totals, content.histograms)
        settings = job.survey_settings(description)

        def histograms_of(member: Any) -> Any:
            return cached_survey(job.storage, job.output, member.case, settings)[1].histograms

        image_of = partial(survey_image, job.storage, settings)
        decision = decide(surveyed, totals, description, earlier, histograms_of, image_of)
        if job.keeps_records:
            _require_same_records(decision, earlier, unlabelled=job.keeps_records is True)
        if not job.check_only:
            named = (str(scan) for member in surveyed for scan in member.case.scans)
            note_named_results(job.storage, job.output, named)
        counts["cases"] = sum(len(task.members) for task in decision.tasks)
        counts.update(
            f"rejected/{finding.code}" for finding in decision.findings if finding.rejects
        )
        yield Carried.of(outputs, decision, description, earlier)
        if decision.tasks and not job.check_only:
            self.events.send("stage", ["Converting", counts["cases"]])
            yield from ((task, decision.plan, settings) for task in decision.tasks)


class _Write(_JobStep):
    """Writes one shard unless it exists, and gives its entry and whether it is new."""

    def run(self, counts: Counter[str], inputs: Iterator[Any]) -> Iterator[Any]:
        job = self.job
        task, plan, settings = next(inputs)
        counts["cases"] = len(task.members)
        if shard := existing_shard(job.storage, job.output, task, plan):
            counts["reused"] = len(task.members)
            self.events.send("skipped", len(task.members))
            yield shard, False
            return
        is_tiny = all(member.record_bytes < machine.TINY_BYTES for member in task.members)
        is_elsewhere = self.events.uses_processes(is_tiny=is_tiny)
        after_case = partial((Events() if is_elsewhere else self.events).send, "done", 1)
        arguments = (job.storage, job.output, task, plan, settings, after_case)
        shard = self.events.compute(write_shard, *arguments, is_tiny=is_tiny)
        if is_elsewhere:
            self.events.send("done", len(task.members))
        counts["bytes"] = shard.size
        yield shard, True


class _Finish(_JobStep):
    """Writes the plan, the report and the manifest."""

    gathers = True

    def run(self, counts: Counter[str], inputs: Iterator[Any]) -> Iterator[Any]:
        (outputs, decision, description, earlier), shards = _gathered(inputs)
        result = finish(self.job, outputs, decision, shards, description, earlier)
        counts["cases"] = result.cases
        yield result


def _gathered(inputs: Iterator[Any]) -> tuple[Any, list[Any]]:
    """Separates the values that were carried along from the outputs of the step before."""
    carried = ()
    others = []
    for content in inputs:
        if isinstance(content, Carried):
            carried = content.values
        else:
            others.append(content)
    return carried, others


def _require_same_records(decision: Decision, earlier: EarlierChoices, *, unlabelled: bool) -> None:
    free = {TEST} if unlabelled else {TEST, NO_MASK}
    paths = {task.path for task in decision.tasks if task.members[0].fold not in free}
    last = earlier.manifest
    if last and paths != {shard.path for shard in last.all_shards if shard.fold not in free}:
        raise UsageError(RECORDS_WOULD_CHANGE)
