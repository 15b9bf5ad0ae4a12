"""Subclasses of the U-Net's layers that compute the same values faster on some devices.

They have the weights of the layers that they replace, and a back end's `layer_types` chooses among
them. Those that reach users are registered with Keras, and work on either back end.
"""

import math
from collections.abc import Sequence
from functools import cache, lru_cache, partial
from typing import Any

import keras
from keras import ops

from train.backend.interface import Backend, Function, Tensor
from train.model.layers import SPACE, NormActivation
from train.model.sums import mean_in_parts
from train.model.weights import Blueprint
from train.model.wiring import EPSILON, SLOPE

# Sizing tries a few networks before it settles on one, and the folds of a model then share it.
KEPT_PROGRAMS = 8


@lru_cache(KEPT_PROGRAMS)
def tuned_unet(backend: Backend, blueprint: Blueprint) -> keras.Model:
    """Builds the network from the back end's fastest layers, for static shapes only."""
    fused = partial(_FusedNormActivation, fused_norm_activate(backend))
    return blueprint.build(backend.layer_types()._replace(normalisation=fused))


@keras.saving.register_keras_serializable("voxshard")
class MatmulConv3DTranspose(keras.layers.Conv3DTranspose):
    """Computes a transposed convolution as a matrix product.

    The kernel must be as large as the stride, so that each coarse voxel fills its own
    block of fine ones. XLA would instead convolve an input that it has spread out with zeros, and
    oneDNN is slow to take the gradient.
    """

    def call(self, x: Tensor) -> Tensor:
        _, nx, ny, nz, channels = ops.shape(x)
        sx, sy, sz, filters, _ = self.kernel.shape
        matrix = ops.transpose(ops.reshape(self.kernel, (-1, channels)))
        blocks = ops.matmul(ops.reshape(x, (-1, channels)), matrix)
        blocks = ops.reshape(blocks, (-1, ny, nz, sx, sy, sz * filters))
        fine = ops.transpose(blocks, (0, 3, 1, 4, 2, 5))
        x = ops.reshape(fine, (-1, nx * sx, ny * sy, nz * sz, filters))
        return self.activation(x + self.bias if self.use_bias else x)


@keras.saving.register_keras_serializable("voxshard")
class PlanewiseConv3D(keras.layers.Conv3D):
    """Computes a 3D convolution with "same" padding through 2D kernels, for a CPU.

    With JAX, XLA's 2D kernels are five times as fast as its 3D ones. With TensorFlow only the
    kernel's gradient is taken by planes: without AVX-512, oneDNN's 3D gradient is a hundred times
    slower than the convolution.
    """

    def convolution_op(self, x: Tensor, kernel: Tensor) -> Tensor:
        if keras.backend.backend() == "jax":
            return _convolve_on_jax(x, kernel, self.strides)
        return _convolve_on_tensorflow(x, kernel, self.strides)


