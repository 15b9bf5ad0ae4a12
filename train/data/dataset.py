"""Opens DATA for training: its manifest and plan, checked against each other, and its folds."""

import atexit
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, cached_property

import xxhash

from prep.core.advice import as_typed
from prep.core.findings import UsageError, counted
from prep.core.manifest import Manifest, Shard, read_manifest
from prep.core.plan import PLAN_FILE, Plan, read_plan
from prep.core.secret import own_secret
from prep.core.storage import Storage, scheme_of
from prep.core.text import FINDINGS_FILE
from prep.dataset.record import Record
from prep.dataset.shard import check_present, read_shard, sha256_of, shard_error
from train.config.formats import lacks_covariates
from train.config.trained_on import LOCAL, Fingerprints, id_fingerprints
from train.model.shapes import ShapeError

_CONVERT_AGAIN = "Run the conversion again to apply the edit, or undo it."


@dataclass(frozen=True)
class Data:
    """Reads the folds and records of a converted data set."""

    path: str
    manifest: Manifest
    plan: Plan
    storage: Storage

    @property
    def digest(self) -> str:
        """Identifies the shards, so that a run can tell when they have changed."""
        return self.manifest.digest

    def training_digest(self, *, unlabelled: bool) -> str:
        """Identifies all that a run learns from, with the `unlabelled` scans or without."""
        if not (unlabelled and self.manifest.unlabelled):
            return self.digest
        paths = [shard.path for shard in self.manifest.unlabelled]
        return xxhash.xxh3_128_hexdigest(
            repr((self.digest, paths, self.manifest.withheld)).encode()
        )

    @cached_property
    def fingerprints(self) -> dict[str, Fingerprints]:
        """Returns each case's fingerprints. Without any, its id and shape identify a case."""
        shards = self.manifest.all_shards
        by_id = {id: shard.fingerprints.get(id, ()) for shard in shards for id in shard.cases}
        older = [shard for shard in shards if not shard.fingerprints]
        if not older:
            return by_id
        secret = own_secret()
        findings = os.path.join(self.path, FINDINGS_FILE)
        for shard in older:
            for id, shape in zip(shard.cases, shard.shapes, strict=True):
                by_id[id] = id_fingerprints(secret, id, shape)[-1:]
        # Only the records tell who is one patient, and reading them all is slow.
        if not self.storage.is_file(findings) or b"fold-leak" in self.storage.read(findings):
            for record in self.records(older):
                voxels = xxhash.xxh3_128_hexdigest(record.image.data)
                by_id[record.case_id] += (LOCAL + record.patient, LOCAL + voxels)
        return by_id

    @property
    def has_none_to_spare(self) -> bool:
        """Tells whether labelling has only just begun: there are fewer patients than folds.

        Holding one out would cost a quarter of the labels or more, for a score that says little.
        """
        folds = {shard.fold for shard in self.manifest.shards}
        return bool(self.manifest.unlabelled) and len(folds) < self.manifest.folds

    def held_out(self, fold: int | str) -> list[Shard]:
        """Lists the shards that a fold holds out. The fold "all" holds out none."""
        if fold != "all" and fold not in range(self.manifest.folds):
            raise UsageError(
                f"there is no fold {fold}: {self.path} has folds 0 to {self.manifest.folds - 1}."
            )
        return [shard for shard in self.manifest.shards if shard.fold == fold]

    def training(self, fold: int | str) -> list[Shard]:
        """Lists the shards that a fold trains on."""
        held_out = self.held_out(fold)
        if len(held_out) == len(self.manifest.shards):
            raise UsageError(
                f"fold {fold} holds out all {counted(case_count(held_out), 'case')}, leaving none "
                "to train on. Pass --fold all to train on everything."
            )
        return [shard for shard in self.manifest.shards if shard.fold != fold]

    def records(self, shards: Sequence[Shard]) -> Iterator[Record]:
        """Reads the records of those shards, in order."""
        return (case for shard in shards for case in read_shard(self.storage, self.path, shard))

    def records_of(self, ids: Iterable[str]) -> Iterator[Record]:
        """Reads the records of those cases, in the shards' order."""
        wanted = set(ids)
        shards = [shard for shard in self.manifest.all_shards if wanted.intersection(shard.cases)]
        return (record for record in self.records(shards) if record.case_id in wanted)

    def covariates(self, shards: Sequence[Shard]) -> dict[str, dict[str, str]]:
        """Returns the covariates by case, from the records if the manifest lacks them."""
        if lacks_covariates(self.manifest, shards):
            return {record.case_id: record.covariates for record in self.records(shards)}
        return {case: shard.covariates.get(case, {}) for shard in shards for case in shard.cases}

    def local_path(self, shard: Shard) -> str:
        """Returns a shard's path on this machine. One in a bucket is downloaded, once."""
        path = os.path.join(self.path, shard.path)
        return _lasting_copy(path) if scheme_of(path) else path

    def check_digests(self, shards: Sequence[Shard]) -> None:
        """Names a damaged shard, which TensorFlow's own errors do not."""
        for shard in shards:
            if sha256_of(self.storage, self.local_path(shard)) != shard.sha256:
                raise shard_error(self.path, shard, "its SHA-256 is not the manifest's")


def case_count(shards: Sequence[Shard]) -> int:
    """Counts the cases in those shards."""
    return sum(len(shard.cases) for shard in shards)


def open_data(path: str) -> Data:
    """Opens DATA, and refuses it if a shard is missing or its plan no longer fits the records."""
    storage = Storage()
    manifest = read_manifest(storage, path)
    if manifest.unlabelled and not manifest.shards:
        raise UsageError(
            f"{path} holds no labelled case to train on. To choose the first scans to label, run: "
            f"{as_typed('voxshard suggest')} --data {path} --count 5 --output DIR"
        )
    if manifest.plan is None or not manifest.shards:
        raise UsageError(f"{path} holds no case: all were rejected. See its report.html.")
    plan_path = os.path.join(path, PLAN_FILE)
    plan = read_plan(storage, plan_path) if storage.is_file(plan_path) else manifest.plan
    for axis, edited, stored in (
        ("channel", plan.channels, manifest.plan.channels),
        ("class", plan.labels, manifest.plan.labels),
    ):
        if len(edited) != len(stored):
            raise ShapeError(
                f"the {axis} axis has size {len(stored)} in the records but {len(edited)} in "
                f"{plan_path}. {_CONVERT_AGAIN}"
            )
    if plan.voxel_settings != manifest.plan.voxel_settings:
        raise UsageError(
            f"{plan_path} has another spacing, normalisation or labels than the shards. "
            f"{_CONVERT_AGAIN}"
        )
    with ThreadPoolExecutor(16) as pool:  # In a bucket, each is a request.
        list(pool.map(lambda shard: check_present(storage, path, shard), manifest.shards))
    return Data(path, manifest, plan, storage)


@cache
def _lasting_copy(path: str) -> str:
    """Downloads a file and keeps it until the process ends, as a user's data set may read on."""
    copies = ExitStack()
    atexit.register(copies.close)
    return copies.enter_context(Storage().local_copy(path))
