"""Settles what the user left open, from the plan, the masks, the device and the budget."""

import math
import re
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from prep.core.findings import BadCase, UsageError, first_few, sizes_text
from prep.core.grid import Spacing
from prep.core.limits import check_size, record_bytes
from prep.core.plan import Plan
from train.backend.interface import Device
from train.config.run_folder import RunConfig
from train.config.settings import (
    USUAL_FOREGROUND_SHARE,
    USUAL_LOSS,
    Requested,
    Settled,
    Stretch,
)
from train.config.targets import Targets, targets_of
from train.data.pool import default_pool_mb
from train.recipe.anatomy import Anatomy
from train.recipe.augmentation import LONG_RUN_STEPS, choose_augmentation, usual_mirror_axes
from train.recipe.notes import Chooser, size_notes
from train.recipe.own import own_choices, own_network_for
from train.recipe.self_training import self_training, self_training_text
from train.recipe.sizes import BudgetChoice, SizePlanner, SizeSearch, usual_limits
from train.recipe.views import ViewPlanner

_RATES = {"muon": 7e-3, "adamw": 3e-3}
_FINE_TUNING_SHARE = 1 / 3
# Decay acts at every step, so its rate falls with the square root of their number.
_DECAY_AT_ONE_STEP, _MOST_DECAY = 12, 0.4
_SHORT_RUN_FOREGROUND_SHARE = 2 / 3
_ON_REGION_SHARE = 0.9
# A window may be so much larger than the patch on each axis, if it then holds a whole scan.
_WINDOW_GROWTH = 0.25
# About the share of patches that must hold the rarest label, for each to have a Dice of its own.
_HELD_FOR_OWN_DICE = 0.5
# In standard deviations between a label's quartiles: what is flat, and the narrowest stretch.
_FLAT, _NARROWEST = 0.2, 0.1
_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")
_SIDES = {"left": "left", "lt": "left", "l": "left", "right": "right", "rt": "right", "r": "right"}
# How far a label's centre may lie from the middle of a pair, as a share of the pair's width.
_OFF_MIDLINE = 0.12


class Proposal(NamedTuple):
    """Complete settings, with a line on each choice. It is final unless it `needs_timing`."""

    settings: Settled
    notes: list[str]
    needs_timing: bool


class Recipe:
    """Settles a run's settings. `cases` is the number to train on, and `init` the run to fine-tune.
    `covariates` is the width of the second input, and self-training has `to_label` scans.

    Under a time budget, the choice depends on how long a real step takes. So the caller times the
    step of each proposal that needs it, reports back, and asks for the next.
    """

    def __init__(
        self,
        requested: Requested,
        plan: Plan,
        device: Device,
        init: RunConfig | None = None,
        *,
        cases: int,
        to_label: int = 0,
        anatomy: Anatomy | None = None,
        covariates: int = 0,
    ) -> None:
        targets = targets_of(plan, requested.ignore_label, requested.regions)
        outputs = len(targets.output_names)
        own = own_network_for(requested, plan, init, covariates)
        self._own_choices = own_choices(requested, targets, own)
        if own:  # Only the U-Net has these.
            requested = msgspec.structs.replace(
                requested, deep_supervision=False, stretch=(), window_growth=0.0
            )
        self._pool_mb = requested.pool_mb or default_pool_mb(on_cpu=not device.is_gpu)
        data_bytes = cases * record_bytes(plan.cohort.median_shape, len(plan.channels))
        memory_bytes = device.memory_bytes
        if not device.is_gpu:
            memory_bytes -= min(self._pool_mb * 10**6, data_bytes) // device.count
        for spacing in (requested.spacing, requested.coarse_spacing):
            if isinstance(spacing, tuple):
                _require_room_for(spacing, plan)
        views = ViewPlanner(plan, anatomy)
        planner = SizePlanner(requested, views, device, memory_bytes, outputs, init, own)
        self._search = SizeSearch(planner, cases)
        self._to_label = to_label

    def propose(self, spent_seconds: float = 0.0) -> Proposal:
        """Returns the best settings by what is known, with `spent_seconds` of the budget gone."""
        search, planner = self._search, self._search.planner
        steps = planner.requested.steps or sum(planner.requested.pace or ())
        if steps:  # Nothing is timed, so that one seed gives one result.
            size = planner.size(usual_limits(planner.device))
            budget = BudgetChoice(planner, size, steps, planner.requested.minutes)
        else:
            budget = search.best(spent_seconds)
        self._proposed = budget.size
        settings, notes = _settled(budget, search.cases, self._to_label, self._pool_mb)
        settings = msgspec.structs.replace(settings, **self._own_choices)
        return Proposal(settings, notes, needs_timing=not (steps or search.is_timed(budget.size)))

    def record_time(self, step_seconds: float, trial_seconds: float) -> None:
        """Notes how long the last proposal's step takes, and how long it took to find that out."""
        self._search.step_seconds[self._proposed] = step_seconds
        self._search.trial_seconds = trial_seconds

    def shrink(self, spent_seconds: float) -> bool:
        """Notes that the last proposal ran out of memory, and tells whether a smaller is left."""
        return self._search.rule_out(self._proposed, spent_seconds)


