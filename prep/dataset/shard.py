"""Writes, reads, verifies and prunes the shards of a data set."""

import difflib
import hashlib
import math
import os
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from typing import TypeVar

import numpy as np
from google.protobuf.message import DecodeError

from prep.cohort.cache import CACHE_FOLDER, cached_survey, delete_unused, survey_key
from prep.cohort.packing import Member, ShardTask
from prep.cohort.survey import SurveySettings
from prep.core import machine
from prep.core.advice import as_typed
from prep.core.findings import BadCase, Finding, JobError, UsageError, first_few
from prep.core.manifest import REBUILD, SHARD_FOLDER, Manifest, Shard, read_manifest
from prep.core.plan import Plan
from prep.core.receipts import RECEIPTS_FOLDER
from prep.core.storage import Storage
from prep.dataset.record import Record, decode_record, encode_record, make_record
from prep.dataset.tfrecord import DamagedShard, read_records, write_records
from prep.io.nifti import nifti_bytes, nifti_image
from prep.outputs import Outputs, locked, named_results
from prep.sources.case import Case
from prep.sources.coded_ids import Aliases
from prep.sources.fetch import fetched
from prep.voxels.load import open_case

T = TypeVar("T")

_SHARD_NAME = re.compile(r"(fold\d+|train|test|unlabelled)-[0-9a-f]{24}\.tfrecord\.gz")


def existing_shard(storage: Storage, data: str, task: ShardTask, plan: Plan) -> Shard | None:
    """Returns the entry of a shard that needs no writing. Its name vouches for its content."""
    path = os.path.join(data, task.path)
    stat = storage.stat(path)
    if stat is None:
        return None
    if task.finished is not None:
        if stat.size != task.finished.size:
            return None
        return _entry(task, plan, task.finished.sha256, stat.size, task.finished.erased_labels)
    # Left by a job that was killed before its manifest.
    erased: dict[str, tuple[int, ...]] = {}
    cases = 0
    try:
        largest = max(member.record_bytes for member in task.members)
        with storage.open(path) as file, machine.gate().reserve(4 * largest):
            for content in read_records(file):
                _note_erased(decode_record(content), plan, erased)
                cases += 1
    except DamagedShard:
        return None
    if cases != len(task.members):
        return None
    return _entry(task, plan, sha256_of(storage, path), stat.size, erased)


def write_shard(
    storage: Storage,
    data: str,
    task: ShardTask,
    plan: Plan,
    settings: SurveySettings,
    after_case: Callable[[], None],
) -> Shard:
    """Converts a shard's cases one at a time, and returns its entry for the manifest."""
    erased: dict[str, tuple[int, ...]] = {}

    def records() -> Generator[bytes, None, None]:
        for member in task.members:
            key = _confirmed_key(storage, data, member, settings)
            with ExitStack() as held:
                local, relocated = held.enter_context(
                    fetched(storage.with_cached_listings(), member.surveyed.case)
                )
                with machine.serial_if_tiny(member.record_bytes):
                    # Held until the record is written out, as it fills memory until then.
                    held.enter_context(machine.gate().reserve(_working_bytes(member)))
                    record = _convert(member, local, relocated, plan, settings.align)
                    _note_erased(record, plan, erased)
                    encoded = [encode_record(record)]
                del record
                case = member.surveyed.case
                if survey_key(storage.with_cached_listings(), case, settings) != key:
                    raise _changed(case)
                yield encoded.pop()
            after_case()

    with storage.create(os.path.join(data, task.path)) as file, closing(records()) as stream:
        sha256, size = write_records(file, stream)
    return _entry(task, plan, sha256, size, erased)


