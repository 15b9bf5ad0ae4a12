"""Finds the axes on which mirroring would swap the meaning of two labels.

Left and right kidney look alike and differ by place, so a mirrored left kidney is a right one
under the wrong name. Wrongly forbidding an axis costs little and wrongly allowing one ruins the
model, so the test leans towards forbidding.
"""

from collections.abc import Sequence

import numpy as np

from prep.survey.measure import CaseSummary

# Labels whose typical volumes differ by more than this can be told apart by size.
_VOLUME_RATIO = 3.0
# The least distance between two labels' centres that counts, as a share of the scan's extent.
_MIN_APART = 0.03


def sided_pairs(
    summaries: Sequence[CaseSummary], values: Sequence[int]
) -> dict[int, tuple[int, int]]:
    """For each such axis, the two values that lie most consistently apart along it."""
    column = {value: index for index, value in enumerate(values)}
    present = np.zeros((len(summaries), len(values)))
    centres = np.zeros((3, *present.shape), np.float32)
    volumes = np.zeros(len(values))
    for row, summary in enumerate(summaries):
        for label in summary.labels:
            if label.value in column:
                present[row, column[label.value]] = 1
                centres[:, row, column[label.value]] = label.centre
                volumes[column[label.value]] += label.voxels * summary.voxel_ml
    cases = present.sum(axis=0)
    volumes /= np.maximum(cases, 1)
    alike = np.outer(cases, cases) > 0
    alike &= (volumes[:, None] <= _VOLUME_RATIO * volumes) & (
        volumes <= _VOLUME_RATIO * volumes[:, None]
    )
    separations = [_separation(centres[axis].astype(np.float64), present) for axis in range(3)]
    extent_mm = np.median([np.multiply(s.cropped_shape, s.spacing_mm) for s in summaries], axis=0)
    apart_mm = np.abs([apart for apart, _ in separations]) * extent_mm[:, None, None]
    pairs = {}
    for axis, (apart, spread) in enumerate(separations):
        # Mirroring cannot swap two labels that lie mostly apart along another axis.
        counts = alike & (apart > _MIN_APART) & (2 * apart_mm[axis] >= apart_mm.max(axis=0))
        evidence = np.where(counts, apart / (spread + 1e-3), 0)
        if evidence.max(initial=0) > 1:
            first, second = divmod(int(evidence.argmax()), len(values))
            pairs[axis] = values[first], values[second]
    return pairs


def _separation(centres: np.ndarray, present: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each two labels, the mean and the spread of the signed distance between their centres."""
    together = present.T @ present
    sums, squares = centres.T @ present, (centres**2).T @ present
    paired = (sums - sums.T) / np.maximum(together, 1)
    paired_variance = (squares + squares.T - 2 * centres.T @ centres) / np.maximum(
        together, 1
    ) - paired**2
    # Labels that seldom share a scan, such as a left and a right lesion, are compared across scans.
    cases = np.maximum(together.diagonal(), 1)
    means = sums.diagonal() / cases
    variances = squares.diagonal() / cases - means**2
    shared = 2 * together >= np.minimum.outer(cases, cases)
    apart = np.where(shared, paired, np.subtract.outer(means, means))
    variance = np.where(shared, paired_variance, np.add.outer(variances, variances))
    return apart, np.sqrt(np.maximum(variance, 0))
