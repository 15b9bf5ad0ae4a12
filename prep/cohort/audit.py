"""Compares each case with the typical one, and says which cases agree."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

import msgspec
import numpy as np
from msgspec.structs import replace

from prep.cohort.axes import axis_phrases, choose_axes, comparable_surveys
from prep.cohort.cache import SurveyedCase
from prep.cohort.outliers import (
    CohortTable,
    Distance,
    MeasureKind,
    distances,
    measures_of,
    missing_labels,
    never_together,
    numbered_instances,
    odd_values,
    often_missing,
    range_of,
    swapped_sides,
    table_of,
)
from prep.cohort.planning import channel_count, takes_as_ct
from prep.core.findings import Finding, sizes_text
from prep.core.plan import Axes
from prep.sources.case import TEST, Case, Description

# What `--accept` answers.
ACCEPTABLE = (
    "mask-as-channel", "odd-value", "channels-swapped", "sides-swapped", "unlike-spacing",
    "unlike-intensity", "overflow", "constant-image", "label-outside", "label-missing",
    "unlike-labels", "unlike-extent", "unlike-plane", "unlike-background", "unlike-cohort",
)  # fmt: skip
_WORST_FIRST = (
    *ACCEPTABLE[:8],
    "instances",
    "often-missing",
    "fold-leak",
    "forms-disagree",
    *ACCEPTABLE[8:],
)
_HARMLESS = ("sheared", "passed-over")

# Channels are compared by the brightness of so many labels.
_MOST_LABELS = 8
# In deviations, summed over what is compared.
_CLEARLY_CLOSER, _FARTHEST = 6.0, 6.0
# The findings of the survey that also keep a case out of the plan.
_SUSPECT = ("overflow", "constant-image", "mask-as-channel")
_REMEDIES: dict[MeasureKind, tuple[str, str]] = {
    "spacing": ("unlike-spacing", "Check the header's spacing and units."),
    "extent": ("unlike-extent", "Check that the scan is whole, and shows the same body part."),
    "intensity": ("unlike-intensity", "Check the scan's sequence and its export."),
    "labels": ("unlike-labels", "Check that the mask is complete, and lies on its structures."),
}
_MOST_ROUNDS = 8


class Audit(msgspec.Struct, frozen=True):
    """The verdict on a cohort: by case, the finding that best explains it and how unusual it is."""

    findings: dict[str, Finding] = {}
    # The cases that get no say in the plan.
    odd: frozenset[str] = frozenset()
    oddness: dict[str, float] = {}
    of_cohort: tuple[Finding, ...] = ()


def audit(
    cases: Sequence[SurveyedCase],
    description: Description,
    accepted: Collection[str] = (),
    *,
    planned: Collection[int] = (),
) -> Audit:
    """Audits surveys in RAS order. Test cases are judged, and have no say in what is usual.

    `planned` are the label values of a plan that stands.
    """
    training = [case.summary for case in cases if case.summary and case.case.fold != TEST]
    if not training:
        return Audit()
    axes, _ = choose_axes(training)
    cases = _comparable(cases, axes, channel_count(training, description))
    labels = description.labels
    table = table_of(cases, labels.names if labels else {}, labels.ignore if labels else None)
    ids = [surveyed.case.id for surveyed in cases]
    is_accepted = np.array([id in accepted for id in ids])
    may_plan = np.array([surveyed.case.fold != TEST for surveyed in cases])
    suspect = np.array([any(f.code in _SUSPECT for f in case.findings) for case in cases])
    # What most cases share is the cohort's way, however much it is warned of.
    suspect &= 2 * suspect[may_plan].sum() < may_plan.sum()
    shares = table.like_ct[may_plan].mean(axis=0)
    is_ct = [takes_as_ct(description, index, share) for index, share in enumerate(shares)]
    measures = list(measures_of(table, is_ct, axis_phrases(axes)))
    # Counted once over all cases, as without its holders every value would be rare.
    instances = [] if labels else numbered_instances(table)
    odd_valued = [] if labels or instances else list(odd_values(table, may_plan, planned))
    counted = [*odd_valued, *_lost_geometry(cases, table, may_plan)]
    reference = may_plan
    # What is usual is found again without the odd cases, until they stay the same. So the verdict
    # on the others is what it would be if those had never been there.
    for _ in range(_MOST_ROUNDS):
        far = distances(measures, reference)
        by_row: dict[int, Finding] = {}
        for row, finding in _findings(table, reference, may_plan, is_ct, far, counted):
            if finding.code != "label-missing" or description.if_absent != "unlabelled":
                by_row.setdefault(row, finding)
        is_odd = suspect.copy()
        is_odd[list(by_row)] = True
        is_odd &= ~is_accepted
        agreeing = may_plan & ~is_odd
        if 2 * agreeing.sum() <= may_plan.sum():
            is_odd[:] = False  # Without a majority, none is the odd one out.
            break
        if (agreeing == reference).all():
            break
        reference = agreeing
    scores = np.max([np.zeros(len(ids)), *(distance.scores for distance in far.values())], axis=0)
    of_cohort = instances or ([] if labels or odd_valued else never_together(table))
    is_numbered = np.array([surveyed.case.structures is None for surveyed in cases])
    if description.if_absent or not (of_cohort or odd_valued):
        of_cohort = of_cohort + often_missing(table, is_numbered, description.if_absent)
    return Audit(
        {
            ids[row]: _placed(finding, cases[row].case)
            for row, finding in by_row.items()
            if not is_accepted[row] and (finding.rejects or not suspect[row])
        },
        frozenset(itertools.compress(ids, is_odd)),
        dict(zip(ids, scores.tolist(), strict=True)),
        tuple(of_cohort),
    )


def worst_first(finding: Finding) -> tuple[object, ...]:
    """Returns the key that sorts findings from the gravest down."""
    code = finding.code
    rank = _WORST_FIRST.index(code) if code in _WORST_FIRST else len(_WORST_FIRST)
    return not finding.rejects, code in _HARMLESS, rank, code, finding.case, finding


def count_by_kind(findings: Iterable[Finding]) -> str:
    """Counts findings by their code, in words."""
    counts = Counter(finding.code for finding in sorted(findings, key=worst_first))
    return ", ".join(f"{count:,} {code}" for code, count in counts.items())


def _comparable(cases: Sequence[SurveyedCase], axes: Axes, channels: int) -> list[SurveyedCase]:
    """Keeps the cases with that many channels, and puts their surveys in one axis order."""
    kept = [case for case in cases if case.summary and len(case.summary.intensities) == channels]
    summaries = comparable_surveys([case.summary for case in kept if case.summary], axes)
    return [replace(case, summary=summary) for case, summary in zip(kept, summaries, strict=True)]


def _findings(
    table: CohortTable,
    reference: np.ndarray,
    may_plan: np.ndarray,
    is_ct: Sequence[bool],
    far: dict[MeasureKind, Distance],
    counted: Sequence[tuple[int, Finding]],
) -> Iterator[tuple[int, Finding]]:
    """Yields all findings, causes before effects: a wrong spacing also gives wrong volumes."""

    def beyond(*kinds: MeasureKind) -> Iterator[tuple[int, Finding]]:
        for kind in filter(far.__contains__, kinds):
            code, remedy = _REMEDIES[kind]
            for row in np.flatnonzero(far[kind].scores > 1).tolist():
                yield row, Finding(code, far[kind].words(row), remedy)

    yield from sorted(counted, key=lambda pair: not pair[1].rejects)
    yield from _swapped_channels(table, reference)
    yield from _other_modality(table, reference, is_ct)
    yield from beyond("spacing")
    yield from swapped_sides(table, reference)
    yield from beyond("extent", "intensity")
    yield from missing_labels(table, may_plan)
    yield from beyond("labels")


def _other_modality(
    table: CohortTable, reference: np.ndarray, is_ct: Sequence[bool]
) -> Iterator[tuple[int, Finding]]:
    """Finds CT among other scans, and other scans among CT."""
    for index, like_ct in enumerate(table.like_ct.T):
        share = like_ct[reference].mean()
        low = table.intensities[:, index, 0]
        if share > 0.5 and is_ct[index]:
            # A scan of soft tissue alone fails the test for CT narrowly, and is still below 0.
            odd = ~like_ct & ((low >= -20) | (low < -50))
            verdict = "is not in Hounsfield units"
        elif share < 0.5:
            odd = like_ct & (low < -500)
            verdict = "looks like CT"
        else:
            continue
        typical = np.median(table.intensities[reference, index], axis=0)
        for row in np.flatnonzero(odd).tolist():
            levels = table.intensities[row, index]
            cause = (
                f"channel {index} {verdict}, unlike in most cases: it runs from {levels[0]:g} to "
                f"{levels[2]:g}, and the typical one from {typical[0]:g} to {typical[2]:g}"
            )
            remedy = "Check its modality, and that its slope and intercept were applied."
            yield row, Finding("unlike-intensity", cause, remedy)


def _swapped_channels(table: CohortTable, reference: np.ndarray) -> Iterator[tuple[int, Finding]]:
    """Finds cases in which two channels each look as the other does in the rest."""
    channels = table.like_ct.shape[1]
    if channels < 2:
        return
    common = np.argsort((~table.present[reference]).sum(axis=0), kind="stable")
    # Each is case × channel, with the smallest deviation that is believed.
    traits = [
        (table.middle, 0.04),
        (np.log(np.maximum(table.spread, 1e-30)), 0.2),
        (table.like_ct.astype(float), 0.1),
        *((table.brightness[:, column], 0.04) for column in common[:_MOST_LABELS]),
    ]
    values = np.stack([trait for trait, _ in traits], axis=-1)
    typical, deviation = np.full((2, channels, len(traits)), np.nan)
    for channel, trait in np.ndindex(typical.shape):
        known = values[reference, channel, trait]
        if usual := range_of(known):
            typical[channel, trait] = usual.middle
            spread = 1.4826 * np.nanmedian(np.abs(known - usual.middle))
            deviation[channel, trait] = max(spread, traits[trait][1])

    def misfit(channel_index: int, place: int) -> np.ndarray:
        apart = np.abs(values[:, channel_index] - typical[place]) / deviation[place]
        return np.nansum(np.minimum(apart, _FARTHEST), axis=1)

    as_given = [misfit(channel, channel) for channel in range(channels)]
    for first, second in itertools.combinations(range(channels), 2):
        kept = as_given[first] + as_given[second]
        swapped = misfit(first, second) + misfit(second, first)
        is_swapped = (kept - swapped > _CLEARLY_CLOSER) & (kept > 2 * swapped)
        cause = f"channels {first} and {second} each look like the other does in most cases"
        for row in np.flatnonzero(is_swapped).tolist():
            yield row, Finding("channels-swapped", cause, "Check the order of the case's images.")


def _lost_geometry(
    cases: Sequence[SurveyedCase], table: CohortTable, reference: np.ndarray
) -> Iterator[tuple[int, Finding]]:
    """Finds headers that a program wrote without geometry, in a cohort with another spacing."""
    is_bare = np.array([bool(case.summary and case.summary.has_bare_affine) for case in cases])
    if 2 * is_bare[reference].sum() >= reference.sum():
        return
    typical = np.median(table.spacing_mm[reference & ~is_bare], axis=0)
    if (np.abs(np.log(typical)) > 0.05).any():
        cause = (
            "the spacing seems lost: the header has 1 mm voxels at the origin, and the typical "
            f"case has {sizes_text(typical.tolist())} mm"
        )
        finding = Finding("unlike-spacing", cause, "Save it again with the original's affine.")
        yield from ((row, finding) for row in np.flatnonzero(is_bare).tolist())


def _placed(finding: Finding, case: Case) -> Finding:
    """Gives a finding its case, and the file that it is about."""
    is_of_mask = finding.code in ("odd-value", "label-missing", "sides-swapped", "unlike-labels")
    file = case.annotations[0][1] if is_of_mask else str(case.images[0])
    return replace(finding, case=case.id, file=file)
