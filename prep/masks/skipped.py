"""Fills in a structure that was drawn on only every second or third slice.

The sign of that is a sheet: a part that is one slice thick, and has its like a few slices away on
both sides. Two lesions with a gap between them show no such thing, so that gap stays.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from prep.core.grid import Spacing, bounding_box, box_between, corners_of

# Drawn slices may lie this many steps apart in any mix, and at even strides up to so many mm.
_ANY_STRIDE = 3
_WIDEST_MM = 21.0
_WIDEST_STRIDE = 16
# Of the smaller of two parts, how much the other must cover.
_LEAST_OVERLAP = 0.3
_LEAST_VOXELS = 4
# Of a label's voxels on their slices, how many its sheets must hold. Specks line up by chance.
_LEAST_SHARE = 0.1
# How far from a thin voxel, within its slice, something thicker is looked for.
_LOOKS = (1, 2, 4)
_AROUND = np.ones((3, 3), bool)


class _Parts(NamedTuple):
    """The connected parts of one label on the slice `z`. They are numbered from 1."""

    z: int
    numbers: np.ndarray
    sizes: np.ndarray
    boxes: list[tuple[slice, ...]]


class _Gap(NamedTuple):
    """The slices between two parts of a label. `below` and `above` cover `box` of a slice."""

    label: int
    first: int
    stride: int
    box: tuple[slice, ...]
    below: np.ndarray
    above: np.ndarray


def fill_skipped(classes: np.ndarray, spacing_mm: Spacing) -> dict[int, int]:
    """Interpolates in place along any axis, and returns how many slices each class gained."""
    box = bounding_box(classes)
    if box is None:
        return {}
    for axis in np.argsort(spacing_mm, kind="stable")[::-1]:
        stack = np.moveaxis(classes[box], axis, 0)
        reach = max(_ANY_STRIDE, min(_WIDEST_STRIDE, int(_WIDEST_MM / spacing_mm[axis])))
        if gaps := _skipped(stack, reach):
            return _fill(stack, gaps)
    return {}


def _skipped(stack: np.ndarray, reach: int) -> list[_Gap]:
    """Finds the gaps along the first axis, between slices up to `reach` apart."""

    @lru_cache(2 * reach)
    def parts_of(label: int, z: int) -> _Parts:
        marked = stack[z] == label
        numbers, _ = ndimage.label(marked, _AROUND)
        sizes = np.bincount(numbers[marked], minlength=1)
        return _Parts(z, numbers, sizes, ndimage.find_objects(numbers))

    candidates: list[_Gap] = []
    sure_strides: dict[int, set[int]] = defaultdict(set)
    in_sheets: Counter[int] = Counter()
    on_their_slices: Counter[int] = Counter()
    for label, z in _likely_slices(stack, reach):
        parts = parts_of(label, z)
        before = in_sheets[label]
        for sheet in _sheets(stack, parts, label):
            gaps = list(_gaps(stack, parts, sheet, label, reach, parts_of))
            candidates += gaps
            strides = {gap.stride for gap in gaps}
            if len(gaps) == 2 and (len(strides) == 1 or max(strides) <= _ANY_STRIDE):
                sure_strides[label] |= strides
                in_sheets[label] += int(parts.sizes[sheet])
        if in_sheets[label] > before:
            on_their_slices[label] += int(parts.sizes.sum())
    # Whoever skipped slices in one structure did so in the small ones too.
    used = {
        stride
        for label, strides in sure_strides.items()
        for stride in strides
        if in_sheets[label] >= _LEAST_SHARE * on_their_slices[label]
    }
    distinct = {(*gap[:3], repr(gap.box)): gap for gap in candidates if gap.stride in used}
    return list(distinct.values())


def _likely_slices(stack: np.ndarray, reach: int) -> list[tuple[int, int]]:
    """Finds the classes and slices with 2 × 2 voxels that are one slice thick and recur nearby.

    Every mask is searched, so a large one is sampled.
    """
    count = len(stack)
    step = 1 + (stack.size > 1 << 22) + (stack.size > 1 << 25)
    if count < 5:
        return []
    sample = stack[:, :-1:step, :-1:step].copy(order="K")
    differs = sample[1:] != sample[:-1]
    is_thin = sample != 0
    is_thin[1:] &= differs
    is_thin[:-1] &= differs
    # NumPy finds them far sooner in the order of memory.
    order = np.argsort(is_thin.strides, kind="stable")[::-1]
    ordered = is_thin.transpose(order)
    places = np.array(np.unravel_index(np.flatnonzero(ordered), ordered.shape))
    # With a margin of background, a neighbour is a fixed distance away in memory.
    margin = np.array([reach, max(_LOOKS), max(_LOOKS)])
    padded = np.zeros_like(stack, shape=stack.shape + 2 * margin)
    padded[box_between(margin, margin + stack.shape)] = stack
    flat, (dz, dx, dy) = padded.ravel("K"), padded.strides
    at = (places[np.argsort(order)].T * [1, step, step] + margin) @ padded.strides

    def holds(distances: ArrayLike) -> np.ndarray:
        return np.asarray(flat[np.add.outer(distances, at)] == flat[at])

    at = at[holds([dx, dy, dx + dy]).all(axis=0)]
    # Most thin voxels are the rim of something thicker, which a look around shows.
    for look in _LOOKS:
        around = look * np.array([dx, -dx, dy, -dy])
        at = at[~(holds(around) & (holds(around - dz) | holds(around + dz))).any(axis=0)]
    keys = flat[at].astype(int) * count + at // dz % len(padded) - reach
    if not at.size:
        return []
    strides = range(2 * dz, (reach + 1) * dz, dz)
    below, above = (
        set(keys[np.any([holds(way * stride) for stride in strides], axis=0)].tolist())
        for way in (-1, 1)
    )
    return [divmod(key, count) for key in sorted(below | above)] if below & above else []


def _sheets(stack: np.ndarray, parts: _Parts, label: int) -> list[int]:
    """Lists the numbers of the parts that touch their label on neither of the next slices."""
    is_sheet = parts.sizes >= _LEAST_VOXELS
    for z in (parts.z - 1, parts.z + 1):
        if 0 <= z < len(stack):
            is_sheet[parts.numbers[stack[z] == label]] = False
    return np.flatnonzero(is_sheet).tolist()


def _gaps(
    stack: np.ndarray,
    parts: _Parts,
    sheet: int,
    label: int,
    reach: int,
    parts_of: Callable[[int, int], _Parts],
) -> Iterator[_Gap]:
    """Yields the gap from a sheet to the next part of its label on each side, if they are alike."""
    sheet_box = parts.boxes[sheet - 1]
    footprint = parts.numbers[sheet_box] == sheet
    for way in (-1, 1):
        near = (parts.z + way * stride for stride in range(2, reach + 1))
        met = (z for z in near if 0 <= z < len(stack) and label in stack[z][sheet_box][footprint])
        z = next(met, None)
        if z is None:
            continue
        other = parts_of(label, z)
        covered = other.numbers[sheet_box][footprint]
        partners = np.unique(covered[covered > 0])
        smaller = min(parts.sizes[sheet], other.sizes[partners].sum())
        if np.count_nonzero(covered) < max(_LEAST_VOXELS, _LEAST_OVERLAP * smaller):
            continue
        corners = np.array(
            [corners_of(box) for box in (sheet_box, *(other.boxes[n - 1] for n in partners))]
        )
        box = tuple(map(slice, (corners[:, 0].min(0) - 1).clip(0), corners[:, 1].max(0) + 1))
        below, above = (parts.numbers[box] == sheet, np.isin(other.numbers[box], partners))[::way]
        gap = _Gap(label, min(z, parts.z), abs(z - parts.z), box, below, above)
        # Thin layers of two structures may take turns.
        if _free(stack, gap)[:, below & above].mean() > 0.5:
            yield gap


def _free(stack: np.ndarray, gap: _Gap) -> np.ndarray:
    """Marks where a gap holds background, or a structure around this one, such as an organ."""
    between = stack[gap.first + 1 : gap.first + gap.stride, *gap.box]
    shared = between[:, gap.below & gap.above]
    rim = ndimage.binary_dilation(gap.below) & ~gap.below
    beside = np.unique(stack[gap.first][gap.box][rim])
    return np.isin(between, [0, *(n for n in beside if (shared == n).mean() > _LEAST_SHARE)])


def _fill(stack: np.ndarray, gaps: list[_Gap]) -> dict[int, int]:
    """Changes each outline evenly into the next. Where two claim a voxel, the smaller wins."""
    gaps = sorted(gaps, key=lambda gap: -np.count_nonzero(gap.below | gap.above))
    filled = defaultdict(set)
    for gap, free in [(gap, _free(stack, gap)) for gap in gaps]:
        slab = stack[gap.first : gap.first + gap.stride + 1, *gap.box]
        below, above = _depth(gap.below), _depth(gap.above)
        # No seam of background may open where one structure gives way to another.
        enclosed = (gap.below | gap.above) & (slab[0] != 0) & (slab[-1] != 0)
        for step in range(1, gap.stride):
            inside = (gap.stride - step) * below + step * above >= 0
            slab[step][(inside & free[step - 1]) | (enclosed & (slab[step] == 0))] = gap.label
            filled[gap.label].add(gap.first + step)
    return {label: len(slices) for label, slices in filled.items()}


def _depth(part: np.ndarray) -> np.ndarray:
    """Measures the signed distance from a part's outline, in half voxels."""
    padded = np.pad(part, 1)
    within, beyond = (ndimage.distance_transform_cdt(side, "taxicab") for side in (padded, ~padded))
    return np.where(padded, 2 * within - 1, 1 - 2 * beyond)[1:-1, 1:-1]
