"""AdamW with gradient clipping and, for float16, dynamic loss scaling."""

from typing import Any

import keras

from train.settings import Settings


def optimiser_of(settings: Settings, variables: list[Any]) -> Any:
    optimiser = keras.optimizers.AdamW(
        settings.learning_rate,
        weight_decay=settings.weight_decay,
        beta_2=0.99,
        global_clipnorm=settings.clip_norm,
    )
    optimiser.exclude_from_weight_decay(
        [variable for variable in variables if len(variable.shape) == 1]
    )
    if settings.precision == "mixed_float16":
        optimiser = keras.optimizers.LossScaleOptimizer(optimiser)
    optimiser.build(variables)
    return optimiser
