"""The U-Net's own layers."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from train.model.wiring import EPSILON, SLOPE

Tensor = Any
_SPACE = (1, 2, 3)


@keras.saving.register_keras_serializable("voxshard")
class HeNormal(keras.initializers.Initializer):
    """Drawn by NumPy, so that one seed gives one network on every back end."""

    def __init__(self, variance: float, seed: int) -> None:
        self.variance, self.seed = variance, seed

    def __call__(self, shape: Sequence[int], dtype: str | None = None) -> Tensor:
        normal = np.random.default_rng(self.seed).standard_normal(tuple(shape), np.float32)
        deviation = math.sqrt(self.variance / math.prod(shape[:-1]))
        return ops.convert_to_tensor(deviation * normal, dtype)

    def get_config(self) -> dict[str, Any]:
        return {"variance": self.variance, "seed": self.seed}


def _spatial_mean(x: Tensor) -> Tensor:
    # One axis at a time. Over all three at once, TensorFlow's float32 sum drifts on a large volume.
    for axis in _SPACE:
        x = ops.mean(x, axis=axis, keepdims=True)
    return x


def norm_activate(x: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    # Statistics run in float32: the square of an activation of 300 passes float16's 65,504.
    wide = ops.cast(x, "float32")
    centred = wide - _spatial_mean(wide)
    variance = _spatial_mean(ops.square(centred))
    normal = centred * (scale * ops.rsqrt(variance + EPSILON)) + offset
    return ops.leaky_relu(ops.cast(normal, x.dtype), SLOPE)


@keras.saving.register_keras_serializable("voxshard")
class NormActivation(keras.layers.Layer):
    """Instance normalisation, then a leaky ReLU."""

    def build(self, input_shape: Sequence[int | None]) -> None:
        shape = (input_shape[-1],)
        self.scale = self.add_weight(name="scale", shape=shape, initializer="ones", autocast=False)
        self.offset = self.add_weight(
            name="offset", shape=shape, initializer="zeros", autocast=False
        )
        self.function = norm_activate

    def call(self, x: Tensor) -> Tensor:
        return self.function(x, self.scale.value, self.offset.value)

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Sequence[int | None]:
        return input_shape


@keras.saving.register_keras_serializable("voxshard")
class Condition(keras.layers.Layer):
    """Scales and shifts each filter by a linear function of the covariates. It starts as nothing.

    Covariates given as constant channels would be subtracted again by the first normalisation.
    """

    def build(self, x_shape: Sequence[int | None], covariates_shape: Sequence[int | None]) -> None:
        shape = (covariates_shape[-1], x_shape[-1])
        self.gain = self.add_weight(name="gain", shape=shape, initializer="zeros")
        self.shift = self.add_weight(name="shift", shape=shape, initializer="zeros")

    def call(self, x: Tensor, covariates: Tensor) -> Tensor:
        gain, shift = (
            ops.reshape(ops.matmul(covariates, one), (-1, 1, 1, 1, one.shape[1]))
            for one in (self.gain, self.shift)
        )
        return x * (1 + gain) + shift

    def compute_output_shape(
        self, x_shape: Sequence[int | None], covariates_shape: Sequence[int | None]
    ) -> Sequence[int | None]:
        return x_shape


@keras.saving.register_keras_serializable("voxshard")
class StretchContrast(keras.layers.Layer):
    """Adds a channel for each row, which names a channel, a centre and a width.

    It is that channel as a viewer's narrow window would show it.
    """

    def __init__(self, rows: Sequence[Sequence[float]], **options: Any) -> None:
        super().__init__(**options)
        self.rows = [list(row) for row in rows]

    def call(self, x: Tensor) -> Tensor:
        windows = [
            ops.tanh((x[..., int(channel), None] - centre) / width)
            for channel, centre, width in self.rows
        ]
        return ops.concatenate([x, *windows], axis=-1)

    def compute_output_shape(self, input_shape: Sequence[Any]) -> Sequence[int | None]:
        return (*input_shape[:4], input_shape[4] + len(self.rows))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "rows": self.rows}


def _ceil_divide(size: Any, step: int) -> Any:
    # Not `-size % step`, which comes out negative after an ONNX export.
    return None if size is None else (size + step - 1) // step


@keras.saving.register_keras_serializable("voxshard")
class PadToMultiple(keras.layers.Layer):
    """Pads X, Y and Z at their ends, so that every stride divides them."""

    def __init__(self, multiple: Sequence[int], **options: Any) -> None:
        super().__init__(**options)
        self.multiple = tuple(multiple)

    def call(self, x: Tensor) -> Tensor:
        sizes = zip(ops.shape(x)[1:4], self.multiple, strict=True)
        extra = [_ceil_divide(size, step) * step - size for size, step in sizes]
        if all(isinstance(size, int) and size == 0 for size in extra):
            return x
        # The extra axis keeps TensorFlow's oneDNN pass from folding this into the next convolution,
        # which would then lose its own "same" padding.
        padded = ops.pad(
            ops.expand_dims(x, 0), [[0, 0], [0, 0], *([0, size] for size in extra), [0, 0]]
        )
        return ops.squeeze(padded, 0)

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Sequence[int | None]:
        sizes = zip(input_shape[1:4], self.multiple, strict=True)
        padded = [size and _ceil_divide(size, step) * step for size, step in sizes]
        return (input_shape[0], *padded, input_shape[4])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "multiple": self.multiple}


@keras.saving.register_keras_serializable("voxshard")
class CropLike(keras.layers.Layer):
    """Cuts `x` back to the spatial size of `reference`, divided by `stride` and rounded up."""

    def __init__(self, stride: Sequence[int] = (1, 1, 1), **options: Any) -> None:
        super().__init__(**options)
        self.stride = tuple(stride)

    def call(self, x: Tensor, reference: Tensor) -> Tensor:
        sizes = zip(ops.shape(reference)[1:4], self.stride, strict=True)
        nx, ny, nz = (_ceil_divide(size, step) for size, step in sizes)
        return x[:, :nx, :ny, :nz]

    def compute_output_shape(
        self, x_shape: Sequence[int | None], reference_shape: Sequence[int | None]
    ) -> Sequence[int | None]:
        sizes = map(_ceil_divide, reference_shape[1:4], self.stride)
        return (x_shape[0], *sizes, x_shape[4])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "stride": self.stride}
