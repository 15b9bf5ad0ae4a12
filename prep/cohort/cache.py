"""Keeps surveys in the output folder by their files' paths, sizes and times, to make none twice."""

import os
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec
import xxhash

from prep.cohort.intensities import HistogramKey, Occupied, Totals, merge, occupied
from prep.cohort.survey import CaseSummary, Survey, SurveySettings, survey_case
from prep.core import machine
from prep.core.findings import Finding, UsageError
from prep.core.manifest import NO_MASK
from prep.core.storage import Stat, Storage, scheme_of
from prep.io import files
from prep.io.reader_process import READER_FAILED
from prep.sources.case import TEST, Case, locations_of, without_parts
from prep.sources.fetch import fetched

CACHE_FOLDER = "surveys"
# Raise this whenever the same files would give another survey.
_VERSION = 7
_KEY = re.compile("[0-9a-f]{32}")
_IN_USE_FILE = "in-use"


class SurveyedCase(msgspec.Struct, frozen=True):
    """What workers pass on of one case. `key` finds the rest of its survey in the cache."""

    case: Case
    key: str
    summary: CaseSummary | None
    findings: tuple[Finding, ...]

    @property
    def voxels(self) -> Hashable:
        """Returns what two copies of a scan have in common, or None if it could not be read."""
        return self.summary and (self.summary.voxel_fingerprints or (self.summary.image_digest,))

    @property
    def fingerprints(self) -> tuple[str, ...]:
        return (
            *(self.summary.voxel_fingerprints if self.summary else ()),
            *self.case.patient_codes,
        )


class Surveys(NamedTuple):
    """The surveys of a parcel of cases, with counts of the work done."""

    surveyed: list[SurveyedCase]
    # Merged, and without those of test cases and unlabelled scans.
    histograms: dict[HistogramKey, Occupied]
    counts: Counter[str]


def survey_parcel(
    storage: Storage, output: str, cases: Sequence[Case], settings: SurveySettings
) -> Surveys:
    """Surveys a few cases as one task, and merges their histograms."""
    surveyed = []
    totals = Totals()
    counts = Counter[str]()
    for case in cases:
        key, survey, size = cached_survey(storage, output, case, settings)
        counts.update(cases=1, bytes=size, reused=int(bool(key) and not size))
        surveyed.append(SurveyedCase(case, key, survey.summary, survey.findings))
        if case.fold not in (TEST, NO_MASK):
            merge(totals, {kind: histogram.occupied for kind, histogram in survey.histograms})
    return Surveys(surveyed, occupied(totals), counts)


def cached_survey(
    storage: Storage, output: str, case: Case, settings: SurveySettings
) -> tuple[str, Survey, int]:
    """Surveys a case unless it is cached. Returns the key, the survey and the bytes read."""
    if case.fault is not None:
        return "", Survey(None, (case.fault,)), 0
    source = storage.with_cached_listings()
    # A denial is not cached: granting access changes neither size nor time.
    try:
        key = survey_key(source, case, settings)
    except PermissionError as error:
        return "", _denied(error, case), 0
    if cached := read_cached(storage, output, key):
        return key, cached, 0
    size = _file_bytes(source, case)
    with fetched(source, case) as (local, relocated):
        try:
            with machine.serial_if_tiny(size):
                survey = _confirmed_survey(local, settings)
        except PermissionError as error:
            return "", _denied(error, case), 0
    survey = msgspec.structs.replace(survey, findings=tuple(map(relocated, survey.findings)))
    # A failed reader is not cached, as the disk may have stalled.
    if not any(finding.code == READER_FAILED for finding in survey.findings):
        content = msgspec.msgpack.encode(survey)
        storage.write(os.path.join(output, CACHE_FOLDER, key), content, durable=False)
    return key, survey, size


def survey_image(storage: Storage, settings: SurveySettings, case: Case) -> CaseSummary | None:
    """Surveys only the image of a case that is set aside, and keeps nothing of it."""
    image = msgspec.structs.replace(case, annotations=(), choice=None)
    if case.images:
        with (
            suppress(PermissionError),
            fetched(storage.with_cached_listings(), image) as (local, _),
        ):
            return survey_case(local, settings).summary
    return None


def survey_key(storage: Storage, case: Case, settings: SurveySettings) -> str:
    """Hashes all that a case's survey depends on, without reading its voxels."""
    names = [name for name, _ in case.annotations]
    if not case.annotations:
        settings = msgspec.structs.replace(settings, labels=None, ignore=None)
    parts = _VERSION, settings, file_stats(storage, case), names, case.choice, case.hidden
    return xxhash.xxh3_128_hexdigest(repr(parts).encode())


def file_stats(storage: Storage, case: Case) -> list[list[tuple[str, Stat | None]]]:
    """Lists the files of each of the case's scans, with their sizes and times."""
    return [[(p, storage.stat(p)) for p in files.members(storage, scan)] for scan in case.scans]


def read_cached(storage: Storage, output: str, key: str) -> Survey | None:
    """Reads a cached survey, or returns None if it is missing or damaged."""
    try:
        return msgspec.msgpack.decode(
            storage.read(os.path.join(output, CACHE_FOLDER, key)), type=Survey
        )
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def mark_in_use(storage: Storage, output: str, keys: Iterable[str]) -> None:
    """Notes which surveys the last conversion used, for `delete_unused`."""
    content = "\n".join(sorted(keys)).encode()
    storage.write(os.path.join(output, CACHE_FOLDER, _IN_USE_FILE), content, durable=False)


def delete_unused(storage: Storage, output: str) -> None:
    """Deletes the surveys, and so the thumbnails, of files that were changed or withdrawn."""
    folder = os.path.join(output, CACHE_FOLDER)
    in_use = os.path.join(folder, _IN_USE_FILE)
    used = set(storage.read(in_use).split()) if storage.is_file(in_use) else set()
    for name in filter(_KEY.fullmatch, storage.list(folder).files):
        if name.encode() not in used:
            storage.delete(os.path.join(folder, name))


def are_tiny(cases: Sequence[Case]) -> bool:
    """Tells from a few cases whether their files are tiny. In a bucket, time goes to waiting."""
    sample = cases[:: len(cases) // 16 + 1]
    if any(scheme_of(path) for case in sample for path in locations_of(case)):
        return False
    try:
        return all(_file_bytes(Storage(), case) < machine.TINY_BYTES for case in sample)
    except (OSError, UsageError):
        return False


def _file_bytes(storage: Storage, case: Case) -> int:
    return sum(stat.size for scan in file_stats(storage, case) for _, stat in scan if stat)


def _denied(error: PermissionError, case: Case) -> Survey:
    return Survey(None, (without_parts(files.unreadable(error).finding, case.hidden),))


def _confirmed_survey(case: Case, settings: SurveySettings) -> Survey:
    """Surveys a case. ITK takes a failing disk for a damaged file, so a plain read checks that."""
    survey = survey_case(case, settings)
    if any(finding.code == "damaged-file" for finding in survey.findings):
        local = Storage()
        for path in (path for scan in file_stats(local, case) for path, stat in scan if stat):
            with local.open(path) as file:
                while file.read(1 << 22):
                    pass
        return survey_case(case, settings)
    return survey
