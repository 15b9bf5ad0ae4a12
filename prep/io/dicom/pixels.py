"""Decodes the stored numbers of DICOM frames, before any slope is applied."""

import math
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.encaps import encapsulate, generate_frames

from prep.core.findings import BadCase
from prep.core.scratch import scratch_folder
from prep.io import reader_process
from prep.io.dicom.file import DicomFile, dicom_errors
from prep.io.dicom.frames import frame_count
from prep.io.scan import damaged

# From a frame's number to its rows × columns.
FrameReader = Callable[[int], np.ndarray]

_RLE_HEADER = struct.Struct("<16I")
# JPEG's markers that start a frame, in each of its kinds, and that of JPEG-LS.
_FRAME_STARTS = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}
_JPEG_2000_START = b"\xff\x4f\xff\x51"
_LAYOUT_TAGS = (
    "Rows", "Columns", "SamplesPerPixel", "BitsAllocated", "BitsStored", "HighBit",
    "PixelRepresentation",
)  # fmt: skip
# What stands before the length of 16-bit pixels that are not compressed.
_PLAIN_STARTS: dict[str, bytes] = {
    uid.ImplicitVRLittleEndian: b"\xe0\x7f\x10\0",
    uid.ExplicitVRLittleEndian: b"\xe0\x7f\x10\0OW\0\0",
}
# The kinds of JPEG, for which GDCM has the decoders that pydicom lacks.
_JPEG_SYNTAXES = {syntax for syntax in uid.AllTransferSyntaxes if syntax.is_compressed} - {
    uid.RLELossless
}


def frame_readers(files: Sequence[DicomFile]) -> Iterator[FrameReader]:
    """Yields a reader for each of the files in turn."""
    decoded = _decode_jpeg([file for file in files if file.syntax in _JPEG_SYNTAXES])
    for file in files:
        if file.path in decoded:
            yield decoded.pop(file.path).__getitem__
        else:
            yield _plain_reader(file) or _pydicom_reader(file)


def has_size(frame: bytes, is_rle: bool, rows: int, columns: int) -> bool:
    """Checks a compressed frame's size. One that does not say is left to its decoder."""
    if is_rle:
        return rows * columns <= _rle_pixels(frame) < rows * columns + max(2, columns)
    return _jpeg_size(frame) in (None, (rows, columns))


def _shape(file: DicomFile) -> tuple[int, int, int]:
    return frame_count(file.header), int(file.header.Rows), int(file.header.Columns)


def _plain_reader(file: DicomFile) -> FrameReader | None:
    """Takes plain 16-bit pixels from where the header ended, in a third of pydicom's time."""
    start = _PLAIN_STARTS.get(file.syntax)
    header = file.header
    with dicom_errors(file.path):
        if start is None or header.get("BitsAllocated") != 16 or not header.get("BitsStored"):
            return None
        dtype = "<i2" if header.get("PixelRepresentation") else "<u2"
        unused_bits = max(0, 16 - header.BitsStored)
    shape = _shape(file)
    size = 2 * math.prod(shape)
    with file.open() as stream:
        stream.seek(len(file.header_bytes))
        is_as_said = stream.read(len(start) + 4) == start + size.to_bytes(8, "little")[:4]
        content = stream.read(size) if is_as_said else b""
    if len(content) < size:
        return None
    stored = np.frombuffer(content, dtype).reshape(shape)
    return (stored << unused_bits >> unused_bits if unused_bits else stored).__getitem__


def _pydicom_reader(file: DicomFile) -> FrameReader:
    with dicom_errors(file.path):
        data = _read_checked(file)
        if data.BitsAllocated == 1 and not data.file_meta.TransferSyntaxUID.is_compressed:
            return _bit_reader(data.PixelData, _shape(file), file.path)
        return data.pixel_array.reshape(_shape(file)).__getitem__


