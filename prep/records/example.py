"""`tf.train.Example`, without TensorFlow: its schema, declared to protobuf in a private pool."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

_Field = descriptor_pb2.FieldDescriptorProto
_LISTS = {
    "bytes_list": _Field.TYPE_BYTES,
    "float_list": _Field.TYPE_FLOAT,
    "int64_list": _Field.TYPE_INT64,
}


def _example_class() -> Any:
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
    """Bytes become a one-entry bytes list, and arrays a flat float or int64 list."""
    example = _Example()
    for name in sorted(features):
        value, feature = features[name], example.features.feature.add(key=name).value
        if isinstance(value, bytes):
            feature.bytes_list.value.append(value)
        else:
            numbers = feature.float_list if value.dtype.kind == "f" else feature.int64_list
            numbers.SetInParent()
            numbers.value.extend(value.ravel().tolist())
    return bytes(example.SerializeToString())


def decode_example(record: bytes) -> dict[str, Any]:
    """The inverse of `encode_example`."""
    features = {}
    for entry in _Example.FromString(record).features.feature:
        kind = entry.value.WhichOneof("kind")
        values = getattr(entry.value, kind).value
        dtype = np.float64 if kind == "float_list" else np.int64
        features[entry.key] = values[0] if kind == "bytes_list" else np.array(values, dtype)
    return features
