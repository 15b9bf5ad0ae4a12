"""From all surveys to the work to do: the plan, who is rejected, the folds and the shards."""

from collections import Counter
from collections.abc import Sequence

import msgspec

from prep.assign.folds import FOLDS, assign_folds
from prep.assign.shards import Member, ShardTask, pack_shards
from prep.audit.unlike_plan import REPLAN, cohort_drift, renamed_channels, unlike_plan
from prep.findings import BadCase, Finding, UsageError, counted, first_few
from prep.manifest import Manifest
from prep.plan import Plan
from prep.planning.derive import Histograms, derive_plan
from prep.scans.grid import Shape
from prep.sources.case import TEST, Description
from prep.sources.splits import Splits
from prep.structures.masks import describe_counts
from prep.survey.cache import Surveyed
from prep.survey.measure import CaseSummary
from prep.voxels.preprocess import planned_shape


class SettledEarlier(msgspec.Struct, frozen=True):
    """What was settled before this job: by the user, or by the last conversion."""

    plan: Plan | None = None
    manifest: Manifest | None = None
    splits: Splits | None = None


class Decision(msgspec.Struct, frozen=True):
    """`plan` is None only if there was none and no case is usable."""

    plan: Plan | None
    fold_count: int
    tasks: tuple[ShardTask, ...]
    findings: tuple[Finding, ...]

    @property
    def members(self) -> list[Member]:
        return sorted(
            (member for task in self.tasks for member in task.members), key=lambda m: m.id
        )


def decide(
    surveyed: Sequence[Surveyed],
    histograms: Histograms,
    description: Description,
    earlier_choices: SettledEarlier,
) -> Decision:
    surveyed = sorted(surveyed, key=lambda one: one.case.id)
    findings = [
        *description.warnings,
        *(f.of_case(one.case.id) for one in surveyed for f in one.findings),
    ]
    readable = [(one, one.summary) for one in surveyed if one.summary is not None]
    if not readable:
        return Decision(earlier_choices.plan, FOLDS, (), tuple(findings))
    _require_numbers([summary for _, summary in readable], description)
    plan = earlier_choices.plan or derive_plan(_not_for_testing(readable), histograms, description)
    accepted, shapes = [], {}
    for one, summary in readable:
        try:
            shapes[one.case.id] = _admit(summary, plan)
        except BadCase as error:
            findings.append(
                msgspec.structs.replace(error.finding, case=one.case.id, file=one.case.images[0])
            )
            continue
        accepted.append((one, summary))
        findings += [
            f.of_case(one.case.id)
            for f in unlike_plan(summary.spacing_mm, summary.intensities, plan)
        ]
    if not accepted:
        return Decision(plan, FOLDS, (), tuple(findings))
    summaries = _not_for_testing(accepted)
    findings += _unused_labels(summaries, plan)
    if earlier_choices.plan:
        findings += cohort_drift(summaries, plan) + renamed_channels(description, plan)
    last = earlier_choices.manifest
    folds, fold_count, warnings = assign_folds(
        [one for one, _ in accepted],
        earlier_choices.splits,
        last.folds_by_case if last else {},
        last.folds if last else None,
    )
    findings += warnings + _absent(surveyed, earlier_choices)
    members = [
        Member(one, folds[one.case.id], shapes[one.case.id], len(plan.channels))
        for one, _ in accepted
    ]
    return Decision(
        plan,
        fold_count,
        tuple(pack_shards(members, plan, last.all_shards if last else ())),
        tuple(findings),
    )


def _not_for_testing(cases: Sequence[tuple[Surveyed, CaseSummary]]) -> list[CaseSummary]:
    if summaries := [summary for one, summary in cases if one.case.fold != TEST]:
        return summaries
    raise UsageError(
        "every usable case is a test case, which leaves none to plan from or train on. To score a "
        "model on them, use python -m train predict, then evaluate."
    )


def _require_numbers(summaries: Sequence[CaseSummary], description: Description) -> None:
    """Those in `--structures`. Listing has checked its names."""
    if not all(summary.renumbered_from for summary in summaries):
        return
    found = {value for summary in summaries for value in summary.renumbered_from}
    wanted = [one for entry in description.spec for one in entry.patterns if one.isdecimal()]
    if unmatched := [number for number in wanted if int(number) not in found]:
        raise UsageError(
            f"--structures names {first_few(unmatched)}, which no mask holds. The masks hold "
            f"{first_few(sorted(found), 60)}."
        )


def _admit(summary: CaseSummary, plan: Plan) -> Shape:
    """The case's stored shape, if the plan can take it."""
    channels = len(summary.intensities)
    shape = planned_shape(summary.cropped_shape, summary.spacing_mm, channels, plan)
    if extra := Counter(
        {one.value: one.voxels for one in summary.labels if one.value not in plan.label_values}
    ):
        cause = f"the mask holds values that the plan lacks: {describe_counts(extra)}"
        raise BadCase(
            "mask-values", cause, f"Correct the mask if they are mistakes. Otherwise: {REPLAN}"
        )
    return shape


def _unused_labels(summaries: list[CaseSummary], plan: Plan) -> list[Finding]:
    found = {label.value for summary in summaries for label in summary.labels}
    if not found:
        return [
            Finding(
                "label-unused", "every mask is all background", "Check that these are the masks."
            )
        ]
    unused = [label.name for label in plan.labels[1:] if label.value not in found]
    cause = f"no mask holds {first_few(unused)}, so a model cannot learn it"
    return [Finding("label-unused", cause, "Check the declared labels.")] if unused else []


def _absent(surveyed: Sequence[Surveyed], earlier_choices: SettledEarlier) -> list[Finding]:
    """Cases that the splits or the last conversion know, and SOURCE does not."""
    listed = {one.case.id for one in surveyed}
    known = {
        "--splits": earlier_choices.splits.folds if earlier_choices.splits else (),
        "the last conversion": earlier_choices.manifest.case_ids
        if earlier_choices.manifest
        else (),
    }
    return [
        Finding(
            "absent",
            f"the source lacks {counted(len(gone), 'case')} of {where}: {first_few(gone)}",
            "Restore them if that is a mistake.",
        )
        for where, ids in known.items()
        if (gone := sorted(set(ids) - listed))
    ]
