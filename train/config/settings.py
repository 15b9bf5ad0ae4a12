"""The settings of a run, as requested and as settled. docs/settings.md explains each one."""

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, get_args

import msgspec

from prep.core.findings import UsageError
from prep.core.plan import (
    BatchSize,
    Count,
    Filters,
    Network,
    Positive,
    StrictStruct,
    VoxelCounts,
    check_patch,
)
from prep.core.storage import Storage, read_json
from train.config.formats import with_earlier_settings
from train.config.user_code import allow

Natural = Annotated[int, msgspec.Meta(ge=0)]
# Bounded, because JSON cannot hold infinity.
Amount = Annotated[float, msgspec.Meta(ge=0, le=1e30)]
Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
_Degrees = Annotated[float, msgspec.Meta(ge=0, le=180)]
Range = tuple[Positive, Positive]
Millimetres = Annotated[float, msgspec.Meta(ge=1e-6, le=1e6)]
VoxelSize = tuple[Millimetres, Millimetres, Millimetres]
Precision = Literal["auto", "float32", "mixed_float16", "mixed_bfloat16"]
PRECISIONS = get_args(Precision)
# A timed run counts its steps in so many equal parts of its schedule.
SCHEDULE_PARTS = 50
USUAL_FOREGROUND_SHARE = 1 / 3
# These change no weight, so a run may be resumed with other values.
FREE_ON_RESUME = ("checkpoint_seconds", "validate_cases")
USUAL_LOSS = "dice-ce"
LOSSES = USUAL_LOSS, "weighted", "focal", "tversky", "top-k"
# The settings that each name of `--network` stands for.
NETWORKS: dict[str, dict[str, Any]] = {
    "unet": {},
    "light": {"architecture": "light"},
    "full": {"architecture": "full"},
    "residual": {"residual": True},
}
# In place of the function of a network that `save_model` was given. Its run's settings of training
# say nothing.
SAVED_NETWORK = "save_model"
# A GPU's matrix products keep ten bits.
_ANSWER_TOLERANCE = 0.005


class Augmentation(StrictStruct, frozen=True):
    """The probability of each kind of augmentation, and its range."""

    rotate: Share = 0.3
    rotate_degrees: _Degrees = 30.0
    turn: Share = 0.25
    turn_degrees: _Degrees = 50.0
    scale: Share = 0.3
    scale_range: Range = (0.7, 1.4)
    mirror: Share = 0.5
    deform: Share = 0.0
    deform_reach: Share = 0.05
    crop: Share = 0.1
    noise: Share = 0.3
    noise_sigma: Positive = 0.6
    outliers: Share = 0.1
    blur: Share = 0.1
    blur_sigma_range: Range = (0.5, 1.0)
    low_resolution: Share = 0.15
    low_resolution_range: Range = (0.4, 1.0)
    bias_field: Share = 0.25
    bias_field_strength: Positive = 0.5
    tissue: Share = 0.4
    tissue_strength: Positive = 2.5
    ghosting: Share = 0.15
    brightness: Share = 0.15
    brightness_range: Range = (0.75, 1.25)
    contrast: Share = 0.15
    contrast_range: Range = (0.75, 1.25)
    gamma: Share = 0.4
    inverted_gamma: Share = 0.1
    gamma_range: Range = (0.4, 2.5)

    def scaled(self, share: float) -> "Augmentation":
        """Returns that share of every probability, but those of mirroring and deformation."""
        scaled = {kind: round(share * getattr(self, kind), 6) for kind in _KINDS}
        return msgspec.structs.replace(self, **scaled)


Strength = Literal["none", "light", "full", "strong"]
_KINDS = (
    *("rotate", "turn", "scale", "crop", "noise", "outliers", "blur", "low_resolution"),
    *("bias_field", "tissue", "ghosting", "brightness", "contrast", "gamma", "inverted_gamma"),
)
# Shifts and mirroring are part of every strength, and other scanners of all but the first.
AUGMENTATIONS: dict[Strength, Augmentation] = {
    "none": msgspec.convert(dict.fromkeys(_KINDS, 0), Augmentation),
    "light": Augmentation(
        rotate=0.4, rotate_degrees=12, scale=0.5, scale_range=(0.82, 1.22), brightness=0, contrast=0
    ),
    "full": Augmentation(),
    "strong": Augmentation(rotate=0.6, scale=0.6, scale_range=(0.75, 1.33), deform=0.6),
}


