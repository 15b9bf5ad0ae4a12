"""Chooses the axes that a cohort's scans are turned to, and turns their surveys likewise."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, cast

import numpy as np
from msgspec.structs import replace

from prep.cohort.survey import CaseSummary
from prep.core.findings import counted
from prep.core.grid import (
    ALL_ORIENTATIONS,
    UNCHANGED,
    Grid,
    Orientation,
    as_shape,
    as_spacing,
    grid_along,
)
from prep.core.plan import RAS, Axes, Plan
from prep.voxels.line_up import axes_of, grid_of, lies_in, orientations, thick_axis

# Within this tilt a cohort is taken to be axial, coronal or sagittal, and stays in RAS order.
_UPRIGHT_DEGREES = 25.0
# With so many of its scans in other planes, a network learns those too.
_SEVERAL = 0.1
# An oblique scan may truly be turned by so much against its cohort, though another order is nearer.
_MOST_TURN_DEGREES = 70.0
_MOST_SCANS, _STARTS, _ROUNDS = 200, 24, 3
_ORDERS = np.array([orientation.matrix for orientation in ALL_ORIENTATIONS])


def choose_axes(summaries: Sequence[CaseSummary]) -> tuple[Axes, str]:
    """Chooses the axes of the cohort's usual plane from surveys in RAS order, with the reason."""
    grids = [summary.grid for summary in summaries[:: len(summaries) // _MOST_SCANS + 1]]
    thick = [grid for grid in grids if thick_axis(grid.spacing_mm) is not None]
    is_thick = 2 * len(thick) > len(grids)
    usual = _usual_plane(thick if is_thick else grids, is_thick=is_thick)
    normal = usual.directions[:, 2]
    elsewhere = np.mean([not lies_in(grid, normal) for grid in thick]) if is_thick else 0
    is_upright = usual.obliquity_degrees <= _UPRIGHT_DEGREES
    if not is_thick:
        if is_upright:
            return Axes(), "The scans lie along the body's axes, and stay in RAS order."
        return _axes(usual.in_ras_order()), "The scans are oblique, so the axes follow them."
    several = bool(elsewhere >= _SEVERAL)
    world_axis = cast(Literal[0, 1, 2], int(np.abs(normal).argmax()))
    if is_upright and (world_axis == 2 or not several):
        axes = Axes(slice_axis=world_axis, several_planes=several)
    else:
        # Slices last, as in an axial scan, so that a tilt changes nothing that a network sees.
        axes = replace(_axes(_as_if_axial(usual)), slice_axis=2, several_planes=several)
    planes = "several planes" if several else "one plane" if is_upright else "an oblique plane"
    cases = counted(sum(thick_axis(s.spacing_mm) is not None for s in summaries), "case")
    return axes, f"{cases} have thick slices in {planes}, and are lined up by their slice axis."


def lined_up_survey(summary: CaseSummary, plan: Plan) -> CaseSummary:
    """Turns a survey to the order in which the plan stores its case."""
    return turned(summary, orientations(summary.grid, axes_of(plan, summary.grid))[0])


def comparable_surveys(summaries: Sequence[CaseSummary], axes: Axes) -> list[CaseSummary]:
    """Turns surveys to one axis order for the audit, whose axes run roughly along RAS.

    Geometry cannot tell an oblique scan that is turned by 55° from one turned by -35°. The audit
    must not take that for swapped sides, so there the order wins in which the labels lie as usual.
    """
    target = grid_of(axes).in_ras_order()
    nearest = [turned(summary, summary.grid.orientation_to(target)) for summary in summaries]
    if axes.directions == RAS:
        return nearest
    centres = defaultdict(list)
    for label in (label for summary in nearest for label in summary.labels):
        centres[label.value].append(label.centre)
    usual = {value: np.median(places, axis=0) for value, places in centres.items()}

    def misfit(summary: CaseSummary) -> float:
        offsets = np.array([label.centre - usual[label.value] for label in summary.labels])
        # How labels lie to each other says more than where the field of view puts them all.
        if len(offsets) > 1:
            offsets -= offsets.mean(axis=0)
        return float(np.square(offsets).sum())

    return [min([summary, *_other_turns(summary, target)], key=misfit) for summary in nearest]


def axis_phrases(axes: Axes) -> list[str]:
    """Names each axis of `comparable_surveys`, to follow words such as "the spacing"."""
    phrases = ["from left to right", "from back to front", "from foot to head"]
    if axes.directions == RAS or axes.slice_axis is None:
        return phrases
    phrases = [f"{phrase} in the slices" for phrase in phrases]
    phrases[direction_of(axes, axes.slice_axis)[0]] = "across the slices"
    return phrases


def direction_of(axes: Axes | None, axis: int) -> tuple[int, bool]:
    """Returns the RAS axis that an axis runs nearest to, and whether it runs the other way."""
    to_ras = grid_of(axes or Axes()).orientation_to()
    nearest = to_ras.axes.index(axis)
    return nearest, nearest in to_ras.flipped


def turned(summary: CaseSummary, orientation: Orientation) -> CaseSummary:
    """Returns the survey of the case in another axis order."""
    if orientation == UNCHANGED:
        return summary
    order = list(orientation.axes)
    signs = orientation.matrix.sum(axis=0)
    grid = summary.grid.reoriented(orientation)
    centres = (0.5 + signs * (np.take(label.centre, order) - 0.5) for label in summary.labels)
    return replace(
        summary,
        shape=grid.shape,
        cropped_shape=as_shape(np.take(summary.cropped_shape, order)),
        spacing_mm=as_spacing(np.take(summary.spacing_mm, order)),
        directions=tuple(grid.directions.ravel().tolist()),
        labels=tuple(
            replace(label, centre=as_spacing(centre))
            for label, centre in zip(summary.labels, centres, strict=True)
        ),
        # The records differ, so the shard that holds the case needs another name.
        content_digest=f"{summary.content_digest} {orientation.axes} {orientation.flipped}",
    )


def by_plane(summaries: Sequence[CaseSummary], axes: Axes) -> list[list[CaseSummary]]:
    """Groups lined-up cases so that, within a group, each axis points the same way."""
    if axes.slice_axis is None or not axes.several_planes:
        return [list(summaries)]
    planes = defaultdict(list)
    for summary in summaries:
        cosines = grid_of(axes).directions.T @ summary.grid.directions[:, axes.slice_axis]
        planes[np.abs(cosines).argmax()].append(summary)
    return list(planes.values())


def _slices_last(grid: Grid) -> Grid:
    return grid.reoriented(orientations(grid, Axes(slice_axis=2))[0])


def _as_if_axial(grid: Grid) -> Grid:
    """Puts the slices last, and turns them in their plane until x runs most nearly to the right."""
    grid = _slices_last(grid.in_ras_order())
    quarter_turn = Orientation((1, 0, 2), (1,))
    turns = itertools.accumulate([quarter_turn] * 3, Grid.reoriented, initial=grid)
    return max(turns, key=lambda turn: round(turn.directions[0, 0], 1))


def _usual_plane(grids: Sequence[Grid], *, is_thick: bool) -> Grid:
    """Averages the directions of the largest group of like grids, with thick slices last."""
    if is_thick:
        grids = list(map(_slices_last, grids))
        normals = np.array([grid.directions[:, 2] for grid in grids])
        likeness = (normals @ normals.T) ** 2
        alike = likeness[likeness.sum(axis=1).argmax()] >= 0.5
        grids = [grid for grid, is_alike in zip(grids, alike, strict=True) if is_alike]
    directions = np.array([grid.directions for grid in grids])
    orders = directions[:, None] @ _ORDERS
    starts = {start.tobytes(): start for start in directions[:: len(grids) // _STARTS + 1]}
    best = min(
        (_mean_directions(orders, start) for start in starts.values()),
        # To the third power, so that the mean wins which leaves fewest scans between two orders.
        key=lambda mean: round(float(np.sum(_misfits(orders, mean) ** 3)), 6),
    )
    return grid_along(best * [1, 1, 4 if is_thick else 1])


def _mean_directions(orders: np.ndarray, mean: np.ndarray) -> np.ndarray:
    """Turns the grids to `mean` and averages them, a few times."""
    for _ in range(_ROUNDS):
        mean = _rotation(_nearest_directions(orders, mean).mean(axis=0))
    return mean


def _misfits(orders: np.ndarray, mean: np.ndarray) -> np.ndarray:
    return np.square(_nearest_directions(orders, mean) - mean).sum(axis=(1, 2))


def _nearest_directions(orders: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Picks, of each grid's directions in every axis order, those nearest to `directions`."""
    return orders[np.arange(len(orders)), (orders * directions).sum(axis=(2, 3)).argmax(axis=1)]


def _rotation(directions: np.ndarray) -> np.ndarray:
    """Finds the nearest directions that are at right angles."""
    left, _, right = np.linalg.svd(directions)
    return left @ right


def _axes(grid: Grid) -> Axes:
    x, y, z = (as_spacing(direction.round(4) + 0.0) for direction in grid.directions.T)
    return Axes((x, y, z))


def _other_turns(summary: CaseSummary, target: Grid) -> list[CaseSummary]:
    """Lists the survey in each other order that is near `target` and keeps the slice axis."""
    # The trace of a rotation is 1 + 2 cos(angle).
    traces = (summary.grid.directions @ _ORDERS * target.directions).sum(axis=(1, 2))
    is_near = traces > 1 + 2 * math.cos(math.radians(_MOST_TURN_DEGREES))
    thick = thick_axis(summary.spacing_mm)
    return [
        turned(summary, orientation)
        for orientation in itertools.compress(ALL_ORIENTATIONS, is_near)
        if orientation != UNCHANGED and (thick is None or orientation.axes[thick] == thick)
    ]
