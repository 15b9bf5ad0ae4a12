"""Muon for the kernels and Adam for the rest, with clipping and, for float16, loss scaling.

An update is a pure function with no branch, so the host never has to learn whether a step
overflowed, and a state can be saved while later steps run.
"""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from keras import ops

from train.config.formats import OptimiserSlots, numbered_slots, read_slots
from train.model.layers import Tensor

# The quintic of Jordan et al., which takes singular values to about 1 in five rounds.
_QUINTIC = (3.4445, -4.7750, 2.0315)
# Five rounds from one Gram matrix would blow up a GPU's ten-bit rounding; three at most do not.
_ROUNDS = (2, 3)
# The size of a typical Adam update, so that one rate and one decay suit both.
_UPDATE_RMS = 0.2

_MOMENTUM = 0.9
_SQUARES_MOMENTUM = 0.99
_TINY = 1e-7
# A running statistic averages over at most this share of the steps so far.
_RECENT_SHARE = 0.1
# The loss scale doubles after so many steps without an overflow.
_STEPS_TO_DOUBLE = 2000
_LEAST_SCALE, _FIRST_SCALE, _MOST_SCALE = 1.0, 2.0**15, 2.0**24


@dataclass(frozen=True)
class Packing:
    """Lays named weights out in one vector. `shapes` has them in the vector's order."""

    shapes: Mapping[str, tuple[int, ...]]

    @property
    def size(self) -> int:
        """Counts the vector's numbers."""
        return sum(map(math.prod, self.shapes.values()))

    def pack(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        """Joins arrays into a vector, on the host."""
        parts = [arrays[name].ravel() for name in self.shapes]
        return np.concatenate(parts or [np.zeros(0)], dtype=np.float32)

    def unpack(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        """Splits a vector into arrays, on the host."""
        parts = zip(self.shapes.items(), np.split(vector, self._cuts), strict=False)
        return {name: part.reshape(shape) for (name, shape), part in parts}

    def join(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """Joins tensors into a vector, on the device."""
        return ops.concatenate([ops.reshape(tensors[name], (-1,)) for name in self.shapes])

    def split(self, vector: Tensor) -> dict[str, Tensor]:
        """Splits a vector into tensors, on the device."""
        bounds = zip([0, *self._cuts], [*self._cuts, self.size], strict=True)
        return {
            name: ops.reshape(vector[start:stop], shape)
            for (name, shape), (start, stop) in zip(self.shapes.items(), bounds, strict=True)
        }

    @property
    def _cuts(self) -> list[int]:
        return np.cumsum([math.prod(shape) for shape in self.shapes.values()])[:-1].tolist()


class State(NamedTuple):
    """Holds all that a step changes, in float32: TensorFlow keeps whole numbers on the host."""

    weights: Tensor
    means: Tensor
    # Of Adam's weights only.
    squares: Tensor
    updates: Tensor
    loss_scale: Tensor
    steps_at_this_scale: Tensor


class Optimiser:
    """Updates a `State`. `shapes` has the weights in Keras's order, which a checkpoint follows.

    The weights in `tracked` are not learnt, but set by the network itself, as batch normalisation
    sets its statistics. Each comes with the number of steps that it averages over.
    """

    def __init__(
        self,
        shapes: Mapping[str, tuple[int, ...]],
        *,
        with_muon: bool,
        scales_loss: bool,
        tracked: Mapping[str, float] | None = None,
    ) -> None:
        tracked = tracked or {}
        self._tracked = Packing({name: shapes[name] for name in tracked})
        self._horizons = {name: np.full(shapes[name], tracked[name]) for name in tracked}
        shapes = {name: shape for name, shape in shapes.items() if name not in tracked}
        self._names = list(shapes)
        self._scales_loss = scales_loss
        kernels = {
            name: shape
            for name, shape in shapes.items()
            if with_muon
            and name.endswith("/kernel")
            and len(shape) > 1
            and not name.startswith("head")
        }
        undecayed = {name: shape for name, shape in shapes.items() if len(shape) == 1}
        others = {name: shape for name, shape in shapes.items() if name not in kernels}
        # The vector holds what does not decay, then the rest of Adam's weights, then Muon's, and
        # last what is tracked.
        self._undecayed = Packing(undecayed).size
        self._adam, self._muon = Packing(undecayed | others), Packing(kernels)
        self._learnt = Packing(undecayed | others | kernels)
        self.packing = Packing({**self._learnt.shapes, **self._tracked.shapes})

    def gradient(self, gradients: Mapping[str, Tensor], changes: Mapping[str, Tensor]) -> Tensor:
        """Joins gradients, and the tracked weights' changes, into a vector that may be summed.

        The changes are to be averaged, so a last number counts how many were summed.
        """
        vector = self.packing.join({**gradients, **changes})
        return ops.concatenate([vector, ops.ones(1, "float32")]) if changes else vector

    def start(self, weights: Mapping[str, np.ndarray]) -> State:
        """Makes the state before the first step."""
        means = np.zeros(self._learnt.size, np.float32)
        squares = np.zeros(self._adam.size, np.float32)
        numbers = (0, _FIRST_SCALE if self._scales_loss else 1, 0)
        return State(self.packing.pack(weights), means, squares, *map(np.float32, numbers))

    def update(self, state: State, gradient: Tensor, settings: Tensor, loss: Tensor = 0.0) -> State:
        """Takes one step, or drops it if the loss or the gradient is not finite.

        `gradient` is of the scaled loss. `settings` are the learning rate, the weight decay and
        the norm to clip to.
        """
        rate, decay, clip_norm = ops.unstack(settings)
        learnt = self._learnt.size
        gradient, changes = gradient[:learnt] / state.loss_scale, gradient[learnt:]
        adam = self._adam.size
        norm = ops.sqrt(ops.sum(ops.square(gradient)))
        gradient = gradient * (clip_norm / ops.maximum(norm, clip_norm))
        updates = state.updates + 1
        means = _mixed(state.means, gradient, _MOMENTUM)
        squares = _mixed(state.squares, ops.square(gradient[:adam]), _SQUARES_MOMENTUM)
        unbiased = ops.sqrt(1 - _SQUARES_MOMENTUM**updates) / (1 - _MOMENTUM**updates)
        direction = [unbiased * means[:adam] / (ops.sqrt(squares) + _TINY)]
        if self._muon.shapes:
            nesterov = self._muon.split(_mixed(means[adam:], gradient[adam:], _MOMENTUM))
            direction.append(self._muon.join(directions(nesterov)))
        kept, decaying = state.weights[: self._undecayed], state.weights[self._undecayed : learnt]
        weights = ops.concatenate([kept, decaying - decaying * (decay * rate)])
        weights = weights - rate * ops.concatenate(direction)
        if self._horizons:
            # At first they average over fewer steps, or a short run would end with stale ones.
            steps = 1 + state.updates * _RECENT_SHARE
            haste = ops.maximum(1.0, self._tracked.pack(self._horizons) / steps)
            tracked = state.weights[learnt:] + haste * changes[:-1] / changes[-1]
            weights = ops.concatenate([weights, tracked])
            norm = ops.where(ops.all(ops.isfinite(tracked)), norm, np.inf)
        new = state._replace(weights=weights, means=means, squares=squares, updates=updates)
        if self._scales_loss:
            # The scale is not to blame for a loss that is not finite, and then stays.
            return _either(ops.isfinite(loss), _rescaled(state, new, ops.isfinite(norm)), state)
        return _either(ops.isfinite(loss + norm), new, state)

    def stored(self, state: State) -> dict[str, np.ndarray]:
        """Returns the state as a checkpoint's arrays; see docs/formats.md."""
        state = State(*map(np.asarray, state))
        kinds = self._learnt.unpack(state.means), self._adam.unpack(state.squares)
        moments = [kind[name] for kind in kinds for name in self._names if name in kind]
        scaling = (state.steps_at_this_scale, state.loss_scale) if self._scales_loss else None
        slots = OptimiserSlots(state.updates, moments, scaling)
        return self.packing.unpack(state.weights) | numbered_slots(slots)

    def restored(self, stored: Mapping[str, np.ndarray]) -> State:
        """Reads the state back from a checkpoint's arrays."""
        slots = read_slots(stored, scales_loss=self._scales_loss)
        moments = iter(slots.moments)
        means = {name: next(moments) for name in self._names}
        squares = {name: next(moments) for name in self._names if name in self._adam.shapes}
        steps, scale = slots.loss_scaling or (0, 1)
        return State(
            self.packing.pack(stored),
            self._learnt.pack(means),
            self._adam.pack(squares),
            *map(np.float32, (slots.updates, scale, steps)),
        )


def directions(kernels: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Turns each kernel's momentum into Muon's update, batching equal sizes of Gram matrix."""
    batches: dict[int, dict[str, Tensor]] = defaultdict(dict)
    for name, kernel in kernels.items():
        matrix = ops.reshape(kernel, (-1, kernel.shape[-1]))
        batches[min(matrix.shape)][name] = ops.transpose(matrix) if _is_wide(kernel) else matrix
    result = {}
    for batch in batches.values():
        for name, tall in zip(batch, orthogonalised(list(batch.values())), strict=True):
            matrix = ops.transpose(tall) if _is_wide(kernels[name]) else tall
            size = _UPDATE_RMS * math.sqrt(tall.shape[0])
            result[name] = ops.reshape(matrix, kernels[name].shape) * size
    return result


def orthogonalised(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Takes the singular values of tall matrices, with as many columns each, near to 1.

    The Newton-Schulz rounds work on their Gram matrices, which for a convolution are 27 times
    smaller.
    """
    identity = ops.eye(matrices[0].shape[1])
    a, b, c = _QUINTIC
    matrices = [tall * ops.rsqrt(ops.sum(ops.square(tall)) + 1e-30) for tall in matrices]
    for rounds in _ROUNDS:
        gram = ops.stack([ops.einsum("ki,kj->ij", tall, tall) for tall in matrices])
        product = None
        for left in reversed(range(rounds)):
            factor = a * identity + ops.matmul(gram, b * identity + c * gram)
            product = factor if product is None else ops.matmul(product, factor)
            if left:
                gram = ops.matmul(factor, ops.matmul(gram, factor))
        matrices = list(map(ops.matmul, matrices, ops.unstack(product)))
    return list(matrices)


def _is_wide(kernel: Tensor) -> bool:
    return math.prod(kernel.shape[:-1]) < kernel.shape[-1]


def _mixed(old: Tensor, new: Tensor, momentum: float) -> Tensor:
    return momentum * old + (1 - momentum) * new


def _either(condition: Tensor, first: State, second: State) -> State:
    return State(*(ops.where(condition, a, b) for a, b in zip(first, second, strict=True)))


def _rescaled(old: State, new: State, finite: Tensor) -> State:
    """Drops a step that overflowed and halves the loss scale, or doubles it after a long calm."""
    steps = old.steps_at_this_scale + 1
    doubles = steps >= _STEPS_TO_DOUBLE
    scale = old.loss_scale * ops.where(finite, ops.where(doubles, 2.0, 1.0), 0.5)
    return _either(finite, new, old)._replace(
        loss_scale=ops.clip(scale, _LEAST_SCALE, _MOST_SCALE),
        steps_at_this_scale=ops.where(finite & ~doubles, steps, 0.0),
    )
