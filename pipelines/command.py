"""The `voxshard` command: every other command under one name."""

import sys
from collections.abc import Sequence

import prep.cli
import train.cli
from pipelines import archive, demo, run
from prep.console import command_list

_COMMANDS = {
    "run": run.DESCRIPTION,
    "prep": "convert scans and masks to sharded TFRecords",
    "train": "train a 3D U-Net",
    "predict-archive": archive.DESCRIPTION,
    "demo": "run everything on synthetic scans",
    **prep.cli.COMMANDS,
    **train.cli.COMMANDS,
}
_GROUPS = {
    "common commands": "run predict evaluate demo",
    "the steps of run, one at a time": "prep train test export",
    "looking at data": "list check extract preview verify prune",
    "others": "cross-validate predict-archive doctor",
}


def main(argv: Sequence[str] | None = None) -> int:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or [""]
    own = {
        "run": run,
        "predict-archive": archive,
        "demo": demo,
        "prep": prep.cli,
        "train": train.cli,
    }
    if command in own:
        return int(own[command].main(arguments, f"voxshard {command}"))
    for module in (prep.cli, train.cli):
        if command in module.COMMANDS:
            return int(module.main([command, *arguments], "voxshard"))
    asked = command in ("-h", "--help")
    print(
        "usage: voxshard COMMAND [--help]",
        *(
            command_list(t, {n: _COMMANDS[n] for n in names.split()})
            for t, names in _GROUPS.items()
        ),
        "example:\n  voxshard run pacs liver-model --minutes 30",
        sep="\n\n",
        file=sys.stdout if asked else sys.stderr,
    )
    return 0 if asked else 2
