"""All of a network's weights as one vector, so that a step takes and gives only a few tensors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from keras import ops

from train.model.layers import Tensor


@dataclass(frozen=True)
class Packing:
    """`shapes` has each weight's name and shape, in the vector's order."""

    shapes: Mapping[str, tuple[int, ...]]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def pack(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        return np.concatenate([arrays[name].ravel() for name in self.shapes], dtype=np.float32)

    def unpack(self, vector: np.ndarray) -> dict[str, np.ndarray]:
        parts = zip(self.shapes.items(), np.split(vector, self._cuts), strict=True)
        return {name: part.reshape(shape) for (name, shape), part in parts}

    def join(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """`pack`, on the device."""
        return ops.concatenate([ops.reshape(tensors[name], (-1,)) for name in self.shapes])

    def split(self, vector: Tensor) -> dict[str, Tensor]:
        """`unpack`, on the device."""
        bounds = zip([0, *self._cuts], [*self._cuts, self.size], strict=True)
        return {
            name: ops.reshape(vector[start:stop], shape)
            for (name, shape), (start, stop) in zip(self.shapes.items(), bounds, strict=True)
        }

    @property
    def _cuts(self) -> list[int]:
        return np.cumsum([math.prod(shape) for shape in self.shapes.values()])[:-1].tolist()
