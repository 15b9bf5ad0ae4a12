"""A few voxels of each structure, for patches to be placed on."""

from typing import NamedTuple

import numpy as np

from prep.scans.grid import bounding_box, corners_of
from prep.voxels.run_lengths import Runs, runs_of

_PER_CLASS = 256


class Located(NamedTuple):
    """The foreground of one label. The dictionaries are keyed by class."""

    # The first and the last corner of the box around all classes; zeros if there is none.
    region: np.ndarray
    # Rows of x, y, z.
    places: dict[int, np.ndarray]
    component_voxels: dict[int, np.ndarray]


def locate(label: np.ndarray) -> Located:
    """For a label with z fastest in memory.

    A class's places are shared among its components by their widths. By volume, a lesion beside
    one a thousand times larger would get none.
    """
    if not (box := bounding_box(label.T)):
        return Located(np.zeros((2, 3), int), {}, {})
    runs, found = runs_of(label.T[box]), Located(corners_of(box[::-1]), {}, {})
    for number in np.unique(runs.classes).tolist():
        places, found.component_voxels[number] = _spread_over(runs.of_classes([number]))
        found.places[number] = places[:, ::-1] + found.region[0]
    return found


def sample_locations(label: np.ndarray) -> np.ndarray:
    """As records hold them: rows of class, x, y, z."""
    rows = [np.insert(places, 0, number, 1) for number, places in locate(label).places.items()]
    return np.concatenate([np.empty((0, 4), np.int64), *rows]).astype("<u2")


def _spread_over(runs: Runs) -> tuple[np.ndarray, np.ndarray]:
    """The places, and the voxels of each component."""
    component = runs.components()
    sizes, order = np.bincount(component, runs.lengths), np.argsort(component, kind="stable")
    per_voxel, lengths = (np.cbrt(sizes) / sizes)[component[order]], runs.lengths[order]
    ends = np.cumsum(per_voxel * lengths)
    count = min(_PER_CLASS, int(sizes.sum()))
    marks = (np.arange(count) + 0.5) / count * ends[-1]
    met = ends.searchsorted(marks)
    back = np.minimum(((ends[met] - marks) / per_voxel[met]).astype(int), lengths[met] - 1)
    flat = runs.stops[order][met] - 1 - back
    return np.column_stack(np.unravel_index(flat, runs.shape, order="F")) - 1, sizes