def _choose_from_masks(
    choose: Chooser, anatomy: Anatomy | None, plan: Plan, targets: Targets, init: RunConfig | None
) -> None:
    """Chooses the clean-up, the stretched channels and the labels that swap in a mirror image."""
    _check_named_labels(choose.requested, plan, targets)
    names = {label.value: label.name for label in targets.labels}
    choose("keep_largest", (), "", lambda values: ", ".join(names[value] for value in values))
    choose(
        "stray_ml",
        *_stray_ml(anatomy, targets, choose.requested),
        lambda limits: ", ".join(f"{ml:g} for {names[value]}" for value, ml in limits.items()),
    )
    stretch = _stretches(plan, anatomy) if anatomy else ()
    reason = "the plan's window flattens them"
    if init and len(init.plan.channels) == len(plan.channels):
        stretch, reason = init.settings.stretch, "as the weights of --init expect"
    choose("stretch", stretch, reason, lambda chosen: _stretch_text(chosen, plan))
    # Axes that the plan or the user allows are mirrored with no label changed.
    is_open = choose.requested.mirror_axes is None and 0 not in plan.suggested.mirror_axes
    choose(
        "mirror_pairs",
        _mirror_pairs(targets, anatomy) if anatomy and is_open else (),
        "they change places in a mirror image",
        lambda pairs: ", ".join(f"{names[first]} and {names[second]}" for first, second in pairs),
    )


def _require_room_for(spacing: Spacing, plan: Plan) -> None:
    shape = ViewPlanner(plan, None).scan(spacing)
    subject = f"at {sizes_text(spacing)} mm a scan would be"
    try:
        check_size(shape, len(plan.channels), subject, "Give a coarser spacing, in mm.", "")
    except BadCase as error:
        raise UsageError(str(error)) from None


