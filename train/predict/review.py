"""Says in words why a mask may need a look, and gives the Dice to expect of it."""

import math
from collections.abc import Iterator, Sequence

import msgspec
import numpy as np

from prep.cohort.axes import direction_of
from prep.core.advice import as_typed
from prep.core.findings import Finding, counted, first_few
from prep.core.grid import Grid
from prep.core.plan import Axes, Label, Plan
from prep.voxels.components import Runs
from train.config.run_folder import LabelFacts, RunConfig
from train.predict.clean_up import Cleaned
from train.predict.expected_dice import expected_by_class, expected_dice
from train.predict.uncertainty import Uncertainty, mean_of
from train.score.dice import mean_of_known

# A mask is flagged if its expected Dice is so far below the held-out cases'. What is merely
# unusual about it or its scan counts from the second margin on, as a robust model withstands much.
_FLAGGED_MARGIN, _UNUSUAL_MARGIN = 0.06, 0.03
# Stands in for the held-out Dice of a model that has none.
_ASSUMED_DICE = 0.85
# A batch is unlike the training scans if it has so many masks, and this share of them is doubted.
_FEWEST_IN_BATCH, _MOST_DOUBTED = 5, 0.4
_UNLIKE = ("unlike-", "other-units", "covariate", "no-orientation")
_DIRECTIONS = (("left", "right"), ("back", "front"), ("down", "up"))


class Reason(msgspec.Struct, frozen=True):
    """Holds one reason to check a mask. `kind` is a word of review.csv's `kinds`."""

    kind: str
    text: str


class Review(msgspec.Struct, frozen=True):
    """Holds a mask's review. The three figures are means over the structures."""

    # None for a mask that the user has corrected.
    expected_dice: float | None
    certainty: float | None
    agreement: float | None
    reasons: tuple[Reason, ...]
    # The label value that the picture is to show, or 0 for all.
    weakest: int = 0

    @property
    def words(self) -> str:
        return "; ".join(reason.text for reason in self.reasons) or "nothing is unusual"


CORRECTED = Review(None, None, None, (Reason("corrected", "you have corrected this mask"),))


def review_of(
    mask: Cleaned,
    runs: Runs,
    grid: Grid,
    uncertainty: Uncertainty,
    signs: np.ndarray,
    findings: Sequence[Finding],
    configs: Sequence[RunConfig],
) -> Review:
    """Reviews a mask. `runs` are its own on `grid`, which is cropped to the scan's content."""
    labels = configs[0].targets.labels
    expected, by_class = expected_dice(signs, configs), expected_by_class(signs, configs[0])
    weakest = 0 if np.isnan(by_class).all() else int(np.nanargmin(by_class))
    validated = validation_dice(configs)
    shortfall = (_ASSUMED_DICE if validated is None else validated) - expected
    # With no calibration, nothing shows that the model withstands what is unusual.
    heeds_unusual = validated is None or shortfall > _UNUSUAL_MARGIN
    harmless = () if heeds_unusual else _merely_unusual(grid, configs[0].plan)
    reasons = [
        Reason("unlike", finding.cause)
        for finding in findings
        if finding.code.startswith(_UNLIKE) and finding.code not in harmless
    ]
    reasons += removals(mask, labels)
    odd = _odd_structures(runs, grid, configs[0])
    reasons += [reason for reason in odd if heeds_unusual or reason.kind != "place"]
    if shortfall > _FLAGGED_MARGIN:
        usual = "" if validated is None else f", where held-out cases reached {validated:.2f}"
        worst = f"is lowest for {labels[weakest].name}" if weakest else "the mask is empty"
        reasons.append(Reason("unsure", f"the expected Dice is {expected:.2f}{usual}, and {worst}"))
    certainty, agreement = mean_of(uncertainty.certainty), mean_of(uncertainty.agreement)
    return Review(expected, certainty, agreement, tuple(reasons), labels[weakest].value)


def validation_dice(configs: Sequence[RunConfig]) -> float | None:
    """Returns the Dice that these runs reached on their held-out cases, if they recorded it."""
    calibrations = (config.validated.calibration for config in configs)
    return mean_of_known(fit.validation_dice for fit in calibrations if fit)


