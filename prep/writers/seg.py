"""A binary DICOM SEG, with a segment for each label."""

import io

import highdicom
import numpy as np
from pydicom import Dataset

from prep.pictures import colour
from prep.writers.dicom_source import (
    DESCRIPTION,
    algorithm_of,
    identity,
    refusals_as_bad_case,
    source_headers,
)
from prep.writers.segments import Segments, segment_names

_SERIES_NUMBER = 9001


def dicom_seg(segments: Segments) -> bytes:
    frames, headers = segments.scan.frames, source_headers(segments.scan)
    # A label has only a name, so this is the most that can be said of what it is.
    tissue = highdicom.sr.CodedConcept("85756007", "SCT", "Tissue")
    descriptions = [
        highdicom.seg.SegmentDescription(
            number,
            name,
            tissue,
            tissue,
            "AUTOMATIC",
            algorithm_of(segments),
            display_color=highdicom.color.CIELabColor.from_rgb(*colour(label.value)),
        )
        for number, (name, label) in enumerate(
            zip(segment_names(segments.labels), segments.labels[1:], strict=True), 1
        )
    ]
    # highdicom takes the frames in the order of their file.
    order = np.argsort([frame.number for frame in frames], kind="stable")
    with refusals_as_bad_case(segments.scan):
        for header in headers.values():
            _with_thickness(header, segments.scan.grid.spacing_mm[2])
        result = highdicom.seg.Segmentation(
            list(headers.values()),
            np.ascontiguousarray(segments.classes.T)[order],
            "BINARY",
            descriptions,
            content_label="AUTOMATIC",
            content_description=DESCRIPTION,
            omit_empty_frames=bool(segments.classes.any()),
            **identity(_SERIES_NUMBER),
        )
        result.save_as(content := io.BytesIO())
    return content.getvalue()


def _with_thickness(header: Dataset, step_mm: float) -> None:
    """A slice may leave it empty, and a SEG may not."""
    if "SharedFunctionalGroupsSequence" not in header and not header.get("SliceThickness"):
        header.SliceThickness = step_mm
