"""What training minimises: an `Objective` turns a network and a batch into a loss.

To add a loss, write a function like `focal` in train/model/other_losses.py, and name it there
and in `LOSSES`. Regions, ignored voxels, partly labelled cases and deep supervision are dealt with
around it. A term that needs more than the logits and labels of one pass belongs in
`Objective.__call__`, which may call the network as often as it likes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from keras import ops

from prep.core.grid import Shape
from train.augment.batch import Patches
from train.backend.interface import Backend, Function, Tensor
from train.config.run_folder import RunConfig
from train.model.loss import Loss, Membership, supervised_losses
from train.model.other_losses import loss_named
from train.model.shapes import check_output
from train.model.unet import supervision_strides

# Any network, as a function from images and covariates to the logits of each level, finest first.
LogitsFunction = Callable[[Tensor, Tensor], list[Tensor]]


@dataclass(frozen=True)
class Objective:
    """Gives a network's loss on a batch. Runs with equal objectives share their compiled step."""

    backend: Backend
    loss: Loss
    outputs: int
    regions: Membership | None
    batch_dice: bool
    # Of each level of the network's logits. Without deep supervision there is one.
    strides: tuple[Shape, ...]
    patches_per_step: int

    def __call__(self, network: LogitsFunction, patches: Patches) -> Tensor:
        """Returns these patches' share of the step's mean loss, so that the shares add up to it."""
        levels = network(patches.image, patches.covariates)
        check_output(levels[0].shape, tuple(patches.label.shape), self.outputs, None)

        @ops.custom_gradient
        def loss_of(*levels: Tensor) -> tuple[Tensor, Function]:
            loss, gradients = self._compiled(patches.label, levels, patches.weight, patches.unknown)
            return loss, lambda upstream: tuple(upstream * gradient for gradient in gradients)

        return loss_of(*(ops.cast(logits, "float32") for logits in levels))

    @cached_property
    def _compiled(self) -> Function:
        # Apart from the network, which TensorFlow does not give to XLA on a CPU. As two programs,
        # the loss would have to write out every term for its gradient.
        return self.backend.compile(self._loss_and_gradients)

    def _loss_and_gradients(
        self, label: Tensor, levels: Sequence[Tensor], weight: Tensor, unknown: Tensor
    ) -> tuple[Tensor, list[Tensor]]:
        def loss_twice(levels: list[Tensor]) -> tuple[Tensor, Tensor]:
            loss = self._labelled_loss(label, levels, weight, unknown)
            return loss, loss

        return self.backend.gradients(loss_twice, list(levels))

    def _labelled_loss(
        self, label: Tensor, levels: list[Tensor], weight: Tensor, unknown: Tensor
    ) -> Tensor:
        losses = supervised_losses(
            label,
            levels,
            self.strides,
            weight,
            self.regions,
            self.batch_dice,
            unknown if unknown.shape[1] else None,
            self.loss,
        )
        return ops.sum(losses) / self.patches_per_step


def objective_of(config: RunConfig, backend: Backend) -> Objective:
    """Makes the objective that a run's settings ask for."""
    settings, regions = config.settings, config.targets.membership
    strides = supervision_strides(settings.network)
    return Objective(
        backend,
        loss=loss_named(settings.loss, config.targets.output_weights(settings.class_weights)),
        outputs=len(config.targets.output_names),
        regions=None if regions is None else tuple(map(tuple, regions)),
        batch_dice=settings.batch_dice,
        strides=strides if settings.deep_supervision else strides[:1],
        patches_per_step=settings.patches_per_step,
    )
