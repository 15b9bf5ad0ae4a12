"""Slices, or the frames of an enhanced file, become one volume.

The grid comes from their positions, so gantry tilt is kept.
"""

import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from prep.findings import BadCase, Finding, first_few
from prep.scans.dicom import file as dicom
from prep.scans.dicom.frames import Frame, frames_of, no_geometry
from prep.scans.dicom.pixels import later_reader
from prep.scans.grid import LPS_TO_RAS
from prep.scans.scan import Scan, checked_grid, not_scalar, passed_over, split_axes

# As a share of the slice step. Scanners round positions to as little as a tenth of a millimetre.
POSITION_TOLERANCE = 0.1
_ONE_SERIES = "Keep one complete series in the folder."
_ANNOTATIONS = {"rtstruct": "an RTSTRUCT", "seg": "a DICOM SEG"}
# A series of fewer slices leaves it open which of them are the odd ones.
_SLICES_PER_STRAY = 4


class _File(NamedTuple):
    series: str
    frame_of_reference: str
    frames: list[Frame]
    pixels: Callable[[], Callable[[int], np.ndarray]]


def open_series(name: str, paths: Sequence[str]) -> Scan:
    """The one scan among DICOM files. What else lies there is named in warnings."""
    images, skipped = _read_headers(name, paths)
    images = _without_strays(_without_copies(images, skipped), skipped)
    series = Counter(one.series for one in images for _ in one.frames)
    if len(series) > 1:
        cause = f"the folder holds {len(series)} series, of {first_few(series.values())} slices"
        raise BadCase("dicom-series", cause, f"{_ONE_SERIES} Or choose one with --series.", name)
    frames = _ordered([frame for one in images for frame in one.frames], name)
    shape, _ = split_axes([*frames[0].size, len(frames)], name)
    affine = np.eye(4)
    affine[:3, :2], affine[:3, 3] = frames[0].steps, frames[0].position
    affine[:3, 2] = frames[0].normal
    if len(frames) > 1:
        affine[:3, 2] = (frames[-1].position - frames[0].position) / (len(frames) - 1)

    def read() -> np.ndarray:
        voxels, by_file = np.empty((*shape, 1), np.float32, order="F"), defaultdict(list)
        for z, frame in enumerate(frames):
            by_file[frame.path].append((z, frame))
        for one in images:
            stored = one.pixels()
            for z, frame in by_file[one.frames[0].path]:
                # In float64 and rounded once, as a plain file of the same values was.
                values = stored(frame.number) * np.float64(frame.slope) + frame.intercept
                voxels[:, :, z, 0] = values.T
        return voxels

    return Scan(
        name,
        checked_grid(shape, LPS_TO_RAS @ affine, name),
        1,
        read,
        tuple(skipped),
        series=images[0].series,
        frame_of_reference=images[0].frame_of_reference,
        frames=frames,
    )


def _read_headers(name: str, paths: Sequence[str]) -> tuple[list[_File], list[Finding]]:
    images, others = [], {}
    for path in paths:
        if dicom.is_index(path):
            others[path] = dicom.AN_INDEX
            continue
        data = dicom.read_dicom(path, pixels=False)
        with dicom.dicom_errors(path):
            kind, what = dicom.kind_of(data)
            if kind == "damaged":
                raise dicom.damaged("the DICOM file is cut short", path)
            # A dose that is named alone is meant as a channel.
            if kind == "image" or (what == dicom.A_DOSE and len(paths) == 1):
                tags = "SeriesInstanceUID", "FrameOfReferenceUID"
                series, frame = (str(data.get(tag) or "") for tag in tags)
                images.append(_File(series, frame, frames_of(data, path), later_reader(data, path)))
            else:
                others[path] = what or _ANNOTATIONS[kind]
    if images:
        return images, [passed_over(what, path) for path, what in others.items()]
    for path, what in others.items():
        if what == dicom.WITHOUT_POSITION:
            raise no_geometry(dicom.read_dicom(path, pixels=False), path)
        if what == dicom.IN_COLOUR:
            data = dicom.read_dicom(path, pixels=False)
            raise (
                no_geometry(data, path) if data.get("Modality") == "US" else not_scalar("RGB", path)
            )
    found = first_few(dict.fromkeys(others.values()))
    cause = f"there is no scan here, only {found}" if found else "the folder holds no DICOM files"
    raise BadCase("missing-file", cause, "Name the folder that holds the slices.", name)


