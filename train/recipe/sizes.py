"""Chooses the largest patch, batch and network that get enough steps in the budget."""

import dataclasses
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np

from prep.cohort.network import is_2d, network_for, shrink_patch, total_stride
from prep.core.findings import UsageError, sizes_text
from prep.core.grid import Shape, Spacing, as_shape
from prep.core.plan import Network, Plan
from train.backend.interface import Device
from train.backend.memory import LOWER_FOR_TRAINING
from train.config.fine_tuning import require_same_network
from train.config.run_folder import RunConfig
from train.config.settings import OwnNetwork, Requested
from train.recipe.cost import step_bytes, step_work, usual_work_per_second
from train.recipe.views import ViewPlanner

_USABLE_MEMORY = 0.8
_ANY = math.inf
# A stack of so few slices, each so many times thicker than a pixel is wide, is better seen in 2D.
_MOST_SLICES_FOR_2D, _THICKNESS_FOR_2D = 14, 4
# The share of a budget left for steps, beside checks and validation.
_FOR_STEPS = 0.85
# Each size that is timed must first be compiled, so only a few are.
_MOST_TIMED, _MOST_OUT_OF_MEMORY = 3, 6
# With no budget given: this many patches from each case, within these minutes.
_PATCHES_PER_CASE, _CPU_MINUTES, _GPU_MINUTES = 60, (10, 120), (30, 480)


class SizeLimits(NamedTuple):
    """Upper bounds on the plan's suggestions.

    A size beats the one before it once the budget buys `least_steps` of it.
    """

    least_steps: int
    patch_voxels: float
    batch_size: float
    filters: float
    max_filters: float = 128
    light: bool = True
    residual: bool = False
    # Whether it takes the plan's spacing and sees whole scans, as nnU-Net does.
    as_planned: bool = False


# For a run with no time limit to fit. The one for a GPU is nnU-Net's default.
_USUAL_ON_CPU = SizeLimits(4_000, 64**3, 2, 16)
_USUAL_ON_GPU = SizeLimits(50_000, _ANY, _ANY, _ANY, _ANY, light=False, as_planned=True)
# Many small steps learn more than a few large ones, so a run grows only once it has many steps.
SIZE_LIMITS = (
    SizeLimits(0, 32**3, 1, 16),
    SizeLimits(300, 48**3, 1, 16),
    SizeLimits(1_000, 48**3, 2, 16),
    _USUAL_ON_CPU,
    SizeLimits(5_000, 96**3, 2, 16),
    SizeLimits(6_000, _ANY, 2, 16),
    SizeLimits(7_000, _ANY, 2, 32, 256),
    _USUAL_ON_GPU,
    _USUAL_ON_GPU._replace(least_steps=250_000, residual=True),
)


def usual_limits(device: Device) -> SizeLimits:
    """Returns the limits for a run that has no time budget to fit."""
    return _USUAL_ON_GPU if device.is_gpu else _USUAL_ON_CPU


class Size(NamedTuple):
    """All that decides how large a step is, and what the network sees."""

    patch: Shape
    batch_size: int
    network: Network
    cut_for_memory: bool
    spacing_mm: Spacing
    coarse_mm: Spacing | None

    @property
    def shape(self) -> tuple[Shape, int, Network]:
        """Returns what decides the compiled step, whatever led to it."""
        return self.patch, self.batch_size, self.network


