"""One trained network on the device, with its mirrored copies."""

import itertools
import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from train.backend.device import Device
from train.backend.fusion import fuse_normalisation
from train.config.covariates import Row, encode
from train.config.run_folder import RunConfig
from train.model.unet import CONDITION, inputs_of
from train.model.weights import model_of
from train.predict.windows import window_count

# A processor gains nothing from a batch that outgrows its cache.
_GPU_BATCH_VOXELS, _CPU_BATCH_VOXELS = 2 * 128**3, 64**3


class Forward:
    """Every batch has one shape, so a new size of scan compiles nothing.

    With `before_head`, it answers with the features that the last convolution would read.
    """

    def __init__(
        self, config: RunConfig, device: Device, precision: str, *, mirror: bool, before_head: bool
    ) -> None:
        self.config, self.model = config, model_of(config, device.precision(precision))
        if not device.is_gpu:
            fuse_normalisation(self.model)
        self._head = self.model.get_layer("head")
        model = keras.Model(self.model.input, self._head.input) if before_head else self.model
        x, y, z = config.settings.patch
        self.forward: Any = tf.function(
            lambda *given: tf.cast(model(inputs_of(*given))[:, :x, :y, :z], tf.float32),
            jit_compile=device.is_gpu,
            autograph=False,
        )
        axes = [axis + 1 for axis in config.settings.mirror_axes] if mirror else []
        flips = [one for n in range(len(axes) + 1) for one in itertools.combinations(axes, n)]
        room = max(1, (_GPU_BATCH_VOXELS if device.is_gpu else _CPU_BATCH_VOXELS) // (x * y * z))
        # A power of two, like the number of flips, so that all batches have one size.
        size = 2 ** int(math.log2(room))
        self._flips = [flips[start : start + size] for start in range(0, len(flips), size)]
        # A scan's last batch is filled up, which must stay a small part of its work.
        usual = window_count(config.plan.cohort.median_shape, config.settings.patch)
        self.windows_per_batch = max(1, min(room // len(flips), usual // 4))

    def __call__(self, windows: np.ndarray, covariates: Row) -> Any:
        """For each window, the mean over its mirrored copies."""
        batch, total = tf.cast(windows, tf.float32), None
        row = encode(self.config.encoding, covariates)
        rows = np.tile(row, (len(windows) * len(self._flips[0]), 1))
        for flips in self._flips:
            answers = self.forward(tf.concat([_flipped(batch, axes) for axes in flips], 0), rows)
            for answer, axes in zip(tf.split(answers, len(flips)), flips, strict=True):
                total = _flipped(answer, axes) if total is None else total + _flipped(answer, axes)
        copies = sum(map(len, self._flips))
        return total if copies == 1 else tf.divide(total, copies)

    def head(self, covariates: Row) -> tuple[np.ndarray, np.ndarray]:
        """The matrix and the bias that turn features into logits."""
        kernel, bias = self._head.kernel.numpy()[0, 0, 0], self._head.bias.numpy()
        if not self.config.encoding:
            return kernel, bias
        row, last = (
            encode(self.config.encoding, covariates),
            self.model.get_layer(f"head{CONDITION}"),
        )
        gain = 1 + row @ last.gain.numpy()
        return kernel * gain, bias * gain + row @ last.shift.numpy()


def _flipped(batch: Any, axes: tuple[int, ...]) -> Any:
    return tf.reverse(batch, axes) if axes else batch
