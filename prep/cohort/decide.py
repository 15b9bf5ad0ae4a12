"""Turns all surveys into the work to do: the plan, who is rejected, the folds and the shards."""

from collections.abc import Callable, Iterable, Sequence

import msgspec
from msgspec.structs import replace

from prep.cohort.admit import admit
from prep.cohort.audit import ACCEPTABLE, Audit, audit
from prep.cohort.axes import lined_up_survey
from prep.cohort.cache import SurveyedCase
from prep.cohort.choices import EarlierChoices as EarlierChoices
from prep.cohort.choices import shown_id
from prep.cohort.intensities import Histogram, HistogramKey, Totals, merge
from prep.cohort.packing import FOLDS, Member, ShardTask, assign_folds, pack_shards
from prep.cohort.patients import related_groups
from prep.cohort.planning import Histograms, derive_plan
from prep.cohort.split import drawn_test_cases, strata_of
from prep.cohort.survey import CaseSummary
from prep.cohort.unlabelled import admit_unlabelled, folds_of_relatives
from prep.cohort.unlike import (
    cohort_drift,
    labels_alike,
    not_lined_up,
    other_modalities,
    renamed_channels,
)
from prep.core.advice import as_typed
from prep.core.findings import BadCase, Finding, UsageError, counted, first_few
from prep.core.manifest import NO_MASK
from prep.core.plan import Plan
from prep.io.scan import usual_units
from prep.sources.case import TEST, Case, Description
from prep.voxels.preprocess import planned_shape

_ONLY_TESTS = (
    "every usable case is a test case, which leaves none to plan from or train on. To score a "
    "model on them, use python -m train predict, then evaluate."
)
# In the warning about withdrawn cases, by which `forget_withdrawn` finds it again.
WITHDRAWN = "the last conversion"
# So many unlabelled scans suffice for a plan.
_PLAN_SAMPLE = 200
HistogramsOf = Callable[[SurveyedCase], Sequence[tuple[HistogramKey, Histogram]]]


class Decision(msgspec.Struct, frozen=True):
    """The work to do. `plan` is None only if there was none and no case is usable."""

    plan: Plan | None
    fold_count: int
    tasks: tuple[ShardTask, ...]
    findings: tuple[Finding, ...]
    audit: Audit = Audit()
    # By case, for all that were surveyed, where its survey is cached.
    keys: dict[str, str] = {}
    # As in the manifest.
    withheld: dict[str, tuple[int, ...]] = {}

    @property
    def members(self) -> list[Member]:
        """Returns the labelled cases, in order of id."""
        members = (member for task in self.tasks for member in task.members)
        return sorted((m for m in members if m.fold != NO_MASK), key=lambda m: m.id)

    @property
    def unlabelled(self) -> list[Member]:
        """Returns the unlabelled cases, in order of id."""
        members = (member for task in self.tasks for member in task.members)
        return sorted((m for m in members if m.fold == NO_MASK), key=lambda m: m.id)


def decide(
    surveyed: Sequence[SurveyedCase],
    histograms: Histograms,
    description: Description,
    earlier: EarlierChoices,
    histograms_of: HistogramsOf = lambda _: (),
    survey_image: Callable[[Case], CaseSummary | None] = lambda _: None,
) -> Decision:
    """Audits the cases, derives a plan unless one stands, and assigns folds and shards.

    `histograms` are merged over all labelled cases but those listed as test cases. `histograms_of`
    fetches a single case's, to take it out again. `survey_image` surveys a case without its mask.
    """
    surveyed = sorted(surveyed, key=lambda case: case.case.id)
    labelled = [case for case in surveyed if case.case.fold != NO_MASK]
    unlabelled = [case for case in surveyed if case.case.fold == NO_MASK]
    accepted, last = earlier.selection.accepted, earlier.manifest
    findings = [*description.warnings, *earlier.warnings] + [
        finding.of_case(case.case.id)
        for case in surveyed
        for finding in case.findings
        if not (case.case.id in accepted and finding.code in ACCEPTABLE)
    ]
    # Rejected and excluded cases may return to their folds, so their patients still count.
    known = labelled + [SurveyedCase(case, "", None, ()) for case in description.set_aside]
    if unlabelled:
        known = [s if s.summary else replace(s, summary=survey_image(s.case)) for s in known]
    draws = earlier.test_fraction is not None
    related = related_groups(known, unlabelled) if unlabelled or draws else []
    if draws:
        drawn, warnings = drawn_test_cases(known + unlabelled, labelled, related, earlier)
        findings += warnings
        histograms = {} if earlier.plan else _without(drawn.values(), histograms, histograms_of)
        labelled = [drawn.get(case.case.id, case) for case in labelled]
    decision = _of_labelled(labelled, histograms, description, earlier, histograms_of)
    plan = decision.plan or _plan_of_unlabelled(unlabelled, histograms_of, description, earlier)
    findings += decision.findings
    tasks, withheld = list(decision.tasks), {}
    if plan and unlabelled:
        folds = earlier.standing_folds(case.case for case in known + labelled)
        # A scan whose mask is merely missing, and never had a fold, is as good as unlabelled.
        originals = [case for case in known if case.case.annotations or folds[case.case.id]]
        members, of_scans = admit_unlabelled(unlabelled, originals, plan, accepted)
        findings += of_scans
        tasks += pack_shards(members, plan, last.unlabelled if last else ())
        tied = folds_of_relatives(unlabelled, related, decision.members, folds, earlier)
        withheld = {member.id: tied[member.id] for member in members if member.id in tied}
    if tasks:
        findings += _absent(surveyed, earlier, description)
    keys = {case.case.id: case.key for case in surveyed}
    return Decision(
        plan, decision.fold_count, tuple(tasks), tuple(findings), decision.audit, keys, withheld
    )


