"""On a CPU, compiles what lies between the convolutions.

XLA's own CPU convolutions are far slower than oneDNN's, so the network as a whole is not compiled
there. Uncompiled, though, instance normalisation makes a dozen float32 passes over each
activation. Here it is one fused kernel each way, and only its 16-bit input is kept for the
gradient.
"""

import math
from typing import Any

import keras
import tensorflow as tf

from train.model.layers import EPSILON, SLOPE, NormActivation

compiled = tf.function(jit_compile=True, autograph=False)


def fuse_normalisation(model: keras.Model) -> None:
    """For static shapes only: each new shape is compiled anew."""
    for layer in model.layers:
        if isinstance(layer, NormActivation):
            layer.function = _norm_activate


def _mean(x: Any) -> Any:
    # Rows of Z and channels first: a long inner axis vectorises, and a few channels do not.
    batch, nx, ny, nz, channels = x.shape
    rows = tf.reduce_sum(tf.reshape(x, (batch, nx * ny, nz * channels)), axis=1)
    sums = tf.reduce_sum(tf.reshape(rows, (batch, nz, channels)), axis=1)
    return sums[:, None, None, None, :] / (nx * ny * nz)


@compiled
def _forward(x: Any, scale: Any, offset: Any) -> tuple[Any, Any, Any]:
    wide = tf.cast(x, tf.float32)
    mean = _mean(wide)
    inverse = tf.math.rsqrt(_mean(tf.square(wide - mean)) + EPSILON)
    y = (wide - mean) * inverse * scale + offset
    return tf.cast(tf.maximum(y, SLOPE * y), x.dtype), mean, inverse


@compiled
def _backward(
    x: Any, scale: Any, offset: Any, mean: Any, inverse: Any, upstream: Any
) -> tuple[Any, Any, Any]:
    normal = (tf.cast(x, tf.float32) - mean) * inverse
    gradient = tf.cast(upstream, tf.float32) * tf.where(normal * scale + offset > 0, 1.0, SLOPE)
    along_offset, along_scale = _mean(gradient), _mean(gradient * normal)
    to_input = (gradient - along_offset - normal * along_scale) * (inverse * scale)
    voxels = math.prod(x.shape[1:4])
    to_scale, to_offset = (
        voxels * tf.reduce_sum(part, (0, 1, 2, 3)) for part in (along_scale, along_offset)
    )
    return tf.cast(to_input, x.dtype), to_scale, to_offset


def _norm_activate(x: Any, scale: Any, offset: Any) -> Any:
    @tf.custom_gradient
    def apply(x: Any, scale: Any, offset: Any) -> tuple[Any, Any]:
        y, mean, inverse = _forward(x, scale, offset)
        return y, lambda upstream: _backward(x, scale, offset, mean, inverse, upstream)

    return apply(x, tf.identity(scale), tf.identity(offset))
