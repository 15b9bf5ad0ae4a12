"""Writes the lines in which a run gives its choices, each with its reason."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from prep.cohort.network import is_2d
from prep.core.findings import sizes_text
from train.config.settings import Requested
from train.recipe.sizes import BudgetChoice, Size, SizePlanner

GIVEN = "as given"


@dataclass
class Chooser:
    """Collects the choices and their lines. A setting that the user gave wins over a choice."""

    requested: Requested
    notes: list[str]
    chosen: dict[str, Any] = field(default_factory=dict)

    def __call__(self, name: str, value: Any, reason: str, show: Callable[[Any], str] = str) -> Any:
        """Settles one setting, and returns it. It gets a line unless `show` gives no text."""
        if (setting := getattr(self.requested, name)) is not None:
            value, reason = setting, GIVEN
        if text := show(value):
            self.notes.append(f"{name.replace('_', ' ').capitalize()}: {text} ({reason})")
        self.chosen[name] = value
        return value


def size_notes(budget: BudgetChoice) -> list[str]:
    """Explains the budget, the spacing, the coarse view, the patch, the batch and the network."""
    planner = budget.planner
    requested, suggested = planner.requested, planner.plan.suggested
    size = budget.size
    timed = not (requested.steps or requested.pace)
    if not timed:
        budget_note = f"Budget: {budget.steps:,} steps ({GIVEN})"
    else:
        why = GIVEN if requested.minutes else "to suit this device and data; --minutes sets it"
        minutes = f"{budget.minutes:g} minute{'' if budget.minutes == 1 else 's'}"
        budget_note = f"Budget: {minutes} ({why}), for roughly {budget.steps:,} steps"
        if budget.passed_over:
            larger, steps = budget.passed_over
            budget_note += f"; {_difference(size, larger)} would get only {steps:,}"

    def reason(setting: object, planned: bool, smaller: str) -> str:
        if setting:
            return GIVEN
        if planned:
            return "the plan's"
        if size.cut_for_memory:
            return f"cut to fit {planner.memory_bytes / 1e9:.1f} GB"
        return smaller if timed else "the usual bound on a CPU"

    shown = planner.views.region if size.coarse_mm else planner.views.scan
    holds = all(map(operator.ge, size.patch, shown(size.spacing_mm)))
    patch = reason(requested.patch, size.patch == suggested.patch, "cut to get more steps")
    if holds and not requested.patch and size.patch != suggested.patch:
        patch = f"it holds {'the structures' if size.coarse_mm else 'a usual scan'}"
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
    stages = f"{len(size.network.strides)} stages from {size.network.filters} filters"
    design = f"{_kind(size)}, {stages} ({network})"
    if planner.own:
        design = f"{planner.own.function} ({GIVEN if requested.own_network else 'that of --init'})"
    accumulated = f" × {requested.accumulate} accumulated" if requested.accumulate > 1 else ""
    return [
        budget_note,
        f"Spacing: {sizes_text(size.spacing_mm)} mm ({_spacing_reason(planner, size)})",
        _coarse_note(planner, size),
        f"Patch: {sizes_text(size.patch)} ({patch})",
        f"Batch: {size.batch_size}{accumulated} ({batch})",
        f"Network: {design}",
    ]


def _difference(size: Size, larger: Size) -> str:
    if size.network.light != larger.network.light:
        return "the full network"
    if size.patch != larger.patch:
        return f"a patch of {sizes_text(larger.patch)}"
    if size.batch_size != larger.batch_size:
        return f"a batch of {larger.batch_size}"
    if size.network.residual != larger.network.residual:
        return "a residual encoder"
    return f"{larger.network.filters} filters"


def _spacing_reason(planner: SizePlanner, size: Size) -> str:
    requested, views, plan = planner.requested, planner.views, planner.plan
    if requested.spacing:
        reasons = [GIVEN]
    elif size.spacing_mm == plan.spacing_mm:
        reasons = ["the plan's"]
    elif planner.init and size.spacing_mm == planner.init.scale.spacing_mm:
        reasons = ["that of --init"]
    else:
        reasons = [f"fitted to the budget, from the plan's {sizes_text(plan.spacing_mm)}"]
    if views.anatomy and views.anatomy.measured:
        covered = views.covered(size.patch, views.region(size.spacing_mm))
        reasons.append(f"a patch covers {covered:.0%} of the box around the structures")
        ceilings = views.anatomy.ceilings(size.spacing_mm)
        value, ceiling = min(ceilings.items(), key=operator.itemgetter(1))
        if ceiling < 1:
            name = plan.labels[plan.label_values.index(value)].name
            reasons.append(f"{name} loses most to this grid, and keeps a Dice of {ceiling:.2f}")
    return "; ".join(reasons)


def _coarse_note(planner: SizePlanner, size: Size) -> str:
    views, spacing = planner.views, size.spacing_mm
    if planner.requested.coarse_spacing:
        reason = GIVEN
    elif size.coarse_mm:
        share = math.prod(views.region(spacing)) / math.prod(views.scan(spacing))
        reason = f"the structures lie within {share:.0%} of a scan, and it finds that part"
    elif not views.is_compact(spacing):
        reason = "structures may lie in most of a scan"
    elif views.anatomy and not views.anatomy.is_anchored:
        reason = "the number of structures varies, so finding one rules out no other"
    else:
        reason = "it would save little, or lose a small structure"
    chosen = f"{sizes_text(size.coarse_mm)} mm" if size.coarse_mm else "none"
    return f"Coarse view: {chosen} ({reason})"


def _kind(size: Size) -> str:
    kinds = ["light" if size.network.light else "full"]
    if size.network.residual:
        kinds.append("residual")
    if is_2d(size.network):
        kinds.append("2D")
    return ", ".join(kinds)
