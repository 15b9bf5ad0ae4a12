"""Distributions as a fixed number of bars, so that the page does not grow with the cohort."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

_BARS = 24


@dataclass(frozen=True)
class Bar:
    height_percent: float
    text: str


@dataclass(frozen=True)
class Distribution:
    name: str
    count: int
    low: str
    median: str
    high: str
    bars: list[Bar]


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.3g}"


def distribution(name: str, values: Sequence[float]) -> Distribution:
    if not values:
        return Distribution(name, 0, "", "", "", [])
    low, median, high = np.percentile(values, [0, 50, 100])
    bars = []
    if number(low) != number(high):
        whole = all(float(value).is_integer() for value in values) and high - low < _BARS
        counts, edges = np.histogram(values, np.arange(low, high + 2) if whole else _BARS)
        for count, start, stop in zip(counts, edges, edges[1:], strict=False):
            span = number(start) if whole else f"{number(start)} to {number(stop)}"
            # One case among thousands must still show.
            bars.append(
                Bar(max(6, 100 * count / counts.max()) if count else 0, f"{span}: {count:,}")
            )
    return Distribution(name, len(values), number(low), number(median), number(high), bars)
