"""Settles what the user left open, from the plan, the device and the budget, with the reasons."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import msgspec

from prep.findings import sizes_text
from prep.limits import record_bytes
from prep.plan import Plan
from train.backend.device import Device
from train.config.run_folder import RunConfig
from train.config.settings import (
    AUGMENTATIONS,
    USUAL_FOREGROUND_SHARE,
    Requested,
    Settled,
    Strength,
)
from train.config.targets import targets_of
from train.inputs.pool import default_pool_mb
from train.sizing.budget import Allotment, allot
from train.sizing.sizes import Size, Sizer, usual_limits

_RATES = {"muon": 7e-3, "adamw": 3e-3}
_FINE_TUNING_SHARE = 1 / 3
# Decay acts at every step, so its rate falls with the square root of their number.
_DECAY_AT_ONE_STEP, _MOST_DECAY = 12, 0.4
# From here on, a run has steps to spare for whatever makes a model robust.
_LONG_RUN_STEPS = 25_000
# The patches drawn from each case before a network starts to learn the cases by heart.
_PATCHES_FOR_LIGHT, _PATCHES_FOR_FULL = 15, 100
# The steps that it takes to learn the mirror images other than left to right.
_STEPS_FOR_ALL_MIRRORS = 10_000
_SHORT_RUN_FOREGROUND_SHARE = 2 / 3
_GIVEN = "as given"


class Timer(NamedTuple):
    # The seconds of the budget that are gone.
    spent: Callable[[], float]
    # Compiles the step of a run with these settings, and gives its seconds.
    step: Callable[[Settled], float]


def settle(
    requested: Requested,
    plan: Plan,
    device: Device,
    init: RunConfig | None = None,
    *,
    cases: int,
    timer: Timer | None = None,
) -> tuple[Settled, list[str]]:
    """Returns the settings, and a line for each choice with its reason.

    `cases` is the number to train on. A run of given steps needs no `timer`.
    """
    outputs = len(targets_of(plan, requested.ignore_label, requested.regions).output_names)
    pool_mb = requested.pool_mb or default_pool_mb()
    pooled = min(
        pool_mb * 10**6, cases * record_bytes(plan.cohort.median_shape, len(plan.channels))
    )
    memory_bytes = device.memory_bytes - (0 if device.is_gpu else pooled // device.count)
    sizer = Sizer(
        requested, plan, device, memory_bytes, outputs, init.settings.network if init else None
    )
    if steps := requested.steps or sum(requested.pace or ()):
        # Nothing is timed, so that one seed gives one result.
        allotted = Allotment(sizer, sizer.size(usual_limits(device)), steps, requested.minutes)
    else:
        assert timer is not None
        allotted = allot(
            sizer, cases, timer.spent, lambda one: timer.step(_settled(one, cases, pool_mb)[0])
        )
    return _settled(allotted, cases, pool_mb)


def _settled(allotted: Allotment, cases: int, pool_mb: int) -> tuple[Settled, list[str]]:
    sizer, (patch, batch_size, network, _) = allotted.sizer, allotted.size
    requested, plan, init = sizer.requested, sizer.plan, sizer.inherited
    targets = targets_of(plan, requested.ignore_label, requested.regions)
    sizer.require_room(allotted.size)
    notes = _size_notes(allotted)

    def choose(name: str, value: Any, reason: str, show: Callable[[Any], str] = str) -> Any:
        if (given := getattr(requested, name)) is not None:
            value, reason = given, _GIVEN
        notes.append(f"{name.replace('_', ' ').capitalize()}: {show(value)} ({reason})")
        return value

    rate = _RATES[requested.optimiser] * (_FINE_TUNING_SHARE if init else 1)
    learning_rate = choose(
        "learning_rate",
        rate,
        "a third of the usual rate, to fine-tune" if init else f"usual for {requested.optimiser}",
        lambda rate: f"{rate:.2g}, falling to zero at the end",
    )
    weight_decay = choose(
        "weight_decay",
        round(min(_MOST_DECAY, _DECAY_AT_ONE_STEP / math.sqrt(allotted.steps)), 3),
        "the more steps, the less in each",
    )
    patches_per_case = allotted.steps * batch_size * requested.accumulate / cases
    augmentation = choose(
        "augmentation",
        *_strength(allotted.steps, patches_per_case),
        lambda strength: strength if isinstance(strength, str) else "as in the config",
    )
    foreground_share = choose(
        "foreground_share",
        *_foreground_share(plan, allotted),
        lambda share: f"{share:.0%} of patches",
    )
    deep_supervision = choose(
        "deep_supervision",
        not network.light,
        "in a light network it costs time and gains nothing" if network.light else "as in nnU-Net",
        lambda on: "on" if on else "off",
    )
    mirror_axes = choose(
        "mirror_axes",
        *_mirror_axes(plan, allotted.steps, patches_per_case),
        lambda axes: ", ".join("xyz"[axis] for axis in sorted(set(axes))) or "none",
    )
    choices = {
        "minutes": allotted.minutes,
        "precision": sizer.device.precision(requested.precision),
        "patch": patch,
        "batch_size": batch_size,
        "filters": network.filters,
        "architecture": "light" if network.light else "full",
        "network": network,
        "deep_supervision": deep_supervision,
        "learning_rate": learning_rate,
        "weight_decay": weight_decay,
        "foreground_share": foreground_share,
        "augmentation": AUGMENTATIONS.get(augmentation, augmentation),
        "mirror_axes": tuple(sorted(set(mirror_axes))),
        "ignore_label": targets.ignore_label,
        "regions": dict(targets.regions),
        "pool_mb": pool_mb,
    }
    return Settled(**msgspec.structs.asdict(requested) | choices), notes


def _size_notes(allotted: Allotment) -> list[str]:
    sizer = allotted.sizer
    requested, suggested = sizer.requested, sizer.plan.suggested
    size, timed = allotted.size, not (requested.steps or requested.pace)
    if not timed:
        budget = f"Budget: {allotted.steps:,} steps ({_GIVEN})"
    else:
        why = _GIVEN if requested.minutes else "to suit this device and data; --minutes sets it"
        minutes = f"{allotted.minutes:g} minute{'' if allotted.minutes == 1 else 's'}"
        budget = f"Budget: {minutes} ({why}), for roughly {allotted.steps:,} steps"
        if allotted.passed_over:
            larger, steps = allotted.passed_over
            budget += f"; {_difference(size, larger)} would get only {steps:,}"

    def reason(given: object, planned: bool, smaller: str) -> str:
        if given:
            return _GIVEN
        if planned:
            return "the plan's"
        if size.cut_for_memory:
            return f"cut to fit {sizer.memory_bytes / 1e9:.1f} GB"
        return smaller if timed else "the usual bound on a CPU"

    patch = reason(requested.patch, size.patch == suggested.patch, "cut to get more steps")
    batch = reason(
        requested.batch_size,
        size.batch_size >= suggested.batch_size,
        "many small steps learn more than a few large ones",
    )
    network = reason(
        requested.network or requested.init or requested.architecture or requested.filters,
        not size.network.light,
        "a larger one pays only with far more time",
    )
    accumulated = f" × {requested.accumulate} accumulated" if requested.accumulate > 1 else ""
    return [
        budget,
        f"Patch: {sizes_text(size.patch)} ({patch})",
        f"Batch: {size.batch_size}{accumulated} ({batch})",
        f"Network: {'light' if size.network.light else 'full'}, {len(size.network.strides)} "
        f"stages from {size.network.filters} filters ({network})",
    ]


def _difference(size: Size, larger: Size) -> str:
    if size.network.light != larger.network.light:
        return "the full network"
    if size.patch != larger.patch:
        return f"a patch of {sizes_text(larger.patch)}"
    if size.batch_size != larger.batch_size:
        return f"a batch of {larger.batch_size}"
    return f"{larger.network.filters} filters"


def _strength(steps: int, patches_per_case: float) -> tuple[Strength, str]:
    seen = f"about {patches_per_case:,.0f} patches come from each case"
    if steps >= _LONG_RUN_STEPS:
        return "full", "a long run has the steps to learn from it"
    if patches_per_case >= _PATCHES_FOR_FULL:
        return "full", f"{seen}, which would else be learnt by heart"
    if patches_per_case >= _PATCHES_FOR_LIGHT:
        return "light", f"{seen}: enough to need turns and zooms, too few for more"
    return "none", f"{seen}, so shifts and mirroring are enough"


def _foreground_share(plan: Plan, allotted: Allotment) -> tuple[float, str]:
    if allotted.steps < _LONG_RUN_STEPS and math.prod(plan.cohort.median_shape) > 8 * math.prod(
        allotted.size.patch
    ):
        return _SHORT_RUN_FOREGROUND_SHARE, "a short run would seldom meet the target by chance"
    return USUAL_FOREGROUND_SHARE, "as in nnU-Net"


def _mirror_axes(
    plan: Plan, steps: int, patches_per_case: float
) -> tuple[tuple[Literal[0, 1, 2], ...], str]:
    allowed = plan.suggested.mirror_axes
    if steps >= 2 * _LONG_RUN_STEPS or allowed in ((), (0,)):
        return allowed, "all that the plan allows"
    if steps >= _STEPS_FOR_ALL_MIRRORS and patches_per_case >= _PATCHES_FOR_FULL:
        return allowed, "all that the plan allows, since the run sees each case so often"
    # Bodies are nearly symmetric from left to right, so that mirror image costs nothing to learn.
    if 0 in allowed:
        return (0,), "the others pay only in long runs, and each doubles the time to predict"
    return (), "the labels differ by side, and the other axes pay only in long runs"
