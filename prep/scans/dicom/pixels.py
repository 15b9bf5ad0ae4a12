"""The stored numbers of a DICOM file's frames, before any slope."""

import os
import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid

from prep.findings import BadCase
from prep.scans.dicom.file import damaged, dicom_errors
from prep.scans.dicom.frames import frame_count

_LAYOUT = (
    "Rows", "Columns", "NumberOfFrames", "SamplesPerPixel", "BitsAllocated", "BitsStored",
    "HighBit", "PixelRepresentation",
)  # fmt: skip


def frame_reader(data: Any, path: str) -> Callable[[int], np.ndarray]:
    """From a frame's number to its rows × columns."""
    with dicom_errors(path):
        shape = frame_count(data), int(data.Rows), int(data.Columns)
        if "TransferSyntaxUID" not in data.file_meta:
            is_implicit = data.original_encoding[0]
            data.file_meta.TransferSyntaxUID = (
                uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
            )
        syntax = data.file_meta.TransferSyntaxUID
        if syntax not in uid.AllTransferSyntaxes:
            raise _undecodable("a maker's own method", path)
        if syntax.is_compressed and syntax != uid.RLELossless:
            return _decompressed(data, path).reshape(shape).__getitem__
        if data.BitsAllocated == 1 and not syntax.is_compressed:
            return _bit_reader(data.PixelData, shape, path)
        return data.pixel_array.reshape(shape).__getitem__


def _bit_reader(
    content: bytes, shape: tuple[int, int, int], path: str
) -> Callable[[int], np.ndarray]:
    """A frame at a time: unpacked, a hundred segments would take gigabytes."""
    count, bits, packed = shape[0], shape[1] * shape[2], np.frombuffer(content, np.uint8)
    needed, whole_bytes = -(-count * bits // 8), -(-bits // 8)
    if len(packed) < needed:
        raise damaged(f"the file holds {len(packed):,} of its {needed:,} bytes of pixels", path)
    # By the standard a frame starts at the next bit. Some writers start it at the next byte.
    is_padded = len(packed) >= count * whole_bytes > needed + needed % 2
    stride = 8 * whole_bytes if is_padded else bits

    def read(number: int) -> np.ndarray:
        first, skipped = divmod(number * stride, 8)
        unpacked = np.unpackbits(packed[first : first + whole_bytes + 1], bitorder="little")
        return unpacked[skipped : skipped + bits].reshape(shape[1:])

    return read


def _decompressed(data: Any, path: str) -> np.ndarray:
    """SimpleITK has the JPEG decoders that pydicom lacks. It gets the pixels alone, as it would
    apply the first frame's slope to all.
    """
    from prep.scans.itk import itk_errors, sitk

    syntax, bare = data.file_meta.TransferSyntaxUID, Dataset()
    if "PixelData" not in data:
        raise damaged("the file ends before its pixels do", path)
    for name in (*filter(data.__contains__, _LAYOUT), "PixelData"):
        bare[name] = data[name]
    bare.PhotometricInterpretation = "MONOCHROME2"
    bare.SOPClassUID = uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage
    bare.SOPInstanceUID, bare.file_meta = "2.25.1", FileMetaDataset()
    bare.file_meta.TransferSyntaxUID = syntax
    with tempfile.TemporaryDirectory(prefix="voxshard-") as folder:
        bare.save_as(copy := os.path.join(folder, "pixels.dcm"), enforce_file_format=True)
        try:
            with itk_errors(path):
                return sitk.GetArrayFromImage(sitk.ReadImage(copy, imageIO="GDCMImageIO"))
        except BadCase:
            raise _undecodable(syntax.name, path) from None


def _undecodable(method: str, path: str) -> BadCase:
    cause = f"the pixels, compressed by {method}, cannot be decoded"
    return BadCase("undecodable", cause, "Export the series again, uncompressed.", path)
