"""All public names of `prep` and `train`, each loaded on first use; see docs/api.md.

Many users have a `train.py` or a `prep.py` of their own, which a plain import would run in place of
our package. So this module loads the packages that lie beside it.
"""

import importlib.util
import os
import sys
import warnings
from importlib.machinery import PathFinder
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # For editors, which do not run `__getattr__`.
    from prep import ArrayCase, Finding, JobError, UsageError, convert  # noqa: F401
    from train import (  # noqa: F401
        DiceCrossEntropy,
        QueueReader,
        Segmentation,
        Segmenter,
        ShapeError,
        build_unet,
        check_shapes,
        export_model,
        load_dataset,
        load_model,
        save_model,
        stack_samples,
        train_on,
    )


def __getattr__(name: str) -> Any:
    if name == "__version__":
        _own_package("prep")
        from prep.core.version import release

        return release()
    if name == "__all__":
        return sorted([*_own_package("prep").__all__, *_own_package("train").__all__])
    if not name.startswith("_"):
        for package in map(_own_package, ("prep", "train")):
            if name in package.__all__:
                return getattr(package, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__getattr__("__all__"), "__version__"]


def _main() -> int:
    """Runs the `voxshard` command."""
    for name in ("prep", "train", "pipelines"):
        _own_package(name, warn=False)
    from pipelines.command import main

    return main()


def _own_package(name: str, *, warn: bool = True) -> ModuleType:
    """Imports our package of that name, and runs no file of the user's that hides it."""
    ours = PathFinder.find_spec(name, [os.path.dirname(__file__)])
    assert ours and ours.origin and ours.loader
    found = importlib.util.find_spec(name)
    # A folder with no `__init__.py`, as one of training scans, has no origin.
    if found and found.origin:
        if _is_same(found.origin, ours.origin):
            return importlib.import_module(name)
        if name in sys.modules:
            raise ImportError(
                f"voxshard needs its own package {name}, but this program has imported "
                f"{found.origin} under that name. Rename it."
            )
        if warn and not _is_same(found.origin, getattr(sys.modules["__main__"], "__file__", "")):
            text = f"`import {name}` gives voxshard's package from here on, and not {found.origin}."
            warnings.warn(f"{text} Rename yours if this program needs both.", stacklevel=3)
    sys.modules[name] = package = importlib.util.module_from_spec(ours)
    try:
        ours.loader.exec_module(package)
    except BaseException:
        del sys.modules[name]
        raise
    return package


def _is_same(path: str, other: str) -> bool:
    return os.path.realpath(path) == os.path.realpath(other)


if __name__ == "__main__":
    sys.exit(_main())
