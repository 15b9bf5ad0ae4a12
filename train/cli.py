"""`python -m train`. TensorFlow is imported only once the arguments are known to be sound."""

import argparse
import sys
import time
from collections.abc import Sequence
from typing import Any

from prep.console import add_source_arguments, at_least, run_command
from train.startup import load_tensorflow

COMMANDS = {
    "predict": "write a mask for each scan, on the scan's own grid",
    "preview": "write a picture of augmented training patches",
}


def main(argv: Sequence[str] | None = None, program: str = "python -m train") -> int:
    started = time.monotonic()
    arguments = list(sys.argv[1:] if argv is None else argv)
    command = arguments.pop(0) if arguments and arguments[0] in COMMANDS else ""
    others = "\n".join(f"  {name:9}{text}" for name, text in COMMANDS.items())
    parser = argparse.ArgumentParser(
        f"{program} {command}".strip(),
        description=COMMANDS.get(
            command, "Train a 3D U-Net. The same command resumes a run that was stopped."
        ),
        epilog=None if command else f"other commands:\n{others}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    if command == "predict":
        _add_predict_arguments(parser)
        options = parser.parse_args(arguments)
        return run_command(lambda: _predict(options))
    _add_train_arguments(parser, preview=command == "preview")
    flags = {
        name: value
        for name, value in vars(parser.parse_args(arguments)).items()
        if value is not None
    }
    return run_command(lambda: _train(flags, started, preview=command == "preview"))


def _add_train_arguments(parser: argparse.ArgumentParser, *, preview: bool) -> None:
    add = parser.add_argument
    add("--data", required=True, metavar="DATA", help="the output of python -m prep")
    add("--output", required=True, metavar="FILE.png" if preview else "RUN")
    add(
        "--config",
        metavar="FILE",
        help="JSON with any settings, or a run's config.json to repeat it; flags come first",
    )
    add(
        "--fold",
        type=_fold,
        metavar="K|all",
        help="the fold to hold out and score; all trains on everything; default: 0",
    )
    add("--seed", type=at_least(0), metavar="S", help="default: 0")
    add(
        "--patch",
        type=_patch,
        metavar="X,Y,Z",
        help="any size; default: the plan's, fitted to the device and the budget",
    )
    add(
        "--augmentation",
        choices=("none", "light", "full"),
        help="default: full" if preview else "default: to suit the budget",
    )
    if preview:
        return
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument("--steps", type=at_least(1), metavar="N")
    budget.add_argument(
        "--minutes",
        type=float,
        metavar="M",
        help="for the whole command, validation included; default: to suit the device and data",
    )
    add(
        "--precision",
        choices=("auto", "float32", "mixed_float16", "mixed_bfloat16"),
        help="default: auto",
    )
    add("--batch-size", type=at_least(1), metavar="N", help="over all devices")
    add(
        "--accumulate",
        type=at_least(1),
        metavar="N",
        help="batches whose gradients make one step; default: 1",
    )
    add("--filters", type=at_least(1), metavar="N", help="in the first stage")
    add("--architecture", choices=("light", "full"), help="full is nnU-Net's network")
    add("--learning-rate", type=float, metavar="RATE", help="the peak rate")
    add("--init", metavar="RUN", help="fine-tune from this run; its labels and channels may differ")
    add(
        "--ignore-label",
        type=at_least(1),
        metavar="VALUE",
        help="a mask value that counts in no loss or score",
    )
    add(
        "--patience",
        type=at_least(1),
        metavar="N",
        help="stop after N checks in which held-out Dice has not risen",
    )
    add("--validate-cases", type=at_least(0), metavar="N", help="score at most N cases at the end")
    add("--checkpoint-seconds", type=float, metavar="N", help="default: 120")


def _add_predict_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--model",
        required=True,
        action="append",
        metavar="RUN",
        help="the output of python -m train",
    )
    add(
        "--input",
        required=True,
        metavar="SOURCE",
        help="one scan, a folder of scans, or any source that python -m prep takes",
    )
    add("--output", required=True, metavar="DIR", help="gets <id>.nii.gz for each scan")
    add(
        "--no-mirror",
        action="store_true",
        help="do not average mirrored copies: up to 8 times faster",
    )
    add(
        "--max-rejected",
        type=at_least(0),
        default=0,
        metavar="N",
        help="exit with 3 if more scans are rejected; default: 0",
    )
    add_source_arguments(parser)


def _fold(text: str) -> int | str:
    return text if text == "all" else at_least(0)(text)


def _patch(text: str) -> tuple[int, ...]:
    if text.count(",") != 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not three sizes, such as 128,128,128")
    return tuple(map(at_least(1), text.split(",")))


def _train(flags: dict[str, Any], started: float, *, preview: bool) -> int:
    from prep.machine import reuse_freed_memory
    from train.inputs.data import open_data
    from train.settings import read_settings

    data_path, output = flags.pop("data"), flags.pop("output")
    settings = read_settings(flags.pop("config", None), flags)
    data = open_data(data_path)
    data.training(settings.fold)
    reuse_freed_memory()
    load_tensorflow()
    if preview:
        from train.fit.preview import write_preview

        write_preview(data, output, settings)
    else:
        from train.fit.run import train

        train(data, output, settings, started=started)
    return 0


def _predict(options: argparse.Namespace) -> int:
    from prep.findings import UsageError
    from prep.sources.case import ListingOptions
    from train.predict.masks import predict_source

    if len(options.model) > 1:
        raise UsageError("ensembles are not supported yet. Give one --model.")
    listing = ListingOptions(options.layout, tuple(options.image_pattern), options.label_pattern)
    rejected = predict_source(
        options.model[0],
        options.input,
        options.output,
        listing,
        align=options.align,
        mirror=not options.no_mirror,
    )
    return 3 if rejected > options.max_rejected else 0
