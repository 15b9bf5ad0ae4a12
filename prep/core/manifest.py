"""The types of `manifest.json`, the only index of a data set. docs/formats.md describes it."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Iterator

import msgspec

from prep.core.advice import as_typed
from prep.core.findings import UsageError, first_few
from prep.core.formats import NEWEST_MANIFEST_VERSION
from prep.core.grid import Shape
from prep.core.limits import MAX_AXIS, MAX_FOLDS
from prep.core.plan import Plan
from prep.core.storage import Storage, check_version, read_json

MANIFEST_FILE = "manifest.json"
SHARD_FOLDER = "shards"
_SHARD_PATH = re.compile(rf"{SHARD_FOLDER}/[\w-][\w.-]*")
# The fold of a case that is never trained on, and is scored only by `python -m train test`.
TEST = -2
# The fold of a scan that nobody has labelled.
NO_MASK = -3
REBUILD = "Delete that shard and run the conversion again: only it is rebuilt."


class Shard(msgspec.Struct, frozen=True):
    """The manifest's entry for one file of records."""

    path: str
    sha256: str
    size: int
    fold: int
    cases: tuple[str, ...]
    # Each case's stored X, Y and Z, so that a reader can plan its memory without opening a shard.
    shapes: tuple[Shape, ...]
    # By case, the label values that resampling erased.
    erased_labels: dict[str, tuple[int, ...]] = {}
    # By case, the same as in the records, so that their statistics need no pass over the voxels.
    covariates: dict[str, dict[str, str]] = {}
    # By case, the label values that it is not annotated for.
    unlabelled: dict[str, tuple[int, ...]] = {}
    # By case, those of its voxels and its patient. Cases that share one are one scan or patient.
    fingerprints: dict[str, tuple[str, ...]] = {}
    # By case, a digest of its image and mask, to tell when they have been corrected.
    digests: dict[str, str] = {}


class Rejected(msgspec.Struct, frozen=True):
    """A case that was set aside. `fold` is where it was before, and returns once repaired."""

    case: str
    reason: str
    code: str
    file: str
    remedy: str
    fold: int | None = None


class Origin(msgspec.Struct, frozen=True):
    """Where the unlabelled scans were listed and how, so that they can be found again."""

    # Each is empty if it was not given, or if its path may name a patient.
    table: str = ""
    unlabelled: str = ""
    layout: str | None = None
    image_patterns: tuple[str, ...] = ()
    label_pattern: str | None = None
    series: tuple[str, ...] = ()
    drop_columns: tuple[str, ...] = ()
    channels: tuple[str, ...] = ()


