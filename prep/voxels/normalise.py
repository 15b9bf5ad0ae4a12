"""Brings each channel's intensities to about zero mean and unit variance."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from prep.plan import Channel


def normalise(voxels: list[np.ndarray], channels: Sequence[Channel]) -> None:
    """Works in place."""
    masked = any(channel.normalisation == "zscore_nonzero" for channel in channels)
    body = _body(voxels) if masked else None
    for values, channel in zip(voxels, channels, strict=True):
        if channel.normalisation == "ct":
            assert channel.window is not None
            np.clip(values, channel.window.low, channel.window.high, out=values)
            values -= channel.window.mean
            values /= channel.window.std
        elif channel.normalisation != "none":
            _standardise(values, body if channel.normalisation == "zscore_nonzero" else None)


def _standardise(values: np.ndarray, body: np.ndarray | None) -> None:
    sample = values.T.ravel() if body is None else values.T[body.T]
    if sample.size == 0 or sample.min() == sample.max():
        values[...] = 0
        return
    mean = sample.mean(dtype=np.float64)
    parts = np.array_split(sample, sample.size // 65536 + 1)
    # In float64, by parts: float32 squares overflow, and a whole float64 copy is large.
    std = np.sqrt(sum(np.square(part - mean).sum() for part in parts) / sample.size)
    values -= np.float32(mean)
    values /= np.float32(std)
    if body is not None:
        values *= body


def _body(voxels: list[np.ndarray]) -> np.ndarray:
    """Where any channel is non-zero, with enclosed holes filled."""
    empty = voxels[0].T == 0
    for values in voxels[1:]:
        empty &= values.T == 0
    # The same as `binary_fill_holes`, which dilates repeatedly and takes many times as long.
    regions, _ = ndimage.label(np.pad(empty, 1, constant_values=True))
    return np.asarray(regions[1:-1, 1:-1, 1:-1] != regions[0, 0, 0]).T