def _settled(
    budget: BudgetChoice, cases: int, to_label: int, pool_mb: int
) -> tuple[Settled, list[str]]:
    """Makes every choice that follows from the size and the number of steps."""
    planner, size = budget.planner, budget.size
    requested, plan, init = planner.requested, planner.plan, planner.init
    patch, batch_size, network = size.shape
    targets = targets_of(plan, requested.ignore_label, requested.regions)
    planner.require_room(size)
    choose = Chooser(requested, size_notes(budget))
    rate = _RATES[requested.optimiser] * (_FINE_TUNING_SHARE if init else 1)
    choose(
        "learning_rate",
        rate,
        "a third of the usual rate, to fine-tune" if init else f"usual for {requested.optimiser}",
        lambda rate: f"{rate:.2g}, falling to zero at the end",
    )
    choose(
        "weight_decay",
        round(min(_MOST_DECAY, _DECAY_AT_ONE_STEP / math.sqrt(budget.steps)), 3),
        "the more steps, the less in each",
    )
    patches_per_case = budget.steps * batch_size * requested.accumulate / cases
    augmentation = choose_augmentation(choose, budget, cases, patches_per_case)
    choose(
        "foreground_share",
        *_foreground_share(budget),
        lambda share: f"{share:.0%} of patches",
    )
    choose(
        "deep_supervision",
        not network.light,
        "in a light network it costs time and gains nothing" if network.light else "as in nnU-Net",
        lambda on: "" if planner.own else "on" if on else "off",
    )
    _choose_from_masks(choose, planner.views.anatomy, plan, targets, init)
    mirror_axes = choose(
        "mirror_axes",
        *usual_mirror_axes(
            plan, budget.steps, patches_per_case, bool(choose.chosen["mirror_pairs"])
        ),
        lambda axes: ", ".join("xyz"[axis] for axis in sorted(set(axes))) or "none",
    )
    choose("batch_dice", *_batch_dice(budget), lambda on: "on" if on else "off")
    if requested.loss != USUAL_LOSS:
        choose("loss", requested.loss, "")
    choose.chosen["self_training"] = None
    if to_label:
        rounds, reason = self_training(budget, cases, to_label, pool_mb)
        choose("self_training", rounds, reason, self_training_text)
    choose("window_growth", _WINDOW_GROWTH, "", lambda _: "")
    choices: dict[str, Any] = choose.chosen | {
        "spacing": size.spacing_mm,
        "coarse_spacing": size.coarse_mm or "none",
        "minutes": budget.minutes,
        "precision": planner.device.precision(requested.precision),
        "patch": patch,
        "batch_size": batch_size,
        "filters": network.filters,
        "architecture": "light" if network.light else "full",
        "network": network,
        "augmentation": augmentation,
        "mirror_axes": tuple(sorted(set(mirror_axes))),
        "ignore_label": targets.ignore_label,
        "regions": dict(targets.regions),
        "pool_mb": pool_mb,
    }
    return Settled(**msgspec.structs.asdict(requested) | choices), choose.notes


def _foreground_share(budget: BudgetChoice) -> tuple[float, str]:
    size = budget.size
    scan = budget.planner.views.scan(size.spacing_mm)
    if size.coarse_mm:
        return _ON_REGION_SHARE, "the coarse view rules out the rest of a scan"
    if budget.steps < LONG_RUN_STEPS and math.prod(scan) > 8 * math.prod(size.patch):
        return _SHORT_RUN_FOREGROUND_SHARE, "a short run would seldom meet the target by chance"
    return USUAL_FOREGROUND_SHARE, "as in nnU-Net"


def _batch_dice(budget: BudgetChoice) -> tuple[bool, str]:
    size, views = budget.size, budget.planner.views
    if size.batch_size < 2 * budget.planner.device.count:
        return False, "a device has one patch at a time"
    drawn_from = (views.region if size.coarse_mm else views.scan)(size.spacing_mm)
    held = views.covered(size.patch, drawn_from)
    if anatomy := views.anatomy:
        held *= min(map(len, anatomy.measured.values()), default=0) / anatomy.cases
    if held < _HELD_FOR_OWN_DICE:
        return True, "many patches lack a label"
    return False, "most patches hold every label"


def _stretches(plan: Plan, anatomy: Anatomy) -> tuple[Stretch, ...]:
    """Chooses a narrow window for each CT channel in which a label has too little contrast.

    The plan's window spans all labels. With a bone among them, a gland differs from the muscle
    beside it by a tenth of a standard deviation, which a network takes long to notice.
    """
    windows = []
    for number, channel in enumerate(plan.channels):
        quartiles = [
            np.percentile(values[:, number], [25, 50, 75])
            for values in anatomy.intensities.values()
        ]
        flat = [(middle, high - low) for low, middle, high in quartiles if high - low < _FLAT]
        if channel.normalisation == "ct" and flat:
            middles, widths = zip(*flat, strict=True)
            # One label's own value: halfway between lung and liver there is neither.
            centre, width = statistics.median_high(middles), max(_NARROWEST, *widths)
            windows.append(Stretch(number, round(float(centre), 3), round(float(width), 3)))
    return tuple(windows)


