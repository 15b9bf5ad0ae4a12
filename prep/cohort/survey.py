"""Reads one case once, checks it, and keeps the few numbers that planning and the report need."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import msgspec
import numpy as np
import xxhash

from prep.cohort.intensities import (
    Histogram,
    HistogramKey,
    histogram_of,
    intensities_of,
    sample_of,
)
from prep.cohort.sketch import sketch_of
from prep.core import machine
from prep.core.findings import BadCase, Finding, counted, first_few
from prep.core.grid import Box, Grid, Shape, Spacing, grid_along
from prep.core.limits import MAX_LABELS
from prep.core.pictures import case_thumbnail
from prep.core.plan import LOWEST_HOUNSFIELD, Intensities
from prep.core.resample import class_boxes
from prep.io.identity import voxel_fingerprints
from prep.io.scan import Units
from prep.masks.annotation import Mask
from prep.sources.case import Case
from prep.voxels.load import LoadedCase, faults_as_bad_case, open_case

_FEW_VALUES = 16
# Of a mask's voxels, more than this share equal their neighbour. Of a scan's, far fewer do.
_FLAT = 0.8
_WRAPPED_BELOW = -16384
_BRIGHTNESS_VOXELS = 1 << 12


class SurveySettings(msgspec.Struct, frozen=True):
    """All that a survey depends on besides the case's files."""

    align: bool = False
    labels: tuple[int, ...] | None = None
    declares_ct: bool = False
    pads: bool = True
    ignore: int | None = None


class LabelSummary(msgspec.Struct, frozen=True, array_like=True):
    """The size, place and brightness of one label in one case."""

    value: int
    voxels: int
    # From 0 to 1 along each axis of the cropped scan.
    centre: tuple[float, float, float]
    # Its mean in each channel, from 0 at the scan's low percentile to 1 at its high one.
    brightness: tuple[float, ...] = ()


class CaseSummary(msgspec.Struct, frozen=True):
    """The measurements of one case, in RAS order unless `axes.turned` has changed that."""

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
    # Whether it has 1 mm voxels along the world's axes, with a corner at the origin.
    has_bare_affine: bool = False
    # For each channel, if they are known.
    units: tuple[Units | None, ...] = ()
    voxel_fingerprints: tuple[str, ...] = ()
    # The grid's 3 × 3 directions, row by row.
    directions: tuple[float, ...] = (1, 0, 0, 0, 1, 0, 0, 0, 1)
    # Of the first channel, for `near_copies`.
    sketch: bytes = b""

    @property
    def grid(self) -> Grid:
        """Returns the scan's grid, but for its origin."""
        return grid_along(np.reshape(self.directions, (3, 3)) * self.spacing_mm, self.shape)


class Survey(msgspec.Struct, frozen=True):
    """All that one reading of a case gives. `summary` is None if a finding rejects the case."""

    summary: CaseSummary | None
    findings: tuple[Finding, ...]
    # Only for channels that may be CT.
    histograms: tuple[tuple[HistogramKey, Histogram], ...] = ()
    thumbnail: bytes = b""


def survey_case(case: Case, settings: SurveySettings) -> Survey:
    """Reads and surveys a case whose files are local. Bad data becomes a finding."""
    try:
        with faults_as_bad_case(str(case.images[0])):
            opened = open_case(
                case.images,
                case.annotations,
                case.choice,
                align=settings.align,
                pads=settings.pads,
                registrations=case.registrations,
            )
            with machine.gate().reserve(opened.working_bytes):
                loaded = opened.load(settings.labels)
                if loaded.mask is None:  # An unlabelled scan is measured as a negative one.
                    blank = Mask(np.zeros(loaded.grid.shape, np.uint8, order="F"), (0,))
                    return survey_loaded(replace(loaded, mask=blank), settings)
                _require_unswapped(loaded.channels, loaded.mask, opened.first.path)
                return survey_loaded(loaded, settings)
    except BadCase as error:
        return Survey(None, (error.finding,))


def survey_loaded(case: LoadedCase, settings: SurveySettings) -> Survey:
    """Checks and measures a case that is in memory."""
    assert case.mask is not None
    classes = case.mask.classes[case.box]
    intensities = tuple(intensities_of(channel) for channel in case.channels)
    labels = _summarise_labels(case, case.mask, intensities)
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
        units=case.units,
        has_bare_affine=_is_bare(case.grid),
        directions=tuple(case.grid.directions.ravel().tolist()),
        voxel_fingerprints=voxel_fingerprints(case.channels),
        sketch=sketch_of(case.channels[0], case.box, case.grid.shape),
    )
    findings = list(case.warnings)
    inside = int(np.count_nonzero(classes))
    if settings.ignore in case.mask.values:  # Around scribbles, it fills the blank rim too.
        inside -= int(np.count_nonzero(classes == case.mask.values.index(settings.ignore)))
    if outside := sum(label.voxels for label in labels if label.value != settings.ignore) - inside:
        cause = (
            f"{counted(outside, 'labelled voxel')} lie beyond the image's non-zero box and are "
            "cropped away"
        )
        findings.append(
            Finding("label-outside", cause, "Check that the mask belongs to this scan.")
        )
    for index, (channel, levels) in enumerate(zip(case.channels, intensities, strict=True)):
        findings += _channel_findings(channel, index, levels)
    histograms = tuple(_histograms(case, case.mask, intensities, settings))
    shown = case.grid.cropped(case.box)
    thumbnail = case_thumbnail(case.channels[0], classes, case.mask.values, shown)
    return Survey(summary, tuple(findings), histograms, thumbnail)


