"""Cross-entropy plus soft Dice.

Both are taken for each sample and then averaged, so the loss does not depend on how a batch is
split over devices or accumulation steps. But a sample's Dice teaches nothing about a label that it
lacks. `batch_dice` takes Dice over all the samples that one device has at once.

A class that a sample is not annotated for is left out of its softmax and its Dice, so its logit
gets no gradient there. If a part of it was drawn, those voxels alone still teach it.
"""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from train.model.layers import Tensor

_SMOOTH = 1e-5
# A logit this low has no share in a softmax.
_LEFT_OUT = -1e4
_SPACE = (1, 2, 3)
Membership = Sequence[Sequence[int]]


def sample_losses(
    label: Tensor,
    logits: Tensor,
    weight: Tensor,
    regions: Membership | None = None,
    batch_dice: bool = False,
    unknown: Tensor | None = None,
) -> Tensor:
    """One loss for each sample. `regions[class][output]` is 1 where the region holds the class.

    `unknown[sample][class]` is 1 where the sample is not annotated for the class.
    """
    # Sums run in float32: a 48³ patch already passes float16's 65,504.
    logits, weight = ops.cast(logits, "float32"), ops.cast(weight, "float32")[..., None]
    label = ops.cast(label, "int32")
    if regions is None:
        target = ops.cast(
            label[..., None] == ops.arange(logits.shape[-1], dtype="int32"), "float32"
        )
        if unknown is not None:
            logits = ops.where(unknown[:, None, None, None] > target, _LEFT_OUT, logits)
        shifted = logits - ops.stop_gradient(ops.max(logits, axis=-1, keepdims=True))
        log_probability = shifted - ops.log(ops.sum(ops.exp(shifted), axis=-1, keepdims=True))
        entropy, probability = -target * log_probability, ops.exp(log_probability)
    else:
        target = ops.take(ops.convert_to_tensor(np.array(regions, np.float32)), label, axis=0)
        entropy = (ops.softplus(logits) - target * logits) / logits.shape[-1]
        probability = ops.sigmoid(logits)
        if unknown is not None:
            unknown = ops.max(unknown[..., None] * np.array(regions, np.float32), axis=1)
            entropy = ops.where(unknown[:, None, None, None] > target, 0.0, entropy)
    mean_entropy = ops.sum(entropy * weight, axis=(*_SPACE, 4)) / ops.maximum(
        ops.sum(weight, axis=(*_SPACE, 4)), _SMOOTH
    )
    overlap = ops.sum(probability * target * weight, axis=_SPACE)
    sizes = ops.sum((probability + target) * weight, axis=_SPACE)
    if unknown is not None:  # Its Dice is then 1, whatever is predicted.
        overlap, sizes = overlap * (1 - unknown), sizes * (1 - unknown)
    if batch_dice:
        overlap, sizes = (ops.sum(one, axis=0, keepdims=True) for one in (overlap, sizes))
    dice = (2 * overlap + _SMOOTH) / (sizes + _SMOOTH)
    return mean_entropy + 1 - ops.mean(dice[:, 1:] if regions is None else dice, axis=1)


def supervised_losses(
    label: Tensor,
    levels: Sequence[Tensor],
    strides: Sequence[Sequence[int]],
    weight: Tensor,
    regions: Membership | None,
    batch_dice: bool = False,
    unknown: Tensor | None = None,
) -> Tensor:
    """`sample_losses` over the levels of deep supervision, with weights that halve and sum to 1."""
    shares = 0.5 ** np.arange(len(levels))
    return sum(
        float(share)
        * sample_losses(
            _coarser(label, stride), logits, _coarser(weight, stride), regions, batch_dice, unknown
        )
        for share, logits, stride in zip(shares / shares.sum(), levels, strides, strict=True)
    )


def _coarser(voxels: Tensor, stride: Sequence[int]) -> Tensor:
    for axis, step in enumerate(stride, 1):
        if step > 1:
            size = voxels.shape[axis]
            middles = np.minimum(np.arange(0, size, step) + step // 2, size - 1)
            voxels = ops.take(voxels, middles.astype(np.int32), axis=axis)
    return voxels


@keras.saving.register_keras_serializable("voxshard")
class DiceCrossEntropy(keras.losses.Loss):
    """For labels and weights of batch × X × Y × Z, and logits with a further class axis."""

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
