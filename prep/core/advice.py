"""Spells the commands that a message advises in the form that the user typed."""

import re
import sys

# What stands after `python -m` for each word that can follow `voxshard`.
MODULE_FORMS = {
    "prep": "prep",
    "train": "train",
    "run": "pipelines.run",
    "suggest": "pipelines.suggest",
    "serve": "pipelines.serve",
    "demo": "pipelines.demo",
    "predict-archive": "pipelines.archive",
    **{name: f"prep {name}" for name in ("list", "check", "verify", "extract", "prune")},
    **{name: f"train {name}" for name in ("predict", "evaluate", "test", "compare", "export")},
    **{name: f"train {name}" for name in ("cross-validate", "preview", "doctor")},
}
_NAMES = {f"python -m {form}": name for name, form in MODULE_FORMS.items()}
_NAMES |= {f"voxshard {name}": name for name in MODULE_FORMS}
_LONGEST_FIRST = "|".join(map(re.escape, sorted(_NAMES, key=len, reverse=True)))
# Not within a path or a file's name.
_COMMAND = re.compile(rf"(?<![\w/.-])(?:{_LONGEST_FIRST})(?![\w/-]|\.\w)")


def as_typed(text: str) -> str:
    """Rewrites each `voxshard X` or `python -m X` in a text as this process was started.

    A user's own program gets `voxshard X`, which no file of theirs can hide.
    """
    started = getattr(getattr(sys.modules["__main__"], "__spec__", None), "name", "")
    package = started.partition(".")[0]

    def spelt(match: re.Match[str]) -> str:
        name = _NAMES[match[0]]
        if package in ("prep", "train", "pipelines") and started != package:
            return f"python -m {MODULE_FORMS[name]}"
        return f"python -m voxshard {name}" if package == "voxshard" else f"voxshard {name}"

    return _COMMAND.sub(spelt, text)
