"""Decides which instances are for the model and whether a series is whole, and makes its result."""

import hashlib
import io
import re
import textwrap
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from pydicom import dcmread
from pydicom.pixels.utils import get_expected_length

from pipelines.serve.spool import Instance, Stage
from prep.core.findings import BadCase, UsageError, counted
from prep.core.plan import Plan
from prep.io.dicom.file import dicom_errors, kind_of, muted, parse_header, tag_text
from prep.io.formats import open_scan
from prep.io.scan import Header, Scan
from prep.sources.chosen_series import SeriesFilter, keywords_of, rule_of
from prep.voxels.load import faults_as_bad_case
from train.predict.inputs import load_input
from train.predict.review import validation_dice
from train.predict.segmenter import Segmenter

_LOCALISER_SLICES = 5
# A scan unlike the model's own, whose mask expects less of the held-out Dice, shows something else.
_LEAST_DICE_SHARE = 1 / 3
_COUNTS = ("NumberOfSeriesRelatedInstances", "ImagesInAcquisition", "NumberOfSlices")
_MAKERS_COUNTS = ((0x0021, 0x4F, "GEMS_RELA_01"), (0x2001, 0x18, "Philips Imaging DD 001"))
# The most characters in DICOM's long string, and in its short text.
_LO, _ST = 64, 1024


class NodeSettings(NamedTuple):
    """Says which series the node takes, with a rule for each channel, and what it makes of them."""

    rules: Sequence[SeriesFilter]
    format: str
    align: bool


class Verdict(NamedTuple):
    """Holds a series' next stage with the reason, and its result if it has one."""

    stage: Stage
    note: str
    content: bytes = b""


def rules_for(plan: Plan, given: Sequence[str]) -> list[SeriesFilter]:
    """Parses `--series`. Without it, a model of one channel takes every series of its modality."""
    if len(given) == len(plan.channels):
        return list(map(rule_of, given))
    if given or len(plan.channels) > 1:
        names = ", ".join(channel.name for channel in plan.channels)
        raise UsageError(
            f"the model's channels are {names}. Give one --series for each, in that order, as in "
            "--series Modality=CT --series Modality=PT."
        )
    channel = plan.channels[0]
    declared = (channel.modality or "").upper()
    if channel.units or declared.startswith(("PET", "PT", "SUV")):
        return [rule_of("Modality=PT")]
    is_ct = channel.normalisation == "ct" or plan.cohort.intensities[0].look_like_ct
    return [rule_of("Modality=CT" if is_ct or declared == "CBCT" else "Modality=MR")]


def sort_instance(data: Any, caller: str, rules: Sequence[SeriesFilter]) -> tuple[Instance, str]:
    """Says where an instance belongs, and why it is not for the model, if so."""
    # Anonymisers have been known to give several patients the same UIDs.
    keys = ["PatientID", "StudyInstanceUID", *(["SeriesInstanceUID"] if len(rules) == 1 else [])]
    code = _digest(*(tag_text(data, key) for key in keys))
    title = f"{tag_text(data, 'Modality')[:8]} {tag_text(data, 'SeriesNumber')[:6]} from {caller}"
    instance = Instance(code, re.sub(r"[^\w .-]", "?", title))
    kind, what = kind_of(data)
    if kind == "damaged" or not data.get("SeriesInstanceUID") or not data.get("SOPInstanceUID"):
        raise ValueError("the instance is cut short")
    if kind != "image":
        return instance, f"It is {what or 'an RTSTRUCT or a SEG'}."
    header = Header(kind, tags=tuple((key, tag_text(data, key)) for key in keywords_of(rules)))
    channel = next((n for n, rule in enumerate(rules) if rule.holds_for(header)), None)
    if channel is None:
        return instance, f"The model takes {' and '.join(map(str, rules))}, as --series can change."
    # A slice is known again by its position, as some archives give each copy a new UID.
    position = [round(float(mm), 2) + 0.0 for mm in data.get("ImagePositionPatient") or ()]
    place = _digest(channel, position or data.SOPInstanceUID)
    return instance._replace(channel=channel, place=place, uid=_digest(data.SOPInstanceUID)), ""


def has_its_pixels(data: Any) -> bool:
    """Tells whether an image's pixels have all come. Compressed ones are checked when decoded."""
    pixels = data.get("PixelData") or b""
    is_compressed = data.file_meta.TransferSyntaxUID.is_compressed
    return len(pixels) >= (1 if is_compressed else get_expected_length(data))


