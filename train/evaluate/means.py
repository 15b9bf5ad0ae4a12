"""Means over cases, with percentile bootstrap intervals over patients."""

import warnings
from collections.abc import Sequence

import msgspec
import numpy as np
from scipy import sparse

RESAMPLES, _AT_ONCE = 2000, 100


class Estimate(msgspec.Struct, frozen=True):
    """`count` cases had a score. The 95% interval needs them to come from two patients or more."""

    mean: float | None
    count: int
    low: float | None
    high: float | None


class Resampled:
    """The means of `scores`, cases × structures × metrics with NaN for no score.

    A further structure is added at the end: the mean of the `averaged` structures' means. The
    draws depend on the patients alone, so two of these over the same cases are paired.
    """

    def __init__(self, scores: np.ndarray, patients: Sequence[str], averaged: slice) -> None:
        _, owner = np.unique(np.array(patients, object), return_inverse=True)
        count, scored = owner.max() + 1, ~np.isnan(scores)
        scored = np.concatenate([scored, scored[:, averaged].any(axis=1, keepdims=True)], axis=1)
        by_patient = sparse.csr_array((np.ones(len(owner)), (owner, np.arange(len(owner)))))
        sums = by_patient @ np.nan_to_num(scores).reshape(len(owner), -1)
        counts = by_patient @ scored.reshape(len(owner), -1)

        def means(weights: np.ndarray) -> np.ndarray:
            with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
                flat = (weights @ sums) / (weights @ counts[:, : sums.shape[1]])
                each = flat.reshape(len(weights), *scores.shape[1:])
                return np.concatenate([each, np.nanmean(each[:, averaged], 1, keepdims=True)], 1)

        random = np.random.default_rng(0)
        self.scored = scored
        self.patients = (counts > 0).sum(axis=0).reshape(scored.shape[1:])
        self.means = means(np.ones((1, count)))[0]
        self.draws = np.concatenate(
            [
                means(random.multinomial(count, np.full(count, 1 / count), _AT_ONCE).astype(float))
                for _ in range(RESAMPLES // _AT_ONCE)
            ]
        )

    def estimate(self, structure: int, metric: int, minus: "Resampled | None" = None) -> Estimate:
        at = structure, metric
        mean, draws = self.means[at], self.draws[:, structure, metric]
        scored, patients = self.scored[:, structure, metric], self.patients[at]
        if minus is not None:
            mean, draws = mean - minus.means[at], draws - minus.draws[:, structure, metric]
            scored = scored | minus.scored[:, structure, metric]
            patients = min(patients, minus.patients[at])
        if np.isnan(mean):
            return Estimate(None, 0, None, None)
        low, high = np.nanpercentile(draws, [2.5, 97.5]).tolist() if patients > 1 else (None, None)
        return Estimate(float(mean), int(scored.sum()), low, high)
