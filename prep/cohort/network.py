"""Designs a U-Net's stages, patch and batch size by nnU-Net's rules.

The plan uses these rules to suggest the largest size. train/recipe uses them again for the smaller
sizes that a time budget allows.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import msgspec

from prep.core.grid import Shape, Spacing, as_shape
from prep.core.plan import Network, Plan

# Two patches of 128³, which with 32 base filters train within about 8 GB.
BATCH_VOXELS = 2 * 128**3
_MIN_HALVED = 8
_MAX_STAGES = 7


def design_network(patch: Sequence[int], spacing_mm: Spacing) -> Network:
    """Lays out the stages for a patch.

    An axis is halved while it has 8 voxels or more and is within twice the finest spacing.
    """
    sizes, spacing = list(patch), list(spacing_mm)
    strides: list[Shape] = [(1, 1, 1)]
    kernels: list[Shape] = []
    wide = [False] * 3
    while True:
        # A scan of one slice has no neighbours across it, however thin it is.
        steps = [step if n > 1 else math.inf for step, n in zip(spacing, sizes, strict=True)]
        wide = [was or step < 2 * min(steps) for was, step in zip(wide, steps, strict=True)]
        kernels.append(as_shape([3 if is_wide else 1 for is_wide in wide]))
        large = [axis for axis in range(3) if sizes[axis] >= _MIN_HALVED]
        halved = [a for a in large if spacing[a] < 2 * min(spacing[b] for b in large)]
        # A whole stage for one short axis adds little context for its many parameters.
        lone = len(large) == 1 and sizes[large[0]] < 2 * _MIN_HALVED
        if not halved or lone or len(strides) == _MAX_STAGES:
            return Network(tuple(strides), tuple(kernels))
        strides.append(as_shape([2 if axis in halved else 1 for axis in range(3)]))
        for axis in halved:
            sizes[axis] = math.ceil(sizes[axis] / 2)
            spacing[axis] *= 2


def network_for(plan: Plan, patch: Sequence[int], spacing_mm: Spacing | None = None) -> Network:
    """Returns the plan's network, with its stages laid out anew for another patch or spacing."""
    network = plan.suggested.network
    spacing_mm = spacing_mm or plan.spacing_mm
    if (tuple(patch), spacing_mm) == (plan.suggested.patch, plan.spacing_mm):
        return network
    stages = design_network(patch, spacing_mm)
    return msgspec.structs.replace(network, strides=stages.strides, kernels=stages.kernels)


def is_2d(network: Network) -> bool:
    """Tells whether there is an axis across which no kernel reaches."""
    return any(max(sides) == 1 for sides in zip(*network.kernels, strict=True))


def total_stride(network: Network) -> Shape:
    """Returns the factor by which each axis shrinks down to the last stage."""
    return as_shape([math.prod(along) for along in zip(*network.strides, strict=True)])


# Each call is a search of some milliseconds, and choosing a size repeats many of them.
@lru_cache(256)
def shrink_patch(shape: Shape, spacing_mm: Spacing, voxels: int) -> Shape:
    """Rounds `shape` up to the stride, and cuts its longest side in mm until it fits `voxels`."""
    wanted = list(shape)
    while True:
        strides = total_stride(design_network(wanted, spacing_mm))
        patch = [
            math.ceil(size / stride) * stride for size, stride in zip(wanted, strides, strict=True)
        ]
        if math.prod(patch) <= voxels or max(wanted) == 1:
            return as_shape(patch)
        longest = max(
            (a for a in range(3) if wanted[a] > 1), key=lambda a: wanted[a] * spacing_mm[a]
        )
        wanted[longest] -= 1


def suggest_batch_size(patch: Shape, data_set_voxels: int) -> int:
    """Counts the patches that `BATCH_VOXELS` hold, up to a twentieth of the data set."""
    return max(
        2, min(BATCH_VOXELS // math.prod(patch), round(0.05 * data_set_voxels / math.prod(patch)))
    )
