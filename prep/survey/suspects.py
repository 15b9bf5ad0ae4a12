"""Mistakes that show in one case alone, with no cohort to compare it with."""

from collections.abc import Iterator

import numpy as np

from prep.findings import BadCase, Finding, counted, first_few
from prep.limits import MAX_LABELS
from prep.plan import Intensities
from prep.structures.masks import Mask
from prep.survey.intensities import sample_of

_FEW_VALUES = 16
# Of a mask's voxels, more than this share equal their neighbour. Of a scan's, far fewer do.
_FLAT = 0.8
_WRAPPED_BELOW = -16384


def channel_findings(channel: np.ndarray, index: int, found: Intensities) -> Iterator[Finding]:
    sample = sample_of(channel)
    if found.low == found.high and channel.min() == channel.max():
        cause = f"channel {index} is constant: every voxel is {found.low:g}"
        yield Finding("constant-image", cause, "Check the export.")
    elif values := _values_if_mask(channel, sample):
        yield Finding(
            "mask-as-channel",
            f"channel {index} holds only the whole numbers {first_few(values)}, so it is likely a "
            "mask, which would give the network the answer",
            "Leave that file out, by --image-pattern or a CSV, unless new scans will have it too.",
        )
    elif not found.look_like_ct and found.median >= 0 and (count := _wrapped(channel, sample)):
        yield Finding(
            "overflow",
            f"channel {index} has {counted(count, 'voxel')} down to {channel.min():g}, far below "
            "all others, as when 16-bit numbers overflow. They flatten its contrast",
            "Export the scan again as unsigned or floating-point numbers.",
        )


def require_unswapped(channels: list[np.ndarray], mask: Mask, path: str) -> None:
    if len(mask.values) <= _FEW_VALUES or _is_flat(mask.classes):
        return
    for channel in channels:
        if 1 < len(values := _values_if_mask(channel, sample_of(channel))) < len(mask.values):
            raise BadCase(
                "mask-values",
                f"the image and its mask seem swapped: the image holds only {first_few(values)}, "
                f"and the mask {len(mask.values)} scattered values",
                "Give each file in the other's place.",
                path,
            )


def _values_if_mask(channel: np.ndarray, sample: np.ndarray) -> list[int]:
    # Nearly every scan is cleared by the sample, which saves a pass over its voxels.
    if not _may_be_labels(seen := np.unique(sample)):
        return []
    if len(seen) > _FEW_VALUES and not _is_flat(channel):
        return []
    values = np.union1d(seen, np.unique(channel.T[channel.T != 0]))
    is_mask = _may_be_labels(values) and (len(values) <= _FEW_VALUES or _is_flat(channel))
    return [int(value) for value in values] if is_mask else []


def _may_be_labels(values: np.ndarray) -> bool:
    return len(values) <= MAX_LABELS and values[0] >= 0 and bool((values % 1 == 0).all())


def _is_flat(voxels: np.ndarray) -> bool:
    rows = voxels[:, :: voxels.shape[1] // 32 + 1, :: voxels.shape[2] // 32 + 1]
    both = (rows[1:] != 0) & (rows[:-1] != 0)
    return bool(np.count_nonzero(both & (rows[1:] == rows[:-1])) > _FLAT * np.count_nonzero(both))


def _wrapped(channel: np.ndarray, sample: np.ndarray) -> int:
    """How many voxels lie near -32,768 in a scan that has hardly any other negative ones."""
    if not -32768 <= channel.min() <= _WRAPPED_BELOW:
        return 0
    between = np.count_nonzero((sample < 0) & (sample > _WRAPPED_BELOW))
    return int(np.count_nonzero(channel <= _WRAPPED_BELOW)) if 20 * between < sample.size else 0
