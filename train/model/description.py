"""Stores a network as Keras's JSON, if it is made of layers that need none of the user's code."""

import json
from typing import Any

import keras

from prep.core.findings import UsageError

# Keras's safe mode would still let a file name layers that read files or load other models.
_PLAIN = tuple(
    f"keras.src.{place}"
    for place in (
        *("models.functional", "models.sequential", "ops.", "dtype_policies.dtype_policy"),
        *("initializers.", "regularizers.", "constraints."),
        *("layers.activations.", "layers.attention.", "layers.convolutional.", "layers.merging."),
        *(
            "layers.normalization.",
            "layers.pooling.",
            "layers.regularization.",
            "layers.reshaping.",
        ),
        *("layers.core.dense", "layers.core.einsum_dense", "layers.core.identity"),
        "layers.core.input_layer",
    )
)
_VALUES = "__keras_tensor__", "__tuple__", "__slice__", "__ellipsis__", "__tensor__", "__numpy__"


def description_of(model: keras.Model) -> str | None:
    """Returns the JSON that builds the model again, or None if that would take code."""
    try:
        description = model.to_json()
        again = described(description)
    except Exception:  # Whatever a layer of the user's raises when it cannot describe itself.
        return None
    return description if _layout(again) == _layout(model) else None


def described(description: str) -> keras.Model:
    """Builds a model from its JSON, and refuses one that names anything but plain layers."""
    try:
        stored = json.loads(description, object_hook=_checked)
        return keras.saving.deserialize_keras_object(stored, safe_mode=True)
    except (ValueError, TypeError, KeyError) as error:
        raise UsageError(f"the network in config.json cannot be built: {error}") from None


def _checked(part: dict[str, Any]) -> dict[str, Any]:
    if "class_name" in part and part["class_name"] not in _VALUES and not _is_plain(part):
        raise ValueError(f"{part['class_name']} is not one of Keras's plain layers")
    return part


def _is_plain(part: dict[str, Any]) -> bool:
    name, registered = part["class_name"], part.get("registered_name")
    if registered == f"voxshard>{name}":
        return keras.saving.get_registered_object(registered) is not None
    top, *inner = str(part.get("module")).split(".")
    if top != "keras" or registered not in (None, name):
        return False
    found: Any = keras
    for attribute in (*inner, name):
        found = getattr(found, attribute, None)
    return isinstance(found, type) and found.__module__.startswith(_PLAIN)


def _layout(model: keras.Model) -> list[object]:
    """Lists what must be equal for weights to be matched by their order."""
    return [(weight.path.split("/")[-2:], weight.shape) for weight in model.weights]
