"""Writes a mask as an RTSTRUCT."""

import io
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any

import contourpy
import highdicom
import numpy as np
from pydicom import DataElement, Dataset, uid
from scipy import ndimage

from prep.core.grid import Box
from prep.core.resample import class_boxes
from prep.io.dicom.annotations import mark_as_draft
from prep.io.dicom.codes import Coding
from prep.io.dicom.file import muted
from prep.io.dicom.frames import Frame
from prep.io.dicom.results import (
    code_items,
    description_of,
    refusals_as_bad_case,
    result_identity,
    settle_names,
    source_headers,
)
from prep.io.segments import Segments

# A hair inside the half way between two centres. A reader that rounds each point to a voxel then
# lands on the structure's own, where it would else grow it by half a voxel.
_LEVEL = 0.505
# Cut corners cost an island half a voxel. A smaller one than this follows its voxels' edges, so
# that its polygon has its volume too.
_SMALL_VOXELS = 50
_EDGE = 0.49

_SERIES_NUMBER = 9002
# Retired, and still what planning systems expect as the class of a study.
_STUDY_CLASS = "1.2.840.10008.3.1.2.3.1"


def rtstruct(segments: Segments) -> bytes:
    """Encodes an RTSTRUCT that refers to the scan's own slices, with a structure for each label."""
    headers = source_headers(segments.scan)
    first = next(iter(headers.values()))
    with refusals_as_bad_case(segments.scan):
        result: Any = highdicom.SOPClass(
            study_instance_uid=first.StudyInstanceUID,
            sop_class_uid=uid.RTStructureSetStorage,
            modality="RTSTRUCT",
            # With explicit lengths, a contour could hold only some 2,500 points.
            transfer_syntax_uid=uid.ImplicitVRLittleEndian,
            **result_identity(segments, _SERIES_NUMBER),
        )
        result.copy_patient_and_study_information(first)
        names = settle_names(result, first, segments.labels)
    for name in ("ContentDate", "ContentTime"):  # They are no part of this kind of object.
        result.pop(name, None)
    with muted:
        result.update(_structure_set(segments, dict(enumerate(names, 1)), headers))
        classes = segments.on_source_slices
        slices = [(frame, _on_slice(headers[frame.path], frame)) for frame in segments.scan.frames]
        for number, box in class_boxes(classes):
            contours = _contours(classes[box] == number, box, slices)
            result.ROIContourSequence[number - 1].ContourSequence = list(contours)
        mark_as_draft(result)
    content = io.BytesIO()
    with refusals_as_bad_case(segments.scan):
        result.save_as(content, enforce_file_format=True)
    return content.getvalue()


def outlines(inside: np.ndarray) -> Iterator[np.ndarray]:
    """Yields a closed outline for each island, as rows of x and y, with its holes joined to it.

    That is the standard's keyhole form. Some programs fill a hole that has an outline of its own.
    """
    rows, columns = (np.flatnonzero(inside.any(axis=axis)) for axis in (1, 0))
    if not rows.size:
        return
    islands, _ = ndimage.label(inside[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1])
    # Each in its own box, as one stray speck would make a common box as large as the slice.
    for number, (down, across) in enumerate(ndimage.find_objects(islands), 1):
        island = islands[down, across] == number
        if np.count_nonzero(island) < _SMALL_VOXELS:
            outline = _small_outline(island.tobytes(), island.shape)
        else:
            outline = _traced(island, [0.0])
        yield np.add(outline, (rows[0] + down.start, columns[0] + across.start))


@lru_cache(1024)
def _small_outline(voxels: bytes, shape: tuple[int, int]) -> np.ndarray:
    """Traces a small island along its voxels' edges. Specks come in few shapes, and in numbers."""
    return _traced(np.frombuffer(voxels, bool).reshape(shape), [-_EDGE, _EDGE])


def _traced(island: np.ndarray, places: Sequence[float]) -> np.ndarray:
    """Traces one island, with each voxel's value at those places about its centre on both axes."""
    x, y = (np.add.outer(np.arange(-1, size + 1), places).ravel() for size in island.shape)
    values = np.pad(island, 1).repeat(len(places), axis=0).repeat(len(places), axis=1)
    generator: Any = contourpy.contour_generator(x, y, values.T, fill_type="OuterOffset")
    (points,), (offsets,) = generator.filled(_LEVEL, 2)
    rings = np.split(np.asarray(points).round(6), np.asarray(offsets)[1:-1])
    outline, *holes = (ring[:-1] for ring in rings)
    for hole in sorted(holes, key=lambda ring: ring[:, 0].min()):
        outline = _with_hole(outline, hole)
    return _without_straight_runs(outline)


