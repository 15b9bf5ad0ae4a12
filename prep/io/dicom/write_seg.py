"""Writes a mask as a binary DICOM SEG."""

import io

import highdicom
import numpy as np
from pydicom import Dataset

from prep.core.grid import LPS_TO_RAS
from prep.io.dicom.annotations import mark_as_draft
from prep.io.dicom.frames import functional_group
from prep.io.dicom.results import (
    code_items,
    description_of,
    refusals_as_bad_case,
    result_identity,
    settle_names,
    source_headers,
)
from prep.io.scan import Scan
from prep.io.segments import Segments, segment_names

_SERIES_NUMBER = 9001


def dicom_seg(segments: Segments) -> bytes:
    """Encodes a SEG that refers to the scan's own slices, with a segment for each label."""
    headers = source_headers(segments.scan)
    family = highdicom.sr.CodedConcept("123110", "DCM", "Artificial Intelligence")
    algorithm = highdicom.AlgorithmIdentificationSequence(segments.maker, family, segments.model)
    descriptions = [
        highdicom.seg.SegmentDescription(
            number,
            name,
            *code_items(coding),
            "AUTOMATIC",
            algorithm,
            display_color=highdicom.color.CIELabColor.from_rgb(*coding.colour),
        )
        for number, (name, coding) in enumerate(
            zip(segment_names(segments.labels), segments.codings, strict=True), 1
        )
    ]
    classes = segments.on_source_slices
    # highdicom takes the frames in the order of their file.
    order = np.argsort([frame.number for frame in segments.scan.frames], kind="stable")
    with refusals_as_bad_case(segments.scan):
        for header in headers.values():
            _set_true_step(header, segments.scan)
        result = highdicom.seg.Segmentation(
            list(headers.values()),
            np.ascontiguousarray(classes.T)[order],
            "BINARY",
            descriptions,
            content_label="AUTOMATIC",
            content_description=description_of(segments),
            omit_empty_frames=bool(classes.any()),
            **result_identity(segments, _SERIES_NUMBER),
        )
        names = settle_names(result, next(iter(headers.values())), segments.labels)
        for segment, name in zip(result.SegmentSequence, names, strict=True):
            segment.SegmentLabel = name
        mark_as_draft(result)
        content = io.BytesIO()
        result.save_as(content)
    return content.getvalue()


def _set_true_step(header: Dataset, scan: Scan) -> None:
    """Corrects SpacingBetweenSlices, which scans often have wrong and viewers stack a SEG by.

    A series whose step changes gets none. A SEG also needs the thickness that a slice may lack.
    """
    measures = functional_group(header, 0, "PixelMeasuresSequence")
    if measures is not header:  # highdicom looks only among the shared groups.
        shared = header.get("SharedFunctionalGroupsSequence") or [Dataset()]
        shared[0].PixelMeasuresSequence = [measures]
        header.SharedFunctionalGroupsSequence = shared
    step = round(abs(float((LPS_TO_RAS @ scan.grid.affine)[:3, 2] @ scan.frames[0].normal)), 6)
    measures.pop("SpacingBetweenSlices", None)
    if scan.places is None:
        measures.SpacingBetweenSlices = step
    if not scan.frames[0].thickness > 0:
        measures.SliceThickness = step
