"""Tells when a scan or a cohort is unlike those that a plan was made from."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from prep.cohort.intensities import intensities_of
from prep.cohort.planning import (
    choose_spacing,
    declared_modality,
    is_ct,
    is_left_alone,
    scan_measures,
)
from prep.cohort.survey import CaseSummary
from prep.core.findings import Finding, UsageError, counted, first_few, sizes_text
from prep.core.formats import FORMAT_1_EXTENT_SPREAD, FORMAT_1_SCALE_SPREAD
from prep.core.grid import Grid
from prep.core.plan import Intensities, Plan, merged_by_regions
from prep.sources.case import Description, Labels
from prep.voxels.line_up import axes_of, lies_in, orientations, thick_axis
from prep.voxels.load import LoadedCase

# By these factors beyond the cohort's range, and this share of the voxels, a scan is unlike it.
_FAR_SPACING, _FAR_EXTENT, _FAR_SCALE, _FAR_ZEROS = 2.0, 1.5, 3.0, 0.15
# By these factors beyond that range, in one side or in the two longest, it shows something else.
_OTHER_SIDE, _OTHER_VIEW = 2.5, 1.7
_LOCALISER_SLICES = 5
_SAME_SCALE = "Export it on the same scale as those."
REPLAN = "Pass --replan to derive a new plan; that rewrites every shard and keeps the folds."
# By this factor in spacing, a cohort has drifted from its plan.
_DRIFT = 1.25


def unlike_loaded(case: LoadedCase, plan: Plan) -> list[Finding]:
    """Applies `unlike_scan` to a case as it is loaded."""
    return unlike_scan(case.grid.cropped(case.box), list(map(intensities_of, case.channels)), plan)


def unlike_scan(cropped: Grid, intensities: Sequence[Intensities], plan: Plan) -> list[Finding]:
    """Warns of each way in which a scan differs from the cohort. `cropped` is in RAS order."""
    findings = other_plane(cropped, plan)
    grid = cropped.reoriented(orientations(cropped, axes_of(plan, cropped))[0])
    # In another plane the extent depends on the turn, which only prediction can choose.
    findings += _unlike_spacing(grid, plan) if findings else unlike_grid(grid, plan)
    return findings + unlike_intensities(intensities, plan)


def unlike_grid(lined_up: Grid, plan: Plan) -> list[Finding]:
    """Warns of a cropped, lined-up scan's spacing, or else of its extent, which depends on that."""
    measures = scan_measures(lined_up.shape, lined_up.spacing_mm, ())
    return _unlike_spacing(lined_up, plan) or _unlike_extent(measures, plan)


def unlike_intensities(intensities: Sequence[Intensities], plan: Plan) -> list[Finding]:
    """Warns of each channel whose scale or background is unlike the cohort's."""
    findings = []
    for index, levels in enumerate(intensities[: len(plan.channels)]):
        causes = _unlike_intensity(index, levels, plan)
        if (first := next(causes, None)) is not None:
            findings.append(Finding("unlike-intensity", *first))
        elif cause := _other_background(index, levels, plan):
            remedy = "Strip or mask its background as those were."
            findings.append(Finding("unlike-background", cause, remedy))
    return findings


def other_kind_of_scan(summary: CaseSummary, plan: Plan) -> str:
    """Says why a scan cannot show what the cohort's do, or returns an empty text.

    Spacing, plane and contrast do not count, as they differ between hospitals.
    """
    for index, levels in enumerate(summary.intensities[: len(plan.channels)]):
        for cause, _ in _unlike_intensity(index, levels, plan):
            return cause
    slices = min(summary.cropped_shape)
    if slices <= _LOCALISER_SLICES and 2 * slices <= min(plan.cohort.median_shape):
        return f"it has only {counted(slices, 'slice')}, as a localiser has"
    medians = scan_measures(plan.cohort.median_shape, plan.spacing_mm, ())
    ranges = [_range(plan, name, size, FORMAT_1_EXTENT_SPREAD) for name, size in medians.items()]
    least, most = np.sort(ranges, axis=0).T
    extent_mm = np.sort(np.multiply(summary.cropped_shape, summary.spacing_mm))
    beyond = np.log(extent_mm / np.clip(extent_mm, least, most))
    if max(abs(beyond)) < np.log(_OTHER_SIDE) and abs(beyond[1:].mean()) < np.log(_OTHER_VIEW):
        return ""
    size, usual = (
        sizes_text(map(round, sorted(sides, reverse=True)))
        for sides in (extent_mm, medians.values())
    )
    return f"it covers {size} mm and the typical case {usual} mm, so it may show another body part"