class Stretch(StrictStruct, frozen=True):
    """A narrow window of a normalised channel, which the network sees as a further channel."""

    channel: Natural
    centre: Annotated[float, msgspec.Meta(ge=-1e4, le=1e4)]
    width: Annotated[float, msgspec.Meta(ge=1e-3, le=1e4)]


class OwnNetwork(StrictStruct, frozen=True):
    """What a run knows of a user's network without running its `function`."""

    function: str
    # The sizes that its input fixes, and what the others must be multiples of.
    size: tuple[Count | None, Count | None, Count | None]
    multiple: VoxelCounts
    # To made-up input; see train/model/probe.py.
    answers: tuple[float, ...]
    # Keras's JSON. None if the network has layers of its own, which only the function can build.
    description: str | None


class SelfTraining(StrictStruct, frozen=True):
    """The rounds in which a run labels scans itself, and the `share` of its patches from those."""

    first_step: Natural
    round_steps: Count
    scans_per_round: Count
    share: Share


class Requested(StrictStruct, frozen=True, kw_only=True):
    """The settings that the user gave. None leaves a choice to the plan, device and budget."""

    fold: Natural | Literal["all"] = 0
    steps: Count | None = None
    minutes: Annotated[float, msgspec.Meta(gt=0, le=1e6)] | None = None
    # The steps that each equal part of the schedule took under `minutes`. Giving it repeats that
    # run.
    pace: tuple[Natural, ...] | None = None
    seed: Annotated[int, msgspec.Meta(ge=0, lt=2**31 - 100)] = 0
    precision: Precision = "auto"
    patch: VoxelCounts | None = None
    batch_size: BatchSize | None = None
    accumulate: BatchSize = 1
    filters: Filters | None = None
    architecture: Literal["light", "full"] | None = None
    network: Network | None = None
    # The user's `module:function`. `network` then only stands in for estimates of time and memory.
    own_network: str | None = None
    loss: str = USUAL_LOSS
    # By a label's name or value, or a region's name.
    class_weights: dict[str, Amount] = {}
    deep_supervision: bool | None = None
    optimiser: Literal["muon", "adamw"] = "muon"
    learning_rate: Positive | None = None
    weight_decay: Amount | None = None
    clip_norm: Positive = 12.0
    foreground_share: Share | None = None
    augmentation: Augmentation | Strength | None = None
    mirror_axes: tuple[Literal[0, 1, 2], ...] | None = None
    ignore_label: Count | None = None
    regions: dict[str, tuple[Count, ...]] | None = None
    covariates: tuple[str, ...] = ()
    init: str | None = None
    monitor_checks: Count | None = None
    monitor_patches: BatchSize | None = None
    patience: Count | None = None
    pool_mb: Count | None = None
    validate_cases: Natural | None = None
    checkpoint_seconds: Amount = 120.0
    spacing: VoxelSize | None = None
    coarse_spacing: VoxelSize | Literal["none"] | None = None
    residual: bool | None = None
    dimensions: Literal[2, 3] | None = None
    batch_dice: bool | None = None
    keep_largest: tuple[Count, ...] | None = None
    stray_ml: dict[Count, Amount] | None = None
    mirror_pairs: tuple[tuple[Count, Count], ...] | None = None
    stretch: tuple[Stretch, ...] | None = None
    window_growth: Share | None = None
    # Whether to learn from the data set's unlabelled scans too, if it has any.
    unlabelled: bool = True
    self_training: SelfTraining | None = None

    def __post_init__(self) -> None:
        check_patch(self.patch or ())
        if self.steps is not None and self.minutes is not None:
            raise ValueError("give steps or minutes, not both")
        if self.pace is not None and (len(self.pace) != SCHEDULE_PARTS or not any(self.pace)):
            raise ValueError(f"pace needs {SCHEDULE_PARTS} step counts, as a timed run writes it")


