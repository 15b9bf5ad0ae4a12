"""What a finished run tells its user: the scores, the causes of poor ones, and `report.html`."""

import base64
import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from prep.core.findings import counted, sizes_text
from prep.core.logs import log_findings
from prep.core.pictures import colour
from prep.core.text import html_text
from train.config.run_folder import RunConfig
from train.config.trained_on import left_out
from train.fit.checkpoints import Position
from train.fit.stress_test import ShiftedResult
from train.score.dice import Scores, dice_text, interval_text, uncertainty

logger = logging.getLogger(__name__)

NEAR_ZERO = 0.15
# Below these, a run has had no real chance.
_FEW_STEPS, _FEW_CASES, _LOW_CEILING = 500, 10, 0.6
_WORST_CASES = 6
_TYPICAL_CASES = 3
_CURVE_POINTS = 200


class _Plot(NamedTuple):
    """A curve as the `points` of an SVG line in a square of 100, which spans `low` to `high`."""

    title: str
    points: str
    low: float
    high: float
    last: float


def log_scores(scores: Scores, run: str, details: str) -> None:
    """Logs a run's held-out scores and warnings. `details` is the file that has more."""
    if scores.trained_on:
        log_findings([left_out(scores.trained_on)])
    if not scores.cases:
        if scores.held_out:
            why = "--validate-cases is 0"
        elif scores.trained_on:
            why = "the model was trained on every held-out patient"
        else:
            why = "no case is held out"
        logger.info(f"Nothing was scored: {why}. The model is in {run}.")
        return
    for mean in scores.structures:
        text = f"  {mean.name}: {dice_text(mean.mean_dice)} over {counted(mean.count, 'case')}"
        logger.info(f"{text} ({limits})" if (limits := interval_text(mean.dice)) else text)
    logger.info(
        f"Mean Dice {dice_text(scores.mean_dice)} on {len(scores.cases):,} of "
        f"{counted(scores.held_out, 'held-out case')}. {uncertainty(scores)} See {details}"
    )
    for warning in scores.warnings:
        logger.warning(warning)


def mirror_note(config: RunConfig) -> str | None:
    """Says whether prediction will use test-time augmentation, if validation has tried both."""
    gain = config.validated.mirror_gain
    if gain is None:
        return None
    used = "on" if config.validated.mirroring_pays else "off"
    return f"Test-time mirroring: {used} (it changed held-out Dice by {gain:+.4f})"


def shifts_note(config: RunConfig) -> str | None:
    """Sums up the stress test, if there was time for one."""
    if not (changes := {name: score.change for name, score in config.validated.shifts.items()}):
        return None
    worst = min(changes, key=changes.__getitem__)
    return (
        f"Other scanners: {counted(len(changes), 'simulated shift')} changed Dice by "
        f"{np.mean([*changes.values()]):+.3f} on average, and {worst} by {changes[worst]:+.3f}"
    )


def self_training_note(
    config: RunConfig, position: Position, *, watches_held_out: bool
) -> str | None:
    """Says what self-training added to the data, and how the model changed while it ran."""
    plan, rounds = config.settings.self_training, position.rounds
    if not (plan and rounds):
        return None
    made, used = len(rounds) * plan.scans_per_round, sum(entry.masks_used for entry in rounds)
    tenth = math.ceil(len(rounds) / 10)
    first, last = (
        np.mean([r.certainty for r in part]) for part in (rounds[:tenth], rounds[-tenth:])
    )
    note = (
        f"In self-training the model made {counted(made, 'mask')} and trained on the {used:,} that "
        f"it was surest of. Its certainty in them went from {first:.2f} to {last:.2f}."
    )
    checks = position.monitored_dice
    checks_before = len(checks) * plan.first_step // position.step
    if watches_held_out and checks_before:
        note += (
            f" Meanwhile Dice on the held-out patches went from {checks[checks_before - 1]:.3f} to "
            f"{checks[-1]:.3f}."
        )
    return note


def near_zero(config: RunConfig, dice: Sequence[float | None], confusion: np.ndarray) -> list[str]:
    """Names each structure whose `dice` is near zero, with the likely cause and what to try.

    `confusion` is summed over all that was scored.
    """
    return [
        f"{name} ended at Dice {score:.2f}. {' '.join(_causes(config, confusion, classes))}"
        for (name, classes), score in zip(config.targets.structures, dice, strict=True)
        if score is not None and score < NEAR_ZERO
    ]


def render_page(
    config: RunConfig,
    scores: Scores,
    pictures: Mapping[str, bytes],
    shifted: Sequence[ShiftedResult],
    position: Position,
) -> bytes:
    """Renders the scores, the curves, some of the cases, and the choices with their reasons."""
    spreads = [
        np.quantile(known, (0, 0.25, 0.5, 0.75, 1)) if len(known) else None
        for known in (column[~np.isnan(column)] for column in scores.dice_table().T)
    ]
    checks = position.monitored_dice
    watched = "held-out" if scores.held_out else "training"
    certainties = [(entry.step, entry.certainty) for entry in position.rounds]
    plots = (
        _plot("Loss", position.losses, position.step),
        _plot(f"Dice on a few {watched} patches", list(enumerate(checks, 1)), len(checks)),
        _plot("Certainty of its own masks", certainties, position.step),
    )
    context = {
        "scores": scores,
        "uncertainty": uncertainty(scores),
        "interval": interval_text,
        "position": position,
        "self_training": self_training_note(
            config, position, watches_held_out=bool(scores.held_out)
        ),
        "has_unlabelled": bool(config.unlabelled_scans),
        "structures": list(zip(scores.structures, spreads, strict=True)),
        "curves": [plot for plot in plots if plot],
        "choices": [_note_parts(note) for note in (*config.notes, mirror_note(config)) if note],
        "galleries": _galleries(scores, pictures),
        "shifts": sorted(config.validated.shifts.items(), key=lambda pair: pair[1].change),
        "worst_shifted": _worst_shifted(scores, shifted),
        "legend": [(label.name, colour(label.value)) for label in config.targets.labels[1:]],
        "fold": config.settings.fold,
    }
    return html_text("train.fit", "report.html.jinja", context)


