"""Fits a run to its budget: the largest size that still gets enough steps on this machine."""

import math
from collections.abc import Callable
from typing import NamedTuple

from train.sizing.cost import step_work
from train.sizing.sizes import SIZE_LIMITS, Size, Sizer, usual_limits

# The share of a budget left for steps, beside compiling, checks and validation.
_FOR_STEPS = 0.85
_COMPILING_SECONDS = 5
# With no budget given: this many patches from each case, within these minutes.
_PATCHES_PER_CASE, _CPU_MINUTES, _GPU_MINUTES = 60, (10, 120), (30, 480)


class Fit(NamedTuple):
    """`steps` is an estimate, unless the user gave it."""

    size: Size
    steps: int
    minutes: float | None
    # The next larger size and the steps that it would get, where time ruled it out.
    passed_over: tuple[Size, int] | None = None


def fit_budget(sizer: Sizer, cases: int, spent: float, speed: Callable[[], float]) -> Fit:
    """`speed` measures the machine, in `step_work` for each second.

    A run of given steps is never measured, so that one seed gives one result.
    """
    requested, usual = sizer.requested, usual_limits(sizer.device)
    if steps := requested.steps or sum(requested.pace or ()):
        return Fit(sizer.size(usual), steps, requested.minutes)
    per_second = speed()

    def seconds(size: Size) -> float:
        work = step_work(size.network, size.patch, size.batch_size, len(sizer.plan.channels))
        return requested.accumulate * work / per_second

    minutes = requested.minutes
    if minutes is None:
        size = sizer.size(usual)
        wanted = max(2 * usual.least_steps, _PATCHES_PER_CASE * cases / size.batch_size)
        least, most = _GPU_MINUTES if sizer.device.is_gpu else _CPU_MINUTES
        minutes = min(most, max(least, 5 * math.ceil(wanted * seconds(size) / _FOR_STEPS / 300)))
    available = max(0.0, _FOR_STEPS * (60 * minutes - spent - _COMPILING_SECONDS))
    sizes = [sizer.size(limits) for limits in SIZE_LIMITS]
    counts = [max(1, int(available / seconds(size))) for size in sizes]
    best = max(n for n, limits in enumerate(SIZE_LIMITS) if counts[n] >= limits.least_steps)
    larger = [(size, n) for size, n in zip(sizes, counts, strict=True) if n < counts[best]]
    return Fit(sizes[best], counts[best], float(minutes), larger[0] if larger else None)
