"""Settles what the user left open, from the plan and the device, with a reason for each choice."""

import math
from collections.abc import Sequence
from typing import Literal

import msgspec
import numpy as np

from prep.findings import UsageError, times
from prep.planning.network import design_network, fit_patch
from prep.planning.plan import Network, Plan
from prep.scans.grid import Shape
from train.device import Device
from train.inputs.batches import default_pool_mb
from train.run_folder import RunConfig
from train.settings import Settings
from train.targets import targets_of

# On a processor, many small steps learn more than a few large ones.
_CPU_FILTERS, _CPU_BATCH, _CPU_PATCH_VOXELS = 16, 2, 64**3
_DEFAULT_MINUTES = 30.0
_LEARNING_RATE, _FINE_TUNING_RATE = 3e-3, 1e-3
# Activations kept for the gradient, and the gradients themselves, for each filter of each stage.
_TENSORS_PER_STAGE = 16
_USABLE_MEMORY = 0.8
LOWER_MEMORY = "Lower --batch-size (--accumulate makes up for it), --patch or --filters."


def settle(
    requested: Settings, plan: Plan, device: Device, init: RunConfig | None
) -> tuple[Settings, list[str]]:
    notes = []
    suggested, replicas = plan.suggested, len(device.names)
    targets = targets_of(plan, requested.ignore_label, requested.regions)
    precision = device.precision(requested.precision)
    patch = requested.patch or suggested.patch
    batch_size = requested.batch_size or math.ceil(suggested.batch_size / replicas) * replicas
    if not device.is_gpu:
        batch_size = requested.batch_size or min(batch_size, _CPU_BATCH * replicas)
        if not requested.patch and math.prod(patch) > _CPU_PATCH_VOXELS:
            patch = fit_patch(patch, plan.spacing_mm, _CPU_PATCH_VOXELS)
    if batch_size % replicas:
        raise UsageError(
            f"a batch of {batch_size} does not divide among {replicas} devices. Use a multiple of "
            f"{replicas}."
        )

    def needed(patch: Shape, batch_size: int) -> int:
        network = _network(requested, plan, patch, device, init)
        return step_bytes(
            network,
            patch,
            batch_size // replicas,
            len(plan.channels),
            len(targets.output_names),
            precision,
        )

    roomy = patch, batch_size
    while needed(patch, batch_size) > _USABLE_MEMORY * device.memory_bytes:
        if not requested.batch_size and batch_size > max(2, replicas):
            batch_size -= replicas
        elif not requested.patch and math.prod(patch) > 16**3:
            patch = fit_patch(patch, plan.spacing_mm, int(0.8 * math.prod(patch)))
        else:
            break
    # A GPU that runs out raises an error. On a CPU the system would kill the run without a word.
    if not device.is_gpu and needed(patch, batch_size) > device.memory_bytes:
        raise UsageError(
            f"a batch of {batch_size} × {times(patch)} needs about "
            f"{needed(patch, batch_size) / 1e9:.1f} GB, and {device.memory_bytes / 1e9:.1f} GB "
            f"are free. {LOWER_MEMORY}"
        )
    network = _network(requested, plan, patch, device, init)
    if (patch, batch_size) != roomy:
        notes.append(f"The patch and batch are cut to fit {device.memory_bytes / 1e9:.1f} GB.")
    elif not device.is_gpu and not (requested.patch and requested.batch_size and requested.filters):
        notes.append(
            f"On a CPU the defaults are at most {_CPU_FILTERS} filters, a batch of {_CPU_BATCH} "
            "and 64³ voxels; --filters, --batch-size and --patch override them."
        )
    minutes = requested.minutes
    if not (requested.steps or minutes or requested.pace):
        minutes = _DEFAULT_MINUTES
        notes.append(f"No --minutes or --steps was given, so the run takes {minutes:g} minutes.")
    settled = msgspec.structs.replace(
        requested,
        minutes=minutes,
        precision=precision,
        patch=patch,
        batch_size=batch_size,
        filters=network.filters,
        network=network,
        learning_rate=requested.learning_rate or (_FINE_TUNING_RATE if init else _LEARNING_RATE),
        mirror_axes=_mirror_axes(requested, plan, device),
        ignore_label=targets.ignore_label,
        regions=dict(targets.regions),
        pool_mb=requested.pool_mb or default_pool_mb(),
    )
    return settled, notes


def _mirror_axes(requested: Settings, plan: Plan, device: Device) -> tuple[Literal[0, 1, 2], ...]:
    if requested.mirror_axes is not None:
        return tuple(sorted(set(requested.mirror_axes)))
    # Bodies are nearly symmetric from left to right, so that mirror image costs nothing to learn.
    # The others pay only in long runs, and each doubles the time of a prediction.
    return tuple(axis for axis in plan.suggested.mirror_axes if device.is_gpu or axis == 0)


def network_for(plan: Plan, patch: Sequence[int]) -> Network:
    """The plan's network, with its stages laid out anew if the patch is another."""
    network = plan.suggested.network
    if tuple(patch) == plan.suggested.patch:
        return network
    stages = design_network(patch, plan.spacing_mm)
    return msgspec.structs.replace(network, strides=stages.strides, kernels=stages.kernels)


def step_bytes(
    network: Network, patch: Shape, batch_size: int, channels: int, outputs: int, precision: str
) -> int:
    """An estimate of one step's memory on one device."""
    voxels = math.prod(patch) / np.cumprod(np.prod(network.strides, axis=1))
    widths = np.minimum(network.filters << np.arange(len(voxels)), network.max_filters)
    activations = _TENSORS_PER_STAGE * (4 if precision == "float32" else 2) * voxels @ widths
    loss_and_augmentation = 4 * voxels[0] * (8 * outputs + 12 * channels)
    parameters = 16 * 27 * 4.5 * widths @ widths
    return int(batch_size * (activations + loss_and_augmentation) + parameters)


def _network(
    requested: Settings, plan: Plan, patch: Shape, device: Device, init: RunConfig | None
) -> Network:
    if init is not None:
        if requested.filters not in (None, init.network.filters) or requested.network not in (
            None,
            init.network,
        ):
            raise UsageError(
                f"--init fixes the network, with {init.network.filters} filters. Leave out "
                "--filters and network."
            )
        return init.network
    network = requested.network or network_for(plan, patch)
    usual = (
        network.filters
        if device.is_gpu or requested.network
        else min(network.filters, _CPU_FILTERS)
    )
    return msgspec.structs.replace(network, filters=requested.filters or usual)
