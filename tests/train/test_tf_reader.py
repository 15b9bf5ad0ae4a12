"""`tf.data` must give training exactly what NumPy gives it on JAX."""

import numpy as np
import pytest
from msgspec.structs import replace

from prep.core.findings import UsageError
from prep.dataset.shard import read_parsed
from prep.dataset.tfrecord import encode_example, write_records
from train.augment.batch import Batch
from train.data.dataset import open_data
from train.data.tf_reader import batcher, parse_case


@pytest.mark.parametrize("foreign", [b"\xff\0\0", encode_example({"case_id": b"a"})])
def test_records_are_parsed_whole_even_after_a_foreign_one(data, tmp_path, foreign):
    opened = open_data(str(data))
    shard = opened.manifest.shards[0]
    with open(tmp_path / "foreign", "wb") as file:
        _, size = write_records(file, [foreign])
    other = replace(shard, path="foreign", size=size)
    with pytest.raises(UsageError, match="foreign is damaged: a record is not one that voxshard"):
        list(read_parsed(opened.storage, str(tmp_path), other, parse_case))
    cases = list(read_parsed(opened.storage, opened.path, shard, parse_case))
    for case, record in zip(cases, opened.records([shard]), strict=True):
        for name in case._fields:
            np.testing.assert_array_equal(getattr(case, name), getattr(record, name))


@pytest.mark.parametrize("size", [1, 3])
def test_a_batch_has_the_bits_of_its_samples(size):
    random = np.random.default_rng(0)
    volume = random.integers(1 << 16, size=(9, 9, 9, 2), dtype=np.uint16).view(np.float16)
    label = random.integers(256, size=(9, 9, 9), dtype=np.uint8)
    boxes = [np.s_[n : n + 5, 1:7, n : n + 4] for n in range(size)]
    rows = [random.random(width, np.float32) for width in (3, 7, 0, 2)]
    samples = [Batch(volume[box], label[box], *rows) for box in boxes]
    stack = batcher(samples[0], size)
    for group in (samples, samples[::-1]):
        for field, parts in zip(stack(group), zip(*group, strict=True), strict=True):
            found, expected = field.numpy(), np.stack(parts)
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
            assert found.tobytes() == expected.tobytes()