def segment_series(
    segmenter: Segmenter, folder: Path, settings: NodeSettings, is_open: bool, may_wait: bool
) -> Verdict:
    """Segments a spooled series, unless it is not for the model or `may_wait` for more slices.

    Raises `BadCase` for a series with a gap, or one that `predict` would reject otherwise.
    """
    plan, scans = segmenter.ensemble.plan, []
    for channel, rule in enumerate(settings.rules):
        if not (path := folder / str(channel)).is_dir():
            return Verdict(Stage.FAILED, f"The study has no series with {rule}. Send it.")
        with faults_as_bad_case(str(path)):
            scans.append(open_scan(str(path)))
    doubts = [doubt for scan in scans for doubt in _doubts(scan, is_open)]
    unsuited = Stage.WAITING if may_wait else Stage.PASSED_OVER
    slices = min(len(scan.frames) for scan in scans)
    if slices == 1 or slices <= min(_LOCALISER_SLICES, min(plan.cohort.median_shape) / 2):
        return Verdict(unsuited, f"It has only {counted(slices, 'slice')}, as a localiser has.")
    if doubts and may_wait:
        return Verdict(Stage.WAITING, f"So far, {doubts[0]}.")
    result = segmenter.segment(load_input(scans, plan, align=settings.align), {})
    unlike = [f.cause for f in result.findings if f.code in ("unlike-extent", "unlike-intensity")]
    if unlike and not any(result.volumes.values()):
        return Verdict(unsuited, f"The model finds nothing in it, and {unlike[0]}.")
    expected, usual = result.review.expected_dice, validation_dice(segmenter.ensemble.configs)
    if unlike and usual and expected is not None and expected < _LEAST_DICE_SHARE * usual:
        return Verdict(unsuited, f"Its expected Dice is only {expected:.2f}, and {unlike[0]}.")
    reasons = [f"slices may be missing, as {doubt}" for doubt in doubts[:1]]
    warning = "; ".join([*reasons, *(reason.text for reason in result.review.reasons)])
    source = [folder.name, segmenter.ensemble.id, *sorted(p.name for p in folder.glob("*/*.dcm"))]
    content = _finished(result.encode(settings.format), source, len(scans[0].frames), warning)
    return Verdict(Stage.READY, warning and f"Check: {warning}.", content)


def _doubts(scan: Scan, is_open: bool) -> Iterator[str]:
    """Yields the signs that a series without a gap lacks slices. None of them is certain."""
    slices = len(scan.frames)
    header = parse_header(scan.headers[scan.frames[0].path], scan.path)
    if (parts := _stated_count(header, ["InConcatenationTotalNumber"])) > len(scan.headers):
        yield f"only {len(scan.headers)} of the {parts} files that its headers count have come"
    if (stated := _stated_count(header, [*_COUNTS, *_MAKERS_COUNTS])) > slices:
        yield f"only {slices} of the {stated} slices that its headers count have come"
    if len(scan.headers) == 1 or stated == slices:
        return
    numbers = {frame.instance for frame in scan.frames}
    if len(numbers) > 1 and max(numbers) + (0 in numbers) > slices:
        yield f"only {slices} slices have come, numbered from {min(numbers)} to {max(numbers)}"
    if is_open:
        yield "its sender has not ended the transfer in good order"


def _stated_count(header: Any, keys: Sequence[Any]) -> int:
    """Returns the largest number in those tags, each a keyword or a private tag, or else 0."""
    counts = [0]
    for key in keys:
        with suppress(BadCase), dicom_errors(""):  # Most are absent, and any may be malformed.
            value = (header[key] if isinstance(key, str) else header.get_private_item(*key)).value
            counts.append(
                int.from_bytes(value, "little") if isinstance(value, bytes) else int(value)
            )
    return max(counts)


def _finished(content: bytes, source: Sequence[str], slices: int, warning: str) -> bytes:
    """Adds the warning to a result, and UIDs that are the same whenever it is made again."""
    with muted:
        result = dcmread(io.BytesIO(content))
        # The versions hold a digest of what it draws. A corrected name makes a new result too.
        name = getattr(result.get_item("PatientName"), "value", "")
        identity = repr([source, result.Modality, result.SoftwareVersions[-1], name])
        result.SeriesInstanceUID, result.SOPInstanceUID = (
            f"2.25.{uuid.uuid5(uuid.NAMESPACE_OID, kind + identity).int}"
            for kind in ("series", "instance")
        )
        warning = re.sub(r"[^ -~]|\\", "?", warning.replace("×", "x"))
        text = f"{result.SeriesDescription}. Made from {counted(slices, 'slice')}."
        if warning:
            text = f"CHECK: {warning}. {text}"[:_ST]
            line = f"CHECK, automatic, not approved: {warning}"
            result.SeriesDescription = textwrap.shorten(line, _LO, placeholder="...")
        if result.Modality == "SEG":
            result.ContentDescription, result.ImageComments = result.SeriesDescription, text
            for segment in result.SegmentSequence:
                segment.SegmentDescription = text
        else:
            result.StructureSetDescription = text
            # Planning systems list a structure set by this label.
            result.StructureSetLabel += " CHECK" if warning else ""
        file = io.BytesIO()
        result.save_as(file, enforce_file_format=True)
    return file.getvalue()


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(list(map(str, parts))).encode()).hexdigest()[:16]
