"""Turns a loaded case into the network's input.

Conversion and prediction both call `preprocess`, so a model never meets other voxels than those it
was trained on.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from prep.core.findings import BadCase, counted, sizes_text
from prep.core.grid import Grid, Shape, Spacing
from prep.core.limits import check_size
from prep.core.plan import Channel, Plan
from prep.core.resample import (
    coarse_axis,
    resample_classes,
    resample_image,
    resampled_shape,
    within_float16,
)
from prep.voxels.load import LoadedCase


@dataclass(frozen=True)
class Prepared:
    """A case on `grid`, with `image` as float16 X × Y × Z × C and `label` as uint8 X × Y × Z."""

    image: np.ndarray
    label: np.ndarray | None
    grid: Grid


def preprocess(case: LoadedCase, plan: Plan) -> Prepared:
    """Normalises and resamples a case. It empties `case.channels`, to hold one copy of a scan."""
    cropped = case.grid.cropped(case.box)
    shape = planned_shape(cropped.shape, cropped.spacing_mm, len(case.channels), plan)
    coarse = coarse_axis(cropped.spacing_mm, plan.spacing_mm)
    normalise(case.channels, plan.channels)
    image = np.empty((*shape, len(plan.channels)), np.float16)
    for index in range(len(plan.channels)):
        values = resample_image(case.channels.pop(0), shape, coarse)
        within_float16(values)
        _transpose_into(image[..., index], values)
    label = None
    if case.mask is not None:
        classes = case.mask.as_classes_of(plan.label_values)[case.box]
        label = row_major(resample_classes(classes, shape, coarse))
    return Prepared(image, label, cropped.resized(shape))


def planned_shape(cropped: Sequence[int], spacing_mm: Spacing, channels: int, plan: Plan) -> Shape:
    """Returns the shape that a case is stored with, or rejects it if the plan cannot take it."""
    check_channels(channels, plan)
    shape = resampled_shape(cropped, spacing_mm, plan.spacing_mm)
    old, new = sizes_text(spacing_mm), sizes_text(plan.spacing_mm)
    subject = f"resampling from {old} mm to {new} mm would give"
    check_size(shape, channels, subject, "Check the spacing and units in the header.", "")
    return shape


def check_channels(channels: int, plan: Plan) -> None:
    """Rejects a case that has another number of channels than the plan."""
    if channels != len(plan.channels):
        names = ", ".join(channel.name for channel in plan.channels)
        cause = (
            f"the case has {counted(channels, 'channel')} but the data set has "
            f"{len(plan.channels)} ({names})"
        )
        raise BadCase(
            "channel-count", cause, "Give every case the same channels, in the same order."
        )


def normalise(voxels: list[np.ndarray], channels: Sequence[Channel]) -> None:
    """Normalises each channel in place, as the plan says."""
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


def row_major(voxels: np.ndarray) -> np.ndarray:
    """Copies a volume with z fastest in memory, as records store it."""
    result = np.empty(voxels.shape, voxels.dtype)
    _transpose_into(result, voxels)
    return result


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
    """Finds where any channel is non-zero, with enclosed holes filled."""
    empty = voxels[0].T == 0
    for values in voxels[1:]:
        empty &= values.T == 0
    # The same as `binary_fill_holes`, which dilates repeatedly and takes many times as long.
    regions, _ = ndimage.label(np.pad(empty, 1, constant_values=True))
    return np.asarray(regions[1:-1, 1:-1, 1:-1] != regions[0, 0, 0]).T


def _transpose_into(target: np.ndarray, source: np.ndarray) -> None:
    # A few planes at a time stay in the cache, which a whole volume does not.
    step = max(1, (1 << 16) // (source.shape[0] * source.shape[2]))
    for y in range(0, source.shape[1], step):
        target[:, y : y + step] = source[:, y : y + step].astype(target.dtype)
