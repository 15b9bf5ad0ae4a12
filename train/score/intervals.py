"""Means of scores with their 95% intervals and their spread, for one model or a difference of two.

The patient is the unit of chance. An interval is Student's, on a standard error that is clustered
by patient, and is widened on the side to which the scores trail off. Resampling would be far too
narrow for few patients. tests/train/test_intervals.py simulates how often it holds the true value.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
from scipy import sparse, special

_QUANTILE = 0.975
_NORMAL = float(special.ndtri(_QUANTILE))
# A small sample shows less skew than the patients that it is drawn from have.
_MORE_SKEW = 1.5
# The SD that is assumed for a score from 0 to 1, in a structure that only one patient has.
_UNSEEN_SD = 0.25


class Estimate(msgspec.Struct, frozen=True):
    """A mean over `count` cases, its 95% interval if it has two patients, and the cases' spread."""

    mean: float | None
    count: int
    low: float | None = None
    high: float | None = None
    sd: float | None = None
    median: float | None = None
    q1: float | None = None
    q3: float | None = None


class CohortMeans(NamedTuple):
    """One model's means. Each array ends in structures × metrics."""

    # With a last row for the overall mean, as are the next two.
    means: np.ndarray
    by_case: np.ndarray
    patients: np.ndarray
    # Each structure's share of the overall mean.
    weights: np.ndarray
    # By patient, how far they pull each mean. The squares add up to its variance.
    pulls: np.ndarray
    degrees_of_freedom: np.ndarray


@np.errstate(invalid="ignore", divide="ignore")
def cohort_means(
    scores: np.ndarray, patients: Sequence[str], averaged: slice, whole: CohortMeans | None = None
) -> CohortMeans:
    """Averages `scores`, which are cases × structures × metrics with NaN for no score.

    The overall mean is that of the `averaged` structures' means. Where a group has no case of one,
    it counts with its mean in the `whole` cohort, or else lacking a hard structure would be a gain.
    """
    names, patient_of_case = np.unique(np.array(patients, object), return_inverse=True)
    cases = len(patients)
    members = sparse.csr_array(
        (np.ones(cases), (patient_of_case, np.arange(cases))), (max(1, len(names)), cases)
    )

    def by_patient(values: np.ndarray) -> np.ndarray:
        sums = members @ values.reshape(cases, math.prod(values.shape[1:]))
        return np.asarray(sums).reshape(members.shape[0], *values.shape[1:])

    sums, counts = by_patient(np.nan_to_num(scores)), by_patient(~np.isnan(scores))
    totals = counts.sum(axis=0)
    means, shares = sums.sum(axis=0) / totals, counts / totals
    # A patient draws the mean towards their own scores, which the root makes up for.
    pulls = np.where(shares < 1, (sums - means * counts) / totals / np.sqrt(1 - shares), 0)
    filled = np.where(np.isnan(means), whole.means[:-1], means) if whole else means
    weights = np.zeros(means.shape)
    weights[averaged] = ~np.isnan(filled[averaged])
    by_case = np.concatenate([scores, _known_mean(scores[:, averaged], axis=1)], axis=1)
    return CohortMeans(
        means=np.concatenate([means, _known_mean(filled[averaged], axis=0)]),
        by_case=by_case,
        patients=np.count_nonzero(by_patient(~np.isnan(by_case)), axis=0),
        weights=weights / np.maximum(1, weights.sum(axis=0)),
        pulls=pulls,
        degrees_of_freedom=np.fmax(1, 1 / np.square(shares).sum(axis=0) - 1),
    )


def estimates(
    cohort: CohortMeans, minus: CohortMeans | None = None, ceilings: Sequence[float] = (1,)
) -> list[list[Estimate]]:
    """Returns each metric's estimate for each structure, and in a last row for their mean.

    With `minus`, which is over the same cases, they are of the paired difference. A metric runs
    from 0 to its ceiling, which is 1 or infinite.
    """
    means, by_case, has_score = cohort.means, cohort.by_case, ~np.isnan(cohort.by_case)
    if minus:
        means, by_case = means - minus.means, by_case - minus.by_case
        has_score = has_score | ~np.isnan(minus.by_case)
    counts = np.where(np.isnan(means), 0, has_score.sum(axis=0))
    lows, highs = intervals(cohort, minus, ceilings)

    def estimate(row: int, metric: int) -> Estimate:
        at = row, metric
        if not counts[at]:
            return Estimate(None, 0)
        limits = (None, None) if np.isnan(lows[at]) else (float(lows[at]), float(highs[at]))
        spread = _spread(by_case[:, row, metric])
        return Estimate(float(means[at]), int(counts[at]), *limits, *spread)

    rows, metrics = means.shape
    return [[estimate(row, metric) for metric in range(metrics)] for row in range(rows)]


