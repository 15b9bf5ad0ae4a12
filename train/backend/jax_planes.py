"""3D convolutions as 2D ones, for JAX on a CPU, where XLA's 2D kernels are five times as fast."""

from collections.abc import Sequence
from functools import partial

import jax
import keras

from train.backend.interface import Tensor


def convolve_by_planes(model: keras.Model) -> None:
    for layer in model.layers:
        if isinstance(layer, keras.layers.Conv3D):
            layer.convolution_op = partial(_convolve, strides=layer.strides)


def _convolve(x: Tensor, kernel: Tensor, strides: Sequence[int]) -> Tensor:
    """With "same" padding. The planes that the kernel spans along X become further channels."""
    (batch, size, *plane, _), depth, step = x.shape, kernel.shape[0], strides[0]
    count = -(-size // step)
    span = (count - 1) * step + 1
    extra = max(0, span + depth - 1 - size)
    padded = jax.numpy.pad(x, [(0, 0), (extra // 2, extra - extra // 2), (0, 0), (0, 0), (0, 0)])
    planes = [jax.lax.slice_in_dim(padded, n, n + span, step, axis=1) for n in range(depth)]
    found = jax.lax.conv_general_dilated(
        jax.numpy.concatenate(planes, axis=-1).reshape(batch * count, *plane, -1),
        jax.numpy.concatenate(list(jax.numpy.asarray(kernel)), axis=2),
        strides[1:],
        "SAME",
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
    )
    return found.reshape(batch, count, *found.shape[1:])
