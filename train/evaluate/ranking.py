"""Ranks the cases: by one model's Dice, or by how much it differs from a second model's."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from train.evaluate.cases import Scored
from train.score.dice import ScoredStructure, averaged_structures


class RankedCase(NamedTuple):
    """A case with each model's mean Dice, and the structure that is worst or changed most."""

    scored: Scored
    dice: tuple[float, ...]
    structure: ScoredStructure

    @property
    def change(self) -> float:
        """The first model's mean Dice minus the second's."""
        return self.dice[0] - self.dice[-1]


class ChangeCounts(msgspec.Struct, frozen=True):
    """The numbers of cases on which the first model is better than the second, worse, or equal."""

    better: int
    worse: int
    same: int


def worst_first(
    scored: Sequence[Scored], structures: Sequence[ScoredStructure]
) -> list[RankedCase]:
    """Sorts the cases by their mean Dice over the labels."""
    ranked = []
    for case, held, (dice,) in _dice_tables(scored, structures):
        mean = dice[[not structure.is_region for structure in held]].mean()
        ranked.append(RankedCase(case, (float(mean),), held[dice.argmin()]))
    # The findings name the cases with no prediction, which would else fill the gallery.
    return sorted(ranked, key=lambda case: (case.scored.sides[0].absent is not None, case.dice))


def by_change(scored: Sequence[Scored], structures: Sequence[ScoredStructure]) -> list[RankedCase]:
    """Sorts the cases from the first model's largest loss to its largest gain."""
    ranked = []
    for case, held, dice in _dice_tables(scored, structures[averaged_structures(structures)]):
        changes = dice[0] - dice[1]
        most = changes.argmax() if changes.mean() > 0 else changes.argmin()
        ranked.append(RankedCase(case, tuple(dice.mean(axis=1).tolist()), held[most]))
    return sorted(ranked, key=lambda case: case.change)


def count_changes(ranked: Sequence[RankedCase]) -> ChangeCounts:
    """Counts the cases that got better and worse."""
    signs = [np.sign(case.change) for case in ranked]
    return ChangeCounts(signs.count(1), signs.count(-1), signs.count(0))


def _dice_tables(
    scored: Sequence[Scored], structures: Sequence[ScoredStructure]
) -> Iterator[tuple[Scored, list[ScoredStructure], np.ndarray]]:
    """Yields each case that has a score, its scored structures, and Dice as models × structures.

    Where one model invents a structure, the other gets 1 for leaving it out.
    """
    for case in scored:
        if held := [s for s in structures if any(side.of(s) for side in case.sides)]:
            dice = [[getattr(side.of(s), "dice", 1.0) for s in held] for side in case.sides]
            yield case, held, np.array(dice)