def sha256_of(storage: Storage, path: str) -> str:
    """Hashes a file without holding it in memory."""
    with storage.open(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def _confirmed_key(storage: Storage, data: str, member: Member, settings: SurveySettings) -> str:
    """Returns the survey's key on this machine, where a mounted bucket may number files anew."""
    case, before = member.surveyed.case, member.surveyed.summary
    key = survey_key(storage.with_cached_listings(), case, settings)
    if key != member.surveyed.key:
        now = cached_survey(storage, data, case, settings)[1].summary
        if not (now and before and now.content_digest == before.content_digest):
            raise _changed(case)
    return key


def _changed(case: Case) -> JobError:
    return JobError(f"the files of case {case.id} changed while the job ran. Run it again.")


def _convert(
    member: Member,
    local: Case,
    relocated: Callable[[Finding], Finding],
    plan: Plan,
    align: bool,
) -> Record:
    try:
        opened = open_case(
            local.images,
            local.annotations,
            local.choice,
            align=align,
            registrations=local.registrations,
            plan=plan,
        )
        loaded = opened.load(plan.label_values)
    except BadCase as error:
        # An OSError, so that it is tried again: a failing disk looks like this too.
        raise OSError(
            f"case {local.id} was sound when surveyed, so its files have changed or cannot be "
            f"read: {relocated(error.finding)}".rstrip(".")
        ) from None
    return make_record(local, member.fold, loaded, plan)


def _working_bytes(member: Member) -> int:
    summary = member.surveyed.summary
    assert summary is not None
    return math.prod(summary.shape) * (8 * len(summary.intensities) + 8) + 5 * member.record_bytes


def _note_erased(record: Record, plan: Plan, erased: dict[str, tuple[int, ...]]) -> None:
    if record.erased_classes:
        erased[record.case_id] = tuple(
            plan.label_values[number] for number in record.erased_classes
        )


def _entry(
    task: ShardTask, plan: Plan, sha256: str, size: int, erased: dict[str, tuple[int, ...]]
) -> Shard:
    members = task.members
    return Shard(
        path=task.path,
        sha256=sha256,
        size=size,
        fold=members[0].fold,
        cases=tuple(member.id for member in members),
        shapes=tuple(member.shape for member in members),
        erased_labels=erased,
        covariates={m.id: row for m in members if (row := m.surveyed.case.covariates)},
        unlabelled={m.id: values for m in members if (values := _unlabelled(m, plan))},
        fingerprints={member.id: member.fingerprints for member in members},
        # The start of the digest does not depend on how the plan turns the scan.
        digests={m.id: s.content_digest[:16] for m in members if (s := m.surveyed.summary)},
    )


def _unlabelled(member: Member, plan: Plan) -> tuple[int, ...]:
    choice, summary = member.surveyed.case.choice, member.surveyed.summary
    assert summary is not None
    held = [label.value for label in summary.labels]
    return choice.unlabelled_in(held, plan.label_values) if choice else ()


def locked_data(storage: Storage, data: str) -> AbstractContextManager[None]:
    """Locks a data set against other commands that write to it."""
    return locked(storage, data, SHARD_FOLDER, CACHE_FOLDER)


@contextmanager
def reading_shards(data: str, *, alone: bool = False) -> Iterator[None]:
    """Keeps `prune`, which must be `alone`, from deleting shards that a training reads.

    The folder itself is locked, as a training may not be allowed to write to DATA.
    """
    path = os.path.join(data, SHARD_FOLDER)
    with ExitStack() as held:
        with suppress(ImportError, OSError):  # Windows, a bucket, or a disk that has no locks.
            import fcntl

            folder = os.open(path, os.O_RDONLY)
            held.callback(os.close, folder)
            try:
                fcntl.flock(folder, fcntl.LOCK_EX | fcntl.LOCK_NB if alone else fcntl.LOCK_SH)
            except BlockingIOError:
                raise UsageError(
                    f"a training is reading {path}, and may need the outdated shards. Run prune "
                    "when it has ended."
                ) from None
        yield


def shard_error(data: str, shard: Shard, cause: str) -> UsageError:
    """Makes the error for a damaged shard."""
    return UsageError(f"shard {os.path.join(data, shard.path)} is damaged: {cause}. {REBUILD}")


def check_present(storage: Storage, data: str, shard: Shard) -> None:
    """Raises UsageError unless the shard exists with the size that the manifest gives."""
    stat = storage.stat(os.path.join(data, shard.path))
    if stat is None:
        raise UsageError(
            f"shard {os.path.join(data, shard.path)} is missing: it was deleted, or pruned after "
            "the cases had changed. Run the conversion again, on the same cases, to rebuild it."
        )
    if stat.size != shard.size:
        raise shard_error(
            data, shard, f"it has {stat.size:,} bytes and the manifest says {shard.size:,}"
        )


def read_shard(storage: Storage, data: str, shard: Shard) -> Iterator[Record]:
    """Yields each record, checked against its CRC and the manifest's list of cases."""

    def parse(content: bytes) -> tuple[str, Record]:
        record = decode_record(content)
        return record.case_id, record

    return read_parsed(storage, data, shard, parse)


def read_parsed(
    storage: Storage, data: str, shard: Shard, parse: Callable[[bytes], tuple[str, T]]
) -> Iterator[T]:
    """Reads a shard as `read_shard` does. `parse` turns a record into its id and what to yield."""
    check_present(storage, data, shard)
    expected = iter(shard.cases)

    def checked(content: bytes) -> T:
        try:
            case_id, case = parse(content)
        except (DecodeError, LookupError, TypeError, ValueError, AttributeError):
            raise DamagedShard("a record is not one that voxshard wrote") from None
        if case_id != next(expected, None):
            raise DamagedShard(f"it holds {case_id}, which the manifest does not put there")
        return case

    try:
        with storage.open(os.path.join(data, shard.path)) as file:
            # Unlike a loop, `map` holds no case while the reader waits.
            yield from map(checked, read_records(file))
        if absent := list(expected):
            raise DamagedShard(f"it lacks {first_few(absent)}")
    except DamagedShard as error:
        raise shard_error(data, shard, str(error)) from None


def verify_shard(storage: Storage, data: str, shard: Shard) -> str | None:
    """Reads a whole shard, and says what is wrong with it, if anything."""
    try:
        for _ in read_shard(storage, data, shard):
            pass
        if sha256_of(storage, os.path.join(data, shard.path)) != shard.sha256:
            raise shard_error(data, shard, "its SHA-256 is not the manifest's")
    except UsageError as error:
        return f"{error} It holds {first_few(shard.cases)}."
    return None


def find_record(storage: Storage, data: str, manifest: Manifest, case_id: str) -> Record:
    """Reads one case's record, by its id or by the name of the folder that its id stands for."""
    if case_id not in manifest.case_ids:
        known = {*manifest.case_ids, *(rejected.case for rejected in manifest.rejected)}
        case_id = next((id for id in Aliases().ids_of(case_id) if id in known), case_id)
    for shard in manifest.all_shards:
        if case_id in shard.cases:
            return next(
                record for record in read_shard(storage, data, shard) if record.case_id == case_id
            )
    for rejected in manifest.rejected:
        if rejected.case == case_id:
            advice = as_typed(rejected.remedy)
            raise UsageError(f"case {case_id} was rejected: {rejected.reason}. {advice}")
    near = difflib.get_close_matches(case_id, manifest.case_ids) or manifest.case_ids
    raise UsageError(f"{data} has no case {case_id}. It has {first_few(near, 3) or 'none at all'}.")


def extract(storage: Storage, data: str, case_id: str, output: str, overwrite: bool) -> Record:
    """Writes a case's stored image and label as NIfTI. The label holds classes, not values."""
    outputs = Outputs(storage, "extract", overwrite, named_results(storage, data))
    paths = [os.path.join(output, name) for name in ("image.nii.gz", "label.nii.gz")]
    outputs.claim(paths)
    record = find_record(storage, data, read_manifest(storage, data), case_id)
    image = record.image[..., 0] if record.image.shape[3] == 1 else record.image
    with locked(storage, output):
        # An image must never lie beside the label of the case that was extracted before it.
        outputs.delete(paths[1])
        # NIfTI has no float16; float32 holds each of its values exactly.
        for path, voxels in zip(paths, (image.astype(np.float32), record.label), strict=True):
            outputs.write(path, nifti_bytes(nifti_image(voxels, record.grid.affine)))
    return record


def prune(storage: Storage, data: str) -> tuple[int, int]:
    """Deletes the shards and surveys that are out of use. Returns the shards' count and bytes."""
    read_manifest(storage, data)  # Before the lock, which would create the folder.
    with locked_data(storage, data):
        return delete_unused_files(storage, data)


def delete_unused_files(storage: Storage, data: str) -> tuple[int, int]:
    """Does the work of `prune`, for a caller that holds the lock."""
    named = {shard.path for shard in read_manifest(storage, data).all_shards}
    for name in ("", SHARD_FOLDER, CACHE_FOLDER, RECEIPTS_FOLDER):  # In a bucket too.
        storage.delete_partial_files(os.path.join(data, name))
    names = filter(_SHARD_NAME.fullmatch, storage.list(os.path.join(data, SHARD_FOLDER)).files)
    paths = [f"{SHARD_FOLDER}/{name}" for name in names]
    stale = [os.path.join(data, path) for path in paths if path not in named]
    size = sum(stat.size for stat in map(storage.stat, stale) if stat)
    with reading_shards(data, alone=bool(stale)):
        for path in stale:
            storage.delete(path)
    delete_unused(storage, data)
    return len(stale), size
