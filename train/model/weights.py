"""Builds a run's network, and reads, sets and transfers its weights by name."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from prep.core.findings import UsageError
from prep.core.plan import Network
from prep.core.resample import coarse_axis
from train.config.covariates import width_of
from train.config.fine_tuning import parent_outputs
from train.config.run_folder import RunConfig, check_weights
from train.config.settings import SAVED_NETWORK, OwnNetwork, Stretch
from train.model.layers import Resample, Tensor
from train.model.own import FITTED, layers_of, own_model, own_variables, with_layer_types
from train.model.unet import PLAIN_LAYERS, LayerTypes, inputs_of, unet
from train.model.wiring import CONDITION, image_layers

_HEAD = "head/"


class Blueprint(NamedTuple):
    """Holds the arguments of `unet`, or of `own_model`. Equal ones share a compiled network."""

    network: Network
    channels: int
    outputs: int
    precision: str
    seed: int
    covariates: int
    stretch: tuple[Stretch, ...]
    own: OwnNetwork | None = None
    function: str | None = None

    def build(self, layer_types: LayerTypes = PLAIN_LAYERS) -> keras.Model:
        """Builds the network with its first weights."""
        shared = self.channels, self.outputs, self.precision, self.seed, self.covariates
        if self.own:
            model = own_model(self.own, self.function, *shared)
            is_lent = self.function == SAVED_NETWORK
            return model if is_lent else with_layer_types(model, layer_types)
        return unet(self.network, *shared, self.stretch, layer_types)


class PureNetwork(NamedTuple):
    """Calls a model with weights that are passed in. Its variables keep their first values."""

    model: keras.Model

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Returns each weight's shape by name, in Keras's order."""
        variables = named_variables(self.model)
        return {name: tuple(variable.shape) for name, variable in variables.items()}

    @property
    def tracked(self) -> dict[str, float]:
        """Returns the weights that are not trained, each with the steps that it averages over."""
        steps = {
            id(variable): 1 / max(1 - layer.momentum, 1e-6)
            for layer in layers_of(self.model)
            if isinstance(layer, keras.layers.BatchNormalization)
            for variable in (layer.moving_mean, layer.moving_variance)
        }
        variables = named_variables(self.model).items()
        return {name: steps.get(id(one), 1.0) for name, one in variables if not one.trainable}

    def __call__(self, weights: Mapping[str, Tensor], image: Tensor, covariates: Tensor) -> Tensor:
        variables = named_variables(self.model).items()
        with keras.StatelessScope([(variable, weights[name]) for name, variable in variables]):
            return self.model(inputs_of(image, covariates))


class TrainingPasses:
    """Calls a model in training mode, and keeps what else its latest pass gave.

    `changes` are those of the tracked weights, and `penalty` is the sum of the layers' own losses.
    """

    def __init__(self, model: keras.Model, weights: Mapping[str, Tensor]) -> None:
        self._model = model
        self._weights = weights
        self.changes: dict[str, Tensor] = {}
        self.penalty: Tensor = 0.0

    def __call__(self, image: Tensor, covariates: Tensor) -> list[Tensor]:
        model, variables = self._model, named_variables(self._model)
        given = [
            (variable, ops.cast(self._weights[name], variable.dtype))
            for name, variable in variables.items()
        ]
        with keras.StatelessScope([*given, *self._seeds(image)], collect_losses=True) as scope:
            levels = keras.tree.flatten(model(inputs_of(image, covariates), training=True))
            self.penalty = sum(ops.cast(ops.sum(loss), "float32") for loss in model.losses)
        self.changes = {
            name: ops.cast(scope.get_current_value(variable), "float32") - self._weights[name]
            for name, variable in variables.items()
            if not variable.trainable
        }
        return levels

    def _seeds(self, image: Tensor) -> list[tuple[Any, Tensor]]:
        """Seeds layers such as dropout from the last digits of the image and of a weight.

        So the seeds differ by step and by device, and a resumed run has them without storing any.
        """
        weights = set(map(id, self._model.weights))
        states = [one for one in self._model.non_trainable_variables if id(one) not in weights]
        states = [state for state in states if state.name == "seed_generator_state"]
        if not states:
            return []
        variables = named_variables(self._model).items()
        learnt = next(self._weights[name] for name, one in variables if one.trainable)
        mixed = ops.mean(ops.abs(ops.cast(image, "float32"))) + ops.mean(ops.abs(learnt))
        seed = ops.mod(ops.stop_gradient(mixed) * 1e9, 2.0**24)
        return [
            (state, ops.cast(ops.stack([float(number), seed]), state.dtype))
            for number, state in enumerate(states)
        ]


def blueprint_of(config: RunConfig, precision: str, *, to_train: bool = False) -> Blueprint:
    """Describes a run's network, in the given precision.

    A user's function is called only `to_train` its network, or if nothing else can build it.
    """
    channels, outputs = len(config.plan.channels), len(config.targets.output_names)
    covariates = width_of(config.encoding)
    settings = config.settings
    shared = channels, outputs, precision, settings.seed, covariates
    own, function = settings.own, settings.own_network if to_train else None
    if own and not own.description:
        function = own.function
    return Blueprint(settings.network, *shared, settings.stretch, own, function)


def model_of(config: RunConfig, precision: str, *, to_train: bool = False) -> keras.Model:
    """Builds a run's network from plain layers, with its first weights."""
    return blueprint_of(config, precision, to_train=to_train).build()


