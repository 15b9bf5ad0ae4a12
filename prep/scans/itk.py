"""NRRD, MetaImage and single DICOM files, through SimpleITK."""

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
from prep.scans.scan import EXPORT_AGAIN, Scan, checked_grid, no_orientation, not_scalar, split_axes
from prep.scans.streams import check_deflated
from prep.storage import Storage

sitk: Any = SimpleITK
sitk.ProcessObject.SetGlobalWarningDisplay(False)

_CHARACTER_LOCALE = locale.setlocale(locale.LC_CTYPE)
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])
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


def read_header(path: str) -> Any:
    """A reader that has seen the header of a scan with grey levels."""
    reader = sitk.ImageFileReader()
    reader.SetImageIO(_READERS.get(files.suffix(path), "GDCMImageIO"))
    reader.SetFileName(path)
    with itk_errors(path):
        reader.ReadImageInformation()
    return reader


def check_scalar(reader: Any, path: str) -> None:
    if "complex" in sitk.GetPixelIDValueAsString(reader.GetPixelID()):
        raise not_scalar("complex", path)
    if reader.GetPixelID() == sitk.sitkVectorUInt8 and reader.GetNumberOfComponents() in (3, 4):
        raise not_scalar("RGB", path)


def tag(reader: Any, key: str) -> str:
    return str(reader.GetMetaData(key)).strip(" \0") if reader.HasMetaDataKey(key) else ""


def open_with_itk(path: str) -> Scan:
    reader = read_header(path)
    check_scalar(reader, path)
    components, axes = reader.GetNumberOfComponents(), reader.GetDimension()
    sizes = [*reader.GetSize(), components] if axes > 2 else reader.GetSize()
    shape, channels = split_axes(sizes, path)
    text = _header_text(path)
    units = re.search(r'^(?:space )?units:[^"\n]*"([^"]+)"', text, re.MULTILINE)
    affine = np.eye(4)
    affine[:3, :3] = (
        np.reshape(reader.GetDirection(), (axes, axes))[:3, :3] * reader.GetSpacing()[:3]
    )
    affine[:3, 3] = reader.GetOrigin()[:3]
    affine[:3] *= _MM_PER_UNIT.get(units[1], 1.0) if units else 1.0
    grid = checked_grid(shape, LPS_TO_RAS @ affine, path)
    oriented = not text or re.search(
        r"^(space:|TransformMatrix|Orientation|Rotation)", text, re.MULTILINE
    )
    warnings = () if oriented else (no_orientation(path, "the header sets no orientation"),)

    def read() -> np.ndarray:
        if re.search(r"^CompressedData *= *True", text, re.MULTILINE | re.IGNORECASE):
            _check_compressed_metaimage(path, 8 * math.prod(shape) * channels)
        with itk_errors(path):
            voxels = sitk.GetArrayFromImage(reader.Execute())
        if components > 1:
            voxels = np.moveaxis(voxels, -1, 0)
        return np.asarray(voxels.reshape(channels, *shape[::-1]).T)

    return Scan(path, grid, channels, read, warnings)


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
    if files.suffix(path) not in _READERS:
        return ""
    with open(path, "rb") as file:
        return re.split(rb"\r?\n\r?\n|ElementDataFile", file.read(1 << 16))[0].decode(
            errors="replace"
        )
