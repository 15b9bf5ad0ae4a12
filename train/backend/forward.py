"""Runs one trained network on TensorFlow or JAX, from windows to logits."""

import copy
import math
from collections.abc import Iterator, Mapping
from functools import lru_cache

import keras
import numpy as np
from keras import ops

from train.backend.inference import Mirroring, head_of
from train.backend.interface import Backend, Function, Tensor
from train.backend.kernels import KEPT_PROGRAMS, tuned_unet
from train.config.covariates import Row, encode
from train.config.run_folder import RunConfig, check_weights
from train.model.optimiser import Packing
from train.model.weights import Blueprint, PureNetwork, blueprint_of

# A processor gains nothing from a batch that outgrows its cache.
_GPU_BATCH_VOXELS, _CPU_BATCH_VOXELS = 2 * 128**3, 64**3


class Forward:
    """Runs a network on batches of one shape, so that a new size of scan compiles nothing.

    With `before_head`, it answers with the features that the last convolution would read.
    """

    def __init__(
        self,
        config: RunConfig,
        backend: Backend,
        precision: str,
        *,
        mirror: bool = False,
        before_head: bool = False,
    ) -> None:
        self.config = config
        self._backend = backend
        self._before_head = before_head
        self._blueprint = blueprint_of(config, backend.device.precision(precision))
        self._packing, self.program = _program(backend, self._blueprint, before_head)
        self._set_mirroring(mirror=mirror)

    def _set_mirroring(self, *, mirror: bool) -> None:
        config = self.config
        self._mirroring = Mirroring(ops, config, mirror=mirror, before_head=self._before_head)
        voxels = _GPU_BATCH_VOXELS if self._backend.device.is_gpu else _CPU_BATCH_VOXELS
        room = max(1, voxels // math.prod(config.settings.patch))
        copies = len(self._mirroring.flips)
        # A power of two, like the number of copies, so that all batches have one size.
        self._copies_per_call = min(copies, 2 ** int(math.log2(room)))
        self.most_windows = max(1, room // copies)

    def unmirrored(self) -> "Forward":
        """Returns the same network, with the weights that it has now and no mirrored copies."""
        plain = copy.copy(self)
        plain._set_mirroring(mirror=False)
        return plain

    def load(self, weights: Mapping[str, np.ndarray]) -> None:
        """Puts these weights on the device, in place of any earlier ones."""
        check_weights(self._packing.shapes, weights)
        self._vector = self._backend.put(self._packing.pack(weights))
        self._head = {name: array for name, array in weights.items() if name.startswith("head")}

    def __call__(
        self, windows: Tensor, covariates: Row, copies: list[Tensor] | None = None
    ) -> Tensor:
        """Returns each window's mean over its mirrored copies. `copies` gets a sample of each."""
        return self._mirroring.mean(self._answers(windows, covariates), copies)

    def _answers(self, windows: Tensor, covariates: Row) -> Iterator[Tensor]:
        """Yields the answer to each mirrored copy of the batch."""
        size, mirroring = self._copies_per_call, self._mirroring
        rows = np.tile(encode(self.config.encoding, covariates), (len(windows) * size, 1))
        batch = self._backend.put(windows)
        for start in range(0, len(mirroring.flips), size):
            flips = mirroring.flips[start : start + size]
            shown = ops.concatenate([mirroring.flipped(batch, axes) for axes in flips])
            yield from ops.split(self.program(self._vector, shown, rows), size)

    def head(self, covariates: Row) -> tuple[np.ndarray, np.ndarray]:
        """Returns the matrix and the bias that turn features into logits."""
        return head_of(self.config, self._head, covariates)

    @property
    def in_float32(self) -> "Forward | None":
        """Gives the same network at full precision, or None if it has that already."""
        if self._blueprint.precision == "float32":
            return None
        exact = copy.copy(self)
        exact._blueprint = blueprint_of(self.config, "float32")
        _, exact.program = _program(self._backend, exact._blueprint, self._before_head)
        return exact


@lru_cache(KEPT_PROGRAMS)
def _program(backend: Backend, blueprint: Blueprint, before_head: bool) -> tuple[Packing, Function]:
    unet = tuned_unet(backend, blueprint)
    packing = Packing(PureNetwork(unet).shapes)
    network = PureNetwork(
        keras.Model(unet.input, unet.get_layer("head").input) if before_head else unet
    )

    def answer(vector: Tensor, windows: Tensor, covariates: Tensor) -> Tensor:
        x, y, z = windows.shape[1:4]
        values = network(packing.split(vector), ops.cast(windows, "float32"), covariates)
        return ops.cast(values[:, :x, :y, :z], "float32")

    return packing, backend.compile(answer, with_matrix_products=True)
