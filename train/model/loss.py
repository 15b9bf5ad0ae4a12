"""The losses, and the terms at each voxel that they are made from.

A loss is taken for each sample and then averaged, so it does not depend on how a batch is split
over devices or accumulation steps. But a sample's Dice teaches nothing about a label that it lacks.
`batch_dice` takes Dice over all the samples that one device has at once.

A class that a sample is not annotated for is left out of its softmax and its Dice, so its logit
gets no gradient there. If a part of it was drawn, those voxels alone still teach it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from train.model.layers import SPACE, Tensor
from train.model.sums import log_softmax, voxel_sum

_SMOOTH = 1e-5
# A logit this low has no share in a softmax.
_LEFT_OUT = -1e4

# `membership[class][output]` is 1 where that output's region holds the class.
Membership = Sequence[Sequence[int]]


class VoxelTerms(NamedTuple):
    """Holds what a loss is made from. The first four are float32, batch × X × Y × Z × outputs."""

    # 1 where the voxel belongs to the output, else 0.
    target: Tensor
    logits: Tensor
    probability: Tensor
    # Each output's part of the voxel's cross-entropy.
    entropy: Tensor
    # 0 on padding and on ignored voxels. Its last axis has size 1.
    weight: Tensor
    # Batch × outputs: 1 where the sample is not annotated for the output.
    unknown: Tensor | None
    has_background: bool
    batch_dice: bool
    class_weights: tuple[float, ...] | None = None

    def voxel_mean(self, values: Tensor) -> Tensor:
        """Sums `values` over the outputs, and averages them over each sample's counted voxels."""
        total = ops.sum(voxel_sum(values * self.weight), axis=1)
        return total / ops.maximum(ops.sum(self.weight, axis=(*SPACE, 4)), _SMOOTH)

    def output_sums(self, values: Tensor) -> Tensor:
        """Sums `values` over the counted voxels of each sample, or of all with `batch_dice`.

        An unknown output adds 0, so its smoothed Dice is 1 whatever is predicted.
        """
        sums = voxel_sum(values * self.weight)
        if self.unknown is not None:
            sums = sums * (1 - self.unknown)
        return ops.sum(sums, axis=0, keepdims=True) if self.batch_dice else sums

    def foreground_mean(self, scores: Tensor) -> Tensor:
        """Averages batch × outputs `scores` over every output but the background."""
        first = 1 if self.has_background else 0
        if self.class_weights:
            weights = np.array(self.class_weights[first:], np.float32)
            return ops.sum(scores[:, first:] * (weights / weights.sum()), axis=1)
        return ops.mean(scores[:, first:], axis=1)

    def overlap(self, missed: float = 0.5) -> Tensor:
        """Returns each output's soft Dice, or Tversky's index if misses have another share."""
        both = self.output_sums(self.probability * self.target)
        sizes = self.output_sums(2 * (1 - missed) * self.probability + 2 * missed * self.target)
        return (2 * both + _SMOOTH) / (sizes + _SMOOTH)


# Gives one number for each sample.
Loss = Callable[[VoxelTerms], Tensor]


def dice_cross_entropy(terms: VoxelTerms) -> Tensor:
    """Adds each sample's cross-entropy to one minus its soft Dice."""
    return terms.voxel_mean(terms.entropy) + 1 - terms.foreground_mean(terms.overlap())


def sample_losses(
    label: Tensor,
    logits: Tensor,
    weight: Tensor,
    regions: Membership | None = None,
    batch_dice: bool = False,
    unknown: Tensor | None = None,
    loss: Loss = dice_cross_entropy,
) -> Tensor:
    """Computes `loss` for each sample, from a softmax over classes or a sigmoid for each region.

    `unknown[sample][class]` is 1 where the sample is not annotated for the class.
    """
    # Sums run in float32: a 48³ patch already passes float16's 65,504.
    logits = ops.cast(logits, "float32")
    weight = ops.cast(weight, "float32")[..., None]
    label = ops.cast(label, "int32")
    if regions is None:
        classes = ops.arange(logits.shape[-1], dtype="int32")
        target = ops.cast(label[..., None] == classes, "float32")
        if unknown is not None:
            logits = ops.where(unknown[:, None, None, None] > target, _LEFT_OUT, logits)
        log_probability = log_softmax(logits)
        entropy = -target * log_probability
        probability = ops.exp(log_probability)
    else:
        membership = np.array(regions, np.float32)
        target = ops.take(ops.convert_to_tensor(membership), label, axis=0)
        entropy = (ops.softplus(logits) - target * logits) / logits.shape[-1]
        probability = ops.sigmoid(logits)
        if unknown is not None:
            unknown = ops.max(unknown[..., None] * membership, axis=1)
            entropy = ops.where(unknown[:, None, None, None] > target, 0.0, entropy)
    has_background = regions is None
    return loss(
        VoxelTerms(
            target, logits, probability, entropy, weight, unknown, has_background, batch_dice
        )
    )


def supervised_losses(
    label: Tensor,
    levels: Sequence[Tensor],
    strides: Sequence[Sequence[int]],
    weight: Tensor,
    regions: Membership | None,
    batch_dice: bool = False,
    unknown: Tensor | None = None,
    loss: Loss = dice_cross_entropy,
) -> Tensor:
    """Averages `sample_losses` over the levels of deep supervision, with weights that halve."""
    shares = 0.5 ** np.arange(len(levels))
    total = 0
    for share, logits, stride in zip(shares / shares.sum(), levels, strides, strict=True):
        classes, counted = _subsampled(label, stride), _subsampled(weight, stride)
        losses = sample_losses(classes, logits, counted, regions, batch_dice, unknown, loss)
        total = total + float(share) * losses
    return total


def _subsampled(voxels: Tensor, stride: Sequence[int]) -> Tensor:
    """Takes the middle voxel of each cell of the stride's size."""
    for axis, step in enumerate(stride, 1):
        if step > 1:
            size = voxels.shape[axis]
            middles = np.minimum(np.arange(0, size, step) + step // 2, size - 1)
            voxels = ops.take(voxels, middles.astype(np.int32), axis=axis)
    return voxels


@keras.saving.register_keras_serializable("voxshard")
class DiceCrossEntropy(keras.losses.Loss):
    """Computes cross-entropy plus soft Dice without the background, as a Keras loss.

    Call it as `loss(label, logits, weight)`. The labels and the optional weights are
    batch × X × Y × Z, and the logits have a further class axis.

    Args:
        name: The name under which Keras reports it.

    Returns:
        When called, the mean over the batch, in float32.

    Example:
        >>> import numpy as np, train
        >>> label = np.array([0, 0, 0, 1]).reshape(1, 4, 1, 1)
        >>> even_odds = np.zeros((1, 4, 1, 1, 2))
        >>> round(float(train.DiceCrossEntropy()(label, even_odds)), 2)
        1.36
    """

    def __init__(self, name: str = "dice_cross_entropy") -> None:
        super().__init__(name=name, dtype="float32")

    def __call__(
        self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None
    ) -> Tensor:
        # Not `call`: Keras would weigh its result, and Dice needs the weights inside its sums.
        label = ops.convert_to_tensor(y_true)
        weight = ops.ones_like(label, "float32") if sample_weight is None else sample_weight
        return ops.mean(sample_losses(label, y_pred, weight))

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name}
