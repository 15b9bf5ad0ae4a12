"""Surveys are kept under the output folder by path, size and time, so none is made twice."""

import os
from contextlib import nullcontext

import msgspec
import xxhash

from prep import machine
from prep.findings import Finding
from prep.planning.survey import Summary, Survey, SurveySettings, survey_case
from prep.scans import files
from prep.sources.case import Case
from prep.storage import Storage

CACHE_FOLDER = "surveys"
# Raise this whenever the same files would give another survey.
_VERSION = 2


class Surveyed(msgspec.Struct, frozen=True):
    """What crosses the shuffle for one case. `key` finds the rest of its survey in the cache."""

    case: Case
    key: str
    summary: Summary | None
    findings: tuple[Finding, ...]


def survey_key(storage: Storage, case: Case, settings: SurveySettings) -> str:
    scans = [*case.images, *filter(None, [case.label])]
    stats = [
        [(path, storage.stat(path)) for path in files.members(storage, scan)] for scan in scans
    ]
    return xxhash.xxh3_128_hexdigest(repr((_VERSION, settings, stats)).encode())


def read_cached(storage: Storage, output: str, key: str) -> Survey | None:
    try:
        return msgspec.msgpack.decode(
            storage.read(os.path.join(output, CACHE_FOLDER, key)), type=Survey
        )
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def cached_survey(
    storage: Storage, output: str, case: Case, settings: SurveySettings
) -> tuple[str, Survey]:
    if case.fault is not None:
        return "", Survey(None, (case.fault,))
    try:
        key = survey_key(storage, case, settings)
        if cached := read_cached(storage, output, key):
            return key, cached
        stat = storage.stat(case.images[0])
        with machine.taking_turns(stat.size) if stat else nullcontext():
            survey = survey_case(case.images, case.label, settings)
    except PermissionError as error:
        # Not cached: granting access changes neither size nor time.
        return "", Survey(None, (files.unreadable(error).finding,))
    storage.write(
        os.path.join(output, CACHE_FOLDER, key), msgspec.msgpack.encode(survey), durable=False
    )
    return key, survey
