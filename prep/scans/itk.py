"""NRRD and MetaImage, through SimpleITK."""

import locale
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import SimpleITK

from prep.findings import BadCase
from prep.scans import files
from prep.scans.grid import LPS_TO_RAS
from prep.scans.scan import EXPORT_AGAIN, Scan, checked_grid, no_orientation, not_scalar, split_axes
from prep.scans.streams import check_deflated
from prep.storage import Storage

sitk: Any = SimpleITK
sitk.ProcessObject.SetGlobalWarningDisplay(False)

_CHARACTER_LOCALE = locale.setlocale(locale.LC_CTYPE)
_READERS = {
    ".nrrd": "NrrdImageIO",
    ".nhdr": "NrrdImageIO",
    ".mha": "MetaImageIO",
    ".mhd": "MetaImageIO",
}
_MM_PER_UNIT = {
    "m": 1000.0,
    "cm": 10.0,
    "um": 0.001,
    "µm": 0.001,
    "micron": 0.001,
    "microns": 0.001,
}
# The signs that take each of NRRD's anatomical spaces to RAS.
_SPACES = {"ras": (1, 1, 1), "las": (-1, 1, 1), "lps": (-1, -1, 1)}


@contextmanager
def itk_errors(path: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        # The last line is the cause; those before it locate ITK's own source.
        reason = re.sub(r"\(0x[0-9a-f]+\)", "", str(error).strip().splitlines()[-1])
        raise BadCase(
            "damaged-file", f"the file cannot be read: {reason}", EXPORT_AGAIN, path
        ) from None
    finally:
        # GDCM leaves the process in the C locale, in which `open` takes text to be ASCII.
        if locale.setlocale(locale.LC_CTYPE) != _CHARACTER_LOCALE:
            locale.setlocale(locale.LC_CTYPE, _CHARACTER_LOCALE)


def open_with_itk(path: str) -> Scan:
    reader = sitk.ImageFileReader()
    reader.SetImageIO(_READERS[files.suffix(path)])
    reader.SetFileName(path)
    with itk_errors(path):
        reader.ReadImageInformation()
    text = _header_text(path)
    components, axes = reader.GetNumberOfComponents(), reader.GetDimension()
    if "complex" in sitk.GetPixelIDValueAsString(reader.GetPixelID()):
        raise not_scalar("complex", path)
    is_list = re.search(r"^(kinds:.*\blist\b|Segment0_)", text, re.MULTILINE)
    if reader.GetPixelID() == sitk.sitkVectorUInt8 and components in (3, 4) and not is_list:
        raise not_scalar("RGB", path)
    sizes = [*reader.GetSize(), components] if axes > 2 else reader.GetSize()
    shape, channels = split_axes(sizes, path)
    affine, is_oriented = _affine(reader, text, path)
    units = re.search(r'^(?:(?:space )?units:[^"\n]*"|DistanceUnits *= *)([^"\s]+)', text, re.M)
    affine[:3] *= _MM_PER_UNIT.get(units[1].lower(), 1.0) if units else 1.0
    grid = checked_grid(shape, affine, path)
    why = "the header sets no anatomical orientation"
    warnings = () if is_oriented else (no_orientation(path, why),)

    def read() -> np.ndarray:
        if re.search(r"^CompressedData *= *True", text, re.MULTILINE | re.IGNORECASE):
            _check_compressed_metaimage(path, 8 * math.prod(shape) * channels)
        with itk_errors(path):
            voxels = sitk.GetArrayFromImage(reader.Execute())
        if components > 1:
            voxels = np.moveaxis(voxels, -1, 0)
        return np.asarray(voxels.reshape(channels, *shape[::-1]).T)

    return Scan(path, grid, channels, read, warnings)


def _affine(reader: Any, text: str, path: str) -> tuple[np.ndarray, bool]:
    """To RAS, and whether the header says how its axes lie in the body."""
    affine, axes = np.eye(4), reader.GetDimension()
    named = re.search(r"^space: *(\S+)", text, re.MULTILINE)
    words = named[1].lower().split("-") if named else [""]
    space = "".join(word[0] for word in words) if len(words) > 1 else words[0]
    if space[3:] == "t" and space[:3] in _SPACES:
        # ITK would take each of these for LPS.
        origin = _vectors(text, "space origin") or [[0.0] * 4]
        directions = _vectors(text, "space directions")[:3]
        if len(directions) < 3 or any(one[3] for one in directions):
            cause = "time is mixed into the first three axes"
            raise BadCase("bad-geometry", cause, "Export it with time as the last axis.", path)
        affine[:3] = np.array([*directions, origin[0]]).T[:3]
        return np.diag([*_SPACES[space[:3]], 1]) @ affine, True
    affine[:3, :3] = (
        np.reshape(reader.GetDirection(), (axes, axes))[:3, :3] * reader.GetSpacing()[:3]
    )
    affine[:3, 3] = reader.GetOrigin()[:3]
    has_matrix = re.search(r"^(TransformMatrix|Orientation|Rotation) *=", text, re.MULTILINE)
    return LPS_TO_RAS @ affine, space in _SPACES or bool(has_matrix)


def _vectors(text: str, field: str) -> list[list[float]]:
    line = re.search(rf"^{field}:(.*)", text, re.MULTILINE)
    found = re.findall(r"\(([^)]*)\)", line[1]) if line else []
    return [list(map(float, one.split(","))) for one in found]


def _check_compressed_metaimage(path: str, most_bytes: int) -> None:
    """ITK ignores zlib's errors there, and would hand over garbage."""
    local = Storage()
    attached = re.search(
        rb"^ElementDataFile *= *LOCAL\r?\n", local.read(path, 1 << 20), re.MULTILINE | re.IGNORECASE
    )
    if attached:
        check_deflated(path, attached.end(), most_bytes)
    else:
        for data_file in files.members(local, path)[1:]:
            check_deflated(data_file, 0, most_bytes)


def _header_text(path: str) -> str:
    """The text header of NRRD or MetaImage, for the fields that ITK does not pass on."""
    with open(path, "rb") as file:
        return re.split(rb"\r?\n\r?\n|ElementDataFile", file.read(1 << 16))[0].decode(
            errors="replace"
        )
