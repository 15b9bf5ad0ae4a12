"""Sliding windows that overlap, blended with Gaussian weights, and windows of air."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from prep.cohort.network import total_stride
from prep.core.grid import Shape, as_shape
from prep.core.plan import Channel, Plan
from train.config.run_folder import RunConfig
from train.data.sampler import even_padding

# The least share of a window that the next one covers.
OVERLAP = 0.5
# Lung is darker, but any window in it also holds vessels.
_AIR_HOUNSFIELD = -800
# Of resampling and float16, in standard deviations.
_ROUNDING = 0.01
# By how much background's score is to lead in a window of air, and by how much at least.
_LEAD, _LEAST_LEAD = 12.0, 6.0
# A window's place on one axis, and its weights along that.
_Span = tuple[slice, np.ndarray]


class PlacedWindow(NamedTuple):
    """Holds the part of a scan that a window shows, and each axis's weights: 0 on padding."""

    box: tuple[slice, ...]
    weights: tuple[np.ndarray, ...]


def slide(
    image: np.ndarray,
    patch: Shape,
    axis: int,
    answer: Callable[[Iterable[np.ndarray]], Iterable[np.ndarray]],
    overlap: float = OVERLAP,
) -> Iterator[np.ndarray]:
    """Yields the blended answers to the image's windows, plane by plane along `axis`.

    Only one layer of windows is held. A small scan is padded evenly, as in training.
    """
    padding = even_padding(image.shape[:3], patch)
    order = _axis_first(axis)
    along, *inner = (slice(padding[a, 0], padding[a, 0] + image.shape[a]) for a in order)
    if padding.any():
        image = np.pad(image, [*padding, (0, 0)])
    lines = [_spans(image.shape[a], patch[a], overlap) for a in order]
    windows = [[spans[order.index(a)] for a in range(3)] for spans in itertools.product(*lines)]
    answers = answer(image[tuple(place for place, _ in spans)] for spans in windows)
    # The layer is held as slabs between the windows' faces, so each window covers whole slabs.
    faces = sorted({face for place, _ in lines[0] for face in (place.start, place.stop)})
    ends = dict(itertools.pairwise(faces))

    def blended() -> Iterator[np.ndarray]:
        slabs: dict[int, np.ndarray] = {}
        for spans, values in zip(windows, answers, strict=True):
            layer = spans[axis][0]
            for start in [start for start in slabs if start < layer.start]:
                yield from np.moveaxis(slabs.pop(start), axis, 0)
            for start in faces[faces.index(layer.start) : faces.index(layer.stop)]:
                if start not in slabs:
                    shape = [ends[start] - start if a == axis else image.shape[a] for a in range(3)]
                    slabs[start] = np.zeros((*shape, values.shape[3]), np.float32)
                part = slice(start - layer.start, ends[start] - layer.start)
                _add_weighted(slabs[start], values, spans, axis, part)
        for slab in slabs.values():
            yield from np.moveaxis(slab, axis, 0)

    return (plane[tuple(inner)] for plane in itertools.islice(blended(), along.start, along.stop))


def _add_weighted(
    slab: np.ndarray, values: np.ndarray, spans: Sequence[_Span], axis: int, part: slice
) -> None:
    """Adds a window's answer to a slab, which holds `part` of the window along `axis`."""
    cut = tuple(part if a == axis else slice(None) for a in range(3))
    box = tuple(slice(None) if a == axis else place for a, (place, _) in enumerate(spans))
    x, y, z = (weights[side] for (_, weights), side in zip(spans, cut, strict=True))
    # In the order of the memory whatever the axis, and by planes, which stay in the cache.
    weight = np.repeat(np.outer(y, z)[..., None], values.shape[3], axis=2)
    for total, plane, share in zip(slab[box], values[cut], x, strict=True):
        weighted = plane * weight
        weighted *= share
        total += weighted


def sliding_axis(shape: Sequence[int], patch: Shape) -> int:
    """Chooses the axis on which a layer of windows is the smallest share of the volume."""
    return int(np.argmin(np.divide(patch, shape)))


def placed_windows(
    shape: Sequence[int], patch: Shape, axis: int, overlap: float
) -> list[PlacedWindow]:
    """Lists a scan's windows in the order in which `slide` asks for them."""
    lines = []
    for size, width, (before, after) in zip(shape, patch, even_padding(shape, patch), strict=True):
        inside = np.pad(np.ones(size, np.float32), (before, after))
        lines.append(
            [
                (slice(max(0, place.start - before), place.stop - before), weight * inside[place])
                for place, weight in _spans(len(inside), width, overlap)
            ]
        )
    order = _axis_first(axis)
    return [
        PlacedWindow(*zip(*(spans[order.index(a)] for a in range(3)), strict=True))
        for spans in itertools.product(*(lines[a] for a in order))
    ]


