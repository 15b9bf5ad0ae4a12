"""The sums that are shaped for XLA give what plain ones do."""

import numpy as np
import pytest
import tensorflow as tf

from train.model.sums import log_softmax, mean_in_parts, voxel_sum

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("classes", [1, 2, 12, 13])
def test_log_softmax_and_its_gradient_are_tensorflows(classes):
    logits, upstream = tf.constant(30 * RANDOM.normal(size=(2, 2, 3, 2, 2, classes)), tf.float32)
    results = []
    for function in (log_softmax, tf.nn.log_softmax):
        with tf.GradientTape() as tape:
            tape.watch(logits)
            result = function(logits)
        results.append([result, tape.gradient(result, logits, upstream)])
    np.testing.assert_allclose(*results, atol=1e-3)


@pytest.mark.parametrize("sizes", [(1, 1, 1), (29, 31, 37), (35, 29, 31), (32, 30, 28)])
def test_a_mean_in_parts_is_the_mean_whatever_divides_the_voxels(sizes):
    first, second = RANDOM.normal(size=(2, 2, *sizes, 3)).astype(np.float32)
    expected = (first * second).mean(axis=(1, 2, 3), keepdims=True)
    np.testing.assert_allclose(mean_in_parts(tf.multiply, first, second), expected, atol=1e-6)


def test_an_overflow_is_not_hidden_so_its_step_is_dropped():
    values = np.ones((1, 2, 2, 2, 2), np.float32)
    values[0, 0, 0, 0, 1] = np.inf
    np.testing.assert_array_equal(voxel_sum(values), [[8, np.nan]])
