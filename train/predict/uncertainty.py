"""Estimates a mask's quality from the prediction itself, with no truth to compare it with."""

from collections.abc import Sequence

import numpy as np
from scipy import special

from train.backend.inference import lattice

# A class that the network leans to in less than this many sampled voxels has no say.
_LEAST_VOXELS = 2.0
# A network's floor of probability, summed over a large scan, would outweigh a small structure.
_FLOOR = 0.01


class Uncertainty:
    """Gathers sums over a scan, by class. Both estimates are NaN for a class that plays no part."""

    def __init__(self, classes: int) -> None:
        # The voxels given to each class, their probabilities, and its probability over all voxels.
        self._chosen, self._backed, self._expected = np.zeros((3, classes))
        # The voxels that a copy gives to each class, and those on which another copy agrees.
        self._votes, self._pairs = np.zeros((2, classes))

    def add_scores(self, scores: np.ndarray) -> None:
        """Adds logits of the shape voxels × classes, but for those that are surely background."""
        by_class = scores.T.copy()  # NumPy is slow along a short last axis.
        counts = by_class[1:].max(axis=0) - by_class[0] > np.log(_FLOOR)
        self.add_probabilities(special.softmax(by_class.compress(counts, axis=1), axis=0).T)

    def add_probabilities(self, probabilities: np.ndarray) -> None:
        """Adds probabilities of the shape voxels × classes."""
        classes = len(self._chosen)
        best = probabilities.argmax(axis=1)
        self._chosen += np.bincount(best, minlength=classes)
        self._backed += np.bincount(best, probabilities.max(axis=1), classes)
        self._expected += (probabilities * (probabilities > _FLOOR)).sum(axis=0)

    def add_copies(self, copies: np.ndarray, weights: Sequence[np.ndarray]) -> None:
        """Adds each copy's classes on a window's lattice, given that window's weights by axis."""
        if len(copies) < 2:
            return
        steps = lattice([len(line) for line in weights])
        x, y, z = (line[step] for line, step in zip(weights, steps, strict=True))
        marked = copies.any(axis=0)
        copies = copies[:, marked]
        weight = (x[:, None, None] * y[:, None] * z)[marked]
        for copy in copies:
            agreeing = ((copies == copy).sum(axis=0) - 1) / (len(copies) - 1)
            self._votes += np.bincount(copy, weight, len(self._votes)) / len(copies)
            self._pairs += np.bincount(copy, weight * agreeing, len(self._votes)) / len(copies)

    @property
    def certainty(self) -> np.ndarray:
        """Gives the Dice that the mask would get if the network's probabilities were true."""
        return _ratio(2 * self._backed, self._chosen + self._expected)

    @property
    def agreement(self) -> np.ndarray:
        """Gives the mean Dice between two copies: mirror images, or the networks of an ensemble."""
        return _ratio(self._pairs, self._votes)


def mean_of(estimates: np.ndarray) -> float | None:
    """Averages the estimates that are not NaN, and returns None if there is none."""
    known = estimates[~np.isnan(estimates)]
    return float(known.mean()) if known.size else None


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    result = np.divide(part, whole, out=np.full(len(whole), np.nan), where=whole >= _LEAST_VOXELS)
    result[0] = np.nan  # Background.
    return result
