"""What every runtime shares in prediction: test-time augmentation, and a network's last layer."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from train.config.covariates import Row, encode
from train.config.run_folder import RunConfig
from train.model.wiring import CONDITION

# Left to right, in a batch.
_X_AXIS = 1
_SAMPLES_PER_AXIS = 24


class Mirroring:
    """Averages a network's answers over mirrored copies of a batch: test-time augmentation.

    `ops` is NumPy or `keras.ops`, so that the copies stay on the device that runs the network.
    """

    def __init__(self, ops: Any, config: RunConfig, *, mirror: bool, before_head: bool) -> None:
        self._ops = ops
        self._swapped_classes = config.mirrored_classes
        axes = [axis + 1 for axis in config.useful_mirror_axes] if mirror else []
        if before_head and self._swapped_classes:  # Features have no left and right to swap back.
            axes = [axis for axis in axes if axis != _X_AXIS]
        # For each copy, the axes that are reversed. The first copy has none.
        self.flips = [
            flip for count in range(len(axes) + 1) for flip in itertools.combinations(axes, count)
        ]

    def flipped(self, batch: Any, axes: Sequence[int]) -> Any:
        """Reverses those axes of a batch."""
        for axis in axes:
            batch = self._ops.flip(batch, axis)
        return batch

    def mean(self, answers: Iterable[Any], copies: list[Any] | None) -> Any:
        """Mirrors the answer for each of `flips` back, and averages them in place.

        `copies` gets each one's values on the `lattice`.
        """
        total: Any = None
        for axes, mirrored in zip(self.flips, answers, strict=True):
            answer = self.flipped(mirrored, axes)
            if self._swapped_classes and _X_AXIS in axes:
                answer = self._ops.take(answer, np.array(self._swapped_classes, np.int32), axis=-1)
            if copies is not None:
                copies.append(self._ops.copy(answer[(slice(None), *lattice(answer.shape[1:4]))]))
            if total is None:
                total = answer
            else:
                total += answer
        if len(self.flips) > 1:
            total /= len(self.flips)
        return total


def lattice(shape: Sequence[int]) -> tuple[slice, ...]:
    """Selects the voxels of a window on which its copies are compared."""
    return tuple(slice(None, None, max(1, size // _SAMPLES_PER_AXIS)) for size in shape)


def head_of(
    config: RunConfig, weights: Mapping[str, np.ndarray], covariates: Row
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the matrix and the bias that turn features into logits, for these covariates."""
    if config.settings.own:  # It always answers with its logits.
        outputs = len(config.targets.output_names)
        return np.eye(outputs, dtype=np.float32), np.zeros(outputs, np.float32)
    kernel, bias = weights["head/kernel"][0, 0, 0], weights["head/bias"]
    if not config.encoding:
        return kernel, bias
    row = encode(config.encoding, covariates)
    gain = 1 + row @ weights[f"head{CONDITION}/gain"]
    return kernel * gain, bias * gain + row @ weights[f"head{CONDITION}/shift"]
