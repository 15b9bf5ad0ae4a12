"""What every runtime needs to know of a run: its mirrored copies, and its last layer."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from train.config.covariates import Row, encode
from train.config.run_folder import RunConfig
from train.model.wiring import CONDITION

# Left to right, in a batch.
X_AXIS = 1
_SAMPLES_PER_AXIS = 24


def flips_of(config: RunConfig, *, mirror: bool, before_head: bool) -> list[tuple[int, ...]]:
    """For each copy of a batch, the axes that are reversed. The first copy has none."""
    axes = [axis + 1 for axis in config.useful_mirror_axes] if mirror else []
    if before_head and config.mirrored_classes:  # Features have no left and right to swap back.
        axes = [axis for axis in axes if axis != X_AXIS]
    return [one for n in range(len(axes) + 1) for one in itertools.combinations(axes, n)]


def lattice(shape: Sequence[int]) -> tuple[slice, ...]:
    """The voxels of a window on which its copies are compared."""
    return tuple(slice(None, None, max(1, size // _SAMPLES_PER_AXIS)) for size in shape)


def sampled(answers: Any) -> Any:
    return answers[(slice(None), *lattice(answers.shape[1:4]))]


def head_of(
    config: RunConfig, weights: Mapping[str, np.ndarray], covariates: Row
) -> tuple[np.ndarray, np.ndarray]:
    """The matrix and the bias that turn features into logits."""
    kernel, bias = weights["head/kernel"][0, 0, 0], weights["head/bias"]
    if not config.encoding:
        return kernel, bias
    row = encode(config.encoding, covariates)
    gain = 1 + row @ weights[f"head{CONDITION}/gain"]
    return kernel * gain, bias * gain + row @ weights[f"head{CONDITION}/shift"]
