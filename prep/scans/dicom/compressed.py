"""The size of a compressed frame by its own account, which needs no decoding."""

import struct

_RLE_HEADER = struct.Struct("<16I")
# JPEG's markers that start a frame, in each of its kinds, and that of JPEG-LS.
_FRAME_STARTS = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}
_JPEG_2000_START = b"\xff\x4f\xff\x51"


def fits(frame: bytes, is_rle: bool, rows: int, columns: int) -> bool:
    """True too if the frame does not say, which leaves the verdict to its decoder."""
    if is_rle:
        return rows * columns <= _rle_pixels(frame) < rows * columns + max(2, columns)
    return _jpeg_size(frame) in (None, (rows, columns))


def _rle_pixels(frame: bytes) -> int:
    """Each segment has one byte of every pixel, so the first, and most even, one tells."""
    count, place, end, *_ = _RLE_HEADER.unpack_from(frame)
    end, pixels = min(end, len(frame)) if count > 1 else len(frame), 0
    while place + 1 < end:
        if (code := frame[place]) < 128:
            pixels, place = pixels + code + 1, place + code + 2
        else:
            pixels, place = (pixels, place + 1) if code == 128 else (pixels + 257 - code, place + 2)
    return pixels


def _jpeg_size(frame: bytes) -> tuple[int, int] | None:
    if not frame.startswith(b"\xff\xd8"):
        if (start := frame.find(_JPEG_2000_START)) < 0:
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
