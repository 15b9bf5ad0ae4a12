"""The flags of `python -m train` and its other commands."""

import argparse
import math

from prep.console import (
    COMMON,
    Flags,
    add_max_rejected,
    add_overwrite,
    add_source_arguments,
    add_structures,
    at_least,
    comma_list,
)
from train.backend.startup import BACKENDS, OPENVINO

_FORMATS = ("nifti", "seg.nrrd", "dicom-seg", "rtstruct")


def add_training(parser: argparse.ArgumentParser, command: str) -> None:
    add, preview = (common := parser.add_argument_group(COMMON)).add_argument, command == "preview"
    add("--data", required=True, metavar="DATA", help="the output of python -m prep")
    add(
        "--output",
        required=True,
        metavar="FILE.png" if preview else "RUN",
        help="the picture to write" if preview else "the folder that gets the model",
    )
    if not preview:
        add_budget(common, "for the whole command, validation included")
    if command != "cross-validate":
        add_fold(common)

    add = parser.add_argument_group("what the network sees").add_argument
    add(
        "--patch",
        type=_patch,
        metavar="X,Y,Z",
        help="any size; default: the plan's, fitted to the device and the budget",
    )
    add(
        "--spacing",
        type=_spacing,
        metavar="X,Y,Z",
        help="in mm, to train at; default: fitted to the structures and the budget",
    )
    add(
        "--coarse-spacing",
        type=lambda text: text if text == "none" else _spacing(text),
        metavar="X,Y,Z|none",
        help="of the view that first finds the structures; default: if they fill little of a scan",
    )
    add(
        "--augmentation",
        choices=("none", "light", "full", "strong"),
        help="default: full" if preview else "default: to suit the budget",
    )
    if not preview:
        _add_learning(parser)
    add = (group := parser.add_argument_group("running")).add_argument
    add(
        "--config",
        metavar="FILE",
        help="JSON with any settings, or a run's config.json to repeat it; flags come first",
    )
    add("--seed", type=at_least(0), metavar="S", help="default: 0")
    add_backend(group)
    if not preview:
        _add_precision(group)
        add(
            "--validate-cases",
            type=at_least(0),
            metavar="N",
            help="score at most N cases at the end",
        )
        add("--checkpoint-seconds", type=float, metavar="N", help="default: 120")
    add_overwrite(group)


def add_budget(group: Flags, covers: str) -> None:
    add = group.add_mutually_exclusive_group().add_argument
    add(
        "--minutes", type=float, metavar="M", help=f"{covers}; default: to suit the device and data"
    )
    add("--steps", type=at_least(1), metavar="N", help="for each fold, in place of --minutes")


def add_fold(group: Flags) -> None:
    group.add_argument(
        "--fold",
        type=_fold,
        metavar="K|all",
        help="the fold to hold out and score; all trains on everything; default: 0",
    )


