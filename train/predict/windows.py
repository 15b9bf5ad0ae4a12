"""Sliding windows that overlap by half, blended with Gaussian weights."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from prep.scans.grid import Shape


def window_starts(shape: Sequence[int], patch: Shape) -> list[tuple[int, ...]]:
    """Evenly spread, with the first and the last flush with the volume's faces."""
    along = []
    for size, width in zip(shape, patch, strict=True):
        slack = max(0, size - width)
        count = min(slack, math.ceil(slack / (width / 2))) + 1
        along.append(np.rint(np.linspace(0, slack, count)).astype(int).tolist())
    return list(itertools.product(*along))


def gaussian(patch: Shape) -> np.ndarray:
    """The network is surest in a window's middle. σ is an eighth of the patch."""
    x, y, z = np.ix_(*(np.exp(-0.5 * ((np.arange(n) - (n - 1) / 2) / (n / 8)) ** 2) for n in patch))
    return (x * y * z).astype(np.float32)[..., None]


def slide(
    image: np.ndarray, patch: Shape, outputs: int, forward: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """X × Y × Z × outputs logits. A small scan is padded evenly on both sides, as in training."""
    extra = np.maximum(np.subtract(patch, image.shape[:3]), 0)
    inner = tuple(
        slice(more // 2, more // 2 + size) for more, size in zip(extra, image.shape, strict=False)
    )
    if extra.any():
        image = np.pad(image, [*((more // 2, more - more // 2) for more in extra), (0, 0)])
    weight = gaussian(patch)
    logits, total = (np.zeros((*image.shape[:3], count), np.float32) for count in (outputs, 1))
    for start in window_starts(image.shape[:3], patch):
        box = tuple(slice(first, first + width) for first, width in zip(start, patch, strict=True))
        logits[box] += forward(image[box]) * weight
        total[box] += weight
    logits /= total
    return logits[inner]