def batch_warning(reviews: Sequence[Review], configs: Sequence[RunConfig]) -> str | None:
    """Says what to do if the scans as a whole are unlike those that the model learnt from."""
    expected = [review.expected_dice for review in reviews if review.expected_dice is not None]
    doubted = sum(any(r.kind in ("unlike", "unsure") for r in review.reasons) for review in reviews)
    if len(expected) < _FEWEST_IN_BATCH or doubted < _MOST_DOUBTED * len(expected):
        return None
    validated = validation_dice(configs)
    usual = "" if validated is None else f", against {validated:.2f} on its held-out cases"
    return (
        f"These scans are unlike those that the model learnt from: {doubted:,} of "
        f"{len(expected):,} are unlike them or unsure, and the mean expected Dice is "
        f"{np.mean(expected):.2f}{usual}. If they are the right scans, correct five to ten of the "
        "masks, add those cases to the training data, and fine-tune with "
        f"{as_typed('voxshard train')} --init."
    )


def removals(mask: Cleaned, labels: Sequence[Label]) -> Iterator[Reason]:
    """Yields a reason for each label that lost a piece of real size to the clean-up."""
    for label in labels:
        if pieces_ml := mask.removed_ml.get(label.value):
            sizes = first_few((f"{ml:.2g}" if ml < 10 else f"{ml:.0f}" for ml in pieces_ml), 3)
            text = (
                f"the clean-up removed {counted(len(pieces_ml), 'piece')} of {label.name} "
                f"({sizes} ml), which --no-clean-up keeps"
            )
            yield Reason("removed", text)


def _merely_unusual(grid: Grid, plan: Plan) -> list[str]:
    """Lists the warnings about a scan that need not spoil its mask."""
    codes = ["unlike-spacing", "unlike-plane"]
    # A network that has seen only stripped scans, or only a part of the body, has never learnt to
    # pass over the rest.
    if all(channel.normalisation != "zscore_nonzero" for channel in plan.channels):
        codes.append("unlike-background")
    usual_ml = math.prod([*plan.cohort.median_shape, *plan.spacing_mm]) / 1000
    if math.prod(grid.shape) * grid.voxel_ml < usual_ml:
        codes.append("unlike-extent")
    return codes


def _odd_structures(runs: Runs, grid: Grid, config: RunConfig) -> Iterator[Reason]:
    """Yields a reason for each structure that is missing, or unlike those of the training masks."""
    labels, surveyed = config.targets.labels, config.surveyed
    if surveyed is None:
        if not len(runs.starts):
            yield Reason("missing", "the mask is empty")
        return
    middles = np.array(np.unravel_index(runs.starts, runs.shape, order="F"), float) - 0.5
    middles[0] += (runs.lengths - 1) / 2
    voxels = runs.voxel_counts(len(labels))
    sums = np.array(
        [np.bincount(runs.classes, line * runs.lengths, len(labels)) for line in middles]
    )
    for number, label in enumerate(labels):
        if (facts := surveyed.labels.get(label.value)) is None:
            continue
        if voxels[number]:
            centre = sums[:, number] / voxels[number] / grid.shape
            ml = voxels[number] * grid.voxel_ml
            yield from _odd_size_or_place(label.name, ml, centre, facts, config.plan.axes)
        elif label.value in surveyed.always_present:
            held = f"{facts.cases} of {surveyed.cases} training masks"
            yield Reason("missing", f"{label.name} is missing, and is in {held}")


def _odd_size_or_place(
    name: str, ml: float, centre: np.ndarray, facts: LabelFacts, axes: Axes | None
) -> Iterator[Reason]:
    if facts.usual_ml and not facts.usual_ml[0] <= ml <= facts.usual_ml[1]:
        least, most = (f"{end:,.0f}" if end >= 100 else f"{end:.2g}" for end in facts.usual_ml)
        size = "small" if ml < facts.usual_ml[0] else "large"
        text = f"{name} is unusually {size}, at {ml:,.4g} ml where {least} to {most} is usual"
        yield Reason("size", text)
    if facts.usual_centre:
        beyond = np.array([facts.usual_centre[0] - centre, centre - facts.usual_centre[1]])
        side, axis = np.unravel_index(beyond.argmax(), beyond.shape)
        if beyond[side, axis] > 0:
            ras_axis, is_reversed = direction_of(axes, int(axis))
            way = _DIRECTIONS[ras_axis][side ^ is_reversed]
            way = way if ras_axis == 2 else f"to the {way}"
            yield Reason("place", f"{name} lies unusually far {way} in the scan")
