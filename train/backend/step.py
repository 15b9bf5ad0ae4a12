"""One optimiser step: augment, forward, loss and gradients on each device, then one update.

Keras's `jit_compile` quietly turns XLA off under several replicas. So the function that gives the
gradients is compiled, and they are summed and applied outside it, to one master copy of the
weights.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from train.augment.augmenter import augmenter_of
from train.backend.convolution import take_gradients_by_planes
from train.backend.device import Device
from train.backend.fusion import compiled, fuse_normalisation
from train.config.run_folder import RunConfig
from train.model.loss import supervised_losses
from train.model.optimiser import optimiser_of
from train.model.unet import with_deep_supervision
from train.model.weights import get_weights, model_of, set_weights

_OPTIMISER = "optimiser/"


class Trainer:
    def __init__(
        self, config: RunConfig, device: Device, augment: Callable[..., Any] | None = None
    ) -> None:
        self._config, self._device = config, device
        self.model, self._master, self._strides = self._build()
        self._optimiser = optimiser_of(config.settings, self._master)
        self._strategy = (
            tf.distribute.MirroredStrategy(device.names) if len(device.names) > 1 else None
        )
        self._replica = self._master
        if self._strategy:
            with self._strategy.scope():
                self._replica = self._build()[1]
        self._replicas_stale = True
        self._augment = compiled(augment or augmenter_of(config).__call__)
        self._losses = compiled(self._batch_loss)
        self._replica_gradients = tf.function(
            self._gradients, jit_compile=device.is_gpu, autograph=False
        )
        self.gradients = tf.function(self._summed_gradients, autograph=False)
        self._update = tf.function(self._apply, jit_compile=device.is_gpu, autograph=False)
        self._broadcast = tf.function(self._copy_to_replicas, autograph=False)

    def distribute(self, batches: Any) -> Any:
        """A data set's batches reach their devices while the step before them still runs."""
        if not isinstance(batches, tf.data.Dataset):
            return map(self._split, batches) if self._strategy else batches
        if self._strategy:
            return self._strategy.experimental_distribute_dataset(batches)
        if self._device.is_gpu:
            return batches.apply(tf.data.experimental.prefetch_to_device(self._device.names[0], 1))
        return batches

    def one_devices_part(self, batch: Any) -> Any:
        return self._strategy.experimental_local_results(batch)[0] if self._strategy else batch

    def step(self, batches: Sequence[Any], learning_rate: float) -> Any:
        """One update from the mean gradient of the batches.

        Returns their loss, without waiting for it.
        """
        if self._strategy and self._replicas_stale:
            self._broadcast()
        total = self.gradients(batches[0], self.loss_scale)
        for batch in batches[1:]:
            total = tf.nest.map_structure(tf.add, total, self.gradients(batch, self.loss_scale))
        loss, gradients = total
        self._update(gradients, tf.constant(learning_rate, tf.float32))
        self._replicas_stale = True
        return loss

    @property
    def loss_scale(self) -> Any:
        scale = getattr(self._optimiser, "dynamic_scale", None)
        return tf.constant(1.0) if scale is None else tf.identity(scale.value)

    def state(self) -> dict[str, np.ndarray]:
        """The weights of every head, and all that the optimiser and the loss scale remember."""
        slots = {
            f"{_OPTIMISER}{index}": np.array(one.numpy())
            for index, one in enumerate(self._optimiser.variables)
        }
        return get_weights(self._master) | slots

    def restore(self, state: Mapping[str, np.ndarray]) -> None:
        set_weights(self._master, state)
        for index, variable in enumerate(self._optimiser.variables):
            variable.assign(state[f"{_OPTIMISER}{index}"])
        self._replicas_stale = True

    def _split(self, batch: Any) -> Any:
        def share(context: Any) -> Any:
            first, step = context.replica_id_in_sync_group, context.num_replicas_in_sync
            return tf.nest.map_structure(lambda part: part[first::step], batch)

        assert self._strategy is not None
        return self._strategy.experimental_distribute_values_from_function(share)

    def _build(self) -> tuple[keras.Model, keras.Model, list[tuple[int, ...]]]:
        settings = self._config.settings
        model = model_of(self._config, settings.precision)
        if not self._device.is_gpu:
            fuse_normalisation(model)
        if settings.deep_supervision:
            supervised, strides = with_deep_supervision(
                model, self._config.settings.network, settings.seed
            )
        else:
            supervised, strides = model, [(1, 1, 1)]
        if self._device.gradients_by_planes:
            take_gradients_by_planes(supervised)
        return model, supervised, strides

    def _batch_loss(self, label: Any, levels: list[Any], weight: Any) -> Any:
        losses = supervised_losses(
            label, levels, self._strides, weight, self._config.targets.membership
        )
        return tf.reduce_sum(losses) / (
            self._config.settings.batch_size * self._config.settings.accumulate
        )

    def _gradients(self, batch: tuple[Any, ...], scale: Any) -> tuple[Any, list[Any]]:
        window, random, *covariates = batch
        image, label, weight = self._augment(*window, random)
        with tf.GradientTape() as tape:
            logits = self._replica((image, *covariates) if covariates else image, training=True)
            loss = self._losses(label, tf.nest.flatten(logits), weight)
            scaled = loss * scale
        return loss, tape.gradient(scaled, self._replica.trainable_variables)

    def _summed_gradients(self, batch: Any, scale: Any) -> tuple[Any, list[Any]]:
        if not self._strategy:
            return self._replica_gradients(batch, scale)
        # Given the function itself, `run` would compile all replicas together, for one device.
        parts = self._strategy.run(lambda one: self._replica_gradients(one, scale), (batch,))
        with tf.device(self._device.names[0]):
            return tf.nest.map_structure(
                lambda part: self._strategy.reduce("SUM", part, axis=None), parts
            )

    def _apply(self, gradients: list[Any], learning_rate: Any) -> None:
        self._optimiser.learning_rate = learning_rate
        self._optimiser.apply(gradients, self._master.trainable_variables)

    def _copy_to_replicas(self) -> None:
        for copy, variable in zip(self._replica.weights, self._master.weights, strict=True):
            copy.value.assign(variable.value)
