"""Reads and writes config.json and the weights, all that prediction needs. Neither holds code."""

import io
import os
import zipfile
from collections.abc import Mapping
from typing import Annotated, Any, BinaryIO

import msgspec
import numpy as np

from prep.core.advice import as_typed
from prep.core.findings import UsageError, sizes_text
from prep.core.grid import Shape
from prep.core.plan import Plan, StrictStruct
from prep.core.resample import Scale, resampled_shape
from prep.core.storage import Storage, check_version, json_text, read_json
from prep.outputs import Outputs
from train.config.covariates import Encoding
from train.config.formats import MODEL_VERSION, with_earlier_settings
from train.config.levels import Levels
from train.config.settings import Requested, Settled
from train.config.targets import Targets, targets_of
from train.config.trained_on import TrainedOn

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "weights.npz"
# A user's own network with its weights, for OpenVINO.
GRAPH_FILE = "network.onnx"
ENSEMBLE_FILE = "ensemble.json"
# In an export: a folder with such a file, and its runs.
EXPORTED_FOLDER = "predictor"
METRICS_FILE = "validation/metrics.json"
# Test-time augmentation at least doubles the time, which a smaller gain in Dice does not repay.
WORTHWHILE_GAIN = 0.0005
# The share of training masks that must hold a label for it to be missed, and their least number.
_NEARLY_ALL, _FEWEST_CASES = 0.9, 4
Place = tuple[float, float, float]
_FolderName = Annotated[str, msgspec.Meta(pattern=r"\A\w[\w.-]*\Z")]
RunNames = Annotated[tuple[_FolderName, ...], msgspec.Meta(min_length=1)]


class LabelFacts(StrictStruct, frozen=True):
    """What the training masks showed of one label.

    `ceiling` is the label's Dice after a trip through the run's spacing and back.
    """

    cases: int
    ceiling: float
    # The least and the most that is usual; None if too few masks hold the label. A centre runs
    # from 0 to 1 along each axis of the cropped scan.
    usual_ml: tuple[float, float] | None = None
    usual_centre: tuple[Place, Place] | None = None


class MaskSurvey(StrictStruct, frozen=True):
    """What `cases` training masks showed. `labels` has those that occur, by value."""

    cases: int
    # The size of a box that holds all structures in nine cases of ten.
    region_mm: tuple[float, float, float]
    labels: dict[int, LabelFacts]
    # For each channel. Formats 1 and 2 have none, and so their scans are left as they are.
    levels: tuple[Levels | None, ...] = ()
    # The labels that nearly every mask holds in one piece, and whose volume varies up to 8 times.
    organs: tuple[int, ...] = ()
    # Whether the masks are scribbles, with the ignore label between the strokes.
    is_scribbled: bool = False

    @property
    def in_every_case(self) -> list[int]:
        """Lists the labels that no mask lacks, however few the masks are."""
        return [value for value, facts in self.labels.items() if facts.cases == self.cases]

    @property
    def always_present(self) -> list[int]:
        """Lists the labels that so many masks hold that one without them has missed them."""
        least = max(_FEWEST_CASES, _NEARLY_ALL * self.cases)
        return [value for value, facts in self.labels.items() if facts.cases >= least]


class Calibration(StrictStruct, frozen=True):
    """How signs of error become an expected Dice. train/predict/expected_dice.py fits it."""

    # The mean over the held-out cases, of the mean over each one's labels.
    validation_dice: float | None
    # By label value, and by the sign's name.
    offsets: dict[int, float]
    weights: dict[str, float]
    # What to expect of an empty mask: the share of those that were right.
    empty: float = 0.0


class ShiftScore(StrictStruct, frozen=True):
    """The mean Dice of `cases` shifted copies, and its change from the same cases unshifted."""

    cases: int
    dice: float
    change: float


class Validated(StrictStruct, frozen=True):
    """What the held-out cases showed about predicting. Each is None if they were too few."""

    # The mean Dice with test-time mirroring, minus that without.
    mirror_gain: float | None = None
    # Only format 2 has this, and nothing reads it.
    low_certainty: float | None = None
    # Whether the coarse view ruled out a structure of any case.
    coarse_view_misses: bool = False
    calibration: Calibration | None = None
    shifts: dict[str, ShiftScore] = {}

    @property
    def mirroring_pays(self) -> bool:
        """Tells whether test-time mirroring is worth its time, as it is taken to be untested."""
        return self.mirror_gain is None or self.mirror_gain >= WORTHWHILE_GAIN


