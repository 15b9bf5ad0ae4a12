"""Muon for the kernels and Adam for the rest, with clipping and, for float16, loss scaling."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from train.config.settings import Requested
from train.model.layers import Tensor

_MOMENTUM, _SQUARES_MOMENTUM, _TINY = 0.9, 0.99, 1e-7
# The quintic of Jordan et al., which takes singular values to about 1 in five rounds.
_QUINTIC = (3.4445, -4.7750, 2.0315)
# Five rounds from one Gram matrix would blow up a GPU's ten-bit rounding; three at most do not.
_ROUNDS = (2, 3)
# The size of a typical Adam update, so that one rate and one decay suit both.
_UPDATE_RMS = 0.2


def orthogonalised(matrix: Tensor) -> Tensor:
    """A tall matrix with its singular values near 1.

    The rounds work on its Gram matrix, which for a convolution is 27 times smaller.
    """
    identity, (a, b, c) = ops.eye(matrix.shape[1]), _QUINTIC
    matrix = matrix * ops.rsqrt(ops.sum(ops.square(matrix)) + 1e-30)
    for rounds in _ROUNDS:
        gram, product = ops.einsum("ki,kj->ij", matrix, matrix), None
        for left in reversed(range(rounds)):
            factor = a * identity + ops.matmul(gram, b * identity + c * gram)
            product = factor if product is None else ops.matmul(product, factor)
            if left:
                gram = ops.matmul(factor, ops.matmul(gram, factor))
        matrix = ops.matmul(matrix, product)
    return matrix


class Muon(keras.optimizers.Optimizer):
    """Moves each of `kernels` equally far in all its directions. Keras's own Muon leaves
    convolutions to Adam.
    """

    def __init__(self, kernels: Sequence[Any], **options: Any) -> None:
        super().__init__(**options)
        self._kernels = frozenset(map(self._var_key, kernels))

    def build(self, variables: Sequence[Any]) -> None:
        super().build(variables)
        self._means = [self.add_variable_from_reference(one, "mean") for one in variables]
        self._squares = {
            index: self.add_variable_from_reference(one, "square")
            for index, one in enumerate(variables)
            if self._var_key(one) not in self._kernels
        }

    def update_step(self, gradient: Tensor, variable: Any, learning_rate: Tensor) -> None:
        index = self._get_variable_index(variable)
        mean = _MOMENTUM * self._means[index] + (1 - _MOMENTUM) * gradient
        self.assign(self._means[index], mean)
        if index in self._squares:
            square = self._squares[index]
            updated = _SQUARES_MOMENTUM * square + (1 - _SQUARES_MOMENTUM) * ops.square(gradient)
            self.assign(square, updated)
            count = ops.cast(self.iterations + 1, "float32")
            unbiased = ops.sqrt(1 - _SQUARES_MOMENTUM**count) / (1 - _MOMENTUM**count)
            direction = unbiased * mean / (ops.sqrt(updated) + _TINY)
        else:
            direction = _direction(_MOMENTUM * mean + (1 - _MOMENTUM) * gradient)
        self.assign_sub(variable, learning_rate * direction)


def _direction(kernel: Tensor) -> Tensor:
    matrix = ops.reshape(kernel, (-1, kernel.shape[-1]))
    rows, columns = matrix.shape
    if rows >= columns:
        matrix = orthogonalised(matrix)
    else:
        matrix = ops.transpose(orthogonalised(ops.transpose(matrix)))
    return ops.reshape(matrix, kernel.shape) * (_UPDATE_RMS * math.sqrt(max(rows, columns)))


def optimiser_of(settings: Requested, model: keras.Model) -> Any:
    variables = model.trainable_variables
    hidden = [
        layer.kernel
        for layer in model.layers
        if hasattr(layer, "kernel") and not layer.name.startswith("head")
    ]
    optimiser = Muon(
        hidden if settings.optimiser == "muon" else [],
        learning_rate=settings.learning_rate,
        weight_decay=settings.weight_decay,
        global_clipnorm=settings.clip_norm,
    )
    optimiser.exclude_from_weight_decay([one for one in variables if len(one.shape) == 1])
    if settings.precision == "mixed_float16":
        optimiser = keras.optimizers.LossScaleOptimizer(optimiser)
    optimiser.build(variables)
    return optimiser