def _without_copies(images: list[_File], skipped: list[Finding]) -> list[_File]:
    def pixels(one: _File) -> object:
        return dicom.read_dicom(one.frames[0].path).get("PixelData")

    kept, first_of = [], dict[tuple[str, bytes], _File]()
    # A copy's name is the longer one, as in "004 (1).dcm".
    for one in sorted(images, key=lambda one: len(one.frames[0].path)):
        first = first_of.setdefault((one.series, one.frames[0].position.tobytes()), one)
        if first is not one and pixels(first) == pixels(one):
            original = os.path.basename(first.frames[0].path)
            skipped.append(passed_over(f"a copy of {original}", one.frames[0].path))
        else:
            kept.append(one)
    return kept


def _without_strays(images: list[_File], skipped: list[Finding]) -> list[_File]:
    """A few slices in other planes are localisers, even where no tag says so."""
    normals = np.array([one.frames[0].normal for one in images])
    # The main axis of all normals, whatever their signs.
    usual = np.linalg.eigh(np.nan_to_num(normals.T @ normals))[1][:, -1]
    across = (np.abs(normals @ usual) < 0.9).tolist()
    strays = [frame for one in itertools.compress(images, across) for frame in one.frames]
    if _SLICES_PER_STRAY * len(strays) > len(images):
        return images
    what = "a slice in another plane, such as a localiser"
    skipped += [passed_over(what, path) for path in {frame.path: 0 for frame in strays}]
    return [one for one, is_stray in zip(images, across, strict=True) if not is_stray]


def _ordered(frames: list[Frame], name: str) -> list[Frame]:
    """The frames by position, if they make one evenly spaced volume."""

    def refuse(cause: str, remedy: str = _ONE_SERIES) -> BadCase:
        return BadCase("dicom-series", cause, remedy, name)

    first, is_one_file = frames[0], len({one.path for one in frames}) == 1
    if any(
        one.size != first.size or np.abs(one.steps - first.steps).max() > 1e-3 for one in frames
    ):
        raise refuse("the slices differ in size, pixel spacing or orientation")
    if len(frames) == 1:
        return frames
    normal = first.normal
    frames = sorted(frames, key=lambda one: float(one.position @ normal))
    positions = np.array([one.position for one in frames])
    gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)

    def between(index: np.intp) -> str:
        return " and ".join(
            f"frame {one.number + 1}" if is_one_file else os.path.basename(one.path)
            for one in frames[index : index + 2]
        )

    if repeats := int((gaps < 1e-3).sum()):
        raise refuse(
            f"{between(gaps.argmin())} lie at the same position: {len(frames):,} slices have "
            f"{len(frames) - repeats:,} positions, as with echoes or time points",
            "Export one echo or time point"
            + ("." if is_one_file else ", or choose it as in --series EchoNumbers=1."),
        )
    usual = np.sort(gaps)[(len(gaps) - 1) // 2]
    even = np.linspace(positions[0], positions[-1], len(frames))
    if np.linalg.norm(positions - even, axis=1).max() <= POSITION_TOLERANCE * usual:
        return frames
    in_steps = gaps / usual
    if in_steps.max() > 1.5 and np.abs(in_steps - in_steps.round()).max() <= POSITION_TOLERANCE:
        raise refuse(
            f"a slice is missing between {between(gaps.argmax())}: "
            f"they lie {gaps.max():.3g} mm apart, and the usual step is {usual:.3g} mm",
            "Export the whole series again.",
        )
    raise refuse(
        f"the slice steps are uneven, from {gaps.min():.3g} to {gaps.max():.3g} mm",
        "Resample the series to even steps, and export it as one volume.",
    )
