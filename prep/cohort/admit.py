"""Lines surveyed cases up with a plan, and rejects those that it cannot take."""

from collections import Counter
from collections.abc import Sequence

from msgspec.structs import astuple, replace

from prep.cohort.audit import Audit
from prep.cohort.axes import lined_up_survey
from prep.cohort.cache import SurveyedCase
from prep.cohort.survey import CaseSummary
from prep.cohort.unlike import REPLAN, other_plane, unlike_scan
from prep.core.findings import BadCase, Finding
from prep.core.grid import Shape, whole
from prep.core.plan import Intensities, Plan
from prep.masks.annotation import describe_counts
from prep.sources.case import without_parts
from prep.voxels.load import other_units
from prep.voxels.preprocess import planned_shape


def admit(
    readable: Sequence[SurveyedCase], audited: Audit, plan: Plan, accepted: frozenset[str]
) -> tuple[list[SurveyedCase], dict[str, Shape], list[Finding]]:
    """Returns the lined-up cases that the plan can take, their stored shapes, and the findings."""
    admitted, shapes, findings = [], {}, []
    for surveyed in readable:
        assert surveyed.summary is not None
        case = surveyed.case
        summary = in_planned_units(surveyed.summary, plan)
        verdict = audited.findings.get(case.id)
        try:
            if not (verdict and verdict.rejects):
                stored = lined_up_survey(summary, plan)
                shapes[case.id] = _stored_shape(stored, plan)
                findings += [f.of_case(case.id) for f in other_units(summary.units, plan)]
                admitted.append(replace(surveyed, summary=stored))
        except BadCase as error:
            verdict = replace(error.finding, case=case.id, file=str(case.images[0]))
        if verdict:
            # In RAS order, a scan in another plane seems to have another spacing.
            if verdict.code == "unlike-spacing" and (plane := other_plane(summary.grid, plan)):
                verdict = replace(plane[0], case=case.id, file=verdict.file)
            findings.append(without_parts(verdict, case.hidden))
        elif case.id not in accepted and case.id not in audited.odd:
            cropped = summary.grid.cropped(whole(summary.cropped_shape))
            unlike = unlike_scan(cropped, summary.intensities, plan)
            findings += [finding.of_case(case.id) for finding in unlike]
    return admitted, shapes, findings


def in_planned_units(summary: CaseSummary, plan: Plan) -> CaseSummary:
    """Restates a survey in the units and intensities that its case will be converted with."""
    all_units, intensities = list(summary.units), list(summary.intensities)
    for index, units in enumerate(summary.units[: len(plan.channels)]):
        if units:
            levels, usual = intensities[index], plan.cohort.intensities[index]
            name = units.for_plan(plan.channels[index].units, levels.high, usual.high)
            low, median, high = (units.factors[name] * value for value in astuple(levels)[:3])
            all_units[index] = units.restated(name)
            intensities[index] = Intensities(low, median, high, levels.zeros)
    return replace(summary, units=tuple(all_units), intensities=tuple(intensities))


def _stored_shape(summary: CaseSummary, plan: Plan) -> Shape:
    """Returns the case's stored shape, or rejects it if the plan cannot take it."""
    channels = len(summary.intensities)
    shape = planned_shape(summary.cropped_shape, summary.spacing_mm, channels, plan)
    voxels = {label.value: label.voxels for label in summary.labels}
    extra = Counter({value: n for value, n in voxels.items() if value not in plan.label_values})
    if extra:
        cause = f"the mask holds values that the plan lacks: {describe_counts(extra)}"
        raise BadCase(
            "mask-values", cause, f"Correct the mask if they are mistakes. Otherwise: {REPLAN}"
        )
    return shape
