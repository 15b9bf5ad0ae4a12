"""JAX behind the interface of `Backend`. Nothing here needs TensorFlow."""

import dataclasses
import logging
import os
from dataclasses import dataclass
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from prep.core.advice import as_typed
from prep.core.findings import JobError
from train.backend.interface import Device, Function, Tensor, graphics_cards, processor
from train.backend.kernels import MatmulConv3DTranspose, PlanewiseConv3D
from train.backend.memory import is_out_of_memory
from train.model.unet import LayerTypes

logger = logging.getLogger(__name__)

_AXIS = "batch"
_WHOLE, _SPLIT = PartitionSpec(), PartitionSpec(_AXIS)


def find() -> "OnJax":
    """Finds the GPUs that JAX sees, or else the CPU."""
    try:
        handles = tuple(jax.local_devices())
    except RuntimeError as error:
        raise JobError(
            f"JAX cannot start: {error}\n"
            f"To see why, run: {as_typed('voxshard doctor')} --backend jax"
        ) from None
    if handles[0].platform == "cpu":
        return OnJax(processor(len(handles), fast_bfloat16=False), handles)
    capabilities = [float(getattr(handle, "compute_capability", 7)) for handle in handles]
    # Without its own allocator, JAX does not tell. Then only a failed step lowers the size.
    memory_bytes = min((gpu.memory_stats() or {}).get("bytes_limit", 2**50) for gpu in handles)
    names = [handle.device_kind for handle in handles]
    return OnJax(graphics_cards(names, capabilities, memory_bytes), handles)


@dataclass(frozen=True)
class OnJax:
    """Implements `Backend`. A split batch is a sharded array, and every device has the weights."""

    device: Device
    handles: tuple[Any, ...]
    name = "JAX"

    def first_devices(self, count: int) -> Self:
        device = dataclasses.replace(self.device, count=count)
        return dataclasses.replace(self, device=device, handles=self.handles[:count])

    def peak_bytes(self) -> int | None:
        return (self.handles[0].memory_stats() or {}).get("peak_bytes_in_use")

    def put(self, arrays: Any) -> Any:
        return jax.device_put(arrays, self._sharding(_WHOLE))

    def split(self, batch: Any) -> Any:
        return jax.device_put(batch, self._sharding(_SPLIT))

    def layer_types(self, *, any_size: bool = False) -> LayerTypes:
        if self.device.is_gpu:
            return LayerTypes(expansion=MatmulConv3DTranspose)
        return LayerTypes(PlanewiseConv3D, MatmulConv3DTranspose)

    def compile(self, function: Function, *, with_matrix_products: bool = False) -> Function:
        user_chose_layout = "xla_gpu_force_conv" in os.environ.get("XLA_FLAGS", "")
        if with_matrix_products and self.device.is_gpu and not user_chose_layout:
            return _ChannelsLast(function)
        return jax.jit(function)

    def gradients(self, function: Function, weights: list[Tensor]) -> tuple[Any, list[Tensor]]:
        gradients, by_product = jax.grad(function, has_aux=True)(weights)
        return by_product, gradients

    def on_each_device(self, function: Function) -> Function:
        if len(self.handles) == 1:
            return function
        return self.compile(self._mapped(function, _SPLIT, _SPLIT))

    def summed_over_devices(self, function: Function) -> Function:
        if len(self.handles) == 1:
            return function
        # Only the outermost program may have options for the compiler.
        inner = getattr(function, "__wrapped__", function)

        def summed(whole: Any, share: Any) -> Any:
            return jax.lax.psum(inner(whole, share), _AXIS)

        mapped = self._mapped(summed, (_WHOLE, _SPLIT), _WHOLE)
        return self.compile(mapped, with_matrix_products=True)

    def as_one_call(self, function: Function) -> Function:
        return function  # JAX queues each call and returns.

    @property
    def _mesh(self) -> Mesh:
        return Mesh(np.array(self.handles), (_AXIS,))

    def _sharding(self, parts: PartitionSpec) -> Any:
        return self.handles[0] if len(self.handles) == 1 else NamedSharding(self._mesh, parts)

    def _mapped(self, function: Function, takes: Any, gives: Any) -> Function:
        # With the check, JAX would sum the weights' gradients by itself, and we a second time.
        mesh = self._mesh
        return jax.shard_map(function, mesh=mesh, in_specs=takes, out_specs=gives, check_vma=False)


class _ChannelsLast:
    """Compiles a function with its convolutions' channels last, as tensor cores read them.

    XLA puts them first, and cuDNN must then transpose every input and result. But cuDNN has kernels
    for fewer cases with channels last, so a program that fails is compiled again in XLA's layout.
    """

    def __init__(self, function: Function) -> None:
        self.__wrapped__ = function
        self._fell_back = False
        self.program = jax.jit(function, compiler_options={"xla_gpu_force_conv_nhwc": True})

    def __call__(self, *arguments: Any) -> Any:
        try:
            return self.program(*arguments)
        except jax.errors.JaxRuntimeError as error:
            if self._fell_back or is_out_of_memory(error, surely=True):
                raise
            cause = str(error).partition("\n")[0][:200]
            logger.warning("compiling again, with channels first, after: %s", cause)
            self.program = jax.jit(self.__wrapped__)
            self._fell_back = True
            return self.program(*arguments)
