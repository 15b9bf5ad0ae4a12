"""Instance normalisation and its leaky ReLU, with as few passes over memory as they allow.

Written plainly they make a dozen float32 passes over each activation, and keep several of them for
the gradient. Here each direction is one pass for its two sums and one for its result, and only the
16-bit input is kept.
"""

import math
from functools import cache, partial

import keras
from keras import ops

from train.backend.interface import Backend, Function, Tensor
from train.model.layers import NormActivation
from train.model.wiring import EPSILON, SLOPE


def fuse_normalisation(model: keras.Model, backend: Backend) -> None:
    """For static shapes only: each new shape is compiled anew."""
    for layer in model.layers:
        if isinstance(layer, NormActivation):
            layer.function = fused_norm_activate(backend)


@cache
def fused_norm_activate(backend: Backend) -> Function:
    mean_of = _plain_mean if backend.device.is_gpu else _mean_by_rows
    forward, backward = (backend.compile(partial(one, mean_of)) for one in (_forward, _backward))

    @ops.custom_gradient
    def apply(x: Tensor, scale: Tensor, offset: Tensor) -> tuple[Tensor, Function]:
        y, mean, inverse = forward(x, scale, offset)
        return y, lambda upstream: backward(x, scale, offset, mean, inverse, upstream)

    return apply


def _plain_mean(x: Tensor) -> Tensor:
    """On a GPU, any reshaping makes XLA write the float32 values out, and read them back."""
    return ops.mean(x, axis=(1, 2, 3), keepdims=True)


def _mean_by_rows(x: Tensor) -> Tensor:
    """On a CPU, a long inner axis of Z and the channels vectorises, and a few channels do not."""
    batch, nx, ny, nz, channels = x.shape
    rows = ops.sum(ops.reshape(x, (batch, nx * ny, nz * channels)), axis=1)
    sums = ops.sum(ops.reshape(rows, (batch, nz, channels)), axis=1)
    return ops.reshape(sums, (batch, 1, 1, 1, channels)) / (nx * ny * nz)


def _forward(
    mean_of: Function, x: Tensor, scale: Tensor, offset: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    # Moments about zero would cancel where the mean is far larger than the deviation. So they are
    # taken about a rough mean, from a few voxels.
    sx, sy, sz = (-(-size // 3) for size in x.shape[1:4])
    rough = mean_of(ops.cast(x[:, sx // 2 :: sx, sy // 2 :: sy, sz // 2 :: sz], "float32"))
    wide = ops.cast(x, "float32")
    first, second = mean_of(wide - rough), mean_of(ops.square(wide - rough))
    mean, inverse = rough + first, ops.rsqrt(ops.relu(second - ops.square(first)) + EPSILON)
    y = (wide - mean) * inverse * scale + offset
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
    normal = (ops.cast(x, "float32") - mean) * inverse
    upstream = ops.cast(upstream, "float32")
    gradient = ops.where(normal * scale + offset > 0, upstream, SLOPE * upstream)
    along_offset, along_scale = mean_of(gradient), mean_of(gradient * normal)
    to_input = (gradient - along_offset - normal * along_scale) * (inverse * scale)
    voxels = math.prod(x.shape[1:4])
    to_scale, to_offset = (
        voxels * ops.sum(part, (0, 1, 2, 3)) for part in (along_scale, along_offset)
    )
    return ops.cast(to_input, x.dtype), to_scale, to_offset