def other_plane(grid: Grid, plan: Plan) -> list[Finding]:
    """Warns if a scan's thick slices lie in a plane that the cohort's do not."""
    axes = axes_of(plan, grid)
    if axes.slice_axis is None or axes.several_planes:
        return []
    # A plan of format 1 does not say how its scans were tilted.
    may_be_alike = plan.axes is None and thick_axis(grid.spacing_mm) == axes.slice_axis
    if may_be_alike or lies_in(grid, np.array(axes.directions[axes.slice_axis])):
        return []
    cause = "its thick slices lie in another plane than the training data's"
    return [Finding("unlike-plane", cause, "Check that it is the right series.")]


def cohort_drift(summaries: Sequence[CaseSummary], plan: Plan) -> list[Finding]:
    """Warns if these cases would give another spacing than the plan's own cases allow."""
    spacing, _ = choose_spacing(summaries)
    ratio = np.divide(spacing, plan.spacing_mm)
    was_seen = (np.array(plan.cohort.finest_spacing_mm) <= spacing) & (
        spacing <= np.array(plan.cohort.coarsest_spacing_mm)
    )
    # With the same cases, another spacing is the user's own edit of the plan.
    unchanged = len(summaries) == plan.cohort.cases and was_seen.all()
    if unchanged or ((ratio >= 1 / _DRIFT) & (ratio <= _DRIFT)).all():
        return []
    cause = (
        f"the plan fits these cases badly: they suggest {sizes_text(spacing)} mm, and it has "
        f"{sizes_text(plan.spacing_mm)} mm"
    )
    return [Finding("plan-fit", cause, REPLAN)]


def not_lined_up(summaries: Sequence[CaseSummary], plan: Plan) -> list[Finding]:
    """Warns if the cases' thick slices lie on several axes, as a plan of format 1 leaves them."""
    counts = Counter(thick_axis(summary.spacing_mm) for summary in summaries)
    common = [axis for axis, count in counts.items() if 10 * count > len(summaries)]
    if plan.axes is not None or len(set(common) - {None}) < 2:
        return []
    cause = "the cases' thick slices lie in different planes, and the plan does not line them up"
    return [Finding("plan-fit", cause, REPLAN)]


def labels_alike(plan: Plan) -> list[Finding]:
    """Warns of labels that the plan's regions cannot tell apart."""
    labels = [label for label in plan.labels if label.value != plan.suggested.ignore_label]
    remedy = "Add a region that holds only one of the two, if they are to be told apart."
    return [
        Finding("labels-alike", cause, remedy)
        for cause in merged_by_regions(labels, plan.suggested.regions)
    ]


def labels_unlike(labels: Labels, plan: Plan) -> str:
    """Says how declared labels differ from a plan's, or returns an empty text."""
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
    """Warns of modalities that differ from the plan's, but would be normalised alike."""
    findings = []
    for index, channel in enumerate(plan.channels):
        declared, planned = declared_modality(description, index), channel.modality
        if declared and planned and declared.lower() != planned.lower():
            cause = f"channel {index} is declared as {declared}, and the plan has {planned}"
            findings.append(Finding("plan-fit", cause, REPLAN))
    return findings


def renamed_channels(description: Description, plan: Plan) -> list[Finding]:
    """Warns if the channels have other names than the plan's."""
    declared, planned = _channel_names(description, plan)
    if len(declared) != len(planned) or declared == planned:
        return []
    cause = f"the channels {first_few(declared)} are taken for the plan's {first_few(planned)}"
    return [Finding("plan-fit", cause, f"Check that they are the same. Otherwise: {REPLAN}")]