def _convolve_on_jax(x: Tensor, kernel: Tensor, strides: Sequence[int]) -> Tensor:
    """Convolves in 2D, with the planes that the kernel spans along X as further channels."""
    import jax

    batch, size, *plane, _ = x.shape
    depth, step = kernel.shape[0], strides[0]
    count = math.ceil(size / step)
    span = (count - 1) * step + 1
    padded = jax.numpy.pad(x, _same_padding(max(0, span + depth - 1 - size)))
    planes = [jax.lax.slice_in_dim(padded, n, n + span, step, axis=1) for n in range(depth)]
    result = jax.lax.conv_general_dilated(
        jax.numpy.concatenate(planes, axis=-1).reshape(batch * count, *plane, -1),
        jax.numpy.concatenate(list(jax.numpy.asarray(kernel)), axis=2),
        strides[1:],
        "SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    return result.reshape(batch, count, *result.shape[1:])


def _convolve_on_tensorflow(x: Tensor, kernel: Tensor, strides: Sequence[int]) -> Tensor:
    import tensorflow as tf

    steps = [1, *strides, 1]

    @tf.custom_gradient
    def apply(x: Tensor, kernel: Tensor) -> tuple[Tensor, Function]:
        return tf.nn.conv3d(x, kernel, steps, "SAME"), lambda upstream: (
            tf.nn.conv3d_transpose(upstream, kernel, tf.shape(x), steps, "SAME"),
            _kernel_gradient(x, upstream, kernel.shape, strides),
        )

    return apply(x, tf.convert_to_tensor(kernel))


def _kernel_gradient(
    x: Tensor, upstream: Tensor, shape: Sequence[int], strides: Sequence[int]
) -> Tensor:
    """Stacks the 2D gradients of each of a 3D kernel's planes."""
    import tensorflow as tf

    def as_planes(volumes: Tensor) -> Tensor:
        return tf.reshape(volumes, (-1, *ops.shape(volumes)[2:]))

    span = (tf.shape(upstream)[1] - 1) * strides[0] + 1
    padded = tf.pad(x, _same_padding(tf.maximum(0, span + shape[0] - 1 - tf.shape(x)[1])))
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


def _same_padding(extra: Any) -> list[list[Any]]:
    return [[0, 0], [extra // 2, extra - extra // 2], [0, 0], [0, 0], [0, 0]]


class _FusedNormActivation(NormActivation):
    """Computes with `function`, which is compiled anew for each shape."""

    def __init__(self, function: Function, **options: Any) -> None:
        super().__init__(**options)
        self._function = function

    def call(self, x: Tensor) -> Tensor:
        return self._function(x, self.scale.value, self.offset.value)


@cache
def fused_norm_activate(backend: Backend) -> Function:
    """Compiles `norm_activate` and its gradient to make few passes over memory.

    Written plainly they make a dozen float32 passes over each activation, and keep several of them
    for the gradient. Here each direction is one pass for its two sums and one for its result, and
    only the 16-bit input is kept.
    """
    mean_of = _plain_mean if backend.device.is_gpu else mean_in_parts
    forward = backend.compile(partial(_forward, mean_of))
    backward = backend.compile(partial(_backward, mean_of))

    @ops.custom_gradient
    def apply(x: Tensor, scale: Tensor, offset: Tensor) -> tuple[Tensor, Function]:
        y, mean, inverse = forward(x, scale, offset)
        return y, lambda upstream: backward(x, scale, offset, mean, inverse, upstream)

    return apply


def _plain_mean(function: Function, *tensors: Tensor) -> Tensor:
    # On a GPU, any reshaping makes XLA write the float32 values out, and read them back.
    return ops.mean(function(*tensors), axis=SPACE, keepdims=True)


def _widened(x: Tensor) -> Tensor:
    return ops.cast(x, "float32")


def _forward(
    mean_of: Function, x: Tensor, scale: Tensor, offset: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    # Moments about zero would cancel where the mean is far larger than the deviation. So they are
    # taken about a rough mean, from a few voxels.
    sx, sy, sz = (math.ceil(size / 3) for size in x.shape[1:4])
    rough = _plain_mean(_widened, x[:, sx // 2 :: sx, sy // 2 :: sy, sz // 2 :: sz])
    first = mean_of(lambda x: _widened(x) - rough, x)
    second = mean_of(lambda x: ops.square(_widened(x) - rough), x)
    mean = rough + first
    inverse = ops.rsqrt(ops.relu(second - ops.square(first)) + EPSILON)
    y = (_widened(x) - mean) * inverse * scale + offset
    return ops.cast(ops.maximum(y, SLOPE * y), x.dtype), mean, inverse


def _backward(
    mean_of: Function,
    x: Tensor,
    scale: Tensor,
    offset: Tensor,
    mean: Tensor,
    inverse: Tensor,
    upstream: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    def normal(x: Tensor) -> Tensor:
        return (_widened(x) - mean) * inverse

    def gradient(x: Tensor, upstream: Tensor) -> Tensor:
        upstream = _widened(upstream)
        return ops.where(normal(x) * scale + offset > 0, upstream, SLOPE * upstream)

    along_offset = mean_of(gradient, x, upstream)
    along_scale = mean_of(lambda x, upstream: gradient(x, upstream) * normal(x), x, upstream)
    to_input = (gradient(x, upstream) - along_offset - normal(x) * along_scale) * (inverse * scale)
    voxels = math.prod(x.shape[1:4])
    to_scale, to_offset = (
        voxels * ops.sum(part, (0, 1, 2, 3)) for part in (along_scale, along_offset)
    )
    return ops.cast(to_input, x.dtype), to_scale, to_offset