def _of_labelled(
    cases: Sequence[SurveyedCase],
    histograms: Histograms,
    description: Description,
    earlier: EarlierChoices,
    histograms_of: HistogramsOf,
) -> Decision:
    accepted = earlier.selection.accepted
    readable = [case for case in cases if case.summary]
    if not readable:
        return Decision(earlier.plan, FOLDS, (), ())
    _require_numbers([case.summary for case in readable if case.summary], description)
    planned = earlier.plan.label_values if earlier.plan else ()
    audited = audit(readable, description, accepted, planned=planned)
    plan = earlier.plan or _new_plan(readable, audited, histograms, histograms_of, description)
    admitted, shapes, findings = admit(readable, audited, plan, accepted)
    if not admitted:
        return Decision(plan, FOLDS, (), tuple(findings), audited)
    findings += _of_cohort(admitted, audited, plan, description, is_standing=bool(earlier.plan))
    last = earlier.manifest
    folds, fold_count, warnings = assign_folds(
        admitted,
        earlier.splits,
        last.folds_by_case if last else {},
        last.folds if last else None,
        strata_of(admitted, earlier.stratify),
    )
    members = [
        Member(case, folds[case.case.id], shapes[case.case.id], len(plan.channels))
        for case in admitted
    ]
    tasks = pack_shards(members, plan, last.shards + last.test_shards if last else ())
    return Decision(plan, fold_count, tuple(tasks), (*findings, *warnings), audited)