class Settled(Requested, frozen=True, kw_only=True):
    """The same settings with every choice made. A run's config.json holds them."""

    patch: VoxelCounts
    batch_size: BatchSize
    filters: Filters
    architecture: Literal["light", "full"]
    network: Network
    deep_supervision: bool
    learning_rate: Positive
    weight_decay: Amount
    foreground_share: Share
    augmentation: Augmentation
    mirror_axes: tuple[Literal[0, 1, 2], ...]
    regions: dict[str, tuple[Count, ...]]
    pool_mb: Count
    coarse_spacing: VoxelSize | Literal["none"]
    batch_dice: bool
    keep_largest: tuple[Count, ...]
    stray_ml: dict[Count, Amount]
    mirror_pairs: tuple[tuple[Count, Count], ...]
    stretch: tuple[Stretch, ...]
    window_growth: Share
    own: OwnNetwork | None = None
    # Of a user's loss, as `OwnNetwork.answers`.
    loss_answers: tuple[float, ...] = ()

    @property
    def patches_per_step(self) -> int:
        return self.batch_size * self.accumulate


def read_settings(
    storage: Storage,
    config_file: str | None,
    flags: Mapping[str, Any],
    defaults: Mapping[str, Any] | None = None,
) -> Requested:
    """Reads a file of settings, or an earlier run's config.json, and lays the flags over it."""
    stored = read_json(storage, config_file, dict[str, Any]) if config_file else {}
    flags = _with_names(flags)
    of_budget = ["steps", "minutes", "pace"]
    if "format_version" in stored and isinstance(stored.get("settings"), dict):
        stored = _with_names(with_earlier_settings(stored["settings"]))
        stored = {key: stored[key] for key in stored.keys() - {"own", "loss_answers"}}
        of_budget += ["monitor_checks", "monitor_patches", "self_training"]
        for key, flag in (("loss", "--loss"), ("own_network", "--network")):
            if ":" in str(stored.get(key)) and key not in flags:
                raise UsageError(
                    f"{config_file} is a model's, and names the code {stored[key]}. If you trust "
                    f"that code, give it as {flag} too."
                )
    stored = _with_names(stored)
    if "steps" in flags or "minutes" in flags:
        stored |= dict.fromkeys(of_budget)
    try:
        requested = msgspec.convert(dict(defaults or {}) | stored | flags, Requested, strict=False)
    except msgspec.ValidationError as error:
        where = f" in {config_file}" if config_file else ""
        raise UsageError(
            f"a setting{where} cannot be used: {error}. docs/settings.md lists them."
        ) from None
    for name in filter(None, (requested.loss, requested.own_network)):
        allow(name)
    return requested


def has_same_answers(old: Sequence[float], new: Sequence[float]) -> bool:
    """Tells whether a user's function has answered alike twice, but for rounding."""
    return len(old) == len(new) and all(
        math.isclose(a, b, rel_tol=_ANSWER_TOLERANCE, abs_tol=_ANSWER_TOLERANCE)
        for a, b in zip(old, new, strict=True)
    )


def _with_names(given: Mapping[str, Any]) -> dict[str, Any]:
    """Turns a loss or a network that is given as a function, or by a name, into its settings."""
    settings = dict(given)
    if isinstance(weights := settings.get("class_weights"), Mapping):
        settings["class_weights"] = {str(key): weight for key, weight in weights.items()}
    if "loss" in settings:
        settings["loss"] = _name(settings["loss"], "loss", LOSSES)
    if isinstance(network := settings.get("network"), str) or callable(network):
        name = _name(settings.pop("network"), "network", list(NETWORKS))
        own = None if name in NETWORKS else name
        settings = NETWORKS.get(name, {}) | settings | {"own_network": own}
    return settings


def _name(given: Any, kind: str, built_in: Sequence[str]) -> str:
    if callable(given):
        return allow(given)
    if isinstance(given, str) and all(given.rpartition(":")):
        return given
    for name in built_in:
        if name.replace("-", "") == str(given).lower().replace("-", "").replace("_", ""):
            return name
    raise UsageError(
        f"there is no {kind} {given!r}. Use {', '.join(built_in)}, or your own module:function."
    )
