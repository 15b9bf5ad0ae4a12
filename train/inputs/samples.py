"""From a list of samples to a batch. Keras would take the list for one of several inputs."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import optree

from prep.findings import sizes_text
from train.model.shapes import ShapeError


def stack_samples(samples: Iterable[Any]) -> Any:
    """Each sample is an array, or tuples, lists or dicts of them. The batch has that structure."""
    flat = [_flattened(sample) for sample in samples]
    if not flat:
        raise ShapeError("there is no sample to stack.")
    first, structure = flat[0]
    for position, (parts, other) in enumerate(flat):
        if other != structure:
            raise ShapeError(f"sample {position} is {other} but sample 0 is {structure}.")
        for path, part, expected in zip(structure.paths(), parts, first, strict=True):
            if part.shape != expected.shape:
                pairs = zip(part.shape, expected.shape, strict=False)
                axis = next((f"axis {n}" for n, (a, b) in enumerate(pairs) if a != b), "the rank")
                raise ShapeError(
                    f"sample {position}{''.join(f'[{key!r}]' for key in path)} is "
                    f"{sizes_text(part.shape)} but sample 0's is {sizes_text(expected.shape)}: "
                    f"{axis} differs. Cut or pad the samples to one size."
                )
    columns = zip(*(parts for parts, _ in flat), strict=True)
    return structure.unflatten(map(np.stack, columns))


def _flattened(sample: Any) -> tuple[list[np.ndarray], Any]:
    def are_numbers(part: Any) -> bool:
        return isinstance(part, list | tuple) and all(map(np.isscalar, part))

    parts, structure = optree.tree_flatten(sample, is_leaf=are_numbers)
    return list(map(np.asarray, parts)), structure
