"""TensorBoard: curves, and Dice and pictures on a fixed set of held-out patches."""

import os
from collections.abc import Mapping
from itertools import islice
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from prep.pictures import busiest_point, stacked, three_views
from train.backend.device import Device
from train.config.run_folder import RunConfig
from train.inputs.supply import Supply
from train.model.unet import inputs_of
from train.score.dice import confusion_matrix, dice_of

_PICTURES, _PIXELS = 3, 192


class Board:
    def __init__(self, run: str) -> None:
        self._writer = tf.summary.create_file_writer(os.path.join(run, "tensorboard"))

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        with self._writer.as_default(step):
            for name, value in values.items():
                tf.summary.scalar(name, value)
        self._writer.flush()

    def picture(self, step: int, name: str, pixels: np.ndarray, description: str) -> None:
        with self._writer.as_default(step):
            tf.summary.image(name, pixels[None], description=description)

    def close(self) -> None:
        self._writer.close()


class Monitor:
    """With no held-out cases it watches training cases, and says so in its curves' names."""

    def __init__(
        self, supply: Supply, config: RunConfig, model: keras.Model, device: Device
    ) -> None:
        self._config = config
        self._name = "validation" if supply.held_out_shapes else "training_cases"
        self._patches = []
        for inputs, label, weight in islice(
            supply.monitored_patches(config), config.settings.monitor_patches
        ):
            image, *row = (part.numpy() for part in tf.nest.flatten(inputs))
            kept = image.astype(np.float16), np.array(row), label.numpy().astype(np.uint8)
            self._patches.append((*kept, weight.numpy() > 0))
        self._forward: Any = tf.function(model, jit_compile=device.is_gpu, autograph=False)

    def check(self, board: Board, step: int) -> float:
        """Dice, pooled over the patches and averaged over the labels that occur."""
        targets = self._config.targets
        classes = len(targets.labels)
        confusion = np.zeros((classes, classes), np.int64)
        for index, (image, row, label, labelled) in enumerate(self._patches):
            logits = self._forward(inputs_of(image[None].astype(np.float32), row))[0].numpy()
            predicted = targets.class_scores(logits).argmax(axis=-1)
            confusion += confusion_matrix(label[labelled], predicted[labelled], classes)
            if index < _PICTURES:
                point, spacing = busiest_point(label), self._config.plan.spacing_mm
                rows = [
                    three_views(image[..., 0], one, targets.values, spacing, _PIXELS, point)
                    for one in (label, predicted)
                ]
                board.picture(
                    step,
                    f"{self._name}/patch_{index}",
                    np.asarray(stacked(rows)),
                    "Truth above, prediction below",
                )
        scores = {one.name: dice_of(confusion, [n]) for n, one in enumerate(targets.labels) if n}
        dice = {name: score for name, score in scores.items() if score is not None}
        mean = float(np.mean(list(dice.values()))) if dice else 0.0
        board.scalars(
            step,
            {f"{self._name}/dice": mean} | {f"{self._name}/dice/{k}": v for k, v in dice.items()},
        )
        return mean
