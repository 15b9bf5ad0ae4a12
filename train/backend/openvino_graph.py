"""Supplies the U-Net's layers as OpenVINO's operations."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from prep.cohort.network import total_stride
from prep.core.grid import Shape
from train.config.covariates import width_of
from train.config.run_folder import RunConfig, check_weights
from train.config.settings import Stretch
from train.model.wiring import CONDITION, EPSILON, SLOPE, Layers, features, image_layers

# Convolutions are slow along a last axis shorter than this, so such a Z changes places with X.
_SHORT_AXIS = 32
# The least and the most that a convolution reads, by its name, for those that run in 8 bits.
Ranges = dict[
    str,
    tuple[
        Annotated[float, msgspec.Meta(ge=-1e9, le=0)], Annotated[float, msgspec.Meta(ge=1, le=1e9)]
    ],
]


class _Expanded(NamedTuple):
    """A transposed convolution that is yet to be applied to `x`, and a skip to put beside it."""

    x: Any
    kernel: np.ndarray
    stride: list[int]
    skip: Any = None

    @property
    def width(self) -> int:
        return int(self.kernel.shape[1] + self.skip.get_output_shape(0)[1])

    def convolved(self, ops: Any, kernel: np.ndarray, before: list[int], after: list[int]) -> Any:
        """Convolves the two. No activation lies between the kernels, so they make one."""
        of_x, of_skip = np.split(kernel, [self.kernel.shape[1]], axis=1)
        size = kernel.shape[2:]
        both = np.zeros((len(self.kernel), len(kernel), *np.add(size, self.stride) - 1), np.float32)
        for place in np.ndindex(*self.stride):
            box = map(slice, place, np.add(place, size))
            both[:, :, *box] += np.tensordot(
                self.kernel[:, :, *place], np.flip(of_x, (2, 3, 4)), (1, 1)
            )
        expanded = ops.convolution_backprop_data(
            self.x, ops.constant(both), self.stride, pads_begin=after, pads_end=before
        )
        unit = [1, 1, 1]
        return ops.add(
            ops.convolution(self.skip, of_skip.copy(), unit, before, after, unit), expanded
        )


def build_model(
    openvino: Any,
    config: RunConfig,
    weights: Mapping[str, np.ndarray],
    window: Shape,
    precision: str,
    ranges: Ranges,
    *,
    before_head: bool,
) -> Any:
    """Builds the U-Net from OpenVINO's operations, for one window and its covariates, if any."""
    ops = openvino.opset13
    settings = config.settings
    image = ops.parameter([1, *window, len(config.plan.channels)], np.float32)
    row = ops.parameter([1, width_of(config.encoding)], np.float32)
    axes = [2, 1, 0] if window[2] < min(window[0], _SHORT_AXIS) else [0, 1, 2]
    channels_first = [0, 4, *(axis + 1 for axis in axes)]

    # It spares a seventh of the time. In 16 bits, the larger transposed kernel costs as much again.
    merges = precision == "float32" and not settings.network.light

    def ordered(sizes: Sequence[int] | np.ndarray) -> list[int]:
        return [int(sizes[axis]) for axis in axes]

    def weight(name: str, *shape: int) -> np.ndarray:
        check_weights({name: shape}, weights)
        return weights[name].astype(np.float32)

    def width(x: Any) -> int:
        return x.width if isinstance(x, _Expanded) else int(x.get_output_shape(0)[1])

    def by_filter(name: str, x: Any) -> np.ndarray:
        return weight(name, width(x)).reshape(1, -1, 1, 1, 1)

    def convolve(
        name: str, x: Any, filters: int, kernel: Sequence[int], stride: Sequence[int]
    ) -> Any:
        values = weight(f"{name}/kernel", *kernel, width(x), filters).transpose(4, 3, *axes)
        # Keras's "same": of an odd amount of padding, the end gets more.
        extra = np.maximum(np.subtract(kernel, stride), 0)
        before, after = ordered(extra // 2), ordered(extra - extra // 2)
        if isinstance(x, _Expanded):
            return x.convolved(ops, values, before, after)
        operands = (
            _in_eight_bits(ops, x, values, *ranges[name]) if name in ranges else (x, values.copy())
        )
        return ops.convolution(*operands, ordered(stride), before, after, [1, 1, 1], name=name)

    def expand(name: str, x: Any, filters: int, stride: Sequence[int]) -> Any:
        values = weight(f"{name}/kernel", *stride, filters, width(x)).transpose(4, 3, *axes)
        if merges:
            return _Expanded(x, values, ordered(stride))
        return ops.convolution_backprop_data(x, ops.constant(values.copy()), ordered(stride))

    def concatenate(_: str, parts: list[Any]) -> Any:
        return parts[0]._replace(skip=parts[1]) if merges else ops.concat(parts, 1)

    def activate(name: str, x: Any) -> Any:
        normal = ops.mvn(x, np.array([2, 3, 4]), True, EPSILON, "inside_sqrt")
        scaled = ops.multiply(normal, by_filter(f"{name}/scale", x))
        return ops.prelu(
            ops.add(scaled, by_filter(f"{name}/offset", x)), np.full(1, SLOPE, np.float32)
        )

    def condition(name: str, x: Any) -> Any:
        if not config.encoding:
            return x
        sizes = width_of(config.encoding), width(x)
        gain, shift = (
            ops.unsqueeze(ops.matmul(row, weight(f"{name}/{key}", *sizes), False, False), [2, 3, 4])
            for key in ("gain", "shift")
        )
        return ops.add(ops.multiply(x, ops.add(gain, np.float32(1))), shift)

    def stretch(x: Any, band: Stretch) -> Any:
        centred = ops.subtract(ops.gather(x, [band.channel], 1), np.float32(band.centre))
        return ops.tanh(ops.divide(centred, np.float32(band.width)))

    x = ops.transpose(image, channels_first)
    stretched = [stretch(x, band) for band in settings.stretch]
    x = ops.concat([x, *stretched], 1) if stretched else x
    padding = ordered(-np.array(window) % total_stride(settings.network))
    x = ops.pad(x, [0] * 5, [0, 0, *padding], "constant") if any(padding) else x
    layers = Layers(
        convolve,
        expand,
        activate,
        condition,
        add=lambda _, parts: ops.add(*parts),
        concatenate=concatenate,
    )
    x = features(settings.network, layers, x)
    if not before_head:
        x = convolve("head", x, len(config.targets.output_names), (1, 1, 1), (1, 1, 1))
        x = condition(f"head{CONDITION}", ops.add(x, by_filter("head/bias", x)))
    x = ops.slice(x, [0, 0, 0], ordered(window), [1, 1, 1], [2, 3, 4]) if any(padding) else x
    inputs = [image, row] if config.encoding else [image]
    return openvino.Model([ops.transpose(x, np.argsort(channels_first))], inputs)


def with_extremes(openvino: Any, model: Any, config: RunConfig) -> Any:
    """Adds an output, with the least and the most that it reads, for each inner convolution.

    Those that read the image or give the logits are little work, and need their precision.
    """
    ops, outputs = openvino.opset13, []
    for node in model.get_ordered_ops():
        name = node.get_friendly_name()
        if name.endswith("_conv") and name not in image_layers(config.settings.network):
            x = ops.reshape(node.input_value(0), [1, -1], False)
            outputs.append(ops.concat([ops.reduce_min(x, [1]), ops.reduce_max(x, [1])], 0))
            outputs[-1].output(0).set_names({name})
    return openvino.Model([*model.get_results(), *map(ops.result, outputs)], model.get_parameters())


def _in_eight_bits(
    ops: Any, x: Any, kernel: np.ndarray, low: float, high: float
) -> tuple[Any, Any]:
    """Rounds a convolution's input and each of its filters, so that OpenVINO uses integers."""
    step = (high - low) / 255
    # Zero must be one of the levels, as the input is padded with it.
    ends = [np.float32(step * (round(low / step) + level)) for level in (0, 255)]
    most = np.abs(kernel).max(axis=(1, 2, 3, 4), keepdims=True).clip(min=1e-12)
    return (
        ops.fake_quantize(x, *ends, *ends, 256),
        ops.fake_quantize(kernel.copy(), -most, most, -most, most, 255),
    )
