"""What an RTSTRUCT or a SEG says of itself: its structures, and the series they were drawn on."""

from collections.abc import Iterator
from typing import Any

from pydicom.dataelem import RawDataElement

from prep.scans.dicom.file import damaged

CLOSED = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")


def referenced_series(data: Any) -> tuple[str, ...]:
    items = [
        *data.get("ReferencedSeriesSequence", ()),
        *(
            series
            for frame in data.get("ReferencedFrameOfReferenceSequence", ())
            for study in frame.get("RTReferencedStudySequence", ())
            for series in study.get("RTReferencedSeriesSequence", ())
        ),
    ]
    return tuple(dict.fromkeys(str(uid) for one in items if (uid := one.get("SeriesInstanceUID"))))


def frame_of_reference(data: Any) -> str:
    """Empty if it is not given. An RTSTRUCT gives it for each structure."""
    named = [
        *(
            one.get("ReferencedFrameOfReferenceUID")
            for one in data.get("StructureSetROISequence", ())
        ),
        data.get("FrameOfReferenceUID"),
    ]
    return str(next(filter(None, named), ""))


def rois_of(data: Any, path: str) -> Iterator[tuple[str, Any, Any]]:
    """Each structure of an RTSTRUCT: its name, its description, and its contours' item or None."""
    raw = data.get_item("ROIContourSequence")
    # pydicom takes a sequence that ends early for a shorter one.
    if raw is None or (isinstance(raw, RawDataElement) and len(raw.value or b"") < raw.length):
        raise damaged("the RTSTRUCT is cut short: it ends before its contours do", path)
    drawn = {int(one.ReferencedROINumber): one for one in data.ROIContourSequence}
    for roi in data.get("StructureSetROISequence", ()):
        number = int(roi.ROINumber)
        yield str(roi.get("ROIName") or "").strip() or f"ROI {number}", roi, drawn.get(number)


def has_outlines(drawn: Any) -> bool:
    """Whether it has a closed contour. Their bytes tell, where parsing them all would be slow."""
    raw = None if drawn is None else drawn.get_item("ContourSequence")
    if isinstance(raw, RawDataElement):
        return any(kind.encode() in (raw.value or b"") for kind in CLOSED)
    return raw is not None and any(one.get("ContourGeometricType") in CLOSED for one in raw.value)


def segments_of(data: Any, path: str) -> dict[int, str]:
    """A SEG's names by segment number, without the background that a label map lists."""
    if not data.get("SegmentSequence"):
        raise damaged("the DICOM SEG lists no segment, so it may be cut short", path)
    names = {}
    for one in data.SegmentSequence:
        number = int(one.SegmentNumber)
        codes = [
            code.get("CodeMeaning") for code in one.get("SegmentedPropertyTypeCodeSequence", ())
        ]
        name = str(next(filter(None, [one.get("SegmentLabel"), *codes]), f"segment {number}"))
        if name.strip().lower() != "background" and number != data.get("PixelPaddingValue"):
            names[number] = name.strip()
    return names
