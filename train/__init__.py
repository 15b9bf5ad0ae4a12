"""Records to a model to masks. The names in `__all__` are the public API; see docs/api.md."""

import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from train.api import build_unet, check_shapes, load_dataset, load_model
    from train.data.readers import QueueReader, stack_samples
    from train.export.run import export_model
    from train.fit.direct import train_on
    from train.fit.saved import save_model
    from train.model.loss import DiceCrossEntropy
    from train.model.shapes import ShapeError
    from train.predict.segmentation import Segmentation
    from train.predict.segmenter import Segmenter

__all__ = [
    "DiceCrossEntropy",
    "QueueReader",
    "Segmentation",
    "Segmenter",
    "ShapeError",
    "build_unet",
    "check_shapes",
    "export_model",
    "load_dataset",
    "load_model",
    "save_model",
    "stack_samples",
    "train_on",
]

_HOMES = {
    "DiceCrossEntropy": "train.model.loss",
    "QueueReader": "train.data.readers",
    "Segmentation": "train.predict.segmentation",
    "Segmenter": "train.predict.segmenter",
    "ShapeError": "train.model.shapes",
    "export_model": "train.export.run",
    "save_model": "train.fit.saved",
    "stack_samples": "train.data.readers",
    "train_on": "train.fit.direct",
}


# A user's own prep.py would run at our first import.
_origin = getattr(importlib.util.find_spec("prep"), "origin", None)
if _origin and Path(_origin).resolve().parent != Path(__file__).resolve().parents[1] / "prep":
    raise ImportError(f"{_origin} hides voxshard's package. Rename it, or use `import voxshard`.")


def __getattr__(name: str) -> Any:
    # On demand, so that `--help` and `evaluate` load no back end.
    if name in __all__:
        from train.backend.startup import loading_defaults

        with loading_defaults():
            return getattr(importlib.import_module(_HOMES.get(name, "train.api")), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
