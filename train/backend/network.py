"""A U-Net as a pure function of its weights, tuned for a back end."""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

import keras

from train.backend.interface import Backend, Tensor
from train.backend.normalisation import fuse_normalisation
from train.model.unet import inputs_of
from train.model.weights import Blueprint, named_variables

# Sizing tries a few networks before it settles on one, and the folds of a model then share it.
KEPT_PROGRAMS = 8


class PureNetwork(NamedTuple):
    """The model's own variables keep their first values, and are never trained."""

    model: keras.Model

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(one.shape) for name, one in named_variables(self.model).items()}

    def __call__(self, weights: Mapping[str, Tensor], image: Tensor, covariates: Tensor) -> Tensor:
        variables = named_variables(self.model).items()
        with keras.StatelessScope([(variable, weights[name]) for name, variable in variables]):
            return self.model(inputs_of(image, covariates))


@lru_cache(KEPT_PROGRAMS)
def tuned_unet(backend: Backend, blueprint: Blueprint) -> keras.Model:
    model = blueprint.build()
    fuse_normalisation(model, backend)
    backend.adapt(model)
    return model
