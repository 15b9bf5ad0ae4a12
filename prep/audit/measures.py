"""The cohort as a table: a row for each case, and a column for each thing that is compared."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from msgspec.structs import astuple

from prep.survey.cache import Surveyed

Kind = Literal["spacing", "extent", "intensity", "labels"]
_DIRECTIONS = ("left to right", "back to front", "foot to head")


@dataclass(frozen=True)
class Table:
    """Each array's first axis is the case. What a case lacks is NaN."""

    label_values: list[int]
    label_names: list[str]
    spacing_mm: np.ndarray
    extent_mm: np.ndarray
    # By channel: the low, middle and high percentile; and whether it looks like CT.
    intensities: np.ndarray
    like_ct: np.ndarray
    # By label. A case that is only partly annotated is not judged on what it lacks.
    volume_ml: np.ndarray
    annotated: np.ndarray
    # By label and axis, from 0 to 1 across the scan.
    centre: np.ndarray
    # By label and channel, from 0 at the scan's low percentile to 1 at its high one.
    brightness: np.ndarray

    @property
    def spread(self) -> np.ndarray:
        return self.intensities[..., 2] - self.intensities[..., 0]

    @property
    def middle(self) -> np.ndarray:
        """Where the median lies between the low and the high percentile."""
        above = self.intensities[..., 1] - self.intensities[..., 0]
        return above / np.maximum(self.spread, 1e-30)


@dataclass(frozen=True)
class Measure:
    """`least` is the smallest distance from the usual range that can matter.

    With `is_size`, distances are logarithms of ratios. In words, a value is shown in the format
    `number`, between `before` and `after`.
    """

    kind: Kind
    before: str
    number: str
    after: str
    values: np.ndarray
    least: float
    is_size: bool = False


def table_of(cases: Sequence[Surveyed], names: Mapping[int, str], ignore: int | None) -> Table:
    """Of cases that have summaries, and one channel count."""
    summaries = [one.summary for one in cases if one.summary]
    values = sorted(
        {label.value for one in summaries for label in one.labels if label.value != ignore}
    )
    column, channels = {value: n for n, value in enumerate(values)}, len(summaries[0].intensities)
    cells = np.full((len(cases), len(values), 4 + channels), np.nan, np.float32)
    annotated = np.ones(cells.shape[:2], bool)
    for row, (one, summary) in enumerate(zip(cases, summaries, strict=True)):
        for label in summary.labels:
            if label.value == ignore:
                annotated[row] = False
                continue
            found = label.voxels * summary.voxel_ml, *label.centre, *label.brightness
            cells[row, column[label.value], : len(found)] = found
        if choice := one.case.choice:
            annotated[row, [column[value] for value in choice.unlabelled if value in column]] = 0
    cells[~annotated] = np.nan
    spacing = np.array([one.spacing_mm for one in summaries], float)
    return Table(
        values,
        [names.get(value, f"label {value}") for value in values],
        spacing,
        spacing * [one.cropped_shape for one in summaries],
        np.array([list(map(astuple, one.intensities)) for one in summaries], float),
        np.array([[channel.look_like_ct for channel in one.intensities] for one in summaries]),
        cells[..., 0],
        annotated,
        cells[..., 1:4],
        cells[..., 4:],
    )


def measures_of(table: Table, is_ct: Sequence[bool]) -> Iterator[Measure]:
    for axis, direction in enumerate(_DIRECTIONS):
        spacing, extent = table.spacing_mm[:, axis], table.extent_mm[:, axis]
        yield Measure(
            "spacing", f"the spacing from {direction} is", ".3g", " mm", spacing, 0.35, True
        )
        yield Measure("extent", "the scan spans", ".0f", f" mm from {direction}", extent, 0.3, True)
    for index, ct in enumerate(is_ct):
        name, middle, spread = f"channel {index}", table.middle[:, index], table.spread[:, index]
        yield Measure(
            "intensity", f"the median of {name} lies at", ".0%", " of its range", middle, 0.25
        )
        if ct:  # A z-score removes the scale of the others.
            yield Measure("intensity", f"{name} has a range of", ".4g", "", spread, 1.0, True)
    for column, name in enumerate(table.label_names):
        yield Measure("labels", f"{name} has", ".3g", " ml", table.volume_ml[:, column], 0.7, True)
        for axis, direction in enumerate(_DIRECTIONS):
            after, centre = f" of the way from {direction}", table.centre[:, column, axis]
            yield Measure("labels", f"{name} lies", ".0%", after, centre, 0.12)
        for index in range(len(is_ct)):
            after, level = f" of the range of channel {index}", table.brightness[:, column, index]
            yield Measure("labels", f"{name} lies at", ".0%", after, level, 0.2)
