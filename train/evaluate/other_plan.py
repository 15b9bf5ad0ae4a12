"""Gives a model the records of a data set that has another plan than the one it was trained on."""

import numpy as np
from msgspec.structs import replace

from prep.core.advice import as_typed
from prep.core.findings import Finding, UsageError
from prep.core.plan import Channel, IntensityWindow, Plan
from prep.core.resample import coarse_axis, resample_image, within_float16
from prep.dataset.record import Record
from prep.voxels.line_up import axes_of, orientations
from prep.voxels.preprocess import normalise, planned_shape
from train.predict.inputs import NetworkInput, record_input

_FROM_SCANS = "Use python -m train predict on the scans, then evaluate."
# The share of a model's CT window that the records must have kept.
_LEAST_OF_WINDOW = 0.75


def check_plans(data: str, stored: Plan, model: str, trained: Plan) -> list[Finding]:
    """Refuses records that have lost what the model needs, and warns if they must be resampled."""
    if _is_alike(stored, trained):
        return []
    channels = [stored.channels[n] for n in _channel_order(stored, trained)]
    if len(channels) != len(trained.channels) or not all(map(_serves, channels, trained.channels)):
        raise UsageError(
            f"{data} has other channels or another normalisation than {model} was trained on. "
            f"{as_typed(_FROM_SCANS)}"
        )
    cause = (
        "the data set has another spacing, axis order or CT window than the model was trained on, "
        "so its records are preprocessed a second time, which may lower the scores slightly"
    )
    return [Finding("plan-fit", cause, f"For exact scores: {_FROM_SCANS}", model)]


def input_for(record: Record, stored: Plan, trained: Plan) -> NetworkInput:
    """Returns a record's image as the `trained` plan has it, if `check_plans` allows that."""
    order = _channel_order(stored, trained)
    source = record_input(record)
    if order != sorted(order):
        source = source._replace(image=record.image.take(order, axis=3))
    if _is_alike(stored, trained):
        return source

    in_ras = source.grid.in_ras_order()
    lined_up = in_ras.reoriented(orientations(in_ras, axes_of(trained, in_ras))[0])
    turn = source.grid.orientation_to(lined_up)
    box = turn.box(source.box, source.grid.shape)
    scanned = lined_up.cropped(box)
    shape = planned_shape(scanned.shape, scanned.spacing_mm, len(order), trained)
    coarse = coarse_axis(scanned.spacing_mm, trained.spacing_mm)
    image = np.empty((*shape, len(order)), np.float16)
    for index, channel in enumerate(trained.channels):
        values = np.asfortranarray(turn.apply(source.image[..., index]), np.float32)
        if channel.normalisation == "ct":
            values = _in_hounsfield_units(values, _window(stored.channels[order[index]]))
            normalise([values], [channel])
        image[..., index] = within_float16(resample_image(values, shape, coarse))
    return NetworkInput(image, lined_up, box)


def _channel_order(stored: Plan, trained: Plan) -> list[int]:
    """Lists the records' channels in the model's order, where both have the same names."""
    ours, wanted = ([channel.name.lower() for channel in p.channels] for p in (stored, trained))
    by_name = sorted(set(ours)) == sorted(ours) == sorted(wanted)
    return list(map(ours.index, wanted)) if by_name else list(range(len(ours)))


def _is_alike(stored: Plan, trained: Plan) -> bool:
    channels = tuple(stored.channels[n] for n in _channel_order(stored, trained))
    comparable = replace(stored, channels=channels, labels=trained.labels)
    return comparable.voxel_settings == trained.voxel_settings


def _serves(stored: Channel, wanted: Channel) -> bool:
    """Tells whether a stored channel still holds nearly all that `wanted` is made from."""
    if stored.normalisation != wanted.normalisation:
        return False
    if wanted.keeps_scale and stored.units != wanted.units:
        return False
    if wanted.normalisation != "ct":
        return True
    ours, theirs = _window(stored), _window(wanted)
    kept = min(ours.high, theirs.high) - max(ours.low, theirs.low)
    return kept >= _LEAST_OF_WINDOW * (theirs.high - theirs.low)


def _window(channel: Channel) -> IntensityWindow:
    assert channel.window is not None
    return channel.window


def _in_hounsfield_units(values: np.ndarray, window: IntensityWindow) -> np.ndarray:
    """Undoes CT's normalisation. What it clipped, such as air, lay mostly far outside `window`."""
    ends = (np.array([window.low, window.high]) - window.mean) / window.std
    low, high = ends + [1, -1] * np.abs(np.spacing(ends.astype(np.float16)))
    restored: np.ndarray = values * np.float32(window.std) + np.float32(window.mean)
    restored[values <= low] = -np.inf
    restored[values >= high] = np.inf
    return restored