class Manifest(msgspec.Struct, frozen=True):
    """The index of a data set. `plan` is the shards' own, whatever plan.json says by now."""

    format_version: int
    compression: str
    folds: int
    columns: tuple[str, ...]
    shards: tuple[Shard, ...]
    rejected: tuple[Rejected, ...]
    plan: Plan | None
    test: tuple[str, ...] = ()
    # Apart from `shards`, so that no reader trains on them by mistake.
    test_shards: tuple[Shard, ...] = ()
    # The text of --structures, if it was given.
    structures: str = ""
    # What --accept and --exclude have named. An excluded case keeps its fold, to return to.
    accepted: tuple[str, ...] = ()
    excluded: dict[str, int | None] = {}
    # Of the declared labels, to tell a changed declaration from an edited plan.
    labels_digest: str | None = None
    # Scans with no mask, none of them twice, and none with the voxels of a labelled case.
    unlabelled: tuple[Shard, ...] = ()
    # By unlabelled case, the folds that hold its patient or a near copy of it. One may be TEST.
    withheld: dict[str, tuple[int, ...]] = {}
    origin: Origin | None = None
    # As --test-fraction and --stratify last said.
    test_fraction: float | None = None
    stratify: str = ""
    # Whether --table was given, which may say whose each scan is.
    has_table: bool = False
    # Whether --masks was given, without which those cases would be unlabelled again.
    has_new_masks: bool = False
    # By fingerprint, the folds of cases that are set aside or, with a drawn test set, withdrawn.
    former_folds: dict[str, int] = {}

    @property
    def all_shards(self) -> tuple[Shard, ...]:
        return self.shards + self.test_shards + self.unlabelled

    @property
    def case_ids(self) -> list[str]:
        return [id for shard in self.all_shards for id in shard.cases]

    @property
    def folds_by_case(self) -> dict[str, int]:
        """Returns each labelled case's fold, also if it is rejected or excluded at present."""
        waiting = {entry.case: entry.fold for entry in self.rejected if entry.fold is not None}
        waiting |= {id: fold for id, fold in self.excluded.items() if fold is not None}
        labelled = self.shards + self.test_shards
        return waiting | {id: shard.fold for shard in labelled for id in shard.cases}

    @property
    def digest(self) -> str:
        """Returns a hash that changes with any training record, as shards are named by content."""
        paths = " ".join(shard.path for shard in self.shards)
        return hashlib.sha256(paths.encode()).hexdigest()[:32]

    def training_shapes(self, fold: int | str) -> dict[str, Shape]:
        """Returns the stored shape of each case that trains while `fold` is held out."""
        shards = (shard for shard in self.shards if shard.fold != fold)
        return {id: shape for s in shards for id, shape in zip(s.cases, s.shapes, strict=True)}

    def unlabelled_shapes(self, fold: int | str) -> dict[str, Shape]:
        """Returns the stored shape of each unlabelled case that may train while `fold` is held out.

        That leaves out the patients of that fold and of the test set, also where their labelled
        cases are rejected or excluded at present.
        """
        return {
            id: shape
            for shard in self.unlabelled
            for id, shape in zip(shard.cases, shard.shapes, strict=True)
            if {fold, TEST}.isdisjoint(self.withheld.get(id, ()))
        }


def read_manifest(storage: Storage, data: str) -> Manifest:
    """Reads a data set's manifest, and checks it against itself."""
    path = os.path.join(data, MANIFEST_FILE)
    if not storage.is_file(path):
        raise UsageError(
            f"{data} holds no {MANIFEST_FILE}, so it is not a finished data set. "
            f"Make one with: {as_typed('voxshard prep')} --input SOURCE --output DATA"
        )
    check_version(storage, path, NEWEST_MANIFEST_VERSION)
    manifest = read_json(storage, path, Manifest)
    if fault := next(_contradictions(manifest), None):
        raise UsageError(
            f"{path} is damaged: {fault}. Run the conversion again with --overwrite; shards that "
            "are whole are kept."
        )
    return manifest


def _contradictions(manifest: Manifest) -> Iterator[str]:
    if not 1 <= manifest.folds <= MAX_FOLDS:
        yield f"it has {manifest.folds} folds"
    if twice := [id for id, count in Counter(manifest.case_ids).items() if count > 1]:
        yield f"it lists {first_few(twice)} more than once"
    for shard in manifest.shards:
        if not -1 <= shard.fold < manifest.folds:  # -1 is trained on in every fold.
            yield f"it puts {first_few(shard.cases)} in fold {shard.fold}, which does not exist"
    for shard in manifest.all_shards:
        if not _SHARD_PATH.fullmatch(shard.path):
            yield f"the shard {shard.path!r} does not lie in {SHARD_FOLDER}/"
        if not shard.cases or len(shard.shapes) != len(shard.cases):
            yield f"it has not one shape for each case of {shard.path}"
        if not all(0 < size <= MAX_AXIS for shape in shard.shapes for size in shape):
            yield f"it gives an impossible shape in {shard.path}"
    if set(manifest.test) != {id for shard in manifest.test_shards for id in shard.cases}:
        yield "its test cases are not those of its test shards"
    if manifest.all_shards and manifest.plan is None:
        yield "it has shards and no plan"
