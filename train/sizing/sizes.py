"""The sizes that a run can have, and each one's patch, batch and network for a given plan."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import msgspec
import numpy as np

from prep.findings import UsageError, sizes_text
from prep.plan import Network, Plan
from prep.planning.network import design_network, shrink_patch, total_stride
from prep.scans.grid import Shape, as_shape
from train.backend.device import Device
from train.backend.memory import LOWER_FOR_TRAINING
from train.config.settings import Requested
from train.sizing.cost import step_bytes

_USABLE_MEMORY = 0.8

# Each is a search of some milliseconds, and choosing a size asks for the same ones many times.
_shrunk = lru_cache(256)(shrink_patch)


class SizeLimits(NamedTuple):
    """A size that beats the one before it once the budget buys `least_steps` of it.

    Each number is an upper bound on the plan's own.
    """

    least_steps: int
    patch_voxels: float
    batch_size: float
    filters: float
    light: bool = True


# Many small steps learn more than a few large ones, so a run grows only once it has many steps.
SIZE_LIMITS = (
    SizeLimits(0, 32**3, 1, 16),
    SizeLimits(300, 48**3, 1, 16),
    SizeLimits(1_000, 48**3, 2, 16),
    SizeLimits(1_500, 64**3, 2, 16),
    SizeLimits(3_000, 96**3, 2, 16),
    SizeLimits(5_000, math.inf, 2, 16),
    SizeLimits(15_000, math.inf, 2, math.inf),
    SizeLimits(50_000, math.inf, math.inf, math.inf, light=False),
)


def usual_limits(device: Device) -> SizeLimits:
    """For a run with no time limit to fit."""
    return SIZE_LIMITS[-1] if device.is_gpu else SIZE_LIMITS[3]


class Size(NamedTuple):
    patch: Shape
    batch_size: int
    network: Network
    cut_for_memory: bool

    @property
    def shape(self) -> tuple[Shape, int, Network]:
        """Sizes with one shape have one step, whatever led to them."""
        return self.patch, self.batch_size, self.network


def network_for(plan: Plan, patch: Sequence[int]) -> Network:
    """The plan's network, with its stages laid out anew if the patch is another."""
    network = plan.suggested.network
    if tuple(patch) == plan.suggested.patch:
        return network
    stages = design_network(patch, plan.spacing_mm)
    return msgspec.structs.replace(network, strides=stages.strides, kernels=stages.kernels)


@dataclass(frozen=True)
class Sizer:
    """What the user gave stands whatever the limits. `inherited` is the network of `--init`."""

    requested: Requested
    plan: Plan
    device: Device
    # What the device has left for the step.
    memory_bytes: int
    outputs: int
    inherited: Network | None

    def size(self, limits: SizeLimits) -> Size:
        requested, plan, replicas = self.requested, self.plan, self.device.count
        patch = requested.patch or plan.suggested.patch
        if not requested.patch and math.prod(patch) > limits.patch_voxels:
            patch = _shrunk(patch, plan.spacing_mm, int(limits.patch_voxels))
            if given := self.inherited or requested.network:
                # Padding would be wasted work, and a last stage of one voxel normalises to nothing.
                stride = np.array(total_stride(given))
                whole = np.maximum(2, patch // stride) * stride
                patch = as_shape(np.minimum(whole, plan.suggested.patch))
        wanted = min(plan.suggested.batch_size, limits.batch_size)
        batch_size = requested.batch_size or math.ceil(wanted / replicas) * replicas
        if batch_size % replicas:
            raise UsageError(
                f"a batch of {batch_size} does not divide among {replicas} devices. Use a "
                f"multiple of {replicas}."
            )
        size = Size(patch, batch_size, self._network(limits, patch), False)
        while self._bytes(size) > _USABLE_MEMORY * self.memory_bytes:
            if not requested.batch_size and batch_size > max(2, replicas):
                batch_size -= replicas
            elif not requested.patch and math.prod(patch) > 16**3:
                patch = _shrunk(patch, plan.spacing_mm, int(0.8 * math.prod(patch)))
            else:
                break
            size = Size(patch, batch_size, self._network(limits, patch), True)
        return size

    def too_small_for(self, size: Size) -> "Sizer":
        """For a device on which that size has run out of memory, whatever the estimate said."""
        return dataclasses.replace(self, memory_bytes=min(self.memory_bytes, self._bytes(size)))

    def require_room(self, size: Size) -> None:
        """A GPU that runs out raises an error. On a CPU the system would kill the run unasked."""
        needed, free = self._bytes(size), max(0, self.memory_bytes)
        if not self.device.is_gpu and needed > free:
            raise UsageError(
                f"a batch of {size.batch_size} × {sizes_text(size.patch)} needs about "
                f"{needed / 1e9:.1f} GB, and {free / 1e9:.1f} GB are free beside the pool of cases "
                f"(pool_mb). {LOWER_FOR_TRAINING}"
            )

    def _bytes(self, size: Size) -> int:
        return step_bytes(
            size.network,
            size.patch,
            size.batch_size // self.device.count,
            len(self.plan.channels),
            self.outputs,
            self.device.precision(self.requested.precision),
        )

    def _network(self, limits: SizeLimits, patch: Shape) -> Network:
        requested = self.requested
        given = self.inherited or requested.network
        network = given or network_for(self.plan, patch)
        filters = network.filters if given else int(min(network.filters, limits.filters))
        # With two stages, a light network sees too little around each voxel.
        light = network.light if given else limits.light and len(network.strides) > 2
        if requested.architecture:
            light = requested.architecture == "light"
        network = msgspec.structs.replace(
            network, filters=requested.filters or filters, light=light and len(network.strides) > 1
        )
        if self.inherited and not self.inherited == network == (requested.network or network):
            raise UsageError(
                f"--init fixes the network, with {self.inherited.filters} filters. Leave out "
                "--filters, --architecture and network."
            )
        return network
