"""Reads and writes gzipped TFRecord files and `tf.train.Example`, without TensorFlow."""

import gzip
import hashlib
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, BinaryIO

import google_crc32c
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from isal import igzip, isal_zlib

_Field = descriptor_pb2.FieldDescriptorProto
_LISTS = {
    "bytes_list": _Field.TYPE_BYTES,
    "float_list": _Field.TYPE_FLOAT,
    "int64_list": _Field.TYPE_INT64,
}
COMPRESSION = "GZIP"
_GZIP_WBITS = 31
_STEP = 1 << 22
_LONGEST = 1 << 31  # Protobuf's limit.


def _example_class() -> Any:
    """Builds the protobuf class of `tf.train.Example` from its schema."""
    schema = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    feature = schema.message_type.add(name="Feature", oneof_decl=[{"name": "kind"}])
    for number, (name, kind) in enumerate(_LISTS.items(), 1):
        schema.message_type.add(name=name).field.add(
            name="value", number=1, type=kind, label="LABEL_REPEATED"
        )
        feature.field.add(name=name, number=number, type_name=f".{name}", oneof_index=0)
    # On the wire a map is a list of entries. As a list, its order, and so its bytes, are fixed.
    entry = schema.message_type.add(name="Entry")
    entry.field.add(name="key", number=1, type=_Field.TYPE_STRING)
    entry.field.add(name="value", number=2, type_name=".Feature")
    schema.message_type.add(name="Features").field.add(
        name="feature", number=1, type_name=".Entry", label="LABEL_REPEATED"
    )
    schema.message_type.add(name="Example").field.add(
        name="features", number=1, type_name=".Features"
    )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(schema)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


_Example = _example_class()


def encode_example(features: Mapping[str, bytes | np.ndarray]) -> bytes:
    """Serialises features: bytes as a list of one entry, and arrays as a flat list of numbers."""
    example = _Example()
    for name in sorted(features):
        value = features[name]
        feature = example.features.feature.add(key=name).value
        if isinstance(value, bytes):
            feature.bytes_list.value.append(value)
        else:
            numbers = feature.float_list if value.dtype.kind == "f" else feature.int64_list
            numbers.SetInParent()
            numbers.value.extend(value.ravel().tolist())
    return bytes(example.SerializeToString())


def decode_example(record: bytes) -> dict[str, Any]:
    """Undoes `encode_example`, except that arrays stay flat."""
    features = {}
    for entry in _Example.FromString(record).features.feature:
        kind = entry.value.WhichOneof("kind")
        values = getattr(entry.value, kind).value
        dtype = np.float64 if kind == "float_list" else np.int64
        features[entry.key] = values[0] if kind == "bytes_list" else np.array(values, dtype)
    return features


class DamagedShard(Exception):
    """A file of records cannot be read."""


def write_records(file: BinaryIO, records: Iterable[bytes]) -> tuple[str, int]:
    """Streams the records out, and returns the file's SHA-256 and size."""
    deflater = isal_zlib.compressobj(1, isal_zlib.DEFLATED, _GZIP_WBITS)
    digest = hashlib.sha256()
    size = 0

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
    """Frames one record for a file that is not compressed, such as TensorBoard's."""
    length = struct.pack("<Q", len(record))
    return length + _masked_crc(length) + record + _masked_crc(record)


def read_records(file: BinaryIO) -> Iterator[bytes]:
    """Yields each record once its CRCs are checked, or raises `DamagedShard`."""
    stream = igzip.IGzipFile(mode="rb", fileobj=file)
    try:
        while length := stream.read(8):
            yield _next_record(stream, length)
    except EOFError:
        raise DamagedShard("it is cut short") from None
    except (gzip.BadGzipFile, isal_zlib.IsalError) as error:
        raise DamagedShard(f"its gzip data is corrupt ({error})") from None


def _next_record(stream: igzip.IGzipFile, length: bytes) -> bytes:
    if stream.read(4) != _masked_crc(length):
        raise DamagedShard("a record's length fails its CRC")
    if len(length) < 8 or (size := struct.unpack("<Q", length)[0]) >= _LONGEST:
        raise DamagedShard("a record's length is impossible")
    record = stream.read(size)
    if stream.read(4) != _masked_crc(record):
        raise DamagedShard("a record fails its CRC")
    return record


def _masked_crc(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