@np.errstate(invalid="ignore", divide="ignore")
def intervals(
    cohort: CohortMeans, minus: CohortMeans | None = None, ceilings: Sequence[float] = (1,)
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the lower and upper limits of `estimates`, with NaN for under two patients."""
    other, ceiling = minus or cohort, np.array(ceilings, float)
    means, pulls, parts = cohort.means, cohort.pulls, cohort.pulls * cohort.weights
    if minus:
        means, pulls = means - minus.means, pulls - minus.pulls
        parts = parts - minus.pulls * minus.weights
    patients = np.minimum(cohort.patients, other.patients)
    freedom = np.minimum(cohort.degrees_of_freedom, other.degrees_of_freedom)
    critical = special.stdtrit(freedom, _QUANTILE)
    # Cochran and Cox: a rare structure that makes most of the variance brings its few patients.
    variances = np.square(parts).sum(axis=0)
    overall = np.nan_to_num((variances * critical).sum(axis=0) / variances.sum(axis=0))
    critical = np.vstack([critical, overall])
    pulls = np.concatenate([pulls, parts.sum(axis=1, keepdims=True)], axis=1)

    below, above = _margins(pulls, critical)
    if not minus:
        wilson = _wilson_margins(means, np.square(pulls).sum(axis=0) * critical**2, patients)
        below, above = np.where(ceiling == 1, np.maximum((below, above), wilson), (below, above))
    unseen = np.hypot(_unseen_margin(cohort, ceiling), _unseen_margin(other, ceiling)) / 2**0.5
    below[-1], above[-1] = np.hypot(below[-1], unseen), np.hypot(above[-1], unseen)
    limits = np.clip((means - below, means + above), -ceiling if minus else 0, ceiling)
    low, high = np.where(patients > 1, limits, np.nan)
    return low, high


def _margins(pulls: np.ndarray, critical: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns Student's margins below and above, with the Cornish-Fisher term where it widens."""
    error = np.sqrt(np.square(pulls).sum(axis=0))
    skew = np.nan_to_num(((pulls / error) ** 3).sum(axis=0))
    shift = _MORE_SKEW * skew * (2 * critical**2 + 1) / 6
    return error * (critical - np.minimum(shift, 0)), error * (critical + np.maximum(shift, 0))


def _wilson_margins(
    means: np.ndarray, squared_margin: np.ndarray, patients: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns Wilson's margins, as a score near 1 has more room to fall than to rise.

    Scores that are all 0 or all 1 count as a failure or a success for each patient.
    """
    room = means * (1 - means)
    ratio = np.where(room > 0, squared_margin / room, _NORMAL**2 / patients)
    shift = ratio * (0.5 - means) / (1 + ratio)
    margin = np.sqrt(ratio * room + ratio**2 / 4) / (1 + ratio)
    return margin - shift, margin + shift


def _unseen_margin(cohort: CohortMeans, ceiling: np.ndarray) -> np.ndarray:
    """Returns what the overall margin gains from structures whose one patient shows no spread."""
    assumed = np.where(ceiling == 1, _UNSEEN_SD, cohort.means[:-1])
    errors = np.where(cohort.patients[:-1] == 1, assumed * cohort.weights, 0)
    return np.asarray(_NORMAL * np.linalg.norm(errors, axis=0))


def _known_mean(values: np.ndarray, axis: int) -> np.ndarray:
    known = (~np.isnan(values)).sum(axis, keepdims=True)
    return np.asarray(np.nansum(values, axis, keepdims=True) / known)


def _spread(scores: np.ndarray) -> tuple[float | None, ...]:
    """Returns the SD, the median and the quartiles of the scores that are not NaN."""
    known = scores[~np.isnan(scores)]
    if not known.size:
        return ()
    sd = float(known.std(ddof=1)) if known.size > 1 else None
    return sd, *np.percentile(known, (50, 25, 75)).tolist()
