"""Lists the cases of SOURCE, gives them their labels, and refuses ids that collide."""

import os
from collections import defaultdict

import msgspec

from prep.findings import Finding, UsageError, counted, first_few
from prep.limits import MAX_ID_BYTES
from prep.remote import absolute
from prep.scans import files
from prep.sources import table
from prep.sources.case import Case, ListingOptions, Source, lacking, lacking_mask, without_parts
from prep.sources.chosen_series import with_chosen_series
from prep.sources.detached import with_data_within
from prep.sources.export import EXPORT_LAYOUT
from prep.sources.headers import Headers
from prep.sources.layouts import LAYOUTS, Folder, unread_formats
from prep.sources.naming import with_labels
from prep.sources.paired import list_paired
from prep.sources.plain import list_plain
from prep.sources.series import Rule, keywords_of, rule_of
from prep.sources.spec import read_spec
from prep.sources.test_set import with_test_cases
from prep.sources.tree import walk
from prep.storage import Storage


def list_source(storage: Storage, path: str, options: ListingOptions) -> Source:
    """The cases in order of id."""
    storage, whole = storage.with_cached_listings(), absolute(path)
    rules = list(map(rule_of, options.series))
    spec = read_spec(storage, options.structures) if options.structures is not None else ()
    headers = Headers(storage, keywords_of(rules), options.cache, options.most_unread)
    source = _list(storage, whole, options, rules, headers)
    is_folder = storage.is_folder(whole)
    if not source.cases:
        unread = unread_formats(walk(storage, whole)) if is_folder else ""
        raise UsageError(f"{path} lists no cases (read as {source.description.layout}).{unread}")
    if source.description.layout != EXPORT_LAYOUT:
        source = with_chosen_series(storage, source, rules, options)
    root = whole if is_folder else os.path.dirname(whole)
    source = with_test_cases(source, root, options)
    cases = [_checked(with_data_within(storage, case, root), options) for case in source.cases]
    cases.sort(key=lambda case: case.id)
    _require_distinct_ids(cases)
    source = source.with_cases(cases)
    if options.needs_labels:
        source = with_labels(source, spec, headers, options)
    return source.with_cases(list(map(_discreet, source.cases)))


def _list(
    storage: Storage, path: str, options: ListingOptions, rules: list[Rule], headers: Headers
) -> Source:
    is_table = path.lower().endswith(table.SUFFIXES) and not storage.is_folder(path)
    if options.drop_columns and not is_table:
        raise UsageError(f"--drop-columns applies to a CSV, and {path} is not one.")
    if is_table:
        return table.list_table(storage, path, options)
    if storage.is_folder(path):
        return Folder(storage, path, options, rules, headers).cases()
    if not storage.is_file(path):
        raise UsageError(f"{path} does not exist. Give {LAYOUTS}.")
    if os.path.basename(path) == "dataset.json":
        return list_paired(storage, os.path.dirname(path), options)
    if os.path.basename(path) == "DICOMDIR":
        return Folder(storage, os.path.dirname(path), options, rules, headers).cases()
    is_scan = files.suffix(path) or files.unread_format(path) or files.is_dicom_file(storage, path)
    if options.predict_channels and is_scan:
        return list_plain([path], options.predict_channels)
    raise UsageError(f"{path} is not a list of cases. Give {LAYOUTS}.")


def _require_distinct_ids(cases: list[Case]) -> None:
    by_id = defaultdict(list)
    for case in cases:
        by_id[case.id].append(case)
    if shared := [group for group in by_id.values() if len(group) > 1]:
        where = " and ".join(
            first_few([*case.images, case.label or ""][:2]).strip(", ") for case in shared[0][:2]
        )
        raise UsageError(
            f"{counted(len(shared), 'id')} each name several cases: "
            f"{first_few(group[0].id for group in shared)}. The first names "
            f"{where or 'several folders or rows'}. Give each case an id of its own."
        )


def _checked(case: Case, options: ListingOptions) -> Case:
    paths = [*case.images, *(path for _, path in case.annotations)]
    text = " ".join([case.id, *paths, case.fault.file if case.fault else ""])
    if text != _printable(text):
        cause = "a file's name is not valid UTF-8"
        fault = Finding("bad-id", cause, "Rename it.", _printable(text), rejects=True)
        return Case(_printable(case.id), (), fault=fault)
    if len(case.id.encode()) > MAX_ID_BYTES:
        cause = f"the id is longer than the limit of {MAX_ID_BYTES} bytes"
        return Case(case.id, (), fault=Finding("bad-id", cause, "Shorten it.", rejects=True))
    if options.needs_labels and not case.annotations:
        return case.with_fault(lacking_mask(case.images[0] if case.images else ""))
    if options.needs_labels and not (case.images or options.scoring):
        return case.with_fault(lacking("image", "List its images."))
    return case


def _discreet(case: Case) -> Case:
    if not (case.fault and case.hidden):
        return case
    return msgspec.structs.replace(case, fault=without_parts(case.fault, case.hidden))


def _printable(text: str) -> str:
    return os.fsencode(text).decode(errors="backslashreplace")
