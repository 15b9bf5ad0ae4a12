"""Reads a known number of bytes from a file that may be gzipped, cut short or corrupt."""

import gzip
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from io import BufferedIOBase
from typing import BinaryIO

import numpy as np
from isal import igzip, isal_zlib

from prep.findings import BadCase
from prep.scans.scan import EXPORT_AGAIN

_STEP = 1 << 22


@contextmanager
def inflated(path: str) -> Iterator[BufferedIOBase]:
    """The file's content. Its first bytes say whether it is gzipped, as names often lie."""
    with open(path, "rb") as file:
        gzipped = file.peek(2)[:2] == b"\x1f\x8b"
        try:
            yield igzip.IGzipFile(fileobj=file) if gzipped else file
        except EOFError:
            cause = "the file is truncated: its gzip stream ends early"
            raise BadCase("damaged-file", cause, EXPORT_AGAIN, path) from None
        except (gzip.BadGzipFile, isal_zlib.IsalError) as error:
            cause = f"the gzip data is corrupt: {error}"
            raise BadCase("damaged-file", cause, EXPORT_AGAIN, path) from None


def read_bytes(path: str, offset: int, size: int) -> np.ndarray:
    """`size` bytes from `offset`. No more is inflated than that and a small tail."""
    content = np.empty(size, np.uint8)
    with inflated(path) as file:
        file.seek(offset)
        done = 0
        while done < size and (count := file.readinto(content[done : done + _STEP].data)):
            done += count
        if done < size:
            cause = f"the file is truncated: it holds {done:,} of the header's {size:,} voxel bytes"
            raise BadCase("damaged-file", cause, EXPORT_AGAIN, path)
        # gzip checks its CRC only on reaching the end. MGZ files keep their history there.
        if len(file.read(_STEP)) == _STEP:
            cause = f"the file holds far more than the header's {size:,} voxel bytes"
            raise BadCase("damaged-file", cause, EXPORT_AGAIN, path)
    return content


def inflated_size(file: BinaryIO, path: str, most: int, wbits: int = zlib.MAX_WBITS | 32) -> int:
    """Of the zlib or gzip data that follows, in flat memory. Counting stops soon after `most`."""
    inflater, size, rest = isal_zlib.decompressobj(wbits), 0, b""
    try:
        while size <= most and (part := rest or file.read(1 << 14)):
            if inflater.eof:
                if not part.startswith(b"\x1f\x8b"):  # Else a further member of a gzip file.
                    break
                inflater = isal_zlib.decompressobj(wbits)
            size += len(inflater.decompress(part))
            rest = inflater.unused_data if inflater.eof else b""
    except isal_zlib.error as error:
        cause = f"the compressed data is corrupt: {error}"
        raise BadCase("damaged-file", cause, EXPORT_AGAIN, path) from None
    if size <= most and not inflater.eof:
        cause = "the compressed data does not end where the header says: it may be truncated"
        raise BadCase("damaged-file", cause, EXPORT_AGAIN, path)
    return size
