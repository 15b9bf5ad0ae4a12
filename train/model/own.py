"""Builds a user's own network, and fits it to what training and prediction ask of ours."""

import random
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import keras
import numpy as np

from prep.core.findings import UsageError
from train.config.settings import OwnNetwork
from train.config.user_code import blamed_on, function_named
from train.model.description import described
from train.model.layers import Condition, CropLike, PadToMultiple
from train.model.unet import LayerTypes
from train.model.wiring import CONDITION

# The name of the model that holds a user's network.
FITTED = "fitted"
_Built = TypeVar("_Built")


def called(name: str, channels: int, outputs: int, precision: str, seed: int) -> keras.Model:
    """Calls the user's function, with seeded first weights and that precision as the default."""
    function = function_named(name)

    def build() -> keras.Model:
        keras.config.set_dtype_policy(precision)
        with blamed_on(f"the network {name}, which is called as f(channels, outputs),"):
            model = function(channels, outputs)
            if not isinstance(model, keras.Model):
                raise UsageError(f"{name} returns a {type(model).__name__}, and no keras.Model.")
            if not model.built:
                model(keras.Input((None, None, None, channels)))
        return model

    model = built_apart(build, seed)
    return in_precision(model, precision) if precision == "float32" else model


def own_model(
    own: OwnNetwork,
    function: str | None,
    channels: int,
    outputs: int,
    precision: str,
    seed: int,
    covariates: int,
) -> keras.Model:
    """Builds the network from `function`, or else from its description, to be called as a U-Net is.

    Its input is padded to a size that it takes. Covariates scale and shift its input and its
    logits, unless it has an input for them.
    """
    if function:
        inner = called(function, channels, outputs, precision, seed)
    else:
        inner = in_precision(built_apart(lambda: described(own.description or ""), seed), precision)
    image = keras.Input((*own.size, channels), name="image")
    row = keras.Input((covariates,), name="covariates")
    x = PadToMultiple(own.multiple, name="pad", dtype="float32")(image)
    if len(inputs_declared(inner)) > 1:
        x = inner((x, row))
    elif covariates:
        x = inner(Condition(name=f"image{CONDITION}", dtype="float32")(x, row))
        x = Condition(name=f"head{CONDITION}", dtype="float32")(keras.tree.flatten(x)[0], row)
    else:
        x = inner(x)
    logits = CropLike(name="logits", dtype="float32")(keras.tree.flatten(x)[0], image)
    return keras.Model((image, row) if covariates else image, logits, name=FITTED)


def with_layer_types(model: keras.Model, layer_types: LayerTypes) -> keras.Model:
    """Gives a model's convolutions the back end's faster classes, where those compute the same."""
    for layer in layers_of(model):
        kind = type(layer)
        if kind not in (keras.layers.Conv3D, keras.layers.Conv3DTranspose):
            continue
        if layer.data_format != "channels_last" or set(layer.dilation_rate) != {1}:
            continue
        if kind is keras.layers.Conv3D:
            if layer.padding == "same" and layer.groups == 1:
                layer.__class__ = layer_types.convolution
        elif layer.kernel_size == layer.strides and layer.output_padding is None:
            layer.__class__ = layer_types.expansion
    return model


def own_variables(inner: keras.Model) -> dict[str, Any]:
    """Names a network's weights by their order, as Keras numbers its layers anew in each process.

    The layer that gives the logits is called "head", like the U-Net's.
    """
    weighted = [layer for layer in layers_of(inner) if hasattr(layer, "kernel")]
    last = max(weighted, key=lambda layer: _place(inner, layer.weights[0]), default=None)
    is_head = isinstance(last, keras.layers.Conv3D | keras.layers.Dense)
    head = set(map(id, last.weights)) if last and is_head else set()
    return {
        f"{'head' if id(variable) in head else f'own{number}'}/{variable.name}": variable
        for number, variable in enumerate(inner.weights)
    }


def inputs_declared(model: keras.Model) -> list[Any]:
    """Lists a model's inputs. A subclass of `keras.Model` declares none."""
    return getattr(model, "inputs", None) or []


def layers_of(model: keras.Model) -> list[keras.Layer]:
    """Lists a model and its layers, with those inside others. Keras has no public way to."""
    return model._flatten_layers()


def in_precision(model: keras.Model, precision: str) -> keras.Model:
    """Has every layer of the model compute in that precision."""
    for layer in layers_of(model):
        if not isinstance(layer, keras.layers.InputLayer):
            layer.dtype_policy = precision
    return model


def _place(model: keras.Model, variable: Any) -> int:
    return list(map(id, model.weights)).index(id(variable))


def built_apart(build: Callable[[], _Built], seed: int) -> _Built:
    """Builds a model the same way each time, and leaves the host program's settings as they were.

    Keras keeps its default precision and its count of names for each thread. It draws seeds from
    Python's own generator.
    """
    states = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(build).result()
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