def _decode_jpeg(files: Sequence[DicomFile]) -> dict[str, list[np.ndarray]]:
    """Decodes all the files in one request to the child process, and returns their frames by path.

    GDCM gets a file for each frame, as it holds several copies of what it decodes.
    """
    if not files:
        return {}
    with scratch_folder() as folder:
        copies: dict[str, DicomFile] = {}
        for file in files:
            with dicom_errors(file.path):
                for frame in _single_frames(_read_checked(file), frame_count(file.header)):
                    path = os.path.join(folder, f"{len(copies)}.dcm")
                    frame.save_as(path, enforce_file_format=True)
                    copies[path] = file
        size = max(_pixel_bytes(file) // frame_count(file.header) for file in files)
        try:
            arrays = reader_process.read_voxels(list(copies), reader_process.GDCM, size)
        except BadCase as error:
            failed = copies[error.finding.file]
            raise _undecodable(uid.UID(failed.syntax).name, failed.path) from None
    decoded: dict[str, list[np.ndarray]] = {file.path: [] for file in files}
    for file, array in zip(copies.values(), arrays, strict=True):
        with dicom_errors(file.path):
            decoded[file.path].append(array.reshape(_shape(file)[1:]))
    return decoded


def _single_frames(data: Any, count: int) -> Iterator[Dataset]:
    """Yields a data set for each of `count` frames, with its pixels and their layout alone."""
    frames = generate_frames(data.PixelData, number_of_frames=count)
    for _, frame in zip(range(count), frames, strict=True):
        bare = Dataset()
        for name in filter(data.__contains__, _LAYOUT_TAGS):
            bare[name] = data[name]
        bare.add_new("PixelData", "OB", encapsulate([frame]))
        bare.PhotometricInterpretation = "MONOCHROME2"
        bare.SOPClassUID = uid.SecondaryCaptureImageStorage
        bare.SOPInstanceUID = "2.25.1"
        bare.file_meta = FileMetaDataset()
        bare.file_meta.TransferSyntaxUID = data.file_meta.TransferSyntaxUID
        yield bare


def _pixel_bytes(file: DicomFile) -> int:
    return math.prod(_shape(file)) * file.header.BitsAllocated // 8


def _read_checked(file: DicomFile) -> Any:
    """Parses the whole file, and checks that it has as many pixels as its header says.

    Decoders allocate by the header and drop what is left over, which shears the picture.
    """
    data = file.read_whole()
    if "TransferSyntaxUID" not in data.file_meta:
        is_implicit = data.original_encoding[0]
        data.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if is_implicit else uid.ExplicitVRLittleEndian
        )
    syntax = data.file_meta.TransferSyntaxUID
    if syntax not in uid.AllTransferSyntaxes:
        raise _undecodable("a maker's own method", file.path)
    content = data.get("PixelData")
    if "PixelData" not in data and syntax.is_compressed:
        raise damaged("the file ends before its pixels do", file.path)
    size = _pixel_bytes(file)
    if content is None or data.BitsAllocated == 1:
        return data
    count, rows, columns = _shape(file)
    if syntax.is_compressed:
        frames = list(generate_frames(content, number_of_frames=count))
        if len(frames) != count:
            cause = f"the file holds {len(frames):,} frames, and its header says {count:,}"
            raise damaged(cause, file.path)
        if not all(has_size(frame, syntax == uid.RLELossless, rows, columns) for frame in frames):
            cause = f"the compressed pixels are not the {rows} × {columns} that the header says"
            raise damaged(cause, file.path)
    # Writers pad to an even length, and some by a few bytes more.
    elif not size <= len(content) < size + max(2, size // (count * rows)):
        cause = f"the file has {len(content):,} bytes of pixels for a header's {size:,}"
        raise damaged(cause, file.path)
    return data


def _rle_pixels(frame: bytes) -> int:
    """Counts the bytes in the first RLE segment, which has one for each pixel."""
    segments, place, second_start, *_ = _RLE_HEADER.unpack_from(frame)
    end = min(second_start, len(frame)) if segments > 1 else len(frame)
    pixels = 0
    while place + 1 < end:
        code = frame[place]
        if code < 128:  # So many bytes follow as they are.
            pixels += code + 1
            place += code + 2
        elif code > 128:  # The next byte is repeated.
            pixels += 257 - code
            place += 2
        else:
            place += 1
    return pixels


def _jpeg_size(frame: bytes) -> tuple[int, int] | None:
    """Reads the rows and columns from a JPEG, JPEG-LS or JPEG 2000 stream."""
    if not frame.startswith(b"\xff\xd8"):
        start = frame.find(_JPEG_2000_START)
        if start < 0:
            return None
        right, bottom, left, top = struct.unpack_from(">4I", frame, start + 8)
        return bottom - top, right - left
    place = 2
    while place + 9 <= len(frame) and frame[place] == 0xFF:
        marker, length, _, rows, columns = struct.unpack_from(">BHBHH", frame, place + 1)
        if marker in _FRAME_STARTS:
            return (rows, columns) if rows else None
        place += 1 if marker == 0xFF else 2 + length
    return None


def _bit_reader(content: bytes, shape: tuple[int, int, int], path: str) -> FrameReader:
    """Unpacks a frame at a time, as a hundred whole segments would take gigabytes."""
    count, rows, columns = shape
    packed = np.frombuffer(content, np.uint8)
    frame_bits = rows * columns
    frame_bytes = math.ceil(frame_bits / 8)
    needed = math.ceil(count * frame_bits / 8)
    if len(packed) < needed:
        raise damaged(f"the file holds {len(packed):,} of its {needed:,} bytes of pixels", path)
    # By the standard a frame starts at the next bit. Some writers start it at the next byte.
    is_padded = len(packed) >= count * frame_bytes > needed + needed % 2
    stride = 8 * frame_bytes if is_padded else frame_bits

    def read(number: int) -> np.ndarray:
        first, skipped = divmod(number * stride, 8)
        unpacked = np.unpackbits(packed[first : first + frame_bytes + 1], bitorder="little")
        return unpacked[skipped : skipped + frame_bits].reshape(rows, columns)

    return read


def _undecodable(method: str, path: str) -> BadCase:
    cause = f"the pixels, compressed by {method}, cannot be decoded"
    return BadCase("undecodable", cause, "Export the series again, uncompressed.", path)
