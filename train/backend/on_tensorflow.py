"""TensorFlow behind the interface of `Backend`."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np
import tensorflow as tf

from train.backend.interface import (
    Device,
    Function,
    Tensor,
    graphics_cards,
    processor,
    processor_flags,
)
from train.backend.kernels import MatmulConv3DTranspose, PlanewiseConv3D
from train.model.unet import LayerTypes


def find() -> "OnTensorFlow":
    """Finds the GPUs that TensorFlow sees, or else the CPU."""
    gpus = tf.config.list_logical_devices("GPU")
    if not gpus:
        names = tuple(cpu.name for cpu in tf.config.list_logical_devices("CPU"))
        fast = bool(processor_flags() & {"avx512_bf16", "amx_bf16"})
        return OnTensorFlow(processor(len(names), fast_bfloat16=fast), names)
    visible = tf.config.get_visible_devices("GPU")
    details = list(map(tf.config.experimental.get_device_details, visible))
    capability = min(card.get("compute_capability", (7, 0))[0] for card in details)
    cards = [card.get("device_name", "GPU") for card in details]
    device = graphics_cards(cards, [capability] * len(gpus), _gpu_memory_bytes())
    return OnTensorFlow(device, tuple(gpu.name for gpu in gpus))


@cache
def _gpu_memory_bytes() -> int:
    # A session takes the program's visible devices and memory growth; `list_local_devices` doesn't.
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        devices = session.list_devices()
    return min(device.memory_limit_bytes for device in devices if device.device_type == "GPU")


@dataclass(frozen=True)
class OnTensorFlow:
    """Implements `Backend`. A split batch is a list of shares, and device 0 has the weights."""

    device: Device
    names: tuple[str, ...]
    name = "TensorFlow"

    def first_devices(self, count: int) -> Self:
        device = dataclasses.replace(self.device, count=count)
        return dataclasses.replace(self, device=device, names=self.names[:count])

    def peak_bytes(self) -> int | None:
        if "GPU" not in self.names[0]:
            return None
        return tf.config.experimental.get_memory_info(self.names[0])["peak"]

    def put(self, arrays: Any) -> Any:
        return _placed(arrays, self.names[0])

    def split(self, batch: Any) -> Any:
        if len(self.names) == 1:
            return [self.put(batch)]
        with tf.device("CPU:0"):
            shares = zip(*(tf.split(field, len(self.names)) for field in batch), strict=True)
        pairs = zip(shares, self.names, strict=True)
        return [_placed(type(batch)(*share), name) for share, name in pairs]

    def layer_types(self, *, any_size: bool = False) -> LayerTypes:
        flags = frozenset() if self.device.is_gpu else processor_flags()
        if "sse2" in flags and "avx512f" not in flags:
            return LayerTypes(PlanewiseConv3D, MatmulConv3DTranspose)
        return LayerTypes() if any_size else LayerTypes(expansion=MatmulConv3DTranspose)

    def compile(self, function: Function, *, with_matrix_products: bool = False) -> Function:
        # On a CPU, XLA's convolutions are far slower than oneDNN's.
        with_xla = self.device.is_gpu or not with_matrix_products
        return _traced(function, with_xla)

    def gradients(self, function: Function, weights: list[Tensor]) -> tuple[Any, list[Tensor]]:
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(weights)
            number, by_product = function(weights)
        return by_product, tape.gradient(number, weights, unconnected_gradients="zero")

    def on_each_device(self, function: Function) -> Function:
        def on_each(shares: Sequence[Any]) -> list[Any]:
            results = []
            for name, share in zip(self.names, shares, strict=True):
                with tf.device(name):
                    results.append(function(share))
            return results

        return on_each

    def summed_over_devices(self, function: Function) -> Function:
        # Not `MirroredStrategy`, under which a compiled function would be made for one device.
        def summed(whole: Any, shares: Sequence[Any]) -> Any:
            results = self.on_each_device(lambda share: function(whole, share))(shares)
            with tf.device(self.names[0]):
                return tf.nest.map_structure(lambda *parts: tf.add_n(parts), *results)

        return summed

    def as_one_call(self, function: Function) -> Function:
        traced = _traced(function, False)

        def call(*arguments: Any) -> Any:
            # Outside a graph, copying even the learning rate to a GPU waits for its queued work.
            with tf.device("CPU:0"):
                tensors = [tf.constant(a) if isinstance(a, np.ndarray) else a for a in arguments]
            return traced(*tensors)

        return call


def _traced(function: Function, with_xla: bool) -> Function:
    traced = tf.function(function, jit_compile=with_xla, autograph=False)
    # One trace for each shape is what we ask for. TensorFlow has no public way to say so, and
    # if this attribute goes, the worst outcome is a warning.
    traced._omit_frequent_tracing_warning = True
    return traced


def _placed(arrays: Any, name: str) -> Any:
    with tf.device(name):
        return tf.nest.map_structure(tf.identity, arrays)
