"""The versions of a stored model, and what stands in for all that earlier ones lack.

docs/formats.md describes each version. A field that was only added has a default in its type, and
needs nothing here. The paths in this module are those that earlier releases wrote.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import numpy as np

from prep.core.findings import UsageError
from prep.core.grid import Shape
from prep.core.manifest import Manifest, Shard, read_manifest
from prep.core.secret import own_secret
from prep.core.storage import Storage, read_json, scheme_of
from train.config.trained_on import TrainedOn, id_fingerprints, record_of

MODEL_VERSION = 4
# What the runs did whose format lacks these settings. With no `spacing`, the plan's holds.
_EARLIER_SETTINGS: dict[str, Any] = {
    "coarse_spacing": "none",
    "batch_dice": False,
    "keep_largest": (),
    "stray_ml": {},
    "mirror_pairs": (),
    "stretch": (),
    "window_growth": 0.0,
    "unlabelled": False,
}
_EARLIER_AUGMENTATION = dict.fromkeys(
    ("turn", "crop", "outliers", "bias_field", "tissue", "ghosting"), 0.0
)
_SLOT = "optimiser/{}"


class OptimiserSlots(NamedTuple):
    """The optimiser's state in a checkpoint, which keeps the layout of Keras's optimisers."""

    updates: np.ndarray
    # Each weight's mean gradient, and then the mean square for each of Adam's weights.
    moments: Iterable[np.ndarray]
    # In float16: the steps at this loss scale, and the scale.
    loss_scaling: tuple[np.ndarray, np.ndarray] | None


class _ScoredCase(msgspec.Struct):
    case: str


class _StoredMetrics(msgspec.Struct):
    cases: list[_ScoredCase]


def with_earlier_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Fills in the settings that a stored config.json is too old to have."""
    complete = {**_EARLIER_SETTINGS, **settings}
    if isinstance(augmentation := complete.get("augmentation"), dict):
        complete["augmentation"] = _EARLIER_AUGMENTATION | augmentation
    return complete


def numbered_slots(slots: OptimiserSlots) -> dict[str, np.ndarray]:
    """Names the optimiser's arrays as a checkpoint holds them."""
    # Keras keeps a learning rate after the count, and its loss scaler has such a pair of its own.
    counts: list[np.ndarray] = [slots.updates.astype(np.int64), np.zeros((), np.float32)]
    if slots.loss_scaling:
        steps, scale = slots.loss_scaling
        counts = [*counts, steps.astype(np.int64), scale, *counts]
    return {_SLOT.format(index): slot for index, slot in enumerate([*counts, *slots.moments])}


def read_slots(stored: Mapping[str, np.ndarray], *, scales_loss: bool) -> OptimiserSlots:
    """Undoes `numbered_slots`. Asking for a moment that the checkpoint lacks raises KeyError."""
    slots = (stored[_SLOT.format(index)] for index in range(len(stored)))
    counts = [next(slots) for _ in range(6 if scales_loss else 2)]
    return OptimiserSlots(counts[-2], slots, (counts[2], counts[3]) if scales_loss else None)


def lacks_covariates(manifest: Manifest, shards: Sequence[Shard]) -> bool:
    """Tells whether the manifest is too old to repeat the covariates that the records hold."""
    return bool(manifest.columns) and not all(shard.covariates for shard in shards)


def export_without_predictor(model: str) -> UsageError:
    """Makes the error for an export of format 1, which holds only a graph for other programs."""
    return UsageError(
        f"{model} is an export with no folder predictor, as the first release wrote them, so it "
        "cannot predict by itself. Export its run again, or give that run."
    )


def guess_trained_on(
    storage: Storage, run: str, data_digest: str, fold: int | str, at_hand: Manifest | None
) -> TrainedOn:
    """Works out whom a run of format 1 or 2 trained on, as those formats record nobody.

    If `at_hand` is the run's own data set, the digest and the fold say all.
    """
    record = TrainedOn().with_gap(data_digest, fold)
    if at_hand and at_hand.digest == data_digest:
        return record
    secret, shapes = own_secret(), _likely_cases(storage, run, data_digest, fold, at_hand)
    return record | record_of(
        [id_fingerprints(secret, id, shape)[-1:] for id, shape in shapes.items()]
    )


def _likely_cases(
    storage: Storage, run: str, data_digest: str, fold: int | str, at_hand: Manifest | None
) -> Mapping[str, Shape | None]:
    """Finds the run's training ids in the folders around it, with their shapes where those help."""
    held_out = _validated_ids(storage, run)
    trained: dict[str, Shape | None] = {}
    folders = [] if scheme_of(run) else Path(run).absolute().parents[:3]
    for folder in folders:  # As `voxshard run` lays them out.
        with suppress(UsageError, OSError):
            manifest = read_manifest(storage, str(folder / "data"))
            if manifest.digest == data_digest:
                trained.update(manifest.training_shapes(fold))
    if not trained and folders and folders[0].joinpath("ensemble.json").exists():
        folds = (_validated_ids(storage, str(path)) for path in folders[0].glob("fold_*"))
        trained = dict.fromkeys(set().union(*folds) - held_out)
    if at_hand and 2 * len(held_out.intersection(at_hand.case_ids)) > len(held_out):
        # Its own cohort, converted again: of that, only its held-out cases are surely new to it.
        return dict.fromkeys(trained or at_hand.training_shapes("all").keys() - held_out)
    return trained


def _validated_ids(storage: Storage, run: str) -> set[str]:
    path = os.path.join(run, "validation/metrics.json")
    with suppress(UsageError, OSError):
        if storage.is_file(path):
            return {scored.case for scored in read_json(storage, path, _StoredMetrics).cases}
    return set()
