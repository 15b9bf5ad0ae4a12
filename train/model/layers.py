"""The U-Net's layers that Keras does not have."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from train.model.wiring import EPSILON, SLOPE

Tensor = Any
# The axes X, Y and Z of a batch.
SPACE = (1, 2, 3)
# The pole of the filter that gives a cubic spline's coefficients. Its reach is about 12 voxels.
_POLE, _SPLINE_REACH = 2 - math.sqrt(3), 12


@keras.saving.register_keras_serializable("voxshard")
class HeNormal(keras.initializers.Initializer):
    """Draws first weights with NumPy, so that one seed gives one network on every back end."""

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
    for axis in SPACE:
        x = ops.mean(x, axis=axis, keepdims=True)
    return x


def norm_activate(x: Tensor, scale: Tensor, offset: Tensor) -> Tensor:
    """Normalises each channel of each sample, and applies a leaky ReLU."""
    # Statistics run in float32: the square of an activation of 300 passes float16's 65,504.
    wide = ops.cast(x, "float32")
    centred = wide - _spatial_mean(wide)
    variance = _spatial_mean(ops.square(centred))
    normal = centred * (scale * ops.rsqrt(variance + EPSILON)) + offset
    return ops.leaky_relu(ops.cast(normal, x.dtype), SLOPE)


@keras.saving.register_keras_serializable("voxshard")
class NormActivation(keras.layers.Layer):
    """Applies instance normalisation, then a leaky ReLU."""

    def build(self, input_shape: Sequence[int | None]) -> None:
        shape = (input_shape[-1],)
        self.scale = self.add_weight(name="scale", shape=shape, initializer="ones", autocast=False)
        self.offset = self.add_weight(
            name="offset", shape=shape, initializer="zeros", autocast=False
        )

    def call(self, x: Tensor) -> Tensor:
        return norm_activate(x, self.scale.value, self.offset.value)

    def compute_output_shape(self, input_shape: Sequence[int | None]) -> Sequence[int | None]:
        return input_shape


@keras.saving.register_keras_serializable("voxshard")
class Condition(keras.layers.Layer):
    """Scales and shifts each filter by a linear function of the covariates (FiLM).

    It starts as the identity. Covariates given as constant channels would be subtracted again by
    the first normalisation.
    """

    def build(self, x_shape: Sequence[int | None], covariates_shape: Sequence[int | None]) -> None:
        shape = (covariates_shape[-1], x_shape[-1])
        self.gain = self.add_weight(name="gain", shape=shape, initializer="zeros")
        self.shift = self.add_weight(name="shift", shape=shape, initializer="zeros")

    def call(self, x: Tensor, covariates: Tensor) -> Tensor:
        gain, shift = (
            ops.reshape(ops.matmul(covariates, matrix), (-1, 1, 1, 1, matrix.shape[1]))
            for matrix in (self.gain, self.shift)
        )
        return x * (1 + gain) + shift

    def compute_output_shape(
        self, x_shape: Sequence[int | None], covariates_shape: Sequence[int | None]
    ) -> Sequence[int | None]:
        return x_shape


@keras.saving.register_keras_serializable("voxshard")
class StretchContrast(keras.layers.Layer):
    """Appends channels that show others as a viewer's narrow window would.

    Each of `rows` names a channel, and the window's centre and width.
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
        if all(isinstance(size, int) for size in (nx, ny, nz)) and x.shape[1:4] == (nx, ny, nz):
            return x  # The gradient of a slice is a copy.
        return x[:, :nx, :ny, :nz]

    def compute_output_shape(
        self, x_shape: Sequence[int | None], reference_shape: Sequence[int | None]
    ) -> Sequence[int | None]:
        sizes = map(_ceil_divide, reference_shape[1:4], self.stride)
        return (x_shape[0], *sizes, x_shape[4])

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "stride": self.stride}


@keras.saving.register_keras_serializable("voxshard")
class Resample(keras.layers.Layer):
    """Resamples `x` to `factors` times the spatial size of `reference`.

    The weights are those of prep/core/resample.py's `Scale`, but computed in the graph, as an
    export does not know the sizes. Slices along `thick_axis` are picked, and never mixed. Along
    `cubic_axes` a spline interpolates. Otherwise a coarser voxel is the mean of those that it
    covers, and a finer one is interpolated linearly.
    """

    def __init__(
        self,
        factors: Sequence[float],
        thick_axis: int | None = None,
        cubic_axes: Sequence[int] = (),
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.factors = tuple(factors)
        self.thick_axis = thick_axis
        self.cubic_axes = tuple(cubic_axes)

    def call(self, x: Tensor, reference: Tensor) -> Tensor:
        for axis, factor in enumerate(self.factors):
            old, new = ops.shape(x)[axis + 1], _scaled(ops.shape(reference)[axis + 1], factor)
            if axis == self.thick_axis:
                nearest = (2 * ops.arange(new, dtype="int32") + 1) * old // (2 * new)
                x = ops.take(x, nearest, axis=axis + 1)
            else:
                weights = _cubic_weights if axis in self.cubic_axes else _mean_weights
                x = ops.moveaxis(ops.moveaxis(x, axis + 1, -1) @ weights(old, new), -1, axis + 1)
        return x

    def compute_output_shape(
        self, x_shape: Sequence[int | None], reference_shape: Sequence[int | None]
    ) -> Sequence[int | None]:
        sizes = zip(reference_shape[1:4], self.factors, strict=True)
        return (x_shape[0], *(size and _scaled(size, factor) for size, factor in sizes), x_shape[4])

    def get_config(self) -> dict[str, Any]:
        axes = {"thick_axis": self.thick_axis, "cubic_axes": self.cubic_axes}
        return {**super().get_config(), "factors": self.factors, **axes}


def _scaled(size: Any, factor: float) -> Any:
    if factor == 1:
        return size
    if isinstance(size, int):
        return max(1, round(size * factor))
    return ops.maximum(1, ops.cast(ops.round(ops.cast(size, "float32") * factor), "int32"))


def _mean_weights(old: Any, new: Any) -> Tensor:
    """Makes the old × new matrix that averages over a new voxel, or an old one if it is larger."""
    step = ops.cast(old, "float32") / ops.cast(new, "float32")
    half = ops.maximum(step, 1.0) / 2
    middles = (ops.arange(new, dtype="float32") + 0.5) * step
    starts = ops.arange(old, dtype="float32")[:, None]
    shared = ops.relu(ops.minimum(starts + 1, middles + half) - ops.maximum(starts, middles - half))
    return shared / ops.sum(shared, axis=0)


def _cubic_weights(old: Any, new: Any) -> Tensor:
    """Makes the old × new matrix that repeats the edge voxels, fits a spline and samples it."""
    size = ops.cast(old, "float32")
    knots = ops.arange(old + 2 * _SPLINE_REACH, dtype="float32") - _SPLINE_REACH
    nearest = ops.minimum(ops.relu(knots), size - 1)
    extend = ops.relu(1 - ops.abs(ops.arange(old, dtype="float32")[:, None] - nearest))
    apart = ops.abs(knots[:, None] - knots)
    fit = math.sqrt(3) * ops.cos(math.pi * apart) * ops.exp(math.log(_POLE) * apart)
    middles = (ops.arange(new, dtype="float32") + 0.5) * size / ops.cast(new, "float32") - 0.5
    away = ops.abs(knots[:, None] - middles)
    basis = (ops.relu(2 - away) ** 3 - 4 * ops.relu(1 - away) ** 3) / 6
    return extend @ fit @ basis
