"""Tries a user's network and loss before training, and notes what they answer to made-up input.

A later process compares those answers to tell whether the code has changed. Its text could not
tell that: a comment changes no answer, and a constant in another module may.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
from keras import ops

from prep.core.findings import UsageError, sizes_text
from prep.core.grid import as_shape
from train.config.covariates import width_of
from train.config.run_folder import RunConfig
from train.config.settings import OwnNetwork, has_same_answers
from train.config.targets import Targets
from train.config.user_code import allow, blamed_on
from train.model.description import description_of
from train.model.loss import Loss, sample_losses
from train.model.own import built_apart, called, in_precision, inputs_declared, layers_of
from train.model.shapes import ShapeError, check_model

# Every usual total stride divides this size.
_ROUND = 384
_SIDE, _ANSWERS = 32, 8
_LEAST_PROBABILITY = 1e-30


def examine_network(name: str, channels: int, outputs: int, covariates: int) -> OwnNetwork:
    """Checks the user's network, and finds the sizes that it takes."""
    model = called(name, channels, outputs, "float32", 0)
    declared = inputs_declared(model)
    rows = [(1, covariates)] if covariates and len(declared) > 1 else []
    size = fixed_size(model)

    def check(sizes: Sequence[int]) -> None:
        check_model(model, (1, *sizes, channels), (1, *sizes), None, outputs, None, rows)

    round_size = [side or _ROUND for side in size]
    try:
        with blamed_on(f"the network {name}"):
            check(round_size)
    except ShapeError as error:
        raise ShapeError(f"{name} does not fit the data: {error}") from None
    multiple = [1 if size[axis] else _least_step(check, round_size, axis) for axis in range(3)]
    shown = [side or math.ceil(_SIDE / m) * m for side, m in zip(size, multiple, strict=True)]
    if not model.trainable_weights:
        raise UsageError(f"{name} has no trainable weights.")
    with blamed_on(f"the network {name}, on an image of {sizes_text(shown)},"):
        logits = _answer(model, [(1, *shown, channels), *rows])
    is_sigmoid = _last_activation(model) is keras.activations.sigmoid
    is_softmax = np.allclose(logits.sum(axis=-1), 1, atol=0.02)
    if logits.min() >= 0 and logits.max() <= 1 and (is_sigmoid or is_softmax):
        raise UsageError(
            f"{name} gives probabilities, and logits are needed. Leave out its last softmax "
            "or sigmoid."
        )
    # Dropout is off in that answer.
    rates = [getattr(layer, "rate", None) for layer in layers_of(model)]
    answers = _sampled(logits) + tuple(rate for rate in rates if isinstance(rate, float))
    description = built_apart(lambda: description_of(model), 0)
    return OwnNetwork(name, size, as_shape(multiple), answers, description)


def require_own_code(config: RunConfig, *, trusted: bool) -> None:
    """Readies the code of a model's network if it needs any, and checks that it is unchanged.

    Unless it is `trusted`, it must have been given to this process already.
    """
    own = config.settings.own
    if own and not own.description:
        if trusted:
            allow(own.function)
        sizes = len(config.plan.channels), len(config.targets.output_names)
        now = examine_network(own.function, *sizes, width_of(config.encoding))
        if not has_same_answers(own.answers, now.answers):
            raise UsageError(
                f"{own.function} has changed since the model was trained, and would give other "
                "masks. Bring back the code that it had."
            )


def fixed_size(model: keras.Model) -> tuple[int | None, int | None, int | None]:
    """Returns the sizes along X, Y and Z that a model's input fixes."""
    shapes = [tensor.shape for tensor in inputs_declared(model) if len(tensor.shape) == 5]
    return shapes[0][1:4] if shapes else (None, None, None)


