"""An RTSTRUCT's contours become voxels on the grid of their scan."""

from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np

from prep.findings import BadCase, Finding, counted, first_few
from prep.scans.dicom import annotations
from prep.scans.dicom.file import damaged, dicom_errors, texts_of
from prep.scans.grid import LPS_TO_RAS, Grid
from prep.scans.scan import Scan, passed_over
from prep.sources.spec import folded
from prep.structures.annotation import (
    Annotation,
    Piece,
    beyond_the_scan,
    drawn_on,
    piece_of,
    require_frame,
)
from prep.structures.fill import filled

# How far a contour may lie from its slice's plane, in slice steps. Its numbers are rounded.
_OFF_PLANE = 0.25


def open_rtstruct(data: Any, path: str, scans: Sequence[Scan]) -> Annotation:
    with dicom_errors(path):
        scan, warnings = drawn_on(scans, annotations.referenced_series(data), path)
        rois = list(annotations.rois_of(data, path))
        outlined = [roi for roi in rois if annotations.has_outlines(roi[2])]
        lines = [
            name
            for name, _, drawn in rois
            if drawn and not annotations.has_outlines(drawn) and drawn.get("ContourSequence")
        ]
    if lines:
        warnings.append(passed_over(f"what is only points or lines ({first_few(lines)})", path))

    def pieces(wanted: Container[str], warnings: list[Finding]) -> Iterator[tuple[str, Piece]]:
        for name, roi, drawn in outlined:
            if folded(name) in wanted:
                with dicom_errors(path):
                    require_frame(str(roi.get("ReferencedFrameOfReferenceUID") or ""), scan, path)
                    contours = _closed_contours(drawn, name, path, warnings)
                if contours and (piece := _voxels(contours, scan.grid, name, path, warnings)):
                    yield folded(name), piece

    names = tuple((name, 0) for name, _, _ in outlined)
    return Annotation(path, scan.grid, names, pieces, tuple(warnings))


def _closed_contours(drawn: Any, name: str, path: str, warnings: list[Finding]) -> list[np.ndarray]:
    """As rows of LPS mm. One that is listed twice counts once, and is no hole in itself."""
    closed, others = {}, 0
    for one in drawn.ContourSequence:
        if one.get("ContourGeometricType") not in annotations.CLOSED:
            others += 1
        elif raw := getattr(one.get_item("ContourData"), "value", None):
            # From the bytes: pydicom would make an object of each number.
            texts = raw.rstrip(b"\0 ").split(b"\\") if isinstance(raw, bytes) else texts_of(raw)
            points = np.array(list(map(float, texts))).reshape(-1, 3)
            if not (np.abs(points) < 1e6).all():
                raise damaged(f"a contour of {name} holds numbers that are no position", path)
            closed[points.tobytes()] = points
    if others:
        what = f"in {name}, {counted(others, 'contour')} of points or open lines"
        warnings.append(passed_over(what, path))
    return list(closed.values())


def _voxels(
    contours: list[np.ndarray], grid: Grid, name: str, path: str, warnings: list[Finding]
) -> Piece | None:
    to_voxels = np.linalg.inv(grid.affine) @ LPS_TO_RAS
    starts = np.cumsum([0, *map(len, contours[:-1])])
    points = (np.concatenate(contours) @ to_voxels[:3, :3].T + to_voxels[:3, 3]).round(6)
    planes = np.rint(points[starts])
    gaps = np.abs(points - np.repeat(planes, list(map(len, contours)), axis=0)).max(axis=0)
    # A scan that was converted from DICOM may have its slices along any axis.
    across = 2 if gaps[2] <= _OFF_PLANE else int(gaps.argmin())
    if gaps[across] > _OFF_PLANE:
        cause = f"the contours of {name} do not lie on the slices of the image, {grid}"
        remedy = "Pair the RTSTRUCT with the series that it was drawn on."
        raise BadCase("other-grid", cause, remedy, path)
    x, y = (axis for axis in range(3) if axis != across)
    slices = planes[:, across].astype(int)
    within = np.flatnonzero((slices >= 0) & (slices < grid.shape[across]))
    if len(within) < len(slices):
        warnings.append(beyond_the_scan(name, len(slices) - len(within), "contour", path))
    if not len(within):
        return None
    steps = np.diff(np.unique(slices))
    if len(steps) > 1 and steps.min() > 1:
        cause = f"{name} is drawn on no two slices in a row, and nothing is filled in between"
        remedy = "Interpolate it in the planning system if it is one piece."
        warnings.append(Finding("skipped-slices", cause, remedy, path))
    outlines = np.split(points[:, [x, y]], starts[1:])
    inside, first = filled(
        [outlines[n] for n in within], slices[within].tolist(), (grid.shape[x], grid.shape[y])
    )
    order = np.argsort([x, y, across])
    return piece_of(inside.transpose(order), first[order])
