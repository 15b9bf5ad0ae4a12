"""Reads whose each case is from its tags, and groups a patient's cases without naming them."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import msgspec

from prep.core.manifest import NO_MASK
from prep.core.secret import patient_code
from prep.io import files
from prep.io.dicom.index import IndexedFile, hidden_parts, sort_files
from prep.io.identity import identity_of
from prep.io.scan import ScanRef, digest_of
from prep.sources.case import Case
from prep.sources.headers import Headers
from prep.sources.tree import may_be_dicom

# One patient id on more cases than this, and on all of them, is an anonymiser's.
MOST_CASES_OF_A_LONE_PATIENT = 4
# Files that are tried in a folder, until one is a slice.
_MOST_TRIES = 12


class CaseTags(NamedTuple):
    """What a few DICOM headers say of one case. `files` is empty if it has no DICOM."""

    files: list[str]
    # The parts of their paths that repeat protected health information (PHI) from a tag.
    phi: set[str]
    # Digests of the words and numbers in those tags.
    words: set[str]
    # Digests of the patient: within this source, and anywhere.
    patient: str
    identity: str
    # For each DICOM image, an id that is made of its UIDs.
    series_ids: list[str]


def tags_of(case: Case, headers: Headers) -> CaseTags:
    """Reads the headers of a case's DICOM scans, up to the first slice of each."""
    scans = [*case.scans, *([case.fault.file] if case.fault and not case.images else [])]
    every, ids = list[str](), list[str]()
    phi = set[str]()
    sampled = list[IndexedFile]()
    for number, scan in enumerate(scans):
        paths = _dicom_files(scan, headers)
        every += paths
        for path, read in _samples(paths, headers):
            sampled.append(read)
            # The slices' names are alike, so where one repeats a tag, all are taken to.
            phi |= hidden_parts(dict.fromkeys(_beside(path, paths), read))
            if number < len(case.images) and read.header.series:
                series = sort_files({path: read}).series
                ids += [
                    series_id(read.header.tag("Modality"), scan_series.key)
                    for scan_series in series
                ]
    return CaseTags(
        every,
        phi,
        {word for read in sampled for word in read.header.words},
        next((read.header.patient for read in sampled if read.header.patient), ""),
        next((read.header.identity for read in sampled if read.header.identity), ""),
        ids,
    )


def series_id(modality: str, key: str) -> str:
    """Returns the coded id of a series, such as `ct-3f9a1c07b2e4`."""
    return f"{re.sub(r'[^a-z]', '', modality.lower()) or 'scan'}-{key}"


def codes_of(secret: str, patient: str) -> tuple[str, ...]:
    """Returns the code of the user's id for a patient, unless two cohorts may both use that id."""
    identity = identity_of(patient)
    return (patient_code(secret, digest_of(identity)),) if secret and identity else ()


def with_patients(
    cases: Sequence[Case], identities: Sequence[str], secret: str, *, to_convert: bool
) -> list[Case]:
    """Names each patient after the first of their cases' ids, and gives them their codes.

    `identities` has, for each case, the digest of its patient's tags, or an empty text.
    """
    if to_convert:
        identities = _believable(cases, identities)
    stated = {
        identity: case.patient
        for case, identity in zip(cases, identities, strict=True)
        if case.patient
    }
    keys = [
        case.patient or (identity and (stated.get(identity) or f"tags {identity}"))
        for case, identity in zip(cases, identities, strict=True)
    ]
    ids = defaultdict(list)
    for key, case in zip(keys, cases, strict=True):
        ids[key].append((case.fold == NO_MASK, case.id))
    # An unlabelled scan changes nothing in the records of its patient's labelled ones.
    first = {key: min(group)[1] for key, group in ids.items()}
    counts = Counter((key, is_unlabelled) for key in ids for is_unlabelled, _ in ids[key])
    return [
        msgspec.structs.replace(
            case,
            patient=first[key]
            if case.patient or (key and counts[key, case.fold == NO_MASK] > 1)
            else None,
            patient_codes=(
                *case.patient_codes,
                *([patient_code(secret, identity)] if secret and identity else []),
            ),
        )
        for case, key, identity in zip(cases, keys, identities, strict=True)
    ]


def _dicom_files(scan: ScanRef, headers: Headers) -> list[str]:
    if not isinstance(scan, str):
        return list(scan.paths)
    if files.suffix(scan):
        return [scan] if files.suffix(scan) in files.DICOM_SUFFIXES else []
    with suppress(PermissionError):
        names = headers.storage.list(scan).files if scan else []
        if files.is_dicom_series(headers.storage, scan, names):
            return [f"{scan}/{n}" for n in names if may_be_dicom(n) and not files.is_clutter(n)]
        return [scan] if files.is_dicom_file(headers.storage, scan) else []
    return []


def _samples(paths: list[str], headers: Headers) -> Iterator[tuple[str, IndexedFile]]:
    for path in paths[:_MOST_TRIES]:
        yield path, (read := headers.of([path])[path])
        if read.header.kind == "image":
            return


def _beside(path: str, paths: list[str]) -> list[str]:
    start = os.path.dirname(path) + "/"
    return [other for other in paths if other.startswith(start) and "/" not in other[len(start) :]]


def _believable(cases: Sequence[Case], identities: Sequence[str]) -> list[str]:
    """Blanks the tags that a whole cohort shares, or that SOURCE gives to several patients."""
    known = list(filter(None, identities))
    if len(set(known)) == 1 and len(known) > MOST_CASES_OF_A_LONE_PATIENT:
        return [""] * len(cases)
    patients = defaultdict[str, set[str]](set)
    for case, identity in zip(cases, identities, strict=True):
        patients[identity].update(filter(None, [case.patient]))
    return [identity if len(patients[identity]) < 2 else "" for identity in identities]
