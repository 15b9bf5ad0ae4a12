"""Ways to run the whole of voxshard. Neither `prep` nor `train` imports this package."""

import importlib.util
from pathlib import Path

# A user's own train.py would run at our first import. `train` does the same check for `prep`.
_origin = getattr(importlib.util.find_spec("train"), "origin", None)
if _origin and Path(_origin).resolve().parent != Path(__file__).resolve().parents[1] / "train":
    raise ImportError(
        f"{_origin} hides voxshard's package. Rename it, or use the command voxshard."
    )
importlib.import_module("train")
