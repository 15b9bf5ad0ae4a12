"""Sketches a scan in a few hundred bytes, to know a copy that was rescaled or resampled."""

from collections.abc import Iterator, Mapping

import numpy as np

from prep.core.grid import ALL_ORIENTATIONS, Box, Shape

_SIDE = 8
# Distances are 1 less the correlation. A resampled copy lies within 0.002 and a rescaled one within
# 0.0002, while the two nearest of thirty heads lie 0.02 apart.
_RESAMPLED, _RESCALED = 0.005, 0.0003
# Where all scans look alike, as registered brains do, a copy is this much nearer than most.
_NEARER = 100


def sketch_of(channel: np.ndarray, box: Box, shape: Shape) -> bytes:
    """Averages a scan over 8 × 8 × 8 blocks, on no particular scale. `channel` covers `box`."""
    blocks = channel.T
    for size, side in zip(shape[::-1], box[::-1], strict=True):
        edges = np.linspace(0, size, _SIDE + 1)[:, None]
        covered = np.diff(np.clip(edges - np.arange(side.start, side.stop), 0, 1), axis=0)
        weights = (covered / size).astype(np.float32)
        blocks = np.moveaxis(np.tensordot(weights, blocks, 1), 0, -1)
    if not channel.min() < channel.max() or not np.ptp(blocks):
        return b""
    centred = blocks - blocks.mean(dtype=float)
    return np.rint(centred / np.abs(centred).max() * 127).astype(np.int8).tobytes()


def near_copies(
    scans: Mapping[str, bytes], originals: Mapping[str, bytes]
) -> Iterator[tuple[str, str]]:
    """Yields the ids of each scan and an original that it matches, in any order of the axes."""
    if not scans:
        return
    ids = list(scans)
    joined = b"".join([*scans.values(), *originals.values()])
    every = np.frombuffer(joined, np.int8).reshape(-1, _SIDE**3).astype(np.float32)
    every -= every.mean(axis=1, keepdims=True)
    every /= np.linalg.norm(every, axis=1, keepdims=True)
    for row, original in enumerate(originals, len(ids)):
        blocks = every[row].reshape(_SIDE, _SIDE, _SIDE)
        turns = np.array([orientation.apply(blocks).ravel() for orientation in ALL_ORIENTATIONS])
        distances = 1 - (turns @ every.T).max(axis=0)
        limit = np.clip(np.median(np.delete(distances, row)) / _NEARER, _RESCALED, _RESAMPLED)
        for near in np.flatnonzero(distances[: len(ids)] < limit):
            yield ids[near], original
