"""Takes an optimiser step: augmentation and gradients on each device, then one update.

Those are three programs, so a change to the augmentation does not compile the network again. None
makes the host wait. objective.py says what is minimised.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from keras import ops

from train.augment.augmenter import augmenter_of
from train.augment.batch import Batch, Patches
from train.backend.interface import Backend, Function, Tensor
from train.backend.kernels import KEPT_PROGRAMS, tuned_unet
from train.config.run_folder import RunConfig, check_weights
from train.fit.objective import Objective, objective_of
from train.model.optimiser import Optimiser, State
from train.model.shapes import check_batch
from train.model.unet import with_deep_supervision
from train.model.weights import Blueprint, PureNetwork, TrainingPasses, blueprint_of, get_weights


class Trainer:
    """Trains a run's network. Each step replaces `state`, and never changes the old one."""

    state: State

    def __init__(
        self, config: RunConfig, backend: Backend, augment: Callable[[Batch], Patches] | None = None
    ) -> None:
        settings = config.settings
        self._settings = settings
        self._backend = backend
        blueprint = blueprint_of(config, settings.precision, to_train=True)
        self._programs = _programs(
            backend, blueprint, objective_of(config, backend), settings.optimiser
        )
        self.augment = _augmentation(backend, augment or augmenter_of(config))
        self.start_from(get_weights(self._programs.network.model))

    @property
    def parameters(self) -> int:
        """Counts the weights, without the heads of deep supervision."""
        return self._programs.unet.count_params()

    def step(self, batches: Sequence[Any], learning_rate: float) -> Tensor:
        """Queues one update from the mean gradient of split batches, and returns their loss.

        The loss is NaN if the step was dropped, unless only because the loss scale was too high.
        """
        loss, self.state = self._stepped(batches, learning_rate)
        return loss

    def rehearse(self, batches: Sequence[Any], steps: int = 1) -> None:
        """Queues whole steps and waits for them, but keeps nothing. The first one compiles."""
        for _ in range(steps):
            _, state = self._stepped(batches, 0.0)
        float(state.updates)

    def weights(self, vector: Tensor | None = None) -> dict[str, np.ndarray]:
        """Returns the weights that prediction needs, from the state's vector or from another."""
        vector = self.state.weights if vector is None else vector
        weights = self._programs.optimiser.packing.unpack(np.asarray(vector))
        return {name: weights[name] for name in PureNetwork(self._programs.unet).shapes}

    def start_from(self, weights: Mapping[str, np.ndarray]) -> None:
        """Starts afresh from `weights`. A head that they lack gets its first values."""
        whole = get_weights(self._programs.network.model) | dict(weights)
        check_weights(self._programs.network.shapes, whole)
        self.state = self._backend.put(self._programs.optimiser.start(whole))

    def stored(self, state: State) -> dict[str, np.ndarray]:
        """Returns a checkpoint's arrays: all weights, the optimiser's state and the loss scale."""
        return self._programs.optimiser.stored(state)

    def restore(self, stored: Mapping[str, np.ndarray]) -> None:
        """Goes on from a checkpoint's arrays."""
        check_weights(self._programs.network.shapes, stored)
        self.state = self._backend.put(self._programs.optimiser.restored(stored))

    def _stepped(self, batches: Sequence[Any], learning_rate: float) -> tuple[Tensor, State]:
        programs, settings = self._programs, self._settings
        total = None
        for batch in batches[:-1]:
            total = programs.add_gradient(self.state, self.augment(batch), total)
        numbers = np.array([learning_rate, settings.weight_decay, settings.clip_norm], np.float32)
        return programs.finish(self.state, self.augment(batches[-1]), total, numbers)


class _Programs:
    """Holds the compiled gradient and update, which depend only on these arguments."""

    def __init__(
        self, backend: Backend, blueprint: Blueprint, objective: Objective, optimiser: str
    ) -> None:
        self._backend = backend
        self._objective = objective
        self.unet = model = tuned_unet(backend, blueprint)
        if len(objective.strides) > 1:
            model = with_deep_supervision(model, blueprint.network, blueprint.seed)
        self.network = PureNetwork(model)
        self.optimiser = Optimiser(
            self.network.shapes,
            with_muon=optimiser == "muon",
            scales_loss=blueprint.precision == "mixed_float16",
            tracked=self.network.tracked,
        )
        self._gradient = backend.summed_over_devices(
            backend.compile(self._gradient_of, with_matrix_products=True)
        )
        self._update = backend.compile(self._updated)
        self.add_gradient = backend.as_one_call(self._add_gradient)
        self.finish = backend.as_one_call(self._finish)

    def _gradient_of(
        self, shared: tuple[Tensor, Tensor], patches: Patches
    ) -> tuple[Tensor, Tensor]:
        """Returns one device's loss, and the gradient of the scaled loss as a vector."""
        vector, loss_scale = shared
        packing = self.optimiser.packing
        image, label, weight = (tuple(part.shape) for part in patches[:3])
        check_batch(image, label, weight, self.unet.inputs[0].shape)

        def scaled_loss(weights: list[Tensor]) -> tuple[Tensor, Any]:
            named = dict(zip(packing.shapes, weights, strict=True))
            network = TrainingPasses(self.network.model, named)
            loss = self._objective(network, patches)
            loss += network.penalty * (image[0] / self._objective.patches_per_step)
            return loss * loss_scale, (loss, network.changes)

        weights = [*packing.split(vector).values()]
        (loss, changes), gradients = self._backend.gradients(scaled_loss, weights)
        named = dict(zip(packing.shapes, gradients, strict=True))
        return loss, self.optimiser.gradient(named, changes)

    def _add_gradient(self, state: State, patches: Any, total: Any) -> tuple[Tensor, Tensor]:
        loss, gradient = self._gradient((state.weights, state.loss_scale), patches)
        return (loss, gradient) if total is None else (total[0] + loss, total[1] + gradient)

    def _finish(
        self, state: State, patches: Any, total: Any, numbers: Tensor
    ) -> tuple[Tensor, State]:
        loss, gradient = self._add_gradient(state, patches, total)
        return self._update(state, gradient, numbers, loss)

    def _updated(
        self, state: State, gradient: Tensor, numbers: Tensor, loss: Tensor
    ) -> tuple[Tensor, State]:
        new = self.optimiser.update(state, gradient, numbers, loss)
        is_sound = (new.updates > state.updates) | (new.loss_scale < state.loss_scale)
        return ops.where(is_sound, loss, np.nan), new


_programs = lru_cache(KEPT_PROGRAMS)(_Programs)


@lru_cache(KEPT_PROGRAMS)
def _augmentation(backend: Backend, augment: Callable[[Batch], Patches]) -> Function:
    return backend.on_each_device(backend.compile(lambda batch: augment(batch)))