def _plan_of_unlabelled(
    cases: Sequence[SurveyedCase],
    histograms_of: HistogramsOf,
    description: Description,
    earlier: EarlierChoices,
) -> Plan | None:
    """Derives the plan that serves until the first masks come, from some unlabelled scans."""
    readable = [case for case in cases if case.summary]
    if earlier.provisional or not readable:
        return earlier.provisional
    sample = readable[:: len(readable) // _PLAN_SAMPLE + 1]
    totals = Totals()
    for case in sample:
        merge(totals, {key: histogram.occupied for key, histogram in histograms_of(case)})
    description = replace(description, labels=None)
    audited = audit(sample, description, earlier.selection.accepted)
    return _new_plan(sample, audited, totals, histograms_of, description)


def _without(
    cases: Iterable[SurveyedCase], totals: Histograms, histograms_of: HistogramsOf
) -> Histograms:
    """Takes these cases' histograms out of the totals."""
    left = {key: total.copy() for key, total in totals.items()}
    for case in cases if left else ():
        for key, histogram in histograms_of(case):
            histogram.take_from(left[key])
    return {key: total for key, total in left.items() if total.any()}


def _fits(summary: CaseSummary, plan: Plan) -> bool:
    summary = lined_up_survey(summary, plan)
    try:
        planned_shape(summary.cropped_shape, summary.spacing_mm, len(summary.intensities), plan)
    except BadCase:
        return False
    return True


def _new_plan(
    readable: Sequence[SurveyedCase],
    audited: Audit,
    totals: Histograms,
    histograms_of: HistogramsOf,
    description: Description,
) -> Plan:
    """Derives the plan from the training cases that agree with their cohort and fit that plan."""
    training = _training_summaries(readable)
    odd = audited.odd | _in_unusual_units(readable)

    def derive(rejected: set[str]) -> Plan:
        kept = {id: summary for id, summary in training.items() if id not in rejected} or training
        agreeing = {id: summary for id, summary in kept.items() if id not in odd} or kept
        others = (s for s in readable if s.case.id in training and s.case.id not in agreeing)
        left = _without(others, totals, histograms_of)
        # An odd case is still converted, so its labels must be in the plan.
        values = {label.value for summary in kept.values() for label in summary.labels}
        return derive_plan(list(agreeing.values()), left, description, values)

    rejected = {id for id, finding in audited.findings.items() if finding.rejects}
    plan = derive(rejected)
    unfit = {id for id, summary in training.items() if not _fits(summary, plan)}
    return derive(rejected | unfit) if unfit - rejected else plan


def _training_summaries(cases: Sequence[SurveyedCase]) -> dict[str, CaseSummary]:
    summaries = {c.case.id: c.summary for c in cases if c.summary and c.case.fold != TEST}
    if not summaries:
        raise UsageError(as_typed(_ONLY_TESTS))
    return summaries


def _in_unusual_units(readable: Sequence[SurveyedCase]) -> set[str]:
    """Finds the ids of the cases that were surveyed in other units than most."""
    by_id = {case.case.id: case.summary.units for case in readable if case.summary}
    training = [by_id[case.case.id] for case in readable if case.case.fold != TEST]
    usual = [usual_units(training, index) for index in range(max(map(len, by_id.values())))]
    return {
        id
        for id, channels in by_id.items()
        if any(units and units.name != name for units, name in zip(channels, usual, strict=False))
    }


def _of_cohort(
    admitted: Sequence[SurveyedCase],
    audited: Audit,
    plan: Plan,
    description: Description,
    *,
    is_standing: bool,
) -> list[Finding]:
    """Warns of what is wrong with the cohort as a whole, or with the plan for it."""
    summaries = _training_summaries(admitted)
    every = list(summaries.values())
    agreeing = [summary for id, summary in summaries.items() if id not in audited.odd] or every
    findings = _unused_labels(every, plan) + not_lined_up(agreeing, plan) + labels_alike(plan)
    findings += audited.of_cohort
    if is_standing:
        findings += cohort_drift(agreeing, plan) + renamed_channels(description, plan)
        findings += other_modalities(description, plan)
    return findings


def _require_numbers(summaries: Sequence[CaseSummary], description: Description) -> None:
    """Refuses numbers in `--structures` that no mask holds. Listing has checked its names."""
    if not all(summary.renumbered_from for summary in summaries):
        return
    held = {value for summary in summaries for value in summary.renumbered_from}
    wanted = [
        pattern for entry in description.spec for pattern in entry.patterns if pattern.isdecimal()
    ]
    if unmatched := [number for number in wanted if int(number) not in held]:
        raise UsageError(
            f"--structures names {first_few(unmatched)}, which no mask holds. The masks hold "
            f"{first_few(sorted(held), 60)}."
        )


def _unused_labels(summaries: list[CaseSummary], plan: Plan) -> list[Finding]:
    held = {label.value for summary in summaries for label in summary.labels}
    if not held:
        cause = "every mask is all background"
        return [Finding("label-unused", cause, "Check that these are the masks.")]
    unused = [label.name for label in plan.labels[1:] if label.value not in held]
    cause = f"no mask holds {first_few(unused)}, so a model cannot learn it"
    return [Finding("label-unused", cause, "Check the declared labels.")] if unused else []


def _absent(
    surveyed: Sequence[SurveyedCase], earlier: EarlierChoices, description: Description
) -> list[Finding]:
    """Warns of cases that the splits or the last conversion know, and SOURCE does not."""
    listed = {case.case.id for case in surveyed} | earlier.selection.excluded
    last = earlier.manifest
    known = {
        "--splits": earlier.splits.folds if earlier.splits else (),
        WITHDRAWN: [*last.case_ids, *last.excluded] if last else (),
    }
    return [
        Finding(
            "absent",
            f"the source lacks {counted(len(gone), 'case')} of {where}: {first_few(gone)}",
            "Restore them if that is a mistake. Unlabelled scans need --unlabelled each time."
            if where == WITHDRAWN and last and last.unlabelled
            else "Restore them if that is a mistake.",
        )
        for where, ids in known.items()
        if (gone := sorted(shown_id(id, description) for id in set(ids) - listed))
    ]