def _mirror_pairs(targets: Targets, anatomy: Anatomy) -> tuple[tuple[int, int], ...]:
    """Finds the labels whose names differ only in a word for the side.

    There are none unless all other labels lie between them: a liver has no mirror image.
    """
    by_side: dict[str, dict[tuple[str, ...], int]] = {"left": {}, "right": {}}
    for label in targets.labels[1:]:
        words = [word.lower() for word in _WORDS.findall(label.name)]
        sides = [_SIDES[word] for word in words if word in _SIDES]
        if len(sides) == 1:
            by_side[sides[0]][tuple(word for word in words if word not in _SIDES)] = label.value
    left, right = by_side.values()
    pairs = tuple((left[name], right[name]) for name in left if name in right)
    if targets.regions or not pairs:
        return ()
    alone = set(targets.values[1:]).difference(*pairs)
    return pairs if all(_is_between(anatomy, value, pairs) for value in alone) else ()


def _is_between(anatomy: Anatomy, value: int, pairs: tuple[tuple[int, int], ...]) -> bool:
    label = anatomy.measured.get(value, {})
    offsets = []
    for pair in pairs:
        left, right = (anatomy.measured.get(side, {}) for side in pair)
        for case in label.keys() & left.keys() & right.keys():
            middle, width = (left[case].x + right[case].x) / 2, abs(left[case].x - right[case].x)
            offsets.append((label[case].x - middle) / max(width, 1))
    # A lesion that lies on either side as often is as likely in a mirror image.
    return bool(offsets) and abs(float(np.mean(offsets))) <= _OFF_MIDLINE


def _check_named_labels(requested: Requested, plan: Plan, targets: Targets) -> None:
    paired = [value for pair in requested.mirror_pairs or () for value in pair]
    named = {
        "keep_largest": requested.keep_largest or (),
        "stray_ml": list(requested.stray_ml or ()),
        "mirror_pairs": paired,
    }
    for name, values in named.items():
        if unknown := set(values) - set(targets.values[1:]):
            raise UsageError(
                f"{name} has {first_few(unknown)}, but the labels to learn are "
                f"{first_few(targets.values[1:])}."
            )
    if paired and (targets.regions or len(set(paired)) < len(paired)):
        raise UsageError("mirror_pairs may name a label only once, and cannot go with regions.")
    if any(stretch.channel >= len(plan.channels) for stretch in requested.stretch or ()):
        raise UsageError(f"stretch takes the channels 0 to {len(plan.channels) - 1}.")


def _stray_ml(
    anatomy: Anatomy | None, targets: Targets, requested: Requested
) -> tuple[dict[int, float], str]:
    """Chooses the volume under which a second piece is dropped, unless `keep_largest` was set."""
    if not anatomy or requested.keep_largest is not None:
        return {}, ""
    # Dropping a piece of such a label would leave a hole in its region.
    shared = {value for region in targets.regions.values() if len(region) > 1 for value in region}
    limits = {value: ml for value, ml in anatomy.stray_ml().items() if value not in shared}
    return limits, f"a second piece is dropped under half the smallest in {anatomy.cases:,} masks"


def _stretch_text(chosen: Sequence[Stretch], plan: Plan) -> str:
    parts = []
    for stretch in chosen:
        channel = plan.channels[stretch.channel]
        mean, std = (channel.window.mean, channel.window.std) if channel.window else (0, 1)
        low, high = (mean + std * (stretch.centre + side * stretch.width) for side in (-1, 1))
        parts.append(f"more contrast for the values {low:.3g} to {high:.3g} of {channel.name}")
    return ", ".join(parts)