@dataclass(frozen=True)
class SizePlanner:
    """Turns limits into a size. What the user gave stands, and `init` is the run to fine-tune."""

    requested: Requested
    views: ViewPlanner
    device: Device
    # What the device has left for the step.
    memory_bytes: int
    outputs: int
    init: RunConfig | None
    own: OwnNetwork | None = None

    @property
    def plan(self) -> Plan:
        return self.views.plan

    @property
    def _has_fixed_size(self) -> bool:
        return bool(self.own and any(self.own.size))

    def size(self, limits: SizeLimits) -> Size:
        """Returns the largest size within the limits and the device's memory."""
        requested, plan = self.requested, self.plan
        replicas = self.device.count
        voxels = min(limits.patch_voxels, math.prod(plan.suggested.patch))
        spacing = self._spacing(limits, voxels)
        patch = self._patch(spacing, voxels, on_region=True)
        on_region = self._coarse(limits, spacing, patch) is not None
        if not on_region:
            patch = self._patch(spacing, voxels, on_region=False)

        def sized(patch: Shape, batch_size: int, cut: bool) -> Size:
            coarse = self._coarse(limits, spacing, patch) if on_region else None
            return Size(
                patch, batch_size, self._network(limits, patch, spacing), cut, spacing, coarse
            )

        wanted = min(plan.suggested.batch_size, limits.batch_size)
        batch_size = requested.batch_size or math.ceil(wanted / replicas) * replicas
        if batch_size % replicas:
            raise UsageError(
                f"a batch of {batch_size} does not divide among {replicas} devices. Use a "
                f"multiple of {replicas}."
            )
        size = sized(patch, batch_size, False)
        while self._bytes(size) > _USABLE_MEMORY * self.memory_bytes:
            if not requested.batch_size and batch_size > max(2, replicas):
                batch_size -= replicas
            elif not (requested.patch or self._has_fixed_size) and math.prod(patch) > 16**3:
                patch = shrink_patch(patch, spacing, int(0.8 * math.prod(patch)))
            else:
                break
            size = sized(patch, batch_size, True)
        if limits.residual and size.cut_for_memory:  # It is not worth a smaller patch.
            return self.size(limits._replace(residual=False))
        return size

    def too_small_for(self, size: Size) -> "SizePlanner":
        """Lowers the memory to what a size was estimated at, after that size has run out of it."""
        return dataclasses.replace(self, memory_bytes=min(self.memory_bytes, self._bytes(size)))

    def require_room(self, size: Size) -> None:
        """Refuses a size that a CPU has no memory for, as the system would kill the run unasked."""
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

    def _spacing(self, limits: SizeLimits, voxels: float) -> Spacing:
        requested, plan, init = self.requested, self.plan, self.init
        if requested.spacing:
            return requested.spacing
        if init and init.plan.spacing_mm == plan.spacing_mm:
            return init.scale.spacing_mm
        # A patch or a network that the user gives counts in the plan's voxels.
        if requested.patch or requested.network or self._has_fixed_size or limits.as_planned:
            return plan.spacing_mm
        return self.views.spacing(voxels)

    def _patch(self, spacing: Spacing, voxels: float, *, on_region: bool) -> Shape:
        wanted = self._wanted_patch(spacing, voxels, on_region=on_region)
        if not self.own:
            return wanted
        patch = as_shape([fixed or side for fixed, side in zip(self.own.size, wanted, strict=True)])
        if self.requested.patch not in (None, patch):
            raise UsageError(
                f"--patch is {sizes_text(wanted)}, but the input of {self.own.function} makes it "
                f"{sizes_text(patch)}. Leave out --patch, or give keras.Input None for each size."
            )
        return patch

    def _wanted_patch(self, spacing: Spacing, voxels: float, *, on_region: bool) -> Shape:
        requested, plan = self.requested, self.plan
        if requested.patch:
            return requested.patch
        is_free = on_region or spacing != plan.spacing_mm
        if is_free:
            patch = self.views.patch(spacing, voxels, on_region=on_region)
        elif math.prod(plan.suggested.patch) <= voxels:
            return plan.suggested.patch
        else:
            patch = shrink_patch(plan.suggested.patch, spacing, int(voxels))
        fixed = self.init.settings.network if self.init else requested.network
        if strides := self.own.multiple if self.own else fixed and total_stride(fixed):
            # Padding would be wasted work, and a last stage of one voxel normalises to nothing.
            stride = np.array(strides)
            whole = np.maximum(2, patch // stride) * stride
            patch = as_shape(whole if is_free else np.minimum(whole, plan.suggested.patch))
        return patch

    def _coarse(self, limits: SizeLimits, spacing: Spacing, patch: Shape) -> Spacing | None:
        if wanted := self.requested.coarse_spacing:
            return None if wanted == "none" else wanted
        return None if limits.as_planned else self.views.coarse_spacing(spacing, patch)

    def _network(self, limits: SizeLimits, patch: Shape, spacing: Spacing) -> Network:
        requested = self.requested
        inherited = self.init.settings.network if self.init and not self.own else None
        fixed = inherited or requested.network
        network = fixed or self._designed_network(limits, patch, spacing)
        if fixed and requested.dimensions == (3 if is_2d(fixed) else 2):
            raise UsageError("--init or network fixes the dimensions. Leave out --dimensions.")
        light = requested.architecture == "light" if requested.architecture else network.light
        network = msgspec.structs.replace(
            network,
            filters=requested.filters or network.filters,
            light=light and len(network.strides) > 1,
            residual=network.residual if requested.residual is None else requested.residual,
        )
        if self.init and not self.own:
            require_same_network(requested, self.init.settings)
        return network

    def _designed_network(self, limits: SizeLimits, patch: Shape, spacing: Spacing) -> Network:
        # Of equally coarse axes, the last: slices are usually axial.
        across = 2 - int(np.argmax(spacing[::-1]))
        is_stack = (
            spacing[across] >= _THICKNESS_FOR_2D * np.median(spacing)
            and self.views.scan(spacing)[across] <= _MOST_SLICES_FOR_2D
            and not limits.as_planned
        )
        stages = list(patch)
        if (self.requested.dimensions or (2 if is_stack else 3)) == 2:
            stages[across] = 1
        network = network_for(self.plan, stages, spacing)
        widest = _ANY if self.requested.architecture == "full" else limits.max_filters
        return msgspec.structs.replace(
            network,
            filters=int(min(network.filters, limits.filters)),
            max_filters=int(min(network.max_filters, widest)),
            # With two stages, a light network sees too little around each voxel.
            light=limits.light and len(network.strides) > 2,
            residual=network.residual or limits.residual,
        )


class BudgetChoice(NamedTuple):
    """What a budget buys. `steps` is an estimate, unless the user gave it."""

    planner: SizePlanner
    size: Size
    steps: int
    minutes: float | None
    # The next larger size and the steps that it would get, where time ruled it out.
    passed_over: tuple[Size, int] | None = None


@dataclass
class SizeSearch:
    """Finds the best size from the times of real steps, which its user measures and records."""

    planner: SizePlanner
    cases: int
    step_seconds: dict[Size, float] = field(default_factory=dict)
    # What compiling and timing the last size took, and so about what another would.
    trial_seconds: float = 0.0
    failures: int = 0

    def best(self, spent_seconds: float) -> BudgetChoice:
        """Chooses a size by the times so far. Once that size `is_timed`, the search is over."""
        minutes = self.planner.requested.minutes or self._usual_minutes()

        def steps_of(size: Size) -> int:
            left = 60 * minutes - spent_seconds - (0 if self.is_timed(size) else self.trial_seconds)
            return max(1, int(_FOR_STEPS * left / self._seconds(size)))

        sizes = [self.planner.size(limits) for limits in SIZE_LIMITS]
        counts = list(map(steps_of, sizes))
        rows = [n for n, limits in enumerate(SIZE_LIMITS) if counts[n] >= limits.least_steps]
        timed = [n for n, size in enumerate(sizes) if self.is_timed(size)]
        if timed and len(self.step_seconds) >= _MOST_TIMED:
            rows = [n for n in rows if n in timed] or timed[:1]
        elif timed and max(rows) < timed[0] and counts[max(rows)] <= counts[timed[0]]:
            rows = timed[:1]  # Compiling a smaller size would cost more steps than it gains.
        best = max(rows)
        larger = (
            (sizes[n], counts[n]) for n in range(best, len(sizes)) if counts[n] < counts[best]
        )
        return BudgetChoice(
            self.planner, sizes[best], counts[best], float(minutes), next(larger, None)
        )

    def is_timed(self, size: Size) -> bool:
        return any(size.shape == timed.shape for timed in self.step_seconds)

    def rule_out(self, size: Size, spent_seconds: float) -> bool:
        """Notes that a size ran out of memory, and tells whether a smaller one is left to try."""
        self.planner = self.planner.too_small_for(size)
        self.failures += 1
        has_smaller = self.best(spent_seconds).size.shape != size.shape
        return has_smaller and self.failures <= _MOST_OUT_OF_MEMORY

    def _seconds(self, size: Size) -> float:
        """Estimates the time of a step from the nearest size that was timed."""
        work = self._work(size)
        if not self.step_seconds:
            device = self.planner.device
            precision = device.precision(self.planner.requested.precision)
            return work / usual_work_per_second(device, precision)
        nearest = min(self.step_seconds, key=lambda timed: abs(math.log(self._work(timed) / work)))
        return self.step_seconds[nearest] * work / self._work(nearest)

    def _work(self, size: Size) -> float:
        work = step_work(size.network, size.patch, size.batch_size, len(self.planner.plan.channels))
        return self.planner.requested.accumulate * work

    def _usual_minutes(self) -> float:
        """Chooses a budget, in steps of five minutes, for a user who gave none."""
        limits = usual_limits(self.planner.device)
        size = self.planner.size(limits)
        steps = max(2 * limits.least_steps, _PATCHES_PER_CASE * self.cases / size.batch_size)
        least, most = _GPU_MINUTES if self.planner.device.is_gpu else _CPU_MINUTES
        return min(most, max(least, 5 * math.ceil(steps * self._seconds(size) / _FOR_STEPS / 300)))
