"""Drops a label's small or secondary components from a mask."""

from collections.abc import Mapping, Sequence
from typing import Annotated

import msgspec
import numpy as np

from prep.plan import StrictStruct
from prep.voxels.run_lengths import runs_of
from train.config.run_folder import RunConfig


class Rule(StrictStruct, frozen=True):
    keep_largest: bool = False
    least_ml: Annotated[float, msgspec.Meta(ge=0)] = 0.0

    def __str__(self) -> str:
        steps = ["keep only the largest component"] * self.keep_largest
        steps += [f"drop components under {self.least_ml:g} ml"] * bool(self.least_ml)
        return ", ".join(steps) or "keep everything"

    def drops(self, volumes_ml: np.ndarray) -> np.ndarray:
        """For each component, whether it becomes background."""
        largest = volumes_ml.max(initial=0) if self.keep_largest else 0
        return volumes_ml < max(largest, self.least_ml)


def rules_of(configs: Sequence[RunConfig]) -> dict[int, Rule]:
    """What all of these runs decided from their training masks."""
    values = set.intersection(*(set(config.settings.keep_largest) for config in configs))
    return dict.fromkeys(sorted(values), Rule(keep_largest=True))


def cleaned(
    classes: np.ndarray, values: Sequence[int], rules: Mapping[int, Rule], voxel_ml: float
) -> np.ndarray:
    """`classes` indexes `values`, and `rules` are keyed by those."""
    if not rules:
        return classes
    runs, result = runs_of(classes), classes.copy(order="K")
    for value, rule in rules.items():
        own = runs.of_classes([values.index(value)])
        component = own.components()
        dropped = rule.drops(voxel_ml * np.bincount(component, own.lengths))
        result[own.where(dropped[component]).voxels()] = 0
    return result
