"""Ranks cases by how unlike the others they are, so that the odd ones are looked at first."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from prep.plan import Plan
from prep.survey.measure import CaseSummary

# In robust standard deviations. Below this a case is ordinary.
UNUSUAL = 3.5


def oddness(summaries: Sequence[CaseSummary], plan: Plan) -> list[tuple[float, str]]:
    """For each case, the distance of its most unusual measure from the median, and its name."""
    columns = defaultdict(list)
    for row, summary in enumerate(summaries):
        for measure, value in _measures(summary, plan):
            columns[measure].append((row, value))
    scores = [(0.0, "")] * len(summaries)
    for (name, low, high), column in columns.items():
        rows, values = zip(*column, strict=True)
        deviations = np.array(values) - np.median(values)
        # Measures are logarithms or shares, so the floor ignores differences of a few percent.
        distances = deviations / max(1.4826 * np.median(np.abs(deviations)), 0.05)
        for row, distance in zip(rows, distances.tolist(), strict=True):
            if abs(distance) > scores[row][0]:
                scores[row] = abs(distance), f"{name} {high if distance > 0 else low}"
    return scores


def _measures(summary: CaseSummary, plan: Plan) -> Iterator[tuple[tuple[str, str, str], float]]:
    for axis, size, spacing in zip("xyz", summary.cropped_shape, summary.spacing_mm, strict=True):
        yield (f"{axis} spacing", "fine", "coarse"), math.log(spacing)
        yield (f"{axis} extent", "short", "long"), math.log(size * spacing)
    for channel, found in zip(plan.channels, summary.intensities, strict=True):
        spread = found.high - found.low
        yield (
            (f"{channel.name} contrast", "dark", "bright"),
            (found.median - found.low) / (spread or 1),
        )
        if channel.normalisation == "ct":  # A z-score removes the scale of the others.
            yield (f"{channel.name} range", "narrow", "wide"), math.log(spread + 1e-6)
    present = {label.value: label for label in summary.labels}
    for label in plan.labels[1:]:
        yield (label.name, "absent", "present, unlike in most"), 0.25 * (label.value in present)
        if one := present.get(label.value):
            yield (
                (f"{label.name} volume", "small", "large"),
                math.log(one.voxels * summary.voxel_ml),
            )
            for centre, sides in zip(
                one.centre, (("left", "right"), ("back", "front"), ("low", "high")), strict=True
            ):
                yield (f"{label.name} far", *sides), centre
