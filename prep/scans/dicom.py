"""A folder of DICOM slices. The grid comes from the slices' positions, so gantry tilt is kept."""

import os
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from prep.findings import BadCase, first_few
from prep.scans import files
from prep.scans.itk import (
    LPS_TO_RAS,
    check_scalar,
    itk_errors,
    open_with_itk,
    read_header,
    sitk,
    tag,
)
from prep.scans.scan import Scan, checked_grid, split_axes
from prep.storage import Storage

_SERIES, _POSITION, _ORIENTATION = "0020|000e", "0020|0032", "0020|0037"
# As a share of the slice step. Scanners round positions to as little as a tenth of a millimetre.
_POSITION_TOLERANCE = 0.1
_ONE_SERIES = "Keep one complete series in the folder."


@dataclass(frozen=True)
class _Slice:
    path: str
    series: str
    size: tuple[int, ...]
    position: np.ndarray
    # Two columns: the steps in LPS mm from one pixel to the next, along a row and down a column.
    steps: np.ndarray


def open_series(folder: str) -> Scan:
    local = Storage()
    paths = [path for path in files.members(local, folder) if files.is_dicom_file(local, path)]
    if not paths:
        cause = "the folder holds no DICOM files"
        raise BadCase("missing-file", cause, "Name the folder that holds the slices.", folder)
    if len(paths) == 1:
        return open_with_itk(paths[0])
    slices = _ordered([_read_slice_header(path) for path in paths], folder)
    shape, _ = split_axes([*slices[0].size[:2], len(slices)], folder)
    affine = np.eye(4)
    affine[:3, :2] = slices[0].steps
    affine[:3, 2] = (slices[-1].position - slices[0].position) / (len(slices) - 1)
    affine[:3, 3] = slices[0].position

    def read() -> np.ndarray:
        voxels = np.empty((*shape, 1), np.float32, order="F")
        for index, one in enumerate(slices):
            # One at a time: each slice may have a slope, and so a pixel type, of its own.
            with itk_errors(one.path):
                image = sitk.ReadImage(one.path, imageIO="GDCMImageIO")
            voxels[:, :, index, 0] = sitk.GetArrayViewFromImage(image)[0].T
        return voxels

    return Scan(folder, checked_grid(shape, LPS_TO_RAS @ affine, folder), 1, read)


def _read_slice_header(path: str) -> _Slice:
    reader = read_header(path)
    check_scalar(reader, path)
    if reader.GetSize()[2] > 1:
        cause = "a multi-frame DICOM file lies among other DICOM files"
        raise BadCase("dicom-series", cause, _ONE_SERIES, path)
    position, cosines = (
        _numbers(reader, _POSITION, 3, path),
        _numbers(reader, _ORIENTATION, 6, path),
    )
    steps = cosines.reshape(2, 3).T * reader.GetSpacing()[:2]
    return _Slice(path, tag(reader, _SERIES), reader.GetSize(), position, steps)


def _numbers(reader: Any, key: str, count: int, path: str) -> np.ndarray:
    try:
        return np.array(tag(reader, key).split("\\"), np.float64).reshape(count)
    except ValueError:
        cause = "a DICOM file has no position or orientation"
        raise BadCase("dicom-series", cause, _ONE_SERIES, path) from None


def _ordered(slices: list[_Slice], folder: str) -> list[_Slice]:
    """The slices by position, if they make one evenly spaced volume."""

    def refuse(cause: str, remedy: str = _ONE_SERIES) -> BadCase:
        return BadCase("dicom-series", cause, remedy, folder)

    series = Counter(one.series for one in slices)
    if len(series) > 1:
        raise refuse(
            f"the folder holds {len(series)} series, of {first_few(series.values())} slices"
        )
    first = slices[0]
    if any(
        one.size != first.size or np.abs(one.steps - first.steps).max() > 1e-3 for one in slices
    ):
        raise refuse("the slices differ in size, pixel spacing or orientation")
    normal = np.cross(*first.steps.T)
    slices = sorted(slices, key=lambda one: float(one.position @ normal))
    positions = np.array([one.position for one in slices])
    gaps = np.linalg.norm(np.diff(positions, axis=0), axis=1)

    def between(index: np.intp) -> str:
        return " and ".join(os.path.basename(one.path) for one in slices[index : index + 2])

    if gaps.min() < 1e-3:
        raise refuse(f"{between(gaps.argmin())} lie at the same position")
    usual = np.sort(gaps)[(len(gaps) - 1) // 2]
    even = np.linspace(positions[0], positions[-1], len(slices))
    if np.linalg.norm(positions - even, axis=1).max() <= _POSITION_TOLERANCE * usual:
        return slices
    in_steps = gaps / usual
    if in_steps.max() > 1.5 and np.abs(in_steps - in_steps.round()).max() <= _POSITION_TOLERANCE:
        raise refuse(
            f"a slice is missing between {between(gaps.argmax())}: "
            f"they lie {gaps.max():.3g} mm apart, and the usual step is {usual:.3g} mm"
        )
    raise refuse(
        f"the slice steps are uneven, from {gaps.min():.3g} to {gaps.max():.3g} mm",
        "Resample the series to even steps, and export it as one volume.",
    )
