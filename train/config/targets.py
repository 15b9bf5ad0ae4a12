"""Says what the network predicts: a score for each label, or for each overlapping region."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from prep.core.findings import UsageError, first_few
from prep.core.plan import Label, Plan

# The class of padding and of ignored voxels. It gets weight 0.
UNLABELLED = 255


@dataclass(frozen=True)
class Targets:
    """The plan's labels, in `stored`, with the one to ignore and the regions that group them."""

    stored: tuple[Label, ...]
    ignore_label: int | None
    regions: Mapping[str, Sequence[int]]

    @property
    def labels(self) -> tuple[Label, ...]:
        """Returns the labels that are learned. A label's place here is its class in training."""
        return tuple(label for label in self.stored if label.value != self.ignore_label)

    @property
    def values(self) -> tuple[int, ...]:
        """Returns the user's value for each class."""
        return tuple(label.value for label in self.labels)

    @property
    def output_names(self) -> tuple[str, ...]:
        return tuple(self.regions) or tuple(label.name for label in self.labels)

    @property
    def structures(self) -> list[tuple[str, list[int]]]:
        """Lists what is scored, with the classes of each: the regions, or else the labels."""
        if self.regions:
            index = self.values.index
            return [(name, list(map(index, region))) for name, region in self.regions.items()]
        return [(label.name, [number]) for number, label in enumerate(self.labels) if number]

    @property
    def class_table(self) -> np.ndarray:
        """Returns the lookup table from a record's classes to those of training."""
        classes = {value: number for number, value in enumerate(self.values)}
        return np.array([classes.get(label.value, UNLABELLED) for label in self.stored], np.uint8)

    @property
    def membership(self) -> list[list[int]] | None:
        """Returns, for each class, which regions hold it. It is None without regions."""
        if not self.regions:
            return None
        return [[int(value in region) for region in self.regions.values()] for value in self.values]

    def output_weights(self, given: Mapping[str, float]) -> tuple[float, ...] | None:
        """Returns a weight for each output, from those given by name or by label value, if any."""
        if not given:
            return None
        places = {} if self.regions else {str(value): n for n, value in enumerate(self.values)}
        places |= {name.lower(): n for n, name in enumerate(self.output_names)}
        weights = [1.0] * len(self.output_names)
        for key, weight in given.items():
            if key.lower() not in places:
                raise UsageError(
                    f"class_weights has {key}, but the network learns "
                    f"{first_few(self.output_names)}."
                )
            weights[places[key.lower()]] = weight
        if not any(weights if self.regions else weights[1:]):
            raise UsageError("class_weights gives every structure 0, so none would be learnt.")
        return tuple(weights)

    def unknown_in(self, stored_classes: Sequence[int]) -> list[int]:
        """Returns training's classes for those that a record is not annotated for."""
        return [int(n) for n in self.class_table[list(stored_classes)] if n != UNLABELLED]

    def values_of(self, classes: np.ndarray) -> np.ndarray:
        """Turns classes into the user's own values, in the smallest type that holds them all."""
        values = self.values
        if values == tuple(range(len(values))):
            return classes
        return np.array(values, np.min_scalar_type(max(values)))[classes]

    def class_scores(self, logits: np.ndarray) -> np.ndarray:
        """Turns the network's outputs into a score for each class.

        With regions, a class's log-likelihood is the sum of their logits, up to a constant.
        """
        return (
            logits if self.membership is None else logits @ np.array(self.membership, np.float32).T
        )


def targets_of(
    plan: Plan, ignore_label: int | None, regions: Mapping[str, Sequence[int]] | None
) -> Targets:
    """Makes and checks the targets. Whatever is None comes from the plan."""
    suggested = plan.suggested
    targets = Targets(
        plan.labels,
        suggested.ignore_label if ignore_label is None else ignore_label,
        suggested.regions if regions is None else regions,
    )
    if targets.ignore_label not in (None, *plan.label_values[1:]):
        raise UsageError(
            f"the ignore label {targets.ignore_label} is not among the labels "
            f"{first_few(plan.label_values[1:])}."
        )
    for name, region in targets.regions.items():
        if not region or not set(region) <= set(targets.values[1:]):
            raise UsageError(
                f"the region {name} is {list(region)}, but the labels to learn are "
                f"{first_few(targets.values[1:])}."
            )
    if len(targets.labels) < 2:
        raise UsageError(
            "the data set has no label besides background, so there is nothing to learn."
        )
    return targets
