"""Which voxshard this is."""

import importlib.metadata
from functools import cache
from pathlib import Path

import xxhash


@cache
def release() -> str:
    try:
        return importlib.metadata.version("voxshard")
    except importlib.metadata.PackageNotFoundError:  # A checkout that was never installed.
        return "unknown"


@cache
def exact_version() -> str:
    """With a hash of the code, as two commits between releases have one number."""
    root, digest = Path(__file__).parents[1], xxhash.xxh32()
    for path in sorted(path for top in ("prep", "train") for path in (root / top).rglob("*.py")):
        digest.update(path.read_text("utf-8").encode())
    return f"{release()}+{digest.hexdigest()}"
