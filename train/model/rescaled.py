"""A trained network as users get it, with an input and an output at the spacing of the records."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from train.config.run_folder import RunConfig
from train.model.layers import Tensor
from train.model.weights import model_of, set_weights


def trained_model(
    config: RunConfig, weights: Mapping[str, np.ndarray], precision: str = "float32"
) -> keras.Model:
    """Whatever the run's spacing, it takes images at the plan's and gives logits of their size."""
    model, (given_mm, own_mm) = model_of(config, precision), config.scale
    set_weights(model, weights)
    if given_mm == own_mm:
        return model
    image, *others = inputs = [keras.Input(one.shape[1:], name=one.name) for one in model.inputs]
    shown = Resample(np.divide(given_mm, own_mm).tolist(), dtype="float32")(image, image)
    logits = model((shown, *others) if others else shown)
    logits = Resample((1, 1, 1), dtype="float32")(logits, image)
    return keras.Model(tuple(inputs) if others else image, logits)


@keras.saving.register_keras_serializable("voxshard")
class Resample(keras.layers.Layer):
    """To `factors` times the spatial size of `reference`.

    Each new voxel is the mean over its own extent, or over that of an old one if that is larger,
    which is linear interpolation.
    """

    def __init__(self, factors: Sequence[float], **options: Any) -> None:
        super().__init__(**options)
        self.factors = tuple(factors)

    def call(self, x: Tensor, reference: Tensor) -> Tensor:
        for axis, factor in enumerate(self.factors, 1):
            size = (
                ops.shape(reference)[axis]
                if factor == 1
                else _times(ops.shape(reference)[axis], factor)
            )
            x = ops.moveaxis(
                ops.moveaxis(x, axis, -1) @ _weights(ops.shape(x)[axis], size), -1, axis
            )
        return x

    def compute_output_shape(
        self, x_shape: Sequence[int | None], reference_shape: Sequence[int | None]
    ) -> Sequence[int | None]:
        sizes = zip(reference_shape[1:4], self.factors, strict=True)
        return (x_shape[0], *(size and _times(size, factor) for size, factor in sizes), x_shape[4])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "factors": self.factors}


def _times(size: Any, factor: float) -> Any:
    if isinstance(size, int):
        return max(1, round(size * factor))
    return ops.maximum(1, ops.cast(ops.round(ops.cast(size, "float32") * factor), "int32"))


def _weights(old: Any, new: Any) -> Tensor:
    step = ops.cast(old, "float32") / ops.cast(new, "float32")
    half, middles = ops.maximum(step, 1.0) / 2, (ops.arange(new, dtype="float32") + 0.5) * step
    starts = ops.arange(old, dtype="float32")[:, None]
    shared = ops.relu(ops.minimum(starts + 1, middles + half) - ops.maximum(starts, middles - half))
    return shared / ops.sum(shared, axis=0)
