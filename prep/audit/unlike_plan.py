"""Tells when a scan, or a whole cohort, is unlike what a plan was made from."""

from collections.abc import Sequence

import numpy as np

from prep.findings import Finding, UsageError, first_few, sizes_text
from prep.plan import Intensities, Plan, merged_by_regions
from prep.planning.derive import (
    AXES,
    choose_spacing,
    declared_modality,
    is_ct,
    is_left_alone,
    thick_axes,
)
from prep.scans.grid import Spacing
from prep.sources.case import Description, Labels
from prep.survey.measure import CaseSummary

REPLAN = "Pass --replan to derive a new plan; that rewrites every shard and keeps the folds."
_FAR_SPACING = 2.0
_DRIFT = 1.25


def unlike_plan(
    spacing_mm: Spacing, intensities: Sequence[Intensities], plan: Plan
) -> list[Finding]:
    findings = []
    finest, coarsest = plan.cohort.finest_spacing_mm, plan.cohort.coarsest_spacing_mm
    low, high = np.minimum(finest, plan.spacing_mm), np.maximum(coarsest, plan.spacing_mm)
    if (_FAR_SPACING * np.array(spacing_mm) < low).any() or (
        spacing_mm > _FAR_SPACING * high
    ).any():
        cause = (
            f"the spacing, {sizes_text(spacing_mm)} mm, is far from the training data's "
            f"{sizes_text(finest)} to {sizes_text(coarsest)} mm"
        )
        findings.append(Finding("unlike-spacing", cause, "Check the header's spacing and units."))
    for channel, usual, found in zip(
        plan.channels, plan.cohort.intensities, intensities, strict=False
    ):
        if channel.normalisation == "ct" and (hint := _unlike_ct(found, usual)):
            cause = (
                f"{channel.name} runs from {found.low:g} to {found.high:g}, unlike the training "
                f"data's {usual.low:g} to {usual.high:g}: {hint}"
            )
            findings.append(
                Finding("unlike-intensity", cause, "Export it on the same scale as those.")
            )
        elif (
            channel.normalisation != "ct"
            and found.look_like_ct
            and found.low < -500 < 0 <= usual.low
        ):
            cause = (
                f"{channel.name} looks like CT, from {found.low:g} to {found.high:g}, and the "
                "training data does not"
            )
            findings.append(
                Finding("unlike-intensity", cause, "Check the modality and the order of channels.")
            )
    return findings


def _unlike_ct(found: Intensities, usual: Intensities) -> str | None:
    spread, usual_spread = found.high - found.low, usual.high - usual.low
    if not usual_spread / 20 <= spread <= usual_spread * 20:
        return "it seems to be rescaled"
    if usual.look_like_ct and not found.look_like_ct:
        return "it may be offset by 1024, or not be CT"
    return None


def cohort_drift(summaries: Sequence[CaseSummary], plan: Plan) -> list[Finding]:
    """Warns if these cases would give another spacing than the plan's own cases allow."""
    spacing, _ = choose_spacing(summaries)
    ratio = np.divide(spacing, plan.spacing_mm)
    was_seen = (np.array(plan.cohort.finest_spacing_mm) <= spacing) & (
        spacing <= np.array(plan.cohort.coarsest_spacing_mm)
    )
    unchanged = (
        len(summaries) == plan.cohort.cases and was_seen.all()
    )  # Then the user edited the plan.
    if unchanged or ((ratio >= 1 / _DRIFT) & (ratio <= _DRIFT)).all():
        return []
    cause = (
        f"the plan fits these cases badly: they suggest {sizes_text(spacing)} mm, and it has "
        f"{sizes_text(plan.spacing_mm)} mm"
    )
    return [Finding("plan-fit", cause, REPLAN)]


def mixed_planes(summaries: Sequence[CaseSummary], plan: Plan) -> list[Finding]:
    counts = thick_axes(summaries)
    if np.count_nonzero(10 * counts > len(summaries)) < 2:
        return []
    planes = ", ".join(
        f"{count:,} along {axis}" for count, axis in zip(counts, AXES, strict=True) if count
    )
    cause = (
        f"the cases' thick slices lie in different planes, {planes}, so no one spacing suits them "
        f"all; the plan has {sizes_text(plan.spacing_mm)} mm"
    )
    return [Finding("mixed-planes", cause, "Convert each plane on its own, or edit spacing_mm.")]


def labels_alike(plan: Plan) -> list[Finding]:
    labels = [one for one in plan.labels if one.value != plan.suggested.ignore_label]
    remedy = "Add a region that holds only one of the two, if they are to be told apart."
    return [
        Finding("labels-alike", cause, remedy)
        for cause in merged_by_regions(labels, plan.suggested.regions)
    ]


def labels_unlike(labels: Labels, plan: Plan) -> str:
    """How declared labels differ from a plan's, in words; empty if they do not."""
    names = {label.value: label.name for label in plan.labels}
    changes = [
        f"{value} is declared as {labels.names.get(value, 'no label')} and planned as {name}"
        for value, name in names.items()
        if value and labels.names.get(value) != name
    ]
    if labels.regions != plan.suggested.regions:
        changes.append("the declared regions are not the plan's")
    return first_few(changes)


def other_modalities(description: Description, plan: Plan) -> list[Finding]:
    """Those that would be normalised as the plan's are. `check_declared` refuses the others."""
    return [
        Finding(
            "plan-fit", f"channel {index} is declared as {given}, and the plan has {own}", REPLAN
        )
        for index, channel in enumerate(plan.channels)
        if (given := declared_modality(description, index))
        and (own := channel.modality)
        and given.lower() != own.lower()
    ]


def renamed_channels(description: Description, plan: Plan) -> list[Finding]:
    given, planned = _channel_names(description, plan)
    if len(given) != len(planned) or given == planned:
        return []
    cause = f"the channels {first_few(given)} are taken for the plan's {first_few(planned)}"
    return [Finding("plan-fit", cause, f"Check that they are the same. Otherwise: {REPLAN}")]


def _channel_names(description: Description, plan: Plan) -> tuple[list[str], list[str]]:
    return (
        [name.lower() for name in description.channel_names],
        [channel.name.lower() for channel in plan.channels],
    )


def check_declared(description: Description, plan: Plan) -> None:
    """A plan that stands must not silently override what the user now declares."""
    if description.labels and (new := set(description.labels.names) - set(plan.label_values)):
        raise UsageError(
            f"the labels {first_few(sorted(new))} are declared, but the plan lacks them. {REPLAN}"
        )
    given, planned = _channel_names(description, plan)
    if any(name in planned and name != own for name, own in zip(given, planned, strict=False)):
        raise UsageError(
            f"the channels are {first_few(given)}, but the plan's are {first_few(planned)}. Give "
            f"them in the plan's order. Otherwise: {REPLAN}"
        )
    for index, channel in enumerate(plan.channels):
        modality = declared_modality(description, index)
        if (
            modality
            and modality != channel.modality
            and (is_ct(modality), is_left_alone(modality))
            != (channel.normalisation == "ct", channel.normalisation == "none")
        ):
            raise UsageError(
                f"channel {index} is declared as {modality}, but the plan normalises it as "
                f"{channel.normalisation}. {REPLAN}"
            )