def window_count(shape: Sequence[int], patch: Shape, overlap: float = OVERLAP) -> int:
    """Counts the windows that cover a scan of that shape."""
    return math.prod(len(_starts(*sizes, overlap)) for sizes in zip(shape, patch, strict=True))


def window_for(shape: Sequence[int], config: RunConfig) -> Shape:
    """Returns the patch, or one larger window if only that holds the whole scan.

    There is only one larger size, as each size is a program to compile.
    """
    patch = np.array(config.settings.patch)
    if config.settings.own:  # Its ONNX graph has one size.
        return config.settings.patch
    stride = total_stride(config.settings.network)
    larger = (patch * (1 + config.settings.window_growth) // stride * stride).astype(int)
    window = np.maximum(larger, patch)
    return as_shape(window if (window >= shape).all() and (patch < shape).any() else patch)


def in_batches(windows: Iterable[np.ndarray], size: int) -> Iterator[np.ndarray]:
    """Stacks windows. The last batch is filled up with its last one, so that all have one shape."""
    rest = iter(windows)
    while batch := list(itertools.islice(rest, size)):
        yield np.stack(batch + batch[-1:] * (size - len(batch)))


def air_test(plan: Plan, image: np.ndarray) -> Callable[[np.ndarray], bool]:
    """Makes a function that tells whether a part of that preprocessed image holds only air.

    In CT, all below the plan's window counts as air, as the network cannot tell the two apart.
    Another channel must be all 0, or all at its lowest.
    """
    levels = list(map(_air_level, plan.channels))

    @cache
    def lowest(channel: int) -> float:
        return float(min(plane.astype(np.float32).min() for plane in image[..., channel]))

    def is_empty(channel: int, values: np.ndarray) -> bool:
        most, level = values.max(), levels[channel]
        if level is not None:
            return bool(most <= level)
        return bool(values.min() == most and (most == 0 or most == lowest(channel)))

    def is_air(part: np.ndarray) -> bool:
        return all(is_empty(n, part[..., n].astype(np.float32)) for n in range(part.shape[3]))

    # Most windows are ruled out by a few of their voxels.
    return lambda part: is_air(part[::4, ::4, ::4]) and is_air(part)


def background_answer(matrix: np.ndarray, bias: np.ndarray) -> np.ndarray | None:
    """Finds an answer that `matrix` and `bias` turn into a clear lead for background, if any."""
    leads = matrix[:, :1] - matrix[:, 1:]
    offsets = bias[:1] - bias[1:]
    answer = np.linalg.lstsq(leads.T, _LEAD - offsets)[0].astype(np.float32)
    return answer if (answer @ leads + offsets).min() >= _LEAST_LEAD else None


def _air_level(channel: Channel) -> float | None:
    """Returns the normalised value up to which a CT channel is air, and None for other channels."""
    window = channel.window
    if channel.normalisation != "ct" or not window or window.high <= _AIR_HOUNSFIELD:
        return None
    return (max(window.low, _AIR_HOUNSFIELD) - window.mean) / window.std + _ROUNDING


def _axis_first(axis: int) -> list[int]:
    return [axis, *(other for other in range(3) if other != axis)]


def _spans(size: int, width: int, overlap: float) -> list[_Span]:
    """Lists the windows' places on one axis, with weights that sum to 1 over the windows."""
    places = [slice(start, start + width) for start in _starts(size, width, overlap)]
    # The network is surest in a window's middle. σ is an eighth of the patch.
    weight = np.exp(-0.5 * ((np.arange(width) - (width - 1) / 2) / (width / 8)) ** 2)
    total = np.zeros(size)
    for place in places:
        total[place] += weight
    return [(place, (weight / total[place]).astype(np.float32)) for place in places]


def _starts(size: int, width: int, overlap: float) -> list[int]:
    """Spreads windows evenly, with the first and the last flush with the volume's faces."""
    slack = max(0, size - width)
    count = min(slack, math.ceil(slack / (width * (1 - overlap)))) + 1
    return np.rint(np.linspace(0, slack, count)).astype(int).tolist()
