"""The losses that `--loss` names besides the usual one, and the guard around a user's own."""

import math
from dataclasses import dataclass

from keras import ops

from prep.core.findings import sizes_text
from train.config.settings import USUAL_LOSS
from train.config.user_code import UserFunction, blamed_on, function_named
from train.model.layers import SPACE, Tensor
from train.model.loss import Loss, VoxelTerms, dice_cross_entropy
from train.model.shapes import ShapeError

# Each halves the range of the cross-entropy's logarithm in which the hardest voxels begin.
_BISECTIONS, _LEAST_ENTROPY, _MOST_ENTROPY = 12, 1e-8, 1e2
# The logit of a sure answer, and a probability whose logarithm is still finite.
_SURE, _TINY = 15.0, 1e-7


def focal(terms: VoxelTerms, gamma: float = 2.0) -> Tensor:
    """Adds soft Dice to a cross-entropy in which voxels that are right already count little."""
    wrong = ops.abs(terms.target - terms.probability)
    return dice_cross_entropy(terms._replace(entropy=terms.entropy * wrong**gamma))


def tversky(terms: VoxelTerms, missed: float = 0.7) -> Tensor:
    """Adds cross-entropy to a Dice that gives missed voxels that share of the blame."""
    return terms.voxel_mean(terms.entropy) + 1 - terms.foreground_mean(terms.overlap(missed))


def top_k(terms: VoxelTerms, share: float = 0.1) -> Tensor:
    """Adds soft Dice to the mean cross-entropy of the hardest share of the counted voxels."""
    entropy = ops.stop_gradient(ops.sum(terms.entropy, axis=-1, keepdims=True))

    def above(limit: Tensor) -> Tensor:
        return ops.cast(entropy + _LEAST_ENTROPY >= _by_sample(limit), "float32")

    # By bisection, as sorting would take longer than the network does on a CPU.
    limit = ops.full(entropy.shape[:1], _LEAST_ENTROPY, "float32")
    for halvings in range(1, _BISECTIONS + 1):
        higher = limit * math.pow(_MOST_ENTROPY / _LEAST_ENTROPY, 0.5**halvings)
        limit = ops.where(terms.voxel_mean(above(higher)) >= share, higher, limit)
    hard = above(limit)
    scale = hard / _by_sample(ops.maximum(terms.voxel_mean(hard), share))
    return dice_cross_entropy(terms._replace(entropy=terms.entropy * scale))


def weighted(terms: VoxelTerms) -> Tensor:
    """Adds soft Dice to a cross-entropy that weighs a class by 1 / √ of its voxels in the patch."""

    def by_rarity(members: Tensor) -> Tensor:
        voxels = ops.sum(members * terms.weight, axis=SPACE, keepdims=True)
        return members * ops.rsqrt(ops.maximum(voxels, 1.0))

    weights = by_rarity(terms.target)
    if not terms.has_background:  # What lies outside a region is a class too.
        weights = weights + by_rarity(1 - terms.target)
    mean = terms.voxel_mean(weights) / (1 if terms.has_background else weights.shape[-1])
    scale = weights / _by_sample(ops.maximum(mean, _TINY))
    return dice_cross_entropy(terms._replace(entropy=terms.entropy * scale))


_BUILT_IN: dict[str, Loss] = {
    USUAL_LOSS: dice_cross_entropy,
    "weighted": weighted,
    "focal": focal,
    "tversky": tversky,
    "top-k": top_k,
}


@dataclass(frozen=True)
class UserLoss:
    """Calls the user's loss so that it can learn nothing from what is not annotated.

    There it is shown a right answer that has no gradient, so it need not heed the weights.
    """

    name: str
    function: UserFunction

    def __call__(self, terms: VoxelTerms) -> Tensor:
        counted = terms.weight > 0
        if terms.unknown is not None:
            counted = counted & (terms.unknown[:, None, None, None] <= terms.target)
        probability = ops.maximum(terms.probability, _TINY**4)
        shown = terms._replace(
            logits=ops.where(counted, terms.logits, _SURE * (2 * terms.target - 1)),
            probability=ops.where(counted, probability, ops.clip(terms.target, _TINY, 1 - _TINY)),
            entropy=ops.where(counted, terms.entropy, 0.0),
        )
        with blamed_on(f"the loss {self.name}, which is called as f(terms),"):
            loss = ops.cast(self.function(shown), "float32")
        shape, voxels = tuple(loss.shape), tuple(terms.target.shape)
        if shape in (voxels, voxels[:4]):
            return terms.voxel_mean(ops.reshape(loss, (*voxels[:4], -1)))
        if shape not in ((), (1,), voxels[:1]):
            raise ShapeError(
                f"the loss {self.name} gives {sizes_text(shape)} for logits of "
                f"{sizes_text(voxels)}. Return one number, or one for each patch or voxel."
            )
        return ops.broadcast_to(loss, voxels[:1])


@dataclass(frozen=True)
class WithClassWeights:
    """Weighs each output in another loss's cross-entropy, and in its mean over the structures."""

    loss: Loss
    weights: tuple[float, ...]

    def __call__(self, terms: VoxelTerms) -> Tensor:
        entropy = terms.entropy * ops.convert_to_tensor(self.weights, "float32")
        return self.loss(terms._replace(entropy=entropy, class_weights=self.weights))


def loss_named(name: str, class_weights: tuple[float, ...] | None = None) -> Loss:
    """Returns a built-in loss or the user's, with a weight for each output if there are any."""
    loss = _BUILT_IN.get(name) or UserLoss(name, function_named(name))
    return WithClassWeights(loss, class_weights) if class_weights else loss


def _by_sample(numbers: Tensor) -> Tensor:
    return numbers[:, None, None, None, None]
