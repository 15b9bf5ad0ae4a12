"""The `voxshard` command: `python -m prep` and `python -m train` under one name."""

import sys
from collections.abc import Sequence

import prep.cli
import train.cli

_MAIN = {
    "prep": "convert scans and masks to sharded TFRecords",
    "train": "train a 3D U-Net",
    "demo": "run everything on synthetic scans",
}


def main(argv: Sequence[str] | None = None) -> int:
    command, *arguments = (sys.argv[1:] if argv is None else argv) or [""]
    for name, module in (("prep", prep.cli), ("train", train.cli)):
        if command == name:
            return int(module.main(arguments, f"voxshard {name}"))
        if command in module.COMMANDS:
            return int(module.main([command, *arguments], "voxshard"))
    if command == "demo":
        from pipelines import demo

        return demo.main(arguments)
    commands = _MAIN | prep.cli.COMMANDS | train.cli.COMMANDS
    asked = command in ("-h", "--help")
    lines = [f"  {name:16}{text}" for name, text in commands.items()]
    print(
        "usage: voxshard COMMAND [--help]\n",
        *lines,
        sep="\n",
        file=sys.stdout if asked else sys.stderr,
    )
    return 0 if asked else 2
