"""Instance normalisation and its leaky ReLU, with as few passes over memory as they allow.

Written plainly they make a dozen float32 passes over each activation, and keep several of them for
the gradient. Here each direction is one pass for its two sums and one for its result, and only the
16-bit input is kept.
"""

import math
from functools import cache

import keras
from keras import ops

from train.backend.interface import Backend, Function, Tensor
from train.model.layers import EPSILON, SLOPE, NormActivation


def fuse_normalisation(model: keras.Model, backend: Backend) -> None:
    """For static shapes only: each new shape is compiled anew."""
    for layer in model.layers:
        if isinstance(layer, NormActivation):
            layer.function = fused_norm_activate(backend)


@cache
def fused_norm_activate(backend: Backend) -> Function:
    forward, backward = backend.compile(_forward), backend.compile(_backward)

    @ops.custom_gradient
    def apply(x: Tensor, scale: Tensor, offset: Tensor) -> tuple[Tensor, Function]:
        y, mean, inverse = forward(x, scale, offset)
        return y, lambda upstream: backward(x, scale, offset, mean, inverse, upstream)

    return apply


def _mean(x: Tensor) -> Tensor:
    # Rows of Z and channels first: a long inner axis vectorises, and a few channels do not.
    batch, nx, ny, nz, channels = x.shape
    rows = ops.sum(ops.reshape(x, (batch, nx * ny, nz * channels)), axis=1)
    sums = ops.sum(ops.reshape(rows, (batch, nz, channels)), axis=1)
    return ops.reshape(sums, (batch, 1, 1, 1, channels)) / (nx * ny * nz)


def _forward(x: Tensor, scale: Tensor, offset: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    # Moments about zero would cancel where the mean is far larger than the deviation. So they are
    # taken about a rough mean, from a few voxels.
    sx, sy, sz = (-(-size // 3) for size in x.shape[1:4])
    rough = _mean(ops.cast(x[:, sx // 2 :: sx, sy // 2 :: sy, sz // 2 :: sz], "float32"))
    wide = ops.cast(x, "float32")
    first, second = _mean(wide - rough), _mean(ops.square(wide - rough))
    mean, inverse = rough + first, ops.rsqrt(ops.relu(second - ops.square(first)) + EPSILON)
    y = (wide - mean) * inverse * scale + offset
    return ops.cast(ops.maximum(y, SLOPE * y), x.dtype), mean, inverse


def _backward(
    x: Tensor, scale: Tensor, offset: Tensor, mean: Tensor, inverse: Tensor, upstream: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    normal = (ops.cast(x, "float32") - mean) * inverse
    upstream = ops.cast(upstream, "float32")
    gradient = ops.where(normal * scale + offset > 0, upstream, SLOPE * upstream)
    along_offset, along_scale = _mean(gradient), _mean(gradient * normal)
    to_input = (gradient - along_offset - normal * along_scale) * (inverse * scale)
    voxels = math.prod(x.shape[1:4])
    to_scale, to_offset = (
        voxels * ops.sum(part, (0, 1, 2, 3)) for part in (along_scale, along_offset)
    )
    return ops.cast(to_input, x.dtype), to_scale, to_offset