def named_variables(model: keras.Model) -> dict[str, Any]:
    """Returns a model's variables under the names "layer/weight", which files store."""
    variables: dict[str, Any] = {}
    for layer in model.layers:
        if model.name == FITTED and isinstance(layer, keras.Model):
            variables |= own_variables(layer)
        else:
            variables |= {f"{layer.name}/{variable.name}": variable for variable in layer.weights}
    return variables


def get_weights(model: keras.Model) -> dict[str, np.ndarray]:
    """Copies a model's weights to the host."""
    return {name: np.array(variable.numpy()) for name, variable in named_variables(model).items()}


def set_weights(model: keras.Model, weights: Mapping[str, np.ndarray]) -> None:
    """Assigns weights to a model, and refuses any that do not fit it."""
    check_weights(PureNetwork(model).shapes, weights)
    for name, variable in named_variables(model).items():
        variable.assign(weights[name])


def transferred(
    fresh: Mapping[str, np.ndarray],
    config: RunConfig,
    old: Mapping[str, np.ndarray],
    old_config: RunConfig,
) -> dict[str, np.ndarray]:
    """Overlays `fresh` with an earlier run's weights, matching channels and outputs by name."""
    same_covariates = _covariate_meanings(config) == _covariate_meanings(old_config)
    weights = {
        name: old.get(name, value) if same_covariates or CONDITION not in name else value
        for name, value in fresh.items()
    }
    names, old_names = (
        [channel.name.lower() for channel in run.plan.channels] for run in (config, old_config)
    )
    # As many channels under wholly other names are taken in order.
    if len(names) == len(old_names) and not set(names) & set(old_names):
        names = old_names
    inputs, old_inputs = _input_names(names, config), _input_names(old_names, old_config)
    reading = [f"{layer}/kernel" for layer in image_layers(config.settings.network)]
    if config.settings.own:  # Only its first kernel is known to read the image.
        reading = [name for name in fresh.keys() & old.keys() if name == "own0/kernel"]
        reading = [name for name in reading if old[name].shape[3:-1] == (len(old_inputs),)]
    for name in reading:
        # An unknown channel starts as the mean of the known ones, so edges are still found.
        start = np.repeat(old[name].mean(axis=3, keepdims=True), len(inputs), axis=3)
        weights[name] = _matched(start, inputs, old[name], old_inputs, axis=3)
    outputs = parent_outputs(config.targets, old_config.targets)
    old_outputs = range(len(old_config.targets.output_names))
    for name in (name for name in fresh if name.startswith(_HEAD) and name in old):
        if old[name].shape == (*fresh[name].shape[:-1], len(old_outputs)):
            weights[name] = _matched(fresh[name], outputs, old[name], old_outputs, axis=-1)
    if config.settings.own:
        weights |= _not_fitting(weights, fresh, old)
    return weights


def _not_fitting(
    weights: Mapping[str, np.ndarray],
    fresh: Mapping[str, np.ndarray],
    old: Mapping[str, np.ndarray],
) -> dict[str, np.ndarray]:
    """Returns the fresh weights of a user's network whose shapes are not its parent's."""
    unfit = {
        name: array
        for name, array in fresh.items()
        if name not in old or weights[name].shape != array.shape
    }
    if 2 * sum(array.size for array in unfit.values()) > sum(a.size for a in fresh.values()):
        raise UsageError(
            "the network is not that of --init: most of its weights have other shapes. Give the "
            "function that --init was trained with, or leave out --init."
        )
    return unfit


def _covariate_meanings(config: RunConfig) -> list[object]:
    """Lists all that must be equal for the weights of the `Condition` layers to carry over."""
    return [
        (list(term.numbers), term.categories, term.vocabulary, config.targets.output_names)
        for term in config.encoding
    ]


def _input_names(channels: list[str], config: RunConfig) -> list[str]:
    return channels + [f"{channels[window.channel]}/stretch" for window in config.settings.stretch]


def _matched(
    new: np.ndarray, names: Sequence[Any], old: np.ndarray, old_names: Sequence[Any], axis: int
) -> np.ndarray:
    """Fills each slice of `new` along `axis` from the slice of `old` that has its name."""
    if list(names) == list(old_names):
        return old
    result = new.copy()
    for index, name in enumerate(names):
        if name in old_names:
            np.moveaxis(result, axis, 0)[index] = old.take(old_names.index(name), axis)
    return result


def trained_model(
    config: RunConfig, weights: Mapping[str, np.ndarray], precision: str = "float32"
) -> keras.Model:
    """Builds the trained network, which takes images at the plan's spacing whatever the run's."""
    model = model_of(config, precision)
    set_weights(model, weights)
    stored_mm, spacing_mm = config.scale
    if stored_mm == spacing_mm:
        return model
    factors = np.divide(stored_mm, spacing_mm).tolist()
    thick_axis = coarse_axis(stored_mm)
    growing = [axis for axis, factor in enumerate(factors) if factor > 1]
    image = keras.Input((None, None, None, len(config.plan.channels)), name="image")
    others = [keras.Input(tensor.shape[1:], name=tensor.name) for tensor in model.inputs[1:]]
    shown = Resample(factors, thick_axis, growing, dtype="float32")(image, image)
    logits = model((shown, *others) if others else shown)
    logits = Resample((1, 1, 1), thick_axis, dtype="float32")(logits, image)
    return keras.Model((image, *others) if others else image, logits)
