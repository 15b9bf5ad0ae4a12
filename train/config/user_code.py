"""Finds the functions that a user names as `module:function`.

A model's files may name any code at all. So a name leads to its function only once the user has
given it to this process, and no reader of a model can run code by an oversight.
"""

import importlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from prep.core.findings import UsageError

UserFunction = Callable[..., Any]
# None stands for a function that is still to be imported.
_allowed: dict[str, UserFunction | None] = {}
_OUR_PACKAGES = "prep", "train", "pipelines"


def allow(function: str | UserFunction) -> str:
    """Notes that the user has given this function, or its name, and returns the name."""
    if isinstance(function, str):
        _allowed.setdefault(function, None)
        return function
    named = getattr(function, "func", function)  # That of a `functools.partial`.
    name = f"{named.__module__}:{getattr(named, '__qualname__', type(named).__name__)}"
    _allowed[name] = function
    return name


@contextmanager
def standing_for(name: str, function: UserFunction) -> Iterator[None]:
    """Lets a name lead to that function for a while."""
    _allowed[name] = function
    try:
        yield
    finally:
        _allowed[name] = None


def function_named(name: str) -> UserFunction:
    """Returns an allowed function. Its module is looked for in the current folder first."""
    if name not in _allowed:
        raise UsageError(
            f"the model's network has layers of its own, which only the code {name} can build. "
            "If you trust that code, pass --trust-code, or trust_code=True in Python."
        )
    if given := _allowed[name]:
        return given
    path, _, attribute = name.rpartition(":")
    if (
        not path
        or "<" in attribute
        or (path == "__main__" and not hasattr(sys.modules[path], attribute))
    ):
        raise UsageError(
            f"the model was given its code by a running program, as {name}, so it cannot be "
            "imported. Predict with its ONNX graph, as is done without --backend and --trust-code."
        )
    folder, module = os.path.split(path.removesuffix(".py"))
    folder = os.path.abspath(folder)
    if module in _OUR_PACKAGES and os.path.isfile(os.path.join(folder, f"{module}.py")):
        raise UsageError(f"{module}.py has the name of one of voxshard's packages. Rename it.")
    sys.path.insert(0, folder)
    try:
        with blamed_on(f"importing {module}, from {folder} or the installed packages,"):
            importlib.invalidate_caches()
            found = importlib.import_module(module)
    finally:
        sys.path.remove(folder)
    if not callable(function := getattr(found, attribute, None)):
        where = getattr(found, "__file__", None) or module
        raise UsageError(f"{where} has no function {attribute!r}. Check {name}.")
    return function


@contextmanager
def blamed_on(subject: str, apart_from: type[Exception] = MemoryError) -> Iterator[None]:
    """Turns any error in the user's code into a `UsageError` that gives their last line."""
    try:
        yield
    except (UsageError, apart_from):
        raise
    except (Exception, SystemExit) as error:
        ours = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))
        others = (
            *(os.path.join(ours, name, "") for name in _OUR_PACKAGES),
            *(sys.prefix + os.sep + "lib", os.path.dirname(os.__file__), "<frozen"),
        )
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(others)]
        place = f" in line {own[-1].lineno} of {own[-1].filename}" if own else ""
        raise UsageError(f"{subject} failed{place}: {type(error).__name__}: {error}") from error
