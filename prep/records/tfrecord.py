"""The gzipped TFRecord container, without TensorFlow."""

import gzip
import hashlib
import struct
from collections.abc import Iterable, Iterator
from typing import BinaryIO

import google_crc32c
from isal import igzip, isal_zlib

COMPRESSION = "GZIP"
_GZIP_WBITS = 31
_STEP = 1 << 22
_LONGEST = 1 << 31  # Protobuf's limit.


class DamagedShard(Exception):
    pass


def write_records(file: BinaryIO, records: Iterable[bytes]) -> tuple[str, int]:
    """Streams the records out, and returns the file's SHA-256 and size."""
    deflater = isal_zlib.compressobj(1, isal_zlib.DEFLATED, _GZIP_WBITS)
    digest, size = hashlib.sha256(), 0

    def emit(chunk: bytes) -> None:
        nonlocal size
        digest.update(chunk)
        size += file.write(chunk)

    for record in records:
        length = struct.pack("<Q", len(record))
        emit(deflater.compress(length + _masked_crc(length)))
        for start in range(0, len(record), _STEP):
            emit(deflater.compress(memoryview(record)[start : start + _STEP]))
        emit(deflater.compress(_masked_crc(record)))
        del record  # Freed before the next case is loaded.
    emit(deflater.flush())
    return digest.hexdigest(), size


def framed(record: bytes) -> bytes:
    """One record of a file that is not compressed, such as TensorBoard's."""
    length = struct.pack("<Q", len(record))
    return length + _masked_crc(length) + record + _masked_crc(record)


def read_records(file: BinaryIO) -> Iterator[bytes]:
    stream = igzip.IGzipFile(mode="rb", fileobj=file)
    try:
        while length := stream.read(8):
            if stream.read(4) != _masked_crc(length):
                raise DamagedShard("a record's length fails its CRC")
            if len(length) < 8 or (size := struct.unpack("<Q", length)[0]) >= _LONGEST:
                raise DamagedShard("a record's length is impossible")
            record = stream.read(size)
            if stream.read(4) != _masked_crc(record):
                raise DamagedShard("a record fails its CRC")
            yield record
    except EOFError:
        raise DamagedShard("it is cut short") from None
    except (gzip.BadGzipFile, isal_zlib.IsalError) as error:
        raise DamagedShard(f"its gzip data is corrupt ({error})") from None


def _masked_crc(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
