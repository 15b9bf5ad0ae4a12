"""From a preprocessed image to classes on the scan's grid. Validation and `predict` share it."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from prep.scans.grid import Box, Grid
from prep.voxels.preprocess import restore_classes
from train.device import Device
from train.fusion import fuse_normalisation
from train.model.weights import model_of, set_weights
from train.predict.windows import slide
from train.run_folder import RunConfig

_BATCH_VOXELS = 128**3


class Predictor:
    """Every window has the patch's shape, so a new size of scan compiles nothing."""

    def __init__(self, config: RunConfig, device: Device, *, mirror: bool = True) -> None:
        self.config = config
        self._model = model_of(config, device.auto_precision)
        if not device.is_gpu:
            fuse_normalisation(self._model)
        self._forward: Any = tf.function(self._model, jit_compile=device.is_gpu, autograph=False)
        axes = config.mirror_axes if mirror else ()
        flips = [
            chosen
            for count in range(len(axes) + 1)
            for chosen in itertools.combinations(axes, count)
        ]
        # A power of two, like the number of flips, so that all batches have one size.
        size = 2 ** int(math.log2(max(1, _BATCH_VOXELS // math.prod(config.patch))))
        self._batches = [flips[start : start + size] for start in range(0, len(flips), size)]

    def load(self, weights: Mapping[str, np.ndarray]) -> None:
        set_weights(self._model, weights)

    def window_logits(self, window: np.ndarray) -> np.ndarray:
        """The mean over the window's mirrored copies."""
        window = window.astype(np.float32)
        total: Any = 0.0
        for flips in self._batches:
            answers = self._forward(np.stack([np.flip(window, axes) for axes in flips])).numpy()
            for answer, axes in zip(answers, flips, strict=True):
                total += np.flip(answer, axes)
        return total / sum(map(len, self._batches))

    def classes(self, image: np.ndarray, grid: Grid, crop: Box) -> np.ndarray:
        """Indices into the targets' labels, on `grid`, of which `image` covers `crop`."""
        config, targets = self.config, self.config.targets
        logits = slide(image, config.patch, len(targets.output_names), self.window_logits)
        return restore_classes(targets.class_scores(logits), grid, crop, config.plan)