def _add_learning(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("what it learns from").add_argument
    add("--init", metavar="RUN", help="fine-tune from this run; its labels and channels may differ")
    add(
        "--covariates",
        type=comma_list,
        metavar="A,B",
        help="CSV columns that condition the network, such as age,site or site*sex",
    )
    add(
        "--ignore-label",
        type=at_least(1),
        metavar="VALUE",
        help="a mask value that counts in no loss or score",
    )
    add = parser.add_argument_group("the network and its steps, chosen for you").add_argument
    add("--architecture", choices=("light", "full"), help="full is nnU-Net's network")
    add("--filters", type=at_least(1), metavar="N", help="in the first stage")
    switch = argparse.BooleanOptionalAction
    add("--residual", action=switch, help="a deeper encoder, of residual blocks")
    add("--dimensions", type=int, choices=(2, 3), help="2 looks at one thick slice at a time")
    add("--batch-size", type=at_least(1), metavar="N", help="over all devices")
    add(
        "--accumulate",
        type=at_least(1),
        metavar="N",
        help="batches whose gradients make one step; default: 1",
    )
    add("--batch-dice", action=switch, help="take the Dice loss over a batch, not for each patch")
    add("--learning-rate", type=float, metavar="RATE", help="the peak rate")
    add(
        "--patience",
        type=at_least(1),
        metavar="N",
        help="stop after N checks in which held-out Dice has not risen",
    )


def add_predict(parser: argparse.ArgumentParser, _: str) -> Flags:
    """Gives the group of common options."""
    add = (common := parser.add_argument_group(COMMON)).add_argument
    _add_model(common)
    add(
        "--input",
        required=True,
        metavar="SOURCE",
        help="one scan, a folder of scans, or any source that python -m prep takes",
    )
    add("--output", required=True, metavar="DIR", help="gets the masks, and report.html")
    add(
        "--format",
        action="append",
        choices=_FORMATS,
        help="of the masks; repeat it for several; default: nifti",
    )
    add = parser.add_argument_group("changing the result").add_argument
    for flag, text in (
        ("--probabilities", "also write probabilities/<id>.nii.gz, with a volume for each label"),
        ("--no-mirror", "never average mirrored copies: up to 8 times faster"),
        ("--no-clean-up", "keep the components that the model would drop"),
        (
            "--whole-scan",
            "predict everywhere, and not only where the coarse view finds a structure",
        ),
    ):
        add(flag, action="store_true", help=text)
    add_source_arguments(parser, with_masks=False)
    group = _add_running(parser)
    add_max_rejected(group)
    add_overwrite(group, "; and write every mask anew")
    return common


def add_test(parser: argparse.ArgumentParser, _: str) -> None:
    add = (common := parser.add_argument_group(COMMON)).add_argument
    _add_model(common)
    add("--data", required=True, metavar="DATA", help="the output of python -m prep")
    add("--output", required=True, metavar="DIR", help="gets report.html, JSON, CSV and masks/")
    _add_by(common)
    _add_tolerance(common)
    add_overwrite(_add_running(parser))


def add_evaluate(parser: argparse.ArgumentParser, _: str) -> None:
    add = (common := parser.add_argument_group(COMMON)).add_argument
    add(
        "--predictions",
        required=True,
        action="append",
        metavar="DIR",
        help="masks named by case; give it twice for the first minus the second",
    )
    add(
        "--truth",
        required=True,
        metavar="SOURCE",
        help="a folder of masks, or any source that python -m prep takes",
    )
    add("--output", required=True, metavar="DIR", help="gets report.html, JSON and CSV")
    add("--images", metavar="DIR", help="scans named by case, to draw on if SOURCE has none")
    _add_by(common)
    add = (group := parser.add_argument_group("what is scored")).add_argument
    add_structures(group)
    add(
        "--predicted-structures",
        metavar="SPEC",
        help="the same labels in the predictions, if they are numbered or named otherwise",
    )
    add("--labels", metavar="FILE", help="JSON with the labels and regions to score")
    add("--ignore-label", type=at_least(1), metavar="VALUE", help="a true value to leave out")
    _add_tolerance(group)
    add(
        "--only-predicted",
        action="store_true",
        help="leave out the cases with no prediction, which else get the worst scores",
    )
    add_source_arguments(parser)
    add_max_rejected(group := parser.add_argument_group("running"))
    add_overwrite(group)


def add_export(parser: argparse.ArgumentParser, _: str) -> None:
    add = (common := parser.add_argument_group(COMMON)).add_argument
    _add_model(common)
    add("--output", required=True, metavar="DIR", help="the folder to write")
    add(
        "--onnx",
        action=argparse.BooleanOptionalAction,
        help="also write model.onnx; default: if the onnx extra is installed",
    )
    add_overwrite(common)


def add_doctor(parser: argparse.ArgumentParser, _: str) -> None:
    add_backend(parser.add_argument_group(COMMON))


def add_backend(group: Flags) -> None:
    group.add_argument(
        "--backend", choices=BACKENDS, help="default: tensorflow if it is installed, else jax"
    )


def _add_running(parser: argparse.ArgumentParser) -> Flags:
    (group := parser.add_argument_group("running")).add_argument(
        "--backend",
        choices=(*BACKENDS, OPENVINO),
        help="default: openvino for an export; for a run, the first of these that is installed",
    )
    _add_precision(group, "auto")
    return group


def _add_by(group: Flags) -> None:
    group.add_argument(
        "--by",
        action="append",
        default=[],
        metavar="COLUMN",
        help="also give the scores for each value of this column of the CSV, such as site",
    )


def _add_tolerance(parser: Flags) -> None:
    parser.add_argument(
        "--tolerance-mm",
        type=_distance,
        default=1.0,
        metavar="MM",
        help="of surface Dice; default: 1",
    )


def _add_model(parser: Flags) -> None:
    parser.add_argument(
        "--model",
        required=True,
        action="append",
        metavar="MODEL",
        help="the output of training, of cross-validate or of export; repeat it for an ensemble",
    )


def _add_precision(parser: Flags, default: str | None = None) -> None:
    choices = ("auto", "float32", "mixed_float16", "mixed_bfloat16")
    parser.add_argument("--precision", choices=choices, default=default, help="default: auto")


def _distance(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more, such as 1.5")


def _fold(text: str) -> int | str:
    return text if text == "all" else at_least(0)(text)


def _spacing(text: str) -> tuple[float, ...]:
    if text.count(",") != 2 or not all(sizes := tuple(map(_distance, text.split(",")))):
        raise argparse.ArgumentTypeError(f"{text!r} is not three sizes in mm, such as 1.5,1.5,3")
    return sizes


def _patch(text: str) -> tuple[int, ...]:
    if text.count(",") != 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not three sizes, such as 128,128,128")
    return tuple(map(at_least(1), text.split(",")))
