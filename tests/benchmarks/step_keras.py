"""Our side of `step.py`. On TensorFlow it is the product's own step; on JAX, the same parts."""

import json
import resource
import sys

import keras
import numpy as np

from prep.machine import reuse_freed_memory
from prep.plan import Channel, Cohort, Label, Network, Plan, Suggested
from tests.benchmarks.step import BATCH, measure
from train.augment.augmenter import Augmenter
from train.config.run_folder import RunConfig
from train.config.settings import Augmentation, Requested
from train.model.loss import sample_losses
from train.model.optimiser import optimiser_of
from train.model.weights import model_of


def config_of(task, on_gpu):
    stages, patch, spacing = task["stages"], tuple(task["patch"]), (1.0, 1.0, 1.0)
    network = Network(
        ((1, 1, 1), *[(2, 2, 2)] * (stages - 1)), ((3, 3, 3),) * stages, task["filters"]
    )
    channels = tuple(Channel(str(n), "zscore") for n in range(task["channels"]))
    labels = tuple(Label(n, str(n)) for n in range(task["classes"]))
    plan = Plan(
        1,
        spacing,
        channels,
        labels,
        Suggested(patch, BATCH, network, (0, 1, 2)),
        Cohort(1, patch, spacing, spacing, ()),
    )
    precision = ("mixed_float16" if on_gpu else "mixed_bfloat16") if task["mixed"] else "float32"
    settings = Requested(
        precision=precision,
        patch=patch,
        batch_size=BATCH,
        network=network,
        deep_supervision=False,
        augmentation=Augmentation(),
        optimiser="adamw" if task["adamw"] else "muon",
        learning_rate=1e-3,
        weight_decay=0.05,
        mirror_axes=(0, 1, 2),
        regions={},
    )
    return RunConfig(1, settings, settings, plan, "")


def batch_and_augmentation(task, config):
    augmenter = Augmenter(
        config.settings.augmentation, config.settings.patch, (1, 1, 1), task["channels"], (0, 1, 2)
    )
    window, random = (
        augmenter.reach if task["augmented"] else config.settings.patch,
        np.random.default_rng(0),
    )
    image = random.standard_normal((BATCH, *window, task["channels"]), np.float32).astype(
        np.float16
    )
    label = (np.abs(image[..., 0]) % task["classes"]).astype(np.uint8)
    offset = np.tile(np.subtract(window, config.settings.patch) // 2, (BATCH, 1)).astype(np.int32)
    batch = (image, label, offset), random.random((BATCH, augmenter.random_count), np.float32)

    def unchanged(image, label, *_):
        return (
            keras.ops.cast(image, "float32"),
            keras.ops.cast(label, "int32"),
            keras.ops.ones_like(label, "float32"),
        )

    augment = augmenter.__call__ if task["augmented"] else unchanged
    return keras.tree.map_structure(keras.ops.convert_to_tensor, batch), augment


def on_tensorflow(task):
    import tensorflow as tf

    from train.backend.device import find_device
    from train.backend.step import Trainer

    device = find_device()
    config = config_of(task, device.is_gpu)
    batch, augment = batch_and_augmentation(task, config)
    trainer = Trainer(config, device, augment)
    result = measure(lambda: trainer.step([batch], 1e-3), float, task["seconds"])
    peak = tf.config.experimental.get_memory_info("GPU:0")["peak"] if device.is_gpu else None
    return result, trainer.model, config, device.description, peak


def on_jax(task):
    import jax

    device = jax.devices()[0]
    config = config_of(task, device.platform == "gpu")
    (window, random), augment = batch_and_augmentation(task, config)
    model = model_of(config, config.settings.precision)
    optimiser = optimiser_of(config.settings, model)

    def scaled_loss(weights, slots, image, label, weight):
        loss = sample_losses(label, model.stateless_call(weights, [], image)[0], weight).mean()
        with keras.StatelessScope(list(zip(optimiser.variables, slots, strict=True))):
            return optimiser.scale_loss(loss), loss

    def update(weights, slots, window, random):
        gradients, loss = jax.grad(scaled_loss, has_aux=True)(
            weights, slots, *augment(*window, random)
        )
        return *optimiser.stateless_apply(slots, gradients, weights), loss

    update = jax.jit(update, donate_argnums=(0, 1))
    state = [
        [variable.value.copy() for variable in group]
        for group in (model.trainable_variables, optimiser.variables)
    ]

    def step():
        *state[:], loss = update(*state, window, random)
        return loss

    result = measure(step, float, task["seconds"])
    return (
        result,
        model,
        config,
        device.device_kind,
        (device.memory_stats() or {}).get("peak_bytes_in_use"),
    )


if __name__ == "__main__":
    reuse_freed_memory()  # As `python -m train` does.
    backend = keras.backend.backend()
    result, model, config, device, peak = {"tensorflow": on_tensorflow, "jax": on_jax}[backend](
        json.loads(sys.argv[1])
    )
    peak = peak or 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    where = f"{device}; Keras on {backend}, {config.settings.precision}"
    print(
        json.dumps(
            result | {"peak_gb": peak / 1e9, "parameters": model.count_params(), "where": where}
        )
    )
