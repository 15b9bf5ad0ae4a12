"""Parses records and stacks batches with `tf.data`, for training on TensorFlow."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any

import numpy as np
import tensorflow as tf

from prep.dataset.tfrecord import COMPRESSION
from train.augment.batch import Batch
from train.data.sampler import StoredCase

_READ_BUFFER_BYTES = 1 << 20
_FEATURES = {
    "shape": tf.io.FixedLenFeature([4], tf.int64),
    "crop": tf.io.FixedLenFeature([3, 2], tf.int64),
    "unlabelled_classes": tf.io.FixedLenSequenceFeature([], tf.int64, allow_missing=True),
    **{
        name: tf.io.FixedLenFeature([], tf.string)
        for name in ("case_id", "image", "label", "locations")
    },
}
_parsing = threading.Lock()
_Handed = Callable[[Iterable[list[np.ndarray]]], Any]


def records_in(path: Any) -> tf.data.Dataset:
    """Opens a shard as a data set of serialised records."""
    return tf.data.TFRecordDataset(path, COMPRESSION, _READ_BUFFER_BYTES)


def parse_case(record: bytes) -> tuple[str, StoredCase]:
    """Has `tf.data` parse one serialised record. Raises `ValueError` if it is not one of ours."""
    with _parsing:
        try:
            case_id, case = _parser()([[np.array(record, object)]])
        except tf.errors.InvalidArgumentError as error:
            raise ValueError(error.message) from None
    return case_id.numpy().decode(), tf.nest.map_structure(np.asarray, case)


@tf.function(input_signature=[tf.TensorSpec([], tf.string)], autograph=False)
def parse_record(record: Any) -> tuple[Any, StoredCase]:
    """Decodes a serialised record into its case's id and voxels."""
    features = tf.io.parse_single_example(record, _FEATURES)
    return features["case_id"], StoredCase(
        tf.reshape(tf.io.decode_raw(features["image"], tf.float16), features["shape"]),
        tf.reshape(tf.io.decode_raw(features["label"], tf.uint8), features["shape"][:3]),
        tf.reshape(tf.io.decode_raw(features["locations"], tf.uint16), [-1, 4]),
        features["crop"][:, 1] - features["crop"][:, 0],
        features["unlabelled_classes"],
    )


def batcher(first: Batch, size: int) -> Callable[[Sequence[Batch]], Batch]:
    """Makes a function, for one thread, that stacks `size` samples shaped like `first`."""
    # The function must not hold `first` itself, which is a view of a whole volume.
    types = [field.dtype for field in first]
    # As whole numbers, because `batch` copies float16 one number at a time.
    specs = [tf.TensorSpec(field.shape, _bits(field).dtype) for field in first]

    def batches(samples: tf.data.Dataset) -> tf.data.Dataset:
        stacked = samples.batch(size, drop_remainder=True)
        return stacked.map(lambda *fields: Batch(*map(tf.bitcast, fields, types)))

    stack = _handed(specs, batches)
    return lambda group: stack([_aligned_copy(_bits(field)) for field in one] for one in group)


@cache
def _parser() -> _Handed:
    return _handed([tf.TensorSpec([], tf.string)], lambda records: records.map(parse_record))


def _handed(
    specs: Sequence[tf.TensorSpec], steps: Callable[[tf.data.Dataset], tf.data.Dataset]
) -> _Handed:
    """Makes a function that hands elements to a data set's `steps`, and gives their one result.

    The data set never asks for an element. So a shard or a user's iterable is read in the caller's
    thread, and its exceptions arrive as they were raised.
    """
    waiting: deque[list[np.ndarray]] = deque()

    def take(_: Any) -> Any:
        fields = tf.numpy_function(waiting.popleft, [], [spec.dtype for spec in specs])
        return tuple(map(tf.ensure_shape, tf.nest.flatten(fields), [spec.shape for spec in specs]))

    with tf.device("CPU:0"):
        results = iter(steps(tf.data.Dataset.range(1).repeat().map(take)).with_options(_options()))

    def result_of(elements: Iterable[list[np.ndarray]]) -> Any:
        waiting.clear()
        waiting.extend(elements)
        return next(results)

    return result_of


def _bits(array: np.ndarray) -> np.ndarray:
    return array.view(f"i{array.itemsize}")


def _aligned_copy(array: np.ndarray) -> np.ndarray:
    """Copies an array to a multiple of 64 bytes, or TensorFlow would copy it once more."""
    room = np.empty(array.nbytes + 64, np.uint8)
    start = -room.ctypes.data % 64
    copy = room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def _options() -> tf.data.Options:
    options = tf.data.Options()
    # The tuner would add and enlarge buffers of whole volumes, up to half of the machine's memory.
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_optimization.inject_prefetch = False
    options.threading.max_intra_op_parallelism = 1
    # In TensorFlow's shared threads, reading would wait for the step, or for a reader of its own.
    options.threading.private_threadpool_size = 1
    return options
