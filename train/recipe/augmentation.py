"""Chooses how strongly a run is augmented and mirrored, from how often it sees each case."""

from typing import Literal

import msgspec

from prep.core.plan import Plan
from prep.core.resample import coarse_axis
from train.config.settings import AUGMENTATIONS, Augmentation, Strength
from train.recipe.notes import Chooser
from train.recipe.sizes import BudgetChoice

# From here on, a run has steps to spare for whatever makes a model robust.
LONG_RUN_STEPS = 25_000
# The patches drawn from each case before a network starts to learn the cases by heart.
_PATCHES_FOR_FULL, _PATCHES_FOR_STRONG = 100, 150
# With fewer patches in all, augmentation is rarer in proportion, down to that share of its rates.
_PATCHES_FOR_ALL_RATES, _LEAST_RATES = 8_000, 0.25
_STEPS_FOR_STRONG = 2_000
# With fewer cases, that share of the patches may be turned by up to so many degrees.
_FEW_CASES, _TURNED_SHARE, _ANY_ANGLE = 30, 0.6, 180.0
# The steps that it takes to learn the mirror images other than left to right.
_STEPS_FOR_ALL_MIRRORS = 10_000


def choose_augmentation(
    choose: Chooser, budget: BudgetChoice, cases: int, patches_per_case: float
) -> Augmentation:
    """Settles the augmentation, and notes why."""
    requested = choose.requested
    strength, reason = _strength(budget.steps, patches_per_case)
    share = _augmented_share(patches_per_case, cases) if requested.augmentation is None else 1
    augmentation = choose(
        "augmentation",
        strength,
        reason if share == 1 else f"at {share:.0%} of its rates, as a short run cannot learn more",
        lambda strength: strength if isinstance(strength, str) else "as in the config",
    )
    augmentation = AUGMENTATIONS.get(augmentation, augmentation).scaled(share)
    if requested.augmentation is None and cases < _FEW_CASES:
        augmentation = _for_few_cases(augmentation, budget, strength)
        if augmentation.turn_degrees == _ANY_ANGLE:
            choose.notes.append("Turns: any angle in the slice plane (few cases show few angles)")
    return augmentation


def usual_mirror_axes(
    plan: Plan, steps: int, patches_per_case: float, has_pairs: bool
) -> tuple[tuple[Literal[0, 1, 2], ...], str]:
    """Chooses the axes to mirror, and gives the reason."""
    allowed = plan.suggested.mirror_axes
    if has_pairs and 0 not in allowed:
        return (0,), "the labelled anatomy is symmetric"
    if steps >= 2 * LONG_RUN_STEPS or allowed in ((), (0,)):
        return allowed, "all that the plan allows"
    if steps >= _STEPS_FOR_ALL_MIRRORS and patches_per_case >= _PATCHES_FOR_FULL:
        return allowed, "all that the plan allows, since the run sees each case so often"
    # Bodies are nearly symmetric from left to right, so that mirror image costs nothing to learn.
    if 0 in allowed:
        return (0,), "the others pay only in long runs, and each doubles the time to predict"
    return (), "the labels differ by side, and the other axes pay only in long runs"


def _strength(steps: int, patches_per_case: float) -> tuple[Strength, str]:
    """Chooses the strength of augmentation. It also returns the reason."""
    seen = f"about {patches_per_case:,.0f} patches come from each case"
    if patches_per_case >= _PATCHES_FOR_STRONG and steps >= _STEPS_FOR_STRONG:
        return "strong", f"{seen}, so only new shapes can teach more"
    if steps >= LONG_RUN_STEPS:
        return "full", "a long run has the steps to learn from it"
    if patches_per_case >= _PATCHES_FOR_FULL:
        return "full", f"{seen}, which would else be learnt by heart"
    return "light", f"{seen}, so it is kept to what other scanners and patients need"


def _for_few_cases(usual: Augmentation, budget: BudgetChoice, strength: Strength) -> Augmentation:
    """Leaves each tissue its brightness, as a few cases cannot teach shape alone, and turns more.

    Whoever plans a stack of thick MRI slices chooses its angles, so a new scan may lie as none of
    the few does. A CT's angles follow from the table.
    """
    is_planned = coarse_axis(budget.size.spacing_mm) is not None and not any(
        channel.keeps_scale for channel in budget.planner.plan.channels
    )
    if is_planned and strength != "light":
        usual = msgspec.structs.replace(usual, turn=_TURNED_SHARE, turn_degrees=_ANY_ANGLE)
    return msgspec.structs.replace(usual, tissue=0.0)


def _augmented_share(patches_per_case: float, cases: int) -> float:
    """Thins out the augmentation of a short run on many cases, where it would cost accuracy."""
    length = patches_per_case * cases / _PATCHES_FOR_ALL_RATES
    return min(1.0, round(max(_LEAST_RATES, length, patches_per_case / _PATCHES_FOR_FULL), 2))
