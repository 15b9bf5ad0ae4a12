"""A few voxels of each structure, for patches to be placed on."""

import numpy as np

from prep.scans.grid import bounding_box
from prep.voxels.run_lengths import Runs, runs_of

_PER_CLASS = 256


def sample_locations(label: np.ndarray) -> np.ndarray:
    """Rows of class, x, y, z, for a label with z fastest in memory.

    A class's locations are shared among its components by their widths. By volume, a lesion beside
    one a thousand times larger would get none.
    """
    rows = [np.empty((0, 4), np.int64)]
    if box := bounding_box(label.T):
        runs, corner = runs_of(label.T[box]), [side.start for side in box]
        for number in np.unique(runs.classes):
            places = (_spread_over(runs.of_classes([number])) + corner)[:, ::-1]
            rows.append(np.column_stack([np.full(len(places), number), places]))
    return np.concatenate(rows).astype("<u2")


def _spread_over(runs: Runs) -> np.ndarray:
    component = runs.components()
    sizes, order = np.bincount(component, runs.lengths), np.argsort(component, kind="stable")
    per_voxel, lengths = (np.cbrt(sizes) / sizes)[component[order]], runs.lengths[order]
    ends = np.cumsum(per_voxel * lengths)
    count = min(_PER_CLASS, int(sizes.sum()))
    marks = (np.arange(count) + 0.5) / count * ends[-1]
    met = ends.searchsorted(marks)
    back = np.minimum(((ends[met] - marks) / per_voxel[met]).astype(int), lengths[met] - 1)
    flat = runs.stops[order][met] - 1 - back
    return np.column_stack(np.unravel_index(flat, runs.shape, order="F")) - 1