def check_declared(description: Description, plan: Plan) -> None:
    """Refuses declarations that a standing plan would otherwise silently override."""
    if description.labels and (new := set(description.labels.names) - set(plan.label_values)):
        raise UsageError(
            f"the labels {first_few(sorted(new))} are declared, but the plan lacks them. {REPLAN}"
        )
    declared, planned = _channel_names(description, plan)
    if any(
        name in planned and name != expected
        for name, expected in zip(declared, planned, strict=False)
    ):
        raise UsageError(
            f"the channels are {first_few(declared)}, but the plan's are {first_few(planned)}. "
            f"Give them in the plan's order. Otherwise: {REPLAN}"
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


def _unlike_spacing(grid: Grid, plan: Plan) -> list[Finding]:
    finest, coarsest = plan.cohort.finest_spacing_mm, plan.cohort.coarsest_spacing_mm
    low, high = np.minimum(finest, plan.spacing_mm), np.maximum(coarsest, plan.spacing_mm)
    if ((low / _FAR_SPACING <= grid.spacing_mm) & (grid.spacing_mm <= high * _FAR_SPACING)).all():
        return []
    cause = (
        f"the spacing, {sizes_text(grid.spacing_mm)} mm, is far from the training data's "
        f"{sizes_text(finest)} to {sizes_text(coarsest)} mm"
    )
    return [Finding("unlike-spacing", cause, "Check the header's spacing and units.")]


def _unlike_extent(measures: dict[str, float], plan: Plan) -> list[Finding]:
    medians = scan_measures(plan.cohort.median_shape, plan.spacing_mm, ())
    extent_mm = np.array([measures[name] for name in medians])
    least, most = np.transpose(
        [_range(plan, name, median, FORMAT_1_EXTENT_SPREAD) for name, median in medians.items()]
    )
    if ((least / _FAR_EXTENT <= extent_mm) & (extent_mm <= most * _FAR_EXTENT)).all():
        return []
    cause = (
        f"the field of view, {sizes_text(extent_mm.round().tolist())} mm, is far from the training "
        f"data's typical {sizes_text([round(size) for size in medians.values()])} mm"
    )
    return [Finding("unlike-extent", cause, "Crop it as those were, if it shows the same part.")]


def _unlike_intensity(index: int, levels: Intensities, plan: Plan) -> Iterator[tuple[str, str]]:
    """Yields causes with their remedies, the likeliest first."""
    channel, usual = plan.channels[index], plan.cohort.intensities[index]
    runs = (
        f"{channel.name} runs from {levels.low:g} to {levels.high:g}, unlike the training data's "
        f"{usual.low:g} to {usual.high:g}"
    )
    # A z-score removes the scale of the others.
    if channel.keeps_scale and _is_rescaled(index, levels, plan):
        yield f"{runs}: it seems to be rescaled", _SAME_SCALE
    if channel.normalisation == "ct":
        if usual.look_like_ct and not levels.look_like_ct:
            yield f"{runs}: it may be offset by 1024, or not be CT", _SAME_SCALE
        return
    if levels.look_like_ct and levels.low < -500 < 0 <= usual.low:
        cause = (
            f"{channel.name} looks like CT, from {levels.low:g} to {levels.high:g}, and the "
            "training data does not"
        )
        yield cause, "Check the modality and the order of channels."


def _range(plan: Plan, name: str, median: float, spread: float) -> tuple[float, float]:
    """Returns the cohort's range of a measure, or guesses it for a plan that has none."""
    return plan.cohort.ranges.get(name, (median / spread, median * spread))


def _is_rescaled(index: int, levels: Intensities, plan: Plan) -> bool:
    usual = plan.cohort.intensities[index]
    median = usual.high - usual.low
    least, most = _range(plan, f"range of channel {index}", median, FORMAT_1_SCALE_SPREAD)
    return not least / _FAR_SCALE <= levels.high - levels.low <= most * _FAR_SCALE


def _other_background(index: int, levels: Intensities, plan: Plan) -> str | None:
    """Says how the blank share of a scan differs, as when only one side is skull-stripped."""
    channel, usual = plan.channels[index], plan.cohort.ranges.get(f"zeros in channel {index}")
    if channel.normalisation == "ct":
        return None
    if usual is None:
        if channel.normalisation == "zscore_nonzero" and levels.zeros == 0:
            return f"{channel.name} has no blank background, as the training data has"
        return None
    least, most = usual
    if least - _FAR_ZEROS <= levels.zeros <= most + _FAR_ZEROS:
        return None
    return (
        f"the background differs: {levels.zeros:.0%} of {channel.name} is blank, against "
        f"{least:.0%} to {most:.0%} in the training data"
    )


def _channel_names(description: Description, plan: Plan) -> tuple[list[str], list[str]]:
    return (
        [name.lower() for name in description.channel_names],
        [channel.name.lower() for channel in plan.channels],
    )
