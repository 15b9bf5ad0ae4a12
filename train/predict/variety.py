"""Compares scans by their looks, and picks some that are unlike each other."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy.spatial.distance import cdist

from prep.dataset.record import Record

# A thumbnail has so many cells on each axis, and each is the mean of so many voxels on each.
_CELLS, _SAMPLES = 8, 4


def looks_of(record: Record) -> np.ndarray:
    """Describes a scan by a thumbnail and its size.

    In a distance between two, a standard deviation of intensity counts as much as a factor of e.
    """
    shape, points = record.image.shape, _CELLS * _SAMPLES
    lattice = (((np.arange(points) + 0.5) * size / points).astype(int) for size in shape[:3])
    blocks = record.image[np.ix_(*lattice)].reshape(*[_CELLS, _SAMPLES] * 3, shape[3])
    thumbnail = blocks.mean(axis=(1, 3, 5), dtype=np.float32).ravel()
    return np.concatenate([thumbnail / np.sqrt(thumbnail.size), np.log(shape[:3])])


def most_typical(
    looks: np.ndarray, patients: Sequence[str], labelled: np.ndarray
) -> Iterator[tuple[int, int]]:
    """Yields a row of `looks` for each patient, with the number of other scans that it stands for.

    Each is the one that brings the other scans closest to a labelled or an earlier one (greedy
    k-medoids). Its own distance does not count, so an outlier comes last.
    """
    distances = cdist(looks, looks).astype(np.float32)
    nearest = cdist(looks, labelled).min(axis=1, initial=distances.max()).astype(np.float32)
    # Of scans that bring no other closer, the one nearest to the rest comes first.
    free = np.argsort(distances.sum(axis=1), kind="stable")
    np.fill_diagonal(distances, np.inf)
    owners = np.array(patients)
    while len(free):
        gains = np.maximum(nearest - distances[free], 0)
        place = gains.sum(axis=1).argmax()
        best = int(free[place])
        yield best, int(np.count_nonzero(gains[place]))
        nearest = np.minimum(nearest, distances[best])
        nearest[best] = 0
        free = free[owners[free] != owners[best]]


def worst_apart(looks: np.ndarray, patients: Sequence[str], losses: np.ndarray) -> Iterator[int]:
    """Yields a row of `looks` for each patient, from the largest loss down.

    A loss counts for less where the scan is closer to an earlier one than scans usually are.
    """
    distances = cdist(looks, looks)
    usual = np.median(distances) or 1.0
    novelty = np.ones(len(looks))
    free, owners = np.arange(len(looks)), np.array(patients)
    while len(free):
        best = int(free[(losses * novelty)[free].argmax()])
        yield best
        novelty = np.minimum(novelty, distances[best] / usual)
        free = free[owners[free] != owners[best]]
