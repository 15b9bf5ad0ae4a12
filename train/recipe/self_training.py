"""Chooses when self-training begins, how long its rounds are, and its share of the patches."""

import math

from prep.core.findings import counted
from prep.core.limits import record_bytes
from train.config.settings import SelfTraining
from train.predict.windows import window_count
from train.recipe.sizes import BudgetChoice

_LEAST_SHARE, _MOST_SHARE, _SHARE_TO_ADAPT = 1 / 8, 3 / 5, 1 / 2
# Until a labelled case has given so many patches, it teaches more than any mask of the model's.
_PATCHES_PER_CASE = 100
# A scan is drawn from at most so many times as often as a labelled case.
_MOST_OFTEN = 4
# Before the first masks are made, the network needs this share of the run and so many steps.
_EARLIEST, _LATEST, _FEWEST_STEPS = 0.2, 0.5, 500
# A window's two copies take two thirds of the time of training on it. So labelling adds an eighth.
_PATCHES_PER_WINDOW, _FEWEST_PATCHES = 5, 12
_SCANS_PER_ROUND, _FEWEST_ROUNDS = 12, 8


def self_training(
    budget: BudgetChoice, cases: int, scans: int, pool_mb: int
) -> tuple[SelfTraining, str]:
    """Plans the rounds on so many unlabelled or scribbled `scans`, and gives the reason."""
    planner, size = budget.planner, budget.size
    views, init = planner.views, planner.init
    is_scribbled = bool(views.anatomy and views.anatomy.is_scribbled)
    per_step = size.batch_size * planner.requested.accumulate
    spare = 1 - _PATCHES_PER_CASE * cases / (budget.steps * per_step)
    warm_up = max(_EARLIEST * budget.steps, _FEWEST_STEPS, (1 - spare) * budget.steps)
    if is_scribbled:
        share, reason = _MOST_SHARE, "the model completes the scribbles"
        warm_up = max(_EARLIEST * budget.steps, _FEWEST_STEPS)
    elif init and init.plan.labels == planner.plan.labels:
        share, reason, warm_up = max(spare, _SHARE_TO_ADAPT), "to adapt the model of --init", 0
    elif spare < _LEAST_SHARE:
        share, reason = _LEAST_SHARE, "the labelled cases have more to teach in this budget"
    else:
        share, reason = spare, "the labelled cases would else be learnt by heart"
    share = min(share, _MOST_SHARE, _MOST_OFTEN * scans / (_MOST_OFTEN * scans + cases))
    first_step = int(min(warm_up, _LATEST * budget.steps))

    scan = views.scan(size.spacing_mm)
    windows = window_count(scan, size.patch)
    if size.coarse_mm or is_scribbled:
        windows = window_count(views.region(size.spacing_mm), size.patch)
    if size.coarse_mm:
        windows += window_count(views.scan(size.coarse_mm), size.patch)
    steps_per_scan = max(_FEWEST_PATCHES, _PATCHES_PER_WINDOW * windows) / (share * per_step)
    in_memory = pool_mb * 10**6 / 2 / record_bytes(scan, len(planner.plan.channels))
    in_time = (budget.steps - first_step) / _FEWEST_ROUNDS / steps_per_scan
    count = max(1, int(min(_SCANS_PER_ROUND, scans, in_memory, max(2, in_time))))
    rounds = SelfTraining(first_step, math.ceil(count * steps_per_scan), count, round(share, 3))
    return rounds, reason


def self_training_text(rounds: SelfTraining) -> str:
    """Describes the rounds in a few words."""
    return (
        f"from step {rounds.first_step:,}, {rounds.share:.0%} of patches are model-labelled, from "
        f"{counted(rounds.scans_per_round, 'scan')} in each {counted(rounds.round_steps, 'step')}"
    )
