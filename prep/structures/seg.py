"""A DICOM SEG's frames are put on the slices that their positions name."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np

from prep.findings import BadCase, Finding
from prep.scans.dicom import annotations
from prep.scans.dicom.file import dicom_errors, read_dicom
from prep.scans.dicom.frames import Frame, frames_of, functional_group
from prep.scans.dicom.pixels import frame_reader
from prep.scans.dicom.series import POSITION_TOLERANCE
from prep.scans.grid import LPS_TO_RAS, Grid, Shape, box_between, corners_of
from prep.scans.scan import Scan, checked_grid, split_axes
from prep.sources.spec import folded
from prep.structures.annotation import (
    Annotation,
    Piece,
    beyond_the_scan,
    drawn_on,
    piece_of,
    require_frame,
)


def open_seg(data: Any, path: str, scans: Sequence[Scan]) -> Annotation:
    with dicom_errors(path):
        scan, warnings = drawn_on(scans, annotations.referenced_series(data), path)
        require_frame(annotations.frame_of_reference(data), scan, path)
        names, frames = annotations.segments_of(data, path), frames_of(data, path)
        grid, starts = _lattice(data, frames, scan.grid, path)
        is_map = data.get("SegmentationType") == "LABELMAP"
        owners = [0 if is_map else _segment_of(data, frame) for frame in frames]
        # In a fractional one, a voxel is inside from a half on.
        least = max(1, -(-int(data.get("MaximumFractionalValue") or 0) // 2))

    def pieces(wanted: Container[str], warnings: list[Finding]) -> Iterator[tuple[str, Piece]]:
        chosen = {number: name for number, name in names.items() if folded(name) in wanted}
        stored, lost = frame_reader(read_dicom(path), path), Counter[str]()
        for frame, start, owner in zip(frames, starts, owners, strict=True):
            if not is_map and owner not in chosen:
                continue
            values = stored(frame.number).T[:, :, None]
            for number in np.unique(values).tolist() if is_map else [owner]:
                if number not in chosen:
                    continue
                if whole := piece_of(values == number if is_map else values >= least, start):
                    kept = _within(whole, grid.shape)
                    lost[chosen[number]] += whole.inside.sum() - (kept.inside.sum() if kept else 0)
                    if kept:
                        yield folded(chosen[number]), kept
        warnings += [beyond_the_scan(name, n, "voxel", path) for name, n in lost.items() if n]

    structures = tuple((name, number) for number, name in names.items())
    return Annotation(path, grid, structures, pieces, tuple(warnings))


def _segment_of(data: Any, frame: Frame) -> int:
    group = functional_group(data, frame.number, "SegmentIdentificationSequence")
    return int(group.ReferencedSegmentNumber)


def _lattice(data: Any, frames: list[Frame], scanned: Grid, path: str) -> tuple[Grid, np.ndarray]:
    """The scan's grid in the frames' axis order, or else their own; and each one's first voxel."""
    first = frames[0]
    heights = np.array([one.position @ first.normal for one in frames])
    measures = functional_group(data, 0, "PixelMeasuresSequence")
    gaps = np.diff(np.unique(heights.round(3)))
    step = abs(float(measures.get("SpacingBetweenSlices") or 0)) or (
        gaps.min() if len(gaps) else float(measures.get("SliceThickness") or 1)
    )
    affine = np.eye(4)
    affine[:3] = np.column_stack(
        [first.steps, step * first.normal, frames[heights.argmin()].position]
    )
    own = checked_grid((*first.size, 1), LPS_TO_RAS @ affine, path)
    grid = scanned.reoriented(scanned.orientation_to(own))
    # Thicker slices may fall on every other one of the scan's, and would leave stripes.
    thickness = abs(float(measures.get("SliceThickness") or step))
    is_thicker = len(gaps) > 0 and min(gaps.min(), thickness) > 1.5 * grid.spacing_mm[2]
    if not is_thicker and (starts := _starts(frames, grid)) is not None:
        return grid, starts
    shape, _ = split_axes([*first.size, round(np.ptp(heights) / step) + 1], path)
    grid = Grid(shape, own.affine)
    if (starts := _starts(frames, grid)) is None or starts[:, :2].any():
        cause = "the frames of the SEG lie neither on the image's slices nor on a grid of their own"
        raise BadCase("other-grid", cause, "Export the SEG on the image's grid.", path)
    return grid, starts


def _starts(frames: list[Frame], grid: Grid) -> np.ndarray | None:
    """None unless every pixel of every frame is a voxel of the grid, or of its continuation."""
    to_voxels = np.linalg.inv(grid.affine) @ LPS_TO_RAS
    places = np.array([one.position for one in frames]) @ to_voxels[:3, :3].T + to_voxels[:3, 3]
    steps = to_voxels[:3, :3] @ np.array([one.steps for one in frames])
    drift = np.abs(steps - np.eye(3, 2)) @ frames[0].size
    gaps = np.abs(places - np.rint(places)) + drift
    # Both the scan's positions and these are rounded.
    return np.rint(places).astype(int) if (gaps <= 2 * POSITION_TOLERANCE).all() else None


def _within(piece: Piece, shape: Shape) -> Piece | None:
    corners = corners_of(piece.box)
    kept = corners.clip(0, shape)
    if (kept == corners).all():
        return piece
    if (kept[0] == kept[1]).any():
        return None
    return piece_of(piece.inside[box_between(*kept - corners[0])], kept[0])
