"""Reads one case once, checks it, and keeps the few numbers that planning and the report need."""

import msgspec
import numpy as np
import xxhash

from prep import machine
from prep.findings import BadCase, Finding, counted
from prep.loading.load import LoadedCase, faults_as_bad_case, open_case
from prep.pictures import case_thumbnail
from prep.plan import Intensities
from prep.scans.grid import Shape, Spacing
from prep.sources.case import Case
from prep.structures.masks import Mask
from prep.survey.intensities import (
    Histogram,
    HistogramKey,
    histogram_of,
    intensities_of,
    sample_of,
)
from prep.voxels.resample import class_boxes


class SurveySettings(msgspec.Struct, frozen=True):
    """All that a survey depends on besides the files."""

    align: bool = False
    labels: tuple[int, ...] | None = None
    declares_ct: bool = False
    pads: bool = True


class LabelSummary(msgspec.Struct, frozen=True, array_like=True):
    value: int
    voxels: int
    # From 0 to 1 along each RAS axis of the cropped scan.
    centre: tuple[float, float, float]


class CaseSummary(msgspec.Struct, frozen=True):
    shape: Shape
    cropped_shape: Shape
    spacing_mm: Spacing
    voxel_ml: float
    obliquity_degrees: float
    intensities: tuple[Intensities, ...]
    labels: tuple[LabelSummary, ...]
    # Of the image's voxels alone, to find one scan under two ids.
    image_digest: str
    # Of all that the files contribute to a record.
    content_digest: str
    # The values in the file, if --structures has numbered them anew.
    renumbered_from: tuple[int, ...] = ()


class Survey(msgspec.Struct, frozen=True):
    """`summary` is None if a finding rejects the case."""

    summary: CaseSummary | None
    findings: tuple[Finding, ...]
    # Only for channels that may be CT.
    histograms: tuple[tuple[HistogramKey, Histogram], ...] = ()
    thumbnail: bytes = b""


def survey_case(case: Case, settings: SurveySettings) -> Survey:
    try:
        with faults_as_bad_case(case.images[0]):
            opened = open_case(
                case.inputs, case.annotations, case.choice, align=settings.align, pads=settings.pads
            )
            with machine.gate().reserve(opened.working_bytes):
                return survey_loaded(opened.load(settings.labels), settings)
    except BadCase as error:
        return Survey(None, (error.finding,))


def survey_loaded(case: LoadedCase, settings: SurveySettings) -> Survey:
    assert case.mask is not None
    classes = case.mask.classes[case.box]
    labels = _summarise_labels(case, case.mask)
    intensities = tuple(intensities_of(channel) for channel in case.channels)
    image_digest, content_digest = _digests(case, case.mask)
    summary = CaseSummary(
        shape=case.grid.shape,
        cropped_shape=case.grid.cropped(case.box).shape,
        spacing_mm=case.grid.spacing_mm,
        voxel_ml=case.grid.voxel_ml,
        obliquity_degrees=round(case.grid.obliquity_degrees, 1),
        intensities=intensities,
        labels=labels,
        image_digest=image_digest,
        content_digest=content_digest,
        renumbered_from=case.mask.renumbered_from,
    )
    findings = list(case.warnings)
    inside = int(np.count_nonzero(classes))
    if outside := sum(label.voxels for label in labels) - inside:
        cause = (
            f"{counted(outside, 'labelled voxel')} lie beyond the image's non-zero box and are "
            "cropped away"
        )
        findings.append(
            Finding("label-outside", cause, "Check that the mask belongs to this scan.")
        )
    for index, (channel, found) in enumerate(zip(case.channels, intensities, strict=True)):
        if found.low == found.high and channel.min() == channel.max():
            cause = f"channel {index} is constant: every voxel is {found.low:g}"
            findings.append(Finding("constant-image", cause, "Check the export."))
    histograms = tuple(
        (
            (len(case.channels), index, inside > 0),
            histogram_of(channel.T[classes.T != 0] if inside else sample_of(channel)),
        )
        for index, (channel, found) in enumerate(zip(case.channels, intensities, strict=True))
        if settings.declares_ct or found.look_like_ct
    )
    thumbnail = case_thumbnail(case.channels[0], classes, case.mask.values, summary.spacing_mm)
    return Survey(summary, tuple(findings), histograms, thumbnail)


def _summarise_labels(case: LoadedCase, mask: Mask) -> tuple[LabelSummary, ...]:
    summaries = []
    for number, box in class_boxes(mask.classes):
        inside = mask.classes[box] == number
        plane = inside.sum(axis=2, dtype=np.uint16)
        profiles = plane.sum(axis=1), plane.sum(axis=0), inside.sum(axis=(0, 1))
        voxels = int(profiles[0].sum())
        means = [
            line @ np.arange(side.start, side.stop) / voxels
            for line, side in zip(profiles, box, strict=True)
        ]
        x, y, z = (
            round(float(mean + 0.5 - crop.start) / (crop.stop - crop.start), 3)
            for mean, crop in zip(means, case.box, strict=True)
        )
        summaries.append(LabelSummary(mask.values[number], voxels, (x, y, z)))
    return tuple(summaries)


def _digests(case: LoadedCase, mask: Mask) -> tuple[str, str]:
    digest = xxhash.xxh3_128(repr(case.channels[0].shape).encode())
    for channel in case.channels:
        digest.update(channel.T.data)
    image_digest = digest.hexdigest()
    digest.update(repr((case.grid.shape, [side.start for side in case.box], mask.values)).encode())
    digest.update((case.grid.affine + 0.0).tobytes())  # Adding zero turns -0.0 into 0.0.
    digest.update(mask.classes.T.data)
    if mask.unlabelled:
        digest.update(repr(mask.unlabelled).encode())
    return image_digest, digest.hexdigest()
