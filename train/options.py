"""The flags of `python -m train` and its other commands."""

import math
from argparse import ArgumentTypeError, BooleanOptionalAction
from collections.abc import Mapping
from dataclasses import dataclass

from prep.commands.options import (
    AnnotatedSourceOptions,
    DataOptions,
    OverwriteOptions,
    RejectionOptions,
    SourceOptions,
)
from prep.commands.shell import RUNNING, at_least, flag
from prep.core.text import comma_list
from train.backend.startup import BACKENDS, OPENVINO

_PRECISIONS = ("auto", "float32", "mixed_float16", "mixed_bfloat16")
_VIEW = "what the network sees"
_LEARNING = "what it learns from"
_NETWORK = "the network and its steps, chosen for you"
_RESULT = "changing the result"
_SCORED = "what is scored"


def _distance(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise ArgumentTypeError(f"{text!r} is not a number of 0 or more, such as 1.5")


def _fold(text: str) -> int | str:
    return text if text == "all" else at_least(0)(text)


def _spacing(text: str) -> tuple[float, ...]:
    if text.count(",") != 2 or not all(sizes := tuple(map(_distance, text.split(",")))):
        raise ArgumentTypeError(f"{text!r} is not three sizes in mm, such as 1.5,1.5,3")
    return sizes


def _spacing_or_none(text: str) -> tuple[float, ...] | str:
    return text if text == "none" else _spacing(text)


def _weights(text: str) -> dict[str, float]:
    pairs = [part.rpartition("=") for part in text.split(",")]
    if not all(label.strip() for label, _, _ in pairs):
        raise ArgumentTypeError(f"{text!r} is not labels with weights, such as tumour=3,2=0.5")
    return {label.strip(): _distance(weight) for label, _, weight in pairs}


def _patch(text: str) -> tuple[int, ...]:
    if text.count(",") != 2:
        raise ArgumentTypeError(f"{text!r} is not three sizes, such as 128,128,128")
    return tuple(map(at_least(1), text.split(",")))


@dataclass(frozen=True)
class BackendOptions:
    """The flag of `doctor`, and of every command that trains."""

    backend: str | None = flag("default: tensorflow if it is installed, else jax", choices=BACKENDS)


@dataclass(frozen=True)
class ConfigOptions(BackendOptions):
    """The flag that reads training's settings from a file."""

    config: str | None = flag(
        "JSON with any settings of training, or a run's config.json to repeat it; flags come first",
        "FILE",
        group=RUNNING,
    )


@dataclass(frozen=True)
class BudgetOptions:
    """The flags that `run` shares with `train`: how long to train, what, and on what."""

    minutes: float | None = flag(
        "for all training, validation included; default: to suit the device and data",
        "M",
        type=float,
        exclusive="budget",
    )
    steps: int | None = flag(
        "for each fold, in place of --minutes", "N", type=at_least(1), exclusive="budget"
    )
    no_unlabelled: bool = flag(
        "learn from the labelled cases alone", default=False, group=_LEARNING
    )
    loss: str | None = flag(
        "dice-ce, weighted, focal, tversky, top-k, or your own; default: dice-ce",
        "NAME|module:function",
        group=_LEARNING,
    )
    class_weights: Mapping[str, float] | None = flag(
        "how much labels count in the loss, as in tumour=3,background=0.5; default: 1 each",
        "LABEL=W,...",
        type=_weights,
        group=_LEARNING,
    )
    network: str | None = flag(
        "unet, light, full, residual, or your own f(channels, outputs); default: unet",
        "NAME|module:function",
        group=_NETWORK,
    )


@dataclass(frozen=True)
class FoldOptions:
    """The flag of the commands that hold one fold out."""

    fold: int | str | None = flag(
        "the fold to hold out and score; all trains on everything; default: 0, or all with "
        "unlabelled scans and fewer labelled patients than folds",
        "K|all",
        type=_fold,
    )


@dataclass(frozen=True)
class PatchOptions(OverwriteOptions, ConfigOptions, DataOptions):
    """The flags of every command that draws training patches.

    Here and in the subclasses, a flag that is named as a field of `Requested` sets that field.
    """

    output: str = flag("the folder that gets the model", "RUN", required=True)
    patch: tuple[int, ...] | None = flag(
        "any size; default: the plan's, fitted to the device and the budget",
        "X,Y,Z",
        type=_patch,
        group=_VIEW,
    )
    spacing: tuple[float, ...] | None = flag(
        "in mm, to train at; default: fitted to the structures and the budget",
        "X,Y,Z",
        type=_spacing,
        group=_VIEW,
    )
    coarse_spacing: tuple[float, ...] | str | None = flag(
        "of the view that first finds the structures; default: if they fill little of a scan",
        "X,Y,Z|none",
        type=_spacing_or_none,
        group=_VIEW,
    )
    augmentation: str | None = flag(
        "default: to suit the budget, and full for preview",
        choices=("none", "light", "full", "strong"),
        group=_VIEW,
    )
    seed: int | None = flag("default: 0", "S", type=at_least(0), group=RUNNING)


@dataclass(frozen=True)
class PreviewOptions(FoldOptions, PatchOptions):
    """The flags of `preview`."""

    output: str = flag("the picture to write", "FILE.png", required=True)


@dataclass(frozen=True)
class FitOptions(PatchOptions, BudgetOptions):
    """The flags of `cross-validate`, which `train` has too."""

    init: str | None = flag(
        "fine-tune from this run; its labels and channels may differ", "RUN", group=_LEARNING
    )
    covariates: tuple[str, ...] | None = flag(
        "CSV columns that condition the network, such as age,site or site*sex",
        "A,B",
        type=comma_list,
        group=_LEARNING,
    )
    ignore_label: int | None = flag(
        "a mask value that counts in no loss or score", "VALUE", type=at_least(1), group=_LEARNING
    )
    architecture: str | None = flag(
        "full is nnU-Net's network", choices=("light", "full"), group=_NETWORK
    )
    filters: int | None = flag("in the first stage", "N", type=at_least(1), group=_NETWORK)
    residual: bool | None = flag(
        "a deeper encoder, of residual blocks", action=BooleanOptionalAction, group=_NETWORK
    )
    dimensions: int | None = flag(
        "2 looks at one thick slice at a time", type=int, choices=(2, 3), group=_NETWORK
    )
    batch_size: int | None = flag("over all devices", "N", type=at_least(1), group=_NETWORK)
    accumulate: int | None = flag(
        "batches whose gradients make one step; default: 1", "N", type=at_least(1), group=_NETWORK
    )
    batch_dice: bool | None = flag(
        "take the Dice loss over a batch, not for each patch",
        action=BooleanOptionalAction,
        group=_NETWORK,
    )
    learning_rate: float | None = flag("the peak rate", "RATE", type=float, group=_NETWORK)
    patience: int | None = flag(
        "stop after N checks in which held-out Dice has not risen",
        "N",
        type=at_least(1),
        group=_NETWORK,
    )
    precision: str | None = flag("default: auto", choices=_PRECISIONS, group=RUNNING)
    validate_cases: int | None = flag(
        "score at most N cases at the end", "N", type=at_least(0), group=RUNNING
    )
    checkpoint_seconds: float | None = flag("default: 120", "N", type=float, group=RUNNING)


@dataclass(frozen=True)
class TrainOptions(FoldOptions, FitOptions):
    """The flags of `train`."""


@dataclass(frozen=True)
class ModelOptions(OverwriteOptions):
    """The flag of every command that reads a trained model."""

    model: tuple[str, ...] = flag(
        "the output of training, of cross-validate or of export; repeat it for an ensemble",
        "MODEL",
        required=True,
        action="append",
    )
    trust_code: bool = flag(
        "import the function that the model names, if its network has layers of its own",
        default=False,
        group=RUNNING,
    )


@dataclass(frozen=True)
class ExportOptions(ModelOptions):
    """The flags of `export`."""

    output: str = flag("the folder to write", "DIR", required=True)
    onnx: bool | None = flag(
        "also write model.onnx; default: if the onnx extra is installed",
        action=BooleanOptionalAction,
    )
    scores: str | None = flag("the output of test, whose scores go on the model card", "DIR")
    data: str | None = flag(
        "the data set that it was trained on, to predict in 8 bits if that costs no Dice", "DATA"
    )


@dataclass(frozen=True)
class InferenceOptions(ModelOptions):
    """The flags of every command that runs a trained model."""

    backend: str | None = flag(
        "default: openvino for an export; for a run, the first of these that is installed",
        choices=(*BACKENDS, OPENVINO),
        group=RUNNING,
    )
    precision: str = flag("default: auto", default="auto", choices=_PRECISIONS, group=RUNNING)


@dataclass(frozen=True)
class PredictOptions(RejectionOptions, InferenceOptions, SourceOptions):
    """The flags of `predict`."""

    source: str = flag(
        "one scan, a folder of scans, or any source that prep takes",
        "SOURCE",
        name="--input",
        required=True,
    )
    output: str = flag("gets the masks, and report.html", "DIR", required=True)
    formats: tuple[str, ...] = flag(
        "of the masks; repeat it for several; default: nifti",
        default=("nifti",),
        name="--format",
        action="append",
        choices=("nifti", "seg.nrrd", "dicom-seg", "rtstruct"),
    )
    probabilities: bool = flag(
        "also write probabilities/<id>.nii.gz, with a volume for each label",
        default=False,
        group=_RESULT,
    )
    no_mirror: bool = flag(
        "no test-time augmentation by mirroring: up to 8 times faster", default=False, group=_RESULT
    )
    no_clean_up: bool = flag(
        "keep the components that the model would drop", default=False, group=_RESULT
    )
    whole_scan: bool = flag(
        "predict everywhere, and not only where the coarse view finds a structure",
        default=False,
        group=_RESULT,
    )
    overwrite: bool = flag(
        "write every mask anew, and replace files that predict did not write or that were changed",
        default=False,
        group=RUNNING,
    )


@dataclass(frozen=True)
class ScoreOptions:
    """The flags of every command that scores masks."""

    by: tuple[str, ...] = flag(
        "also give the scores for each value of this column, such as site. Numbers are binned in "
        "quarters, or as in age:40,60",
        "COLUMN",
        (),
        action="append",
    )
    tolerance_mm: float = flag(
        "of surface Dice; default: 1", "MM", 1.0, type=_distance, group=_SCORED
    )


@dataclass(frozen=True)
class ScoreTestSetOptions(ScoreOptions, DataOptions, InferenceOptions):
    """The flags of `test`."""

    output: str = flag("gets report.html, JSON, CSV and masks/", "DIR", required=True)


@dataclass(frozen=True)
class CompareOptions(ScoreTestSetOptions):
    """The flags of `compare`."""

    model: tuple[str, ...] = flag(
        "a run, a cross-validation or an export; give it twice, for the first minus the second",
        "MODEL",
        required=True,
        action="append",
    )
    output: str = flag("gets report.html, JSON, CSV and each model's masks", "DIR", required=True)


@dataclass(frozen=True)
class EvaluateOptions(OverwriteOptions, RejectionOptions, ScoreOptions, AnnotatedSourceOptions):
    """The flags of `evaluate`."""

    predictions: tuple[str, ...] = flag(
        "masks named by case, or in any layout of --truth; give it twice to compare two",
        "SOURCE",
        required=True,
        action="append",
    )
    truth: str = flag("a folder of masks, or any source that prep takes", "SOURCE", required=True)
    output: str = flag("gets report.html, JSON and CSV", "DIR", required=True)
    images: str | None = flag("scans named by case, to draw on if SOURCE has none", "DIR")
    predicted_pattern: str | None = flag(
        "--label-pattern for the predictions, as in '{case}/masks/{structure}.nii.gz'", "PATTERN"
    )
    predicted_structures: str | None = flag(
        "--structures for the predictions, if they are numbered or named otherwise",
        "SPEC",
        group=_SCORED,
    )
    labels: str | None = flag("JSON with the labels and regions to score", "FILE", group=_SCORED)
    ignore_label: int | None = flag(
        "a true value to leave out", "VALUE", type=at_least(1), group=_SCORED
    )
    only_predicted: bool = flag(
        "leave out the cases with no prediction, which else get the worst scores",
        default=False,
        group=_SCORED,
    )
