"""Chooses the unlabelled scans to convert, and finds the folds that must not train on each."""

from collections.abc import Collection, Mapping, Sequence

from prep.cohort.admit import admit, in_planned_units
from prep.cohort.audit import Audit
from prep.cohort.cache import SurveyedCase
from prep.cohort.changes import former_folds
from prep.cohort.choices import EarlierChoices
from prep.cohort.packing import Member
from prep.cohort.unlike import other_kind_of_scan
from prep.core.findings import Finding
from prep.core.manifest import NO_MASK
from prep.core.plan import Plan
from prep.sources.dataset_json import TRAIN_ONLY

# What the survey warns of in a labelled case, and leaves out an unlabelled one.
_NO_SCAN = {"constant-image": "it is blank", "mask-as-channel": "it seems to be a mask"}
_ACCEPT = "It is left out. If it belongs with the others, pass --accept with its id."


def admit_unlabelled(
    cases: Sequence[SurveyedCase],
    labelled: Sequence[SurveyedCase],
    plan: Plan,
    accepted: frozenset[str],
) -> tuple[list[Member], list[Finding]]:
    """Returns the scans that are like the plan's cohort and no copies, and the findings."""
    first_with = {surveyed.voxels: surveyed.case for surveyed in labelled}
    distinct, findings, unlike = [], [], {}
    for surveyed in (surveyed for surveyed in cases if surveyed.summary):
        case = surveyed.case
        first = first_with.setdefault(surveyed.voxels, case)
        if first is case:
            distinct.append(surveyed)
            if case.id not in accepted and (cause := _why_left_out(surveyed, plan)):
                file = str(case.images[0])
                unlike[case.id] = Finding("unlike-cohort", cause, _ACCEPT, file, case.id, True)
        # Under its own name, it is a scan that has been labelled since.
        elif first.fold == NO_MASK or first.other_ids[:1] != case.other_ids[:1]:
            cause = f"the unlabelled scan has the same voxels as case {first.id}, and is left out"
            findings.append(Finding("duplicate", cause, "Nothing is needed.", case=case.id))
    admitted, shapes, of_cases = admit(distinct, Audit(unlike), plan, accepted)
    members = [Member(s, NO_MASK, shapes[s.case.id], len(plan.channels)) for s in admitted]
    return members, findings + of_cases


def folds_of_relatives(
    unlabelled: Sequence[SurveyedCase],
    groups: Sequence[Sequence[str]],
    members: Sequence[Member],
    standing: Mapping[str, Collection[int]],
    earlier: EarlierChoices,
) -> dict[str, tuple[int, ...]]:
    """Returns by id the folds that hold out any case of its group, if there are such folds.

    `members` are the labelled cases that are converted. The others have their `standing` folds.
    """
    folds = {**standing, **{member.id: {member.fold} for member in members}}
    last = earlier.manifest
    # Of a case whose image is damaged or gone, only the last manifest has the fingerprints.
    waiting = set(last.case_ids if last and earlier.test_fraction is not None else standing)
    former = former_folds(last, (), waiting - {member.id for member in members})
    for surveyed in unlabelled:
        folds[surveyed.case.id] = {former[key] for key in surveyed.fingerprints if key in former}
    result: dict[str, tuple[int, ...]] = {}
    for group in groups:
        held = {fold for id in group for fold in folds.get(id, ())} - {TRAIN_ONLY, NO_MASK}
        result |= dict.fromkeys(group if held else (), tuple(sorted(held)))
    return result


def _why_left_out(surveyed: SurveyedCase, plan: Plan) -> str:
    assert surveyed.summary is not None
    faults = [f.code for f in surveyed.findings if f.code in _NO_SCAN]
    # Among several channels, one may well be a prior mask or blank.
    if len(faults) == len(surveyed.summary.intensities):
        return _NO_SCAN[faults[0]]
    return other_kind_of_scan(in_planned_units(surveyed.summary, plan), plan)
