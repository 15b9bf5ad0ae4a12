"""3D convolutions that train quickly in TensorFlow on x86 processors without AVX-512.

There, TensorFlow's oneDNN has only its reference code for the gradient of a 3D kernel, which is a
hundred times slower than the convolution. Its 2D gradient is fast, so the kernel is taken a plane
at a time.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import keras
import tensorflow as tf


def take_gradients_by_planes(model: keras.Model) -> None:
    """For the U-Net: its transposed kernels are as large as their strides, and have no bias."""
    for layer in model.layers:
        if isinstance(layer, keras.layers.Conv3D):
            layer.convolution_op = partial(convolve, strides=layer.strides)
        elif isinstance(layer, keras.layers.Conv3DTranspose):
            layer.call = partial(_expand, kernel=layer.kernel, strides=layer.strides)


def convolve(x: Any, kernel: Any, strides: Sequence[int]) -> Any:
    """With "same" padding."""
    steps = [1, *strides, 1]

    @tf.custom_gradient
    def apply(x: Any, kernel: Any) -> tuple[Any, Any]:
        return tf.nn.conv3d(x, kernel, steps, "SAME"), lambda upstream: (
            tf.nn.conv3d_transpose(upstream, kernel, tf.shape(x), steps, "SAME"),
            _kernel_gradient(x, upstream, kernel.shape, strides),
        )

    return apply(x, tf.convert_to_tensor(kernel))


def _expand(x: Any, kernel: Any, strides: Sequence[int]) -> Any:
    steps = [1, *strides, 1]

    @tf.custom_gradient
    def apply(x: Any, kernel: Any) -> tuple[Any, Any]:
        batch, *sizes, _ = keras.ops.shape(x)
        grown = [size * step for size, step in zip(sizes, strides, strict=True)]
        y = tf.nn.conv3d_transpose(x, kernel, [batch, *grown, kernel.shape[3]], steps, "SAME")
        return y, lambda upstream: (
            tf.nn.conv3d(upstream, kernel, steps, "SAME"),
            _kernel_gradient(upstream, x, kernel.shape, strides),
        )

    return apply(x, tf.convert_to_tensor(kernel))


def _kernel_gradient(x: Any, upstream: Any, shape: Sequence[int], strides: Sequence[int]) -> Any:
    def as_planes(volumes: Any) -> Any:
        return tf.reshape(volumes, (-1, *keras.ops.shape(volumes)[2:]))

    span = (tf.shape(upstream)[1] - 1) * strides[0] + 1
    extra = tf.maximum(0, span + shape[0] - 1 - tf.shape(x)[1])
    padded = tf.pad(x, [[0, 0], [extra // 2, extra - extra // 2], [0, 0], [0, 0], [0, 0]])
    planes = [
        tf.raw_ops.Conv2DBackpropFilter(
            input=as_planes(padded[:, first : first + span : strides[0]]),
            filter_sizes=shape[1:],
            out_backprop=as_planes(upstream),
            strides=[1, *strides[1:], 1],
            padding="SAME",
        )
        for first in range(shape[0])
    ]
    return tf.stack(planes)