def _channel_findings(channel: np.ndarray, index: int, levels: Intensities) -> Iterator[Finding]:
    """Warns of a channel that is constant, is likely a mask, or has overflowed."""
    sample = sample_of(channel)
    if levels.low == levels.high and channel.min() == channel.max():
        cause = f"channel {index} is constant: every voxel is {levels.low:g}"
        yield Finding("constant-image", cause, "Check the export.")
    elif values := _values_if_mask(channel, sample):
        yield Finding(
            "mask-as-channel",
            f"channel {index} holds only the whole numbers {first_few(values)}, so it is likely a "
            "mask, which would give the network the answer",
            "Leave that file out, by --image-pattern or a CSV, unless new scans will have it too.",
        )
    elif not levels.look_like_ct and levels.median >= 0 and (count := _wrapped(channel, sample)):
        yield Finding(
            "overflow",
            f"channel {index} has {counted(count, 'voxel')} down to {channel.min():g}, far below "
            "all others, as when 16-bit numbers overflow. They flatten its contrast",
            "Export the scan again as unsigned or floating-point numbers.",
        )


def _require_unswapped(channels: list[np.ndarray], mask: Mask, path: str) -> None:
    """Rejects a case whose image looks like a mask, and whose mask like an image."""
    if len(mask.values) <= _FEW_VALUES or _is_flat(mask.classes):
        return
    for channel in channels:
        values = _values_if_mask(channel, sample_of(channel))
        if 1 < len(values) < len(mask.values):
            raise BadCase(
                "mask-values",
                f"the image and its mask seem swapped: the image holds only {first_few(values)}, "
                f"and the mask {len(mask.values)} scattered values",
                "Give each file in the other's place.",
                path,
            )


def _values_if_mask(channel: np.ndarray, sample: np.ndarray) -> list[int]:
    # Nearly every scan is cleared by the sample, which saves a pass over its voxels.
    seen = np.unique(sample)
    if not _may_be_labels(seen):
        return []
    if len(seen) > _FEW_VALUES and not _is_flat(channel):
        return []
    values = np.union1d(seen, np.unique(channel.T[channel.T != 0]))
    is_mask = _may_be_labels(values) and (len(values) <= _FEW_VALUES or _is_flat(channel))
    return [int(value) for value in values] if is_mask else []


def _may_be_labels(values: np.ndarray) -> bool:
    return len(values) <= MAX_LABELS and values[0] >= 0 and bool((values % 1 == 0).all())


def _is_flat(voxels: np.ndarray) -> bool:
    rows = voxels[:, :: voxels.shape[1] // 32 + 1, :: voxels.shape[2] // 32 + 1]
    both = (rows[1:] != 0) & (rows[:-1] != 0)
    return bool(np.count_nonzero(both & (rows[1:] == rows[:-1])) > _FLAT * np.count_nonzero(both))


def _wrapped(channel: np.ndarray, sample: np.ndarray) -> int:
    """Counts the voxels near -32,768 in a scan that has hardly any other negative ones."""
    if not -32768 <= channel.min() <= _WRAPPED_BELOW:
        return 0
    between = np.count_nonzero((sample < 0) & (sample > _WRAPPED_BELOW))
    return int(np.count_nonzero(channel <= _WRAPPED_BELOW)) if 20 * between < sample.size else 0


def _histograms(
    case: LoadedCase, mask: Mask, intensities: Sequence[Intensities], settings: SurveySettings
) -> Iterator[tuple[HistogramKey, Histogram]]:
    wanted = [
        n for n, levels in enumerate(intensities) if settings.declares_ct or levels.look_like_ct
    ]
    if not wanted:
        return
    classes = mask.classes[case.box].T
    foreground = classes != 0
    if settings.ignore in mask.values:
        foreground &= classes != mask.values.index(settings.ignore)
    has_foreground = bool(foreground.any())
    for index in wanted:
        channel = case.channels[index]
        values = channel.T[foreground] if has_foreground else sample_of(channel)
        if intensities[index].look_like_ct and values.min() < LOWEST_HOUNSFIELD <= values.max():
            values = values[values >= LOWEST_HOUNSFIELD]
        yield (len(case.channels), index, has_foreground), histogram_of(values)


def _is_bare(grid: Grid) -> bool:
    is_unit = np.array_equal(np.abs(grid.affine[:3, :3]), np.eye(3))
    return is_unit and not (grid.affine @ grid.corners())[:3].any(axis=0).all()


def _brightness(
    case: LoadedCase, mask: Mask, number: int, box: Box, intensities: Sequence[Intensities]
) -> tuple[float, ...]:
    """Measures a label's mean in each channel, on a lattice of its box."""
    step = max(1, round((mask.classes[box].size / _BRIGHTNESS_VOXELS) ** (1 / 3)))
    within = tuple(
        slice(max(0, side.start - crop.start), max(0, side.stop - crop.start), step)
        for side, crop in zip(box, case.box, strict=True)
    )
    inside = mask.classes[case.box][within] == number
    if not inside.any():
        return ()
    means = (float(channel[within][inside].mean(dtype=float)) for channel in case.channels)
    return tuple(
        round((mean - levels.low) / (levels.high - levels.low or 1), 3)
        for mean, levels in zip(means, intensities, strict=True)
    )


def _summarise_labels(
    case: LoadedCase, mask: Mask, intensities: Sequence[Intensities]
) -> tuple[LabelSummary, ...]:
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
        brightness = _brightness(case, mask, number, box, intensities)
        summaries.append(LabelSummary(mask.values[number], voxels, (x, y, z), brightness))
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
    if mask.is_partial:
        digest.update(b"partial")
    if not case.grid.is_oriented:
        digest.update(b"no orientation")
    return image_digest, digest.hexdigest()
