"""The `voxshard` command: every other command under one name."""

import sys
from collections.abc import Sequence
from typing import Any

import prep.cli
import train.cli
from pipelines.archive import PREDICT_ARCHIVE
from pipelines.demo import DEMO
from pipelines.run import RUN
from pipelines.serve.command import SERVE
from pipelines.suggest import SUGGEST
from prep.commands.shell import MISUSED, Command, command_list
from prep.core.advice import as_typed

COMMANDS: dict[str, Command[Any]] = {
    "run": RUN,
    "prep": prep.cli.CONVERT,
    "train": train.cli.TRAIN,
    "predict-archive": PREDICT_ARCHIVE,
    "suggest": SUGGEST,
    "serve": SERVE,
    "demo": DEMO,
    **prep.cli.COMMANDS,
    **train.cli.COMMANDS,
}
# These two also take their other commands, as in `voxshard train predict`.
_SIDES = {"prep": prep.cli.main, "train": train.cli.main}
_HELP_SECTIONS = {
    "common commands": ("run", "predict", "evaluate", "serve", "demo"),
    "the steps of run, one at a time": ("prep", "train", "test", "export"),
    "looking at data": ("list", "check", "extract", "preview", "verify", "prune"),
    "others": ("suggest", "cross-validate", "compare", "predict-archive", "doctor"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command that the first word names, or else lists the commands."""
    name, *arguments = (sys.argv[1:] if argv is None else argv) or [""]
    if name in _SIDES:
        return _SIDES[name](arguments, as_typed(f"voxshard {name}"))
    if name in COMMANDS:
        return COMMANDS[name].main(arguments, as_typed(f"voxshard {name}"))
    if name == "--version":
        from prep.core.version import release

        print(f"voxshard {release()}")
        return 0
    wants_help = name in ("-h", "--help")
    sections = [
        command_list(title, {name: COMMANDS[name] for name in names})
        for title, names in _HELP_SECTIONS.items()
    ]
    print(
        "usage: voxshard COMMAND [--help]\n       voxshard --version",
        *sections,
        "example:\n  voxshard run pacs liver-model --minutes 30",
        sep="\n\n",
        file=sys.stdout if wants_help else sys.stderr,
    )
    return 0 if wants_help else MISUSED
