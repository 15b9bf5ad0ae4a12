"""Tells which voxshard this is, and where it lies."""

import importlib.metadata
import os
import sys
from functools import cache
from pathlib import Path

import xxhash

_ROOT = Path(__file__).parents[2]
_PACKAGES = ("prep", "train", "pipelines")


@cache
def release() -> str:
    """Returns the release's number."""
    try:
        return importlib.metadata.version("voxshard")
    except importlib.metadata.PackageNotFoundError:  # A checkout that was never installed.
        return "unknown"


@cache
def exact_version() -> str:
    """Returns the release with a hash of the code, as two commits may have one number."""
    digest = xxhash.xxh32()
    for path in (path for top in _PACKAGES for path in _modules(_ROOT / top)):
        digest.update(path.read_text("utf-8").encode())
    return f"{release()}+{digest.hexdigest()}"


def path_for_child() -> dict[str, str]:
    """Returns the variables with which a new Python imports this code, and no user's train.py."""
    return {"PYTHONPATH": os.pathsep.join([str(_ROOT), *sys.path]), "PYTHONSAFEPATH": "1"}


def _modules(package: Path) -> list[Path]:
    """Lists the modules that an install would have. A checkout may also hold a build's copies."""
    inner = sorted(path.parent for path in package.glob("*/__init__.py"))
    return [*sorted(package.glob("*.py")), *(path for folder in inner for path in _modules(folder))]
