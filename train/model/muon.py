"""Muon's direction, which moves a kernel equally far in all of its directions."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from keras import ops

from train.model.layers import Tensor

# The quintic of Jordan et al., which takes singular values to about 1 in five rounds.
_QUINTIC = (3.4445, -4.7750, 2.0315)
# Five rounds from one Gram matrix would blow up a GPU's ten-bit rounding; three at most do not.
_ROUNDS = (2, 3)
# The size of a typical Adam update, so that one rate and one decay suit both.
_UPDATE_RMS = 0.2


def directions(kernels: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """From each kernel's momentum. Those whose Gram matrices have one size are one batch."""
    batches: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for name, kernel in kernels.items():
        matrix = ops.reshape(kernel, (-1, kernel.shape[-1]))
        batches[min(matrix.shape)][name] = ops.transpose(matrix) if _is_wide(kernel) else matrix
    found = {}
    for batch in batches.values():
        for name, tall in zip(batch, orthogonalised(list(batch.values())), strict=True):
            matrix = ops.transpose(tall) if _is_wide(kernels[name]) else tall
            size = _UPDATE_RMS * math.sqrt(tall.shape[0])
            found[name] = ops.reshape(matrix, kernels[name].shape) * size
    return found


def orthogonalised(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Tall matrices with as many columns each, with their singular values taken near to 1.

    The rounds work on their Gram matrices, which for a convolution are 27 times smaller.
    """
    identity, (a, b, c) = ops.eye(matrices[0].shape[1]), _QUINTIC
    matrices = [one * ops.rsqrt(ops.sum(ops.square(one)) + 1e-30) for one in matrices]
    for rounds in _ROUNDS:
        gram, product = ops.stack([ops.einsum("ki,kj->ij", one, one) for one in matrices]), None
        for left in reversed(range(rounds)):
            factor = a * identity + ops.matmul(gram, b * identity + c * gram)
            product = factor if product is None else ops.matmul(product, factor)
            if left:
                gram = ops.matmul(factor, ops.matmul(gram, factor))
        matrices = list(map(ops.matmul, matrices, ops.unstack(product)))
    return list(matrices)


def _is_wide(kernel: Tensor) -> bool:
    return math.prod(kernel.shape[:-1]) < kernel.shape[-1]