def _causes(config: RunConfig, confusion: np.ndarray, classes: Sequence[int]) -> Iterator[str]:
    true, predicted = confusion[classes].sum(), confusion[:, classes].sum()
    if not true:
        yield "No scored mask has it, so each voxel of it that was predicted counts as a mistake."
        yield "Check that the held-out cases were annotated for it."
        return
    causes = [*_in_the_training_masks(config, classes), *_confused(config, confusion, classes)]
    yield from causes
    steps = config.settings.steps or sum(config.settings.pace or ())
    if causes and steps >= _FEW_STEPS:
        return
    yield "It was predicted in the wrong places." if predicted else "It was never predicted."
    if steps < _FEW_STEPS:
        yield f"The run had only {counted(steps, 'step')}: give it more --minutes or --steps."
    else:
        yield (
            "Look in the data set's report.html whether its masks lie on the anatomy. If they do, "
            "give the run more --minutes, or a coarser --spacing so that a patch shows more."
        )


def _in_the_training_masks(config: RunConfig, classes: Sequence[int]) -> Iterator[str]:
    surveyed = config.surveyed
    if surveyed is None:
        return
    values = [config.targets.values[number] for number in classes]
    facts = [surveyed.labels[value] for value in values if value in surveyed.labels]
    cases = max((label.cases for label in facts), default=0)
    if cases < _FEW_CASES:
        yield (
            f"It is in {'only ' if cases else ''}{cases or 'none'} of the {surveyed.cases:,} "
            "training masks that were surveyed: add cases that have it."
        )
    if facts and (ceiling := max(label.ceiling for label in facts)) < _LOW_CEILING:
        yield (
            f"It is too thin for voxels of {sizes_text(config.scale.spacing_mm)} mm, which allow "
            f"a Dice of {ceiling:.2f} at best: give a finer --spacing."
        )


def _confused(config: RunConfig, confusion: np.ndarray, classes: Sequence[int]) -> Iterator[str]:
    counts = confusion[classes].sum(axis=0)
    taken = int(counts.argmax())
    if taken not in (0, *classes):
        remedy = (
            'If they differ only by side, set "mirror_axes": [] in --config.'
            if config.settings.mirror_axes
            else "A coarser --spacing lets a patch show what tells them apart."
        )
        yield (
            f"{counts[taken] / counts.sum():.0%} of it was taken for "
            f"{config.targets.labels[taken].name}: check that no mask swaps the two. {remedy}"
        )


def _galleries(
    scores: Scores, pictures: Mapping[str, bytes]
) -> list[tuple[str, list[tuple[object, ...]]]]:
    """Chooses the worst and the typical cases among those that have a picture."""
    dice = {case.case: mean for case in scores.cases if (mean := case.mean_dice) is not None}
    rows = dict(zip((case.case for case in scores.cases), scores.dice_table(), strict=True))
    ranked = sorted(pictures, key=dice.__getitem__)
    worst = ranked[: min(_WORST_CASES, math.ceil(len(ranked) / 2))]
    median = float(np.median(list(dice.values()))) if dice else 0.0
    typical = sorted(ranked[len(worst) :], key=lambda case: abs(dice[case] - median))

    def figure(case: str) -> tuple[object, ...]:
        lowest = int(np.nanargmin(rows[case]))
        jpeg = base64.b64encode(pictures[case]).decode()
        return case, dice[case], scores.structures[lowest].name, rows[case][lowest], jpeg

    return [
        ("The worst cases", list(map(figure, worst))),
        ("Typical cases", list(map(figure, typical[:_TYPICAL_CASES]))),
    ]


def _worst_shifted(
    scores: Scores, shifted: Sequence[ShiftedResult]
) -> dict[str, tuple[str, float, float, str]]:
    """Finds the copy that lost most to each shift: its case, Dice before and after, and JPEG."""
    clean = {case.case: case.mean_dice for case in scores.cases}
    worst: dict[str, tuple[str, float, float, str]] = {}
    for shift, copy, _, picture in shifted:
        before, after = clean.get(copy.case), copy.mean_dice
        if not picture or before is None or after is None:
            continue
        if shift not in worst or before - after > worst[shift][1] - worst[shift][2]:
            worst[shift] = copy.case, before, after, base64.b64encode(picture).decode()
    return worst


def _note_parts(note: str) -> tuple[str, str, str]:
    """Splits a line such as `Patch: 64 × 64 × 64 (the plan's)` into name, value and reason."""
    name, _, rest = note.partition(": ")
    match = re.fullmatch(r"(.*) \(([^()]*)\)(.*)", rest, re.DOTALL)
    return (name, match[1] + match[3], match[2]) if match else (name, rest, "")


def _plot(title: str, points: Sequence[tuple[int, float]], end: int) -> _Plot | None:
    if len(points) < 2:
        return None
    parts = np.array_split(np.array(points), min(_CURVE_POINTS, len(points)))
    x, y = np.array([part.mean(axis=0) for part in parts]).T
    low, high = y.min(), y.max()
    places = zip(100 * x / max(end, x[-1]), 100 * (high - y) / (high - low or 1), strict=True)
    return _Plot(title, " ".join(f"{a:.1f},{b:.1f}" for a, b in places), low, high, y[-1])
