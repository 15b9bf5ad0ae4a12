"""How far each case lies outside the range that the cohort's middle fills.

That range leaves out a tenth of the cases at each end. So no odd case can widen it, and a second
protocol that many cases share lies inside it, where a median and its deviation would flag them all.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from prep.audit.measures import Kind, Measure

FEWEST_CASES = 4
# In widths of the range. For normal data, a case is odd at about five standard deviations.
_MARGIN = 1.5


class Range(NamedTuple):
    low: float
    middle: float
    high: float
    cases: int

    @property
    def width(self) -> float:
        """Generous for a few cases, which may lie close together by chance."""
        return (self.high - self.low) * (1 + 12 / self.cases)


class Distance(NamedTuple):
    """For each case, its farthest measure of a kind: how far, where over 1 is odd, and which."""

    scores: np.ndarray
    farthest: np.ndarray
    measures: list[tuple[Measure, Range]]

    def words(self, row: int) -> str:
        measure, usual = self.measures[self.farthest[row]]
        typical = np.exp(usual.middle) if measure.is_size else usual.middle
        own = f"{measure.before} {measure.values[row]:{measure.number}}{measure.after}"
        return f"{own}, against {typical:{measure.number}} in the typical case"


def range_of(values: np.ndarray) -> Range | None:
    ordered = np.sort(values[np.isfinite(values)])
    if (count := len(ordered)) < FEWEST_CASES:
        return None
    end = max(1, count // 10)
    return Range(float(ordered[end]), float(ordered[count // 2]), float(ordered[-1 - end]), count)


def distances(measures: Iterable[Measure], reference: np.ndarray) -> dict[Kind, Distance]:
    """`reference` marks the cases that say what is usual."""
    found: dict[Kind, Distance] = {}
    for measure, usual, scores in _scored(measures, reference):
        if measure.kind not in found:
            found[measure.kind] = Distance(np.zeros(len(scores)), np.zeros(len(scores), int), [])
        kind = found[measure.kind]
        farther = scores > kind.scores
        kind.scores[farther], kind.farthest[farther] = scores[farther], len(kind.measures)
        kind.measures.append((measure, usual))
    for kind in found.values():
        # Among a hundred organs nearly every case has one that is unusual, which is then usual.
        kind.scores[:] /= max(1.0, 2 * np.quantile(kind.scores[reference], 0.8, method="lower"))
    return found


def _scored(
    measures: Iterable[Measure], reference: np.ndarray
) -> Iterator[tuple[Measure, Range, np.ndarray]]:
    for measure in measures:
        values = np.log(np.maximum(measure.values, 1e-30)) if measure.is_size else measure.values
        if usual := range_of(values[reference]):
            beyond = np.maximum(usual.low - values, values - usual.high)
            yield measure, usual, beyond / max(measure.least, _MARGIN * usual.width)