def _with_hole(outline: np.ndarray, hole: np.ndarray) -> np.ndarray:
    """Joins a hole to the outline by a channel of no width, leftwards from its leftmost point.

    All holes further left are part of `outline` already, so the channel crosses only the structure.
    """
    hole = np.roll(hole, -int(hole[:, 0].argmin()), axis=0)
    x, y = hole[0]
    in_row = np.flatnonzero((outline[:, 1] == y) & (outline[:, 0] < x))
    at = in_row[outline[in_row, 0].argmax()]
    # Bent, so that it passes through no voxel's centre.
    bend = [[(x + outline[at, 0]) / 2, y + 0.25 if y % 1 == 0 else y]]
    return np.concatenate([outline[: at + 1], bend, hole, hole[:1], bend, outline[at:]])


def _without_straight_runs(ring: np.ndarray) -> np.ndarray:
    coming = ring - np.roll(ring, 1, axis=0)
    going = np.roll(ring, -1, axis=0) - ring
    turn = coming[:, 0] * going[:, 1] - coming[:, 1] * going[:, 0]
    return ring[(np.abs(turn) > 1e-9) | ((coming * going).sum(axis=1) <= 0)]


def _structure_set(
    segments: Segments, names: Mapping[int, str], headers: Mapping[str, Any]
) -> Dataset:
    """Describes the structures and the series that they lie on, with no contours yet."""
    first = next(iter(headers.values()))
    now = datetime.now()
    series = _item(
        SeriesInstanceUID=first.SeriesInstanceUID,
        ContourImageSequence=[_reference(header) for header in headers.values()],
    )
    study = _item(
        ReferencedSOPClassUID=_STUDY_CLASS,
        ReferencedSOPInstanceUID=first.StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    space = first.FrameOfReferenceUID
    return _item(
        OperatorsName=None,
        FrameOfReferenceUID=space,
        PositionReferenceIndicator=first.PositionReferenceIndicator,
        StructureSetLabel="voxshard",
        StructureSetName=segments.maker,
        StructureSetDescription=description_of(segments),
        StructureSetDate=now.strftime("%Y%m%d"),
        StructureSetTime=now.strftime("%H%M%S"),
        ApprovalStatus="UNAPPROVED",
        ReferencedFrameOfReferenceSequence=[
            _item(FrameOfReferenceUID=space, RTReferencedStudySequence=[study])
        ],
        StructureSetROISequence=[
            _item(
                ROINumber=number,
                ReferencedFrameOfReferenceUID=space,
                ROIName=name,
                ROIGenerationAlgorithm="AUTOMATIC",
                ROIGenerationDescription=f"{segments.maker}, id {segments.model}",
            )
            for number, name in names.items()
        ],
        RTROIObservationsSequence=[_observation(n, segments.codings[n - 1]) for n in names],
        ROIContourSequence=[
            _item(ReferencedROINumber=n, ROIDisplayColor=list(segments.codings[n - 1].colour))
            for n in names
        ],
    )


def _observation(number: int, coding: Coding) -> Dataset:
    """Says what a structure is: its type, and its code if it has one."""
    item = _item(
        ObservationNumber=number,
        ReferencedROINumber=number,
        RTROIInterpretedType=coding.roi_type,
        ROIInterpreter=None,
    )
    if coding.term:
        category, term = code_items(coding)
        item.SegmentedPropertyCategoryCodeSequence = [category]
        item.RTROIIdentificationCodeSequence = [term]
    return item


def _on_slice(header: Any, frame: Frame) -> Dataset:
    """Makes the tags that all contours of a slice share."""
    images = [_reference(header, frame)]
    return _item(ContourImageSequence=images, ContourGeometricType="CLOSED_PLANAR")


def _contours(
    inside: np.ndarray, box: Box, slices: Sequence[tuple[Frame, Dataset]]
) -> Iterator[Dataset]:
    """Yields the contours of a structure whose voxels `inside` cover `box` of the slices."""
    x, y, z = box
    for index, (frame, shared) in enumerate(slices[z]):
        for outline in outlines(inside[:, :, index]):
            # From the slice's own position, which its tags may round otherwise than the grid.
            points = frame.position + np.add(outline, (x.start, y.start)) @ frame.steps.T
            contour = Dataset(dict(shared.items()))
            contour.NumberOfContourPoints = len(points)
            # As bytes, for pydicom would make an object of each number. The file names no types.
            text = "\\".join(map(str, (points.round(4) + 0.0).ravel().tolist())).encode()
            contour.add(DataElement("ContourData", "OB", text + b" " * (len(text) % 2)))
            yield contour


def _reference(header: Any, frame: Frame | None = None) -> Dataset:
    item = _item(
        ReferencedSOPClassUID=header.SOPClassUID, ReferencedSOPInstanceUID=header.SOPInstanceUID
    )
    if frame and int(header.get("NumberOfFrames") or 1) > 1:
        item.ReferencedFrameNumber = frame.number + 1
    return item


def _item(**fields: Any) -> Dataset:
    item = Dataset()
    for keyword, value in fields.items():
        setattr(item, keyword, value)
    return item