class RunConfig(StrictStruct, frozen=True):
    """The content of config.json. `requested` is as the user gave it, and `settings` complete."""

    format_version: int
    settings: Settled
    requested: Requested
    plan: Plan
    data_digest: str
    encoding: Encoding = ()
    surveyed: MaskSurvey | None = None
    # Whether some cases were not annotated for every label.
    partly_labelled: bool = False
    # A line for each choice, with its reason.
    notes: tuple[str, ...] = ()
    validated: Validated = Validated()
    # None in formats 1 and 2, which recorded nobody.
    trained_on: TrainedOn | None = None
    # For the model card: the voxshard that trained it, and on how many labelled cases.
    release: str = ""
    training_cases: int | None = None
    # Those that self-training may draw from. A short run does not reach them all.
    unlabelled_scans: int = 0

    @property
    def unknown_columns(self) -> int:
        """Counts the classes for which a sample says whether it is annotated: all, or none.

        A model-labelled case is not annotated for a rare label that the model did not find there.
        """
        surveyed, classes = self.surveyed, len(self.targets.labels)
        has_rare = surveyed and len(surveyed.in_every_case) < classes - 1
        return classes if self.partly_labelled or (self.settings.self_training and has_rare) else 0

    @property
    def useful_mirror_axes(self) -> tuple[int, ...]:
        """Returns the axes that test-time augmentation mirrors."""
        return self.settings.mirror_axes if self.validated.mirroring_pays else ()

    @property
    def scale(self) -> Scale:
        """Returns the resampling from the records' voxels to the network's."""
        return Scale(self.plan.spacing_mm, self.settings.spacing or self.plan.spacing_mm)

    @property
    def coarse_scale(self) -> Scale | None:
        """Returns the resampling to the coarse view, if the network learns one."""
        spacing = self.settings.coarse_spacing
        return None if spacing == "none" else Scale(self.plan.spacing_mm, spacing)

    @property
    def looks_coarsely_first(self) -> bool:
        """Tells whether prediction rules out a part of a scan by the coarse view."""
        return self.coarse_scale is not None and not self.validated.coarse_view_misses

    @property
    def planned_patch(self) -> Shape:
        """Returns what a patch covers, in voxels of the plan's spacing."""
        return resampled_shape(self.settings.patch, self.scale.spacing_mm, self.plan.spacing_mm)

    @property
    def mirrored_classes(self) -> tuple[int, ...] | None:
        """Returns what each class becomes when left and right change places, or None."""
        pairs = self.settings.mirror_pairs
        values = self.targets.values
        other = dict(pairs) | {second: first for first, second in pairs}
        return tuple(values.index(other.get(value, value)) for value in values) if pairs else None

    @property
    def targets(self) -> Targets:
        return targets_of(self.plan, self.settings.ignore_label, self.settings.regions)


class _Runs(msgspec.Struct):
    """The part of ensemble.json that lists its runs."""

    runs: RunNames


class DamagedArrays(Exception):
    """An `.npz` file cannot be read."""


def read_config(storage: Storage, run: str) -> RunConfig:
    """Reads the config.json of a run, or of an export of one, in any known format."""
    run = _single_run(storage, run)
    path = os.path.join(run, CONFIG_FILE)
    if not storage.is_file(path):
        raise UsageError(
            f"{run} holds no {CONFIG_FILE}, "
            f"so it is not the output of {as_typed('voxshard train')}."
        )
    check_version(storage, path, MODEL_VERSION)
    stored = read_json(storage, path, dict[str, Any])
    if isinstance(stored.get("settings"), dict):
        stored["settings"] = with_earlier_settings(stored["settings"])
    try:
        return msgspec.convert(stored, RunConfig, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(f"{path} cannot be used: {error}.") from None


def write_config(outputs: Outputs, run: str, config: RunConfig) -> None:
    """Writes config.json in the newest format, though a resumed run may have had an earlier one."""
    config = msgspec.structs.replace(config, format_version=MODEL_VERSION)
    outputs.write(os.path.join(run, CONFIG_FILE), json_text(config))


def read_weights(storage: Storage, run: str) -> dict[str, np.ndarray]:
    """Reads a finished run's weights by name, and checks that they are finite."""
    run = _single_run(storage, run)
    path = os.path.join(run, WEIGHTS_FILE)
    if not storage.is_file(path):
        raise UsageError(
            f"{run} holds no {WEIGHTS_FILE}: its training has not ended, or the file was lost. Run "
            "the command that wrote it again. Training goes on from its last checkpoint, or starts "
            "anew if there is none."
        )
    try:
        weights = read_arrays(storage, path)
    except DamagedArrays as error:
        raise UsageError(f"{path} is damaged ({error}). Copy it again.") from None
    for name, values in weights.items():
        if values.dtype.kind != "f" or not np.isfinite(values).all():
            raise UsageError(
                f"{path} is damaged: {name} holds NaN, infinity or no real numbers. Copy it "
                "again, or train again."
            )
    return weights


def _single_run(storage: Storage, model: str) -> str:
    """Returns the folder of a model's network, and refuses a model that has several."""
    if storage.is_file(os.path.join(model, CONFIG_FILE)):
        return model
    for folder in (model, os.path.join(model, EXPORTED_FOLDER)):
        if storage.is_file(path := os.path.join(folder, ENSEMBLE_FILE)):
            runs = [os.path.join(folder, name) for name in read_json(storage, path, _Runs).runs]
            if len(runs) > 1:
                raise UsageError(f"{model} has {len(runs)} networks. Give one, such as {runs[0]}.")
            return runs[0]
    return model


def check_weights(shapes: Mapping[str, tuple[int, ...]], weights: Mapping[str, np.ndarray]) -> None:
    """Raises UsageError unless the weights have the shapes that the network needs."""
    for name, shape in shapes.items():
        if name not in weights or weights[name].shape != shape:
            actual = sizes_text(weights[name].shape) if name in weights else "absent"
            raise UsageError(
                f"the weights do not fit config.json: {name} is {actual}, and the network needs "
                f"{sizes_text(shape)}. Take both files from one run."
            )


def write_weights(outputs: Outputs, run: str, weights: Mapping[str, np.ndarray]) -> None:
    """Writes a run's final weights."""
    content = io.BytesIO()
    write_arrays(content, weights)
    outputs.write(os.path.join(run, WEIGHTS_FILE), content.getvalue())


def write_arrays(file: BinaryIO, arrays: Mapping[str, np.ndarray]) -> None:
    """Writes arrays as an `.npz` that holds no pickle."""
    np.savez(file, allow_pickle=False, **arrays)


def read_arrays(storage: Storage, path: str) -> dict[str, np.ndarray]:
    """Reads an `.npz`, checking its CRCs and refusing pickles."""
    try:
        with np.load(io.BytesIO(storage.read(path)), allow_pickle=False) as archive:
            return dict(archive)
    except (zipfile.BadZipFile, ValueError, EOFError, NotImplementedError) as error:
        raise DamagedArrays(str(error)) from None
