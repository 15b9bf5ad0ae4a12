"""Sums over voxels and classes, in the forms that XLA compiles well for a CPU.

XLA hands each large sum to the library YNNPACK, with the arithmetic before it. There every
operation is a pass of its own, which makes a norm or a loss three times slower than its own loops.
"""

import math
from collections.abc import Callable
from functools import reduce

from keras import ops

from train.model.layers import SPACE, Tensor

# XLA fuses no sum of many more terms.
_MOST_TERMS = 12
# Fewer values stay in the cache, so parts would only take longer to compile.
_FEWEST_TO_SPLIT = 1 << 16


def voxel_sum(x: Tensor, *, keepdims: bool = False) -> Tensor:
    """Sums batch × X × Y × Z × C over its voxels. A sum that is not finite is NaN."""
    return ops.sum(_kept_apart(x), axis=SPACE, keepdims=keepdims)


def mean_in_parts(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """Averages `function` of tensors of one static shape over their voxels, and keeps the axes.

    It first adds up the function of equal parts, so that only that smaller sum is written out.
    """
    batch, *sizes, channels = tensors[0].shape
    voxels = math.prod(sizes)
    most = _MOST_TERMS if voxels * channels >= _FEWEST_TO_SPLIT else 1
    count = max(count for count in range(1, most + 1) if voxels % count == 0)
    parts = [ops.split(ops.reshape(x, (batch, count, 1, -1, channels)), count, 1) for x in tensors]
    return voxel_sum(sum(map(function, *parts)), keepdims=True) / voxels


@ops.custom_gradient
def log_softmax(logits: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Takes the logarithm of the softmax over the last axis."""
    shifted = logits - _over_classes(logits, ops.maximum, ops.max)
    result = shifted - ops.log(_over_classes(ops.exp(shifted), ops.add, ops.sum))
    return (
        result,
        lambda upstream: upstream - ops.exp(result) * _over_classes(upstream, ops.add, ops.sum),
    )


def _over_classes(
    x: Tensor, of_two: Callable[..., Tensor], of_all: Callable[..., Tensor]
) -> Tensor:
    classes = x.shape[-1]
    if classes > _MOST_TERMS:
        return of_all(_kept_apart(x), axis=-1, keepdims=True)
    return reduce(of_two, ops.split(x, classes, axis=-1))


def _kept_apart(x: Tensor) -> Tensor:
    # YNNPACK has no such operation, so what comes before it stays with XLA.
    return ops.where(ops.isfinite(x), x, math.nan)