@contextmanager
def as_network(model: Any, *, has_covariates: bool) -> Iterator[keras.Model]:
    """Lends a trained model as one that computes in float32, and gives logits for a softmax."""
    if not isinstance(model, keras.Model) or not model.built:
        raise UsageError("save_model takes a keras.Model that has its weights.")
    if isinstance(model, keras.Sequential) and inputs_declared(model):
        # With no `keras.Input`, it has taken on the size of its first batch.
        model = keras.Sequential([keras.Input(model.inputs[0].shape[1:]), *model.layers])
    inputs = inputs_declared(model)
    if has_covariates and len(inputs) < 2:
        raise UsageError("the model has no second input. Leave out covariates.")
    policies = [(layer, layer.dtype_policy) for layer in layers_of(model)]
    try:
        in_precision(model, "float32")
        if inputs and _last_activation(model) is keras.activations.softmax:
            image = inputs[0] if len(inputs) == 1 else tuple(inputs)
            yield keras.Model(image, ops.log(ops.maximum(model.outputs[0], _LEAST_PROBABILITY)))
        else:
            yield model
    finally:
        for layer, policy in policies:
            layer.dtype_policy = policy


def _last_activation(model: keras.Model) -> object:
    last = model.layers[-1] if model.layers else None
    if isinstance(last, keras.layers.Softmax):
        return keras.activations.softmax
    return getattr(last, "activation", None)


def examine_loss(
    name: str, loss: Loss, targets: Targets, gradients: Callable[..., Any]
) -> tuple[float, ...]:
    """Checks that the user's loss is finite and has a gradient. `gradients` is the back end's."""
    random, shape = np.random.default_rng(0), (2, _SIDE, _SIDE, _SIDE)
    label = random.integers(len(targets.labels), size=shape)
    label[1] = 0  # Many patches hold no structure.
    logits = random.normal(size=(*shape, len(targets.output_names))).astype(np.float32)

    def total(given: list[Any]) -> tuple[Any, Any]:
        weight = np.ones(shape, np.float32)
        losses = sample_losses(label, given[0], weight, targets.membership, loss=loss)
        return ops.sum(losses), losses

    losses, (gradient,) = gradients(total, [ops.convert_to_tensor(logits)])
    losses, gradient = np.asarray(losses), np.asarray(gradient)
    if not (np.isfinite(losses).all() and np.isfinite(gradient).all()):
        raise UsageError(
            f"the loss {name} or its gradient is NaN or infinite, on a batch in which one patch is "
            "all background. Add a small number to each divisor, and under each root."
        )
    if not gradient.any():
        raise UsageError(
            f"the loss {name} has no gradient. Compute it with keras.ops from terms.probability, "
            "terms.entropy or terms.logits, and without rounding or argmax."
        )
    return (*losses.tolist(), *_sampled(gradient))


def _least_step(check: Callable[[Sequence[int]], None], size: Sequence[int], axis: int) -> int:
    """Finds by how little a size that the network takes can grow on that axis."""
    for step in (step for step in range(1, _ROUND) if _ROUND % step == 0):
        try:
            check([side + step * (other == axis) for other, side in enumerate(size)])
        except Exception:  # Each back end, and each layer of the user's, has its own kind.
            continue
        return step
    raise ShapeError(
        f"the network takes only some sizes along {'XYZ'[axis]}. Give its keras.Input a fixed size."
    )


def _answer(model: keras.Model, shapes: Sequence[tuple[int, ...]]) -> np.ndarray:
    """Runs the model on noise, with weights that are the same on every back end."""
    random = np.random.default_rng(0)

    def made_up(shape: Sequence[int]) -> np.ndarray:
        if len(shape) < 2:  # It may be a variance.
            return np.asarray(random.uniform(0.5, 1, shape), np.float32)
        return random.normal(0, math.prod(shape[:-1]) ** -0.5, shape).astype(np.float32)

    inputs = [ops.convert_to_tensor(random.normal(size=shape), "float32") for shape in shapes]
    weights = [(weight, made_up(weight.shape).astype(weight.dtype)) for weight in model.weights]
    with keras.StatelessScope(weights):
        output = model(inputs[0] if len(inputs) == 1 else tuple(inputs))
    return np.asarray(keras.tree.flatten(output)[0], np.float32)


def _sampled(values: np.ndarray) -> tuple[float, ...]:
    """Returns a few of the values, as shares of the largest, and that one's logarithm."""
    largest = float(np.abs(np.nan_to_num(values)).max()) or 1.0
    some = np.random.default_rng(0).choice(np.nan_to_num(values).ravel(), _ANSWERS) / largest
    return tuple(round(float(value), 4) for value in (*some, math.log(largest)))
