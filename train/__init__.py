"""Records to a model to masks. The names in `__all__` are the public API; see docs/api.md."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from train.api import build_unet, check_shapes, load_dataset, load_model
    from train.model.loss import DiceCrossEntropy
    from train.model.shapes import ShapeError
    from train.predict.segmenter import Segmenter

__all__ = [
    "DiceCrossEntropy",
    "Segmenter",
    "ShapeError",
    "build_unet",
    "check_shapes",
    "load_dataset",
    "load_model",
]

_HOMES = {
    "DiceCrossEntropy": "train.model.loss",
    "ShapeError": "train.model.shapes",
    "Segmenter": "train.predict.segmenter",
}


def __getattr__(name: str) -> Any:
    # On demand, so that `--help` and `train.model` on another back end never load TensorFlow.
    if name in __all__:
        return getattr(importlib.import_module(_HOMES.get(name, "train.api")), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
