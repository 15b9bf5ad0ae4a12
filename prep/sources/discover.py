"""Finds the cases in SOURCE: each one's id and files. What they must have is for the caller."""

import os
import sys
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple, Protocol

import msgspec

from prep.core.findings import Finding, UsageError, counted, first_few
from prep.core.limits import MAX_ID_BYTES
from prep.core.storage import Storage, absolute
from prep.io import files
from prep.io.nifti import mask_file_name
from prep.io.scan import OWN_DRAFT
from prep.sources import table
from prep.sources.case import (
    TEST,
    Case,
    Contents,
    ListingOptions,
    Source,
    locations_of,
    without_parts,
)
from prep.sources.chosen_series import files_to_sort, keywords_of, rule_of, with_chosen_series
from prep.sources.coded_ids import PathPrivacy, masked_error, with_coded_ids
from prep.sources.headers import MOST_UNREAD, HeaderBatch, Headers
from prep.sources.joined import with_columns, without_case, without_row
from prep.sources.layouts import bids, export, folders, paired, patterns, plain, published
from prep.sources.layouts.root import LAYOUTS, Root, unread_formats
from prep.sources.registrations import with_registrations
from prep.sources.safe_names import masked_path
from prep.sources.tree import TEST_FOLDERS, SourceView, Tree


class _Layout(Protocol):
    def recognises(self, root: Root) -> bool: ...
    def list_cases(self, root: Root) -> Source: ...


# The first that recognises a folder lists it, unless --layout names another.
_LAYOUTS: dict[str, _Layout] = {
    "paired": paired,
    "published": published,
    "bids": bids,
    "dicom": export,
    "scans": plain,
    "folders": folders,
}


class Discovery(NamedTuple):
    """The cases of SOURCE. Their findings may still name patients, until `masked` has run."""

    source: Source
    headers: Headers
    privacy: PathPrivacy
    tree: Tree | None

    def masked(self, source: Source) -> Source:
        """Stars out every folder and file in the findings of `source` that may identify someone."""
        cases = [
            msgspec.structs.replace(case, fault=without_parts(case.fault, case.hidden))
            if case.fault
            else case
            for case in source.cases
        ]
        warnings = self.privacy.masked(source.description.warnings, self.tree)
        return source.with_cases(cases).described(warnings=tuple(warnings))


def discover(storage: Storage, path: str, options: ListingOptions, contents: Contents) -> Discovery:
    """Lists the cases at `path` in order of id, and refuses ids that collide."""
    if sys.platform == "win32":
        raise UsageError(
            "voxshard does not run on Windows itself, where it would misread paths. Run it in "
            "WSL2, which shows the drive C: as /mnt/c."
        )
    whole = absolute(path)
    root = _root_of(storage, whole, options, contents)
    is_folder = root.path == whole
    has_tree = is_folder or os.path.basename(whole) == "dataset.json" or files.is_index(whole)
    try:
        source = _list(root, whole)
        if not source.cases:
            unread = unread_formats(root.tree) if is_folder else ""
            layout = source.description.layout
            raise UsageError(f"{path} lists no cases (read as {layout}).{unread}")
    except UsageError as error:
        raise UsageError(masked_error(str(error), root.tree)) if has_tree else error from None
    if source.description.layout != export.EXPORT_LAYOUT:
        source = with_chosen_series(root.storage, source, root.rules, options.cache)
        source = with_registrations(source, root.headers, root.path)
    source = _with_test_cases(source, root.path, contents)
    source, unjoined = with_columns(source, root)
    source, privacy = with_coded_ids(source, root.path, root.headers, options, contents)
    source = without_row(source, unjoined, options.table)
    if not options.unlabelled:  # With two sources, a row may be the other's.
        source = without_case(source, options.table)
    cases = [_with_valid_id(_with_data_within(root.storage, c, root.path)) for c in source.cases]
    cases.sort(key=lambda case: case.id)
    _require_distinct_ids(cases)
    # Only warnings about the layout name files, and a large tree is slow to walk.
    tree = root.tree if has_tree and source.description.warnings else None
    return Discovery(source.with_cases(cases), root.headers, privacy, tree)


def unread_headers(
    storage: Storage, path: str, options: ListingOptions, more_than: int = MOST_UNREAD
) -> list[HeaderBatch]:
    """Returns the DICOM headers that are worth reading into the cache on several workers.

    Those are the headers that the cache lacks, if there are many and listing would sort them all.
    """
    if not options.cache:
        return []
    whole = absolute(path)
    batches = list[HeaderBatch]()
    with suppress(UsageError):  # Listing names the fault, with patients' names masked.
        root = _root_of(storage, whole, options, Contents(has_masks=False))
        if _is_table(storage, whole):
            source = table.list_table(root.storage, whole, options, root.contents)
            paths, headers = files_to_sort(root.storage, source, root.rules, options.cache)
            batches = headers.unread([path for names in paths.values() for path in names])
        elif (root.path == whole or files.is_index(whole)) and _may_be_export(root):
            batches = root.headers.unread(root.tree.maybe_dicom)
    return batches if sum(len(batch.names) for batch in batches) > more_than else []


def is_published(storage: Storage, folder: str) -> bool:
    """Tells whether the folder is laid out as a well-known data set is published."""
    return published.recognises(_root_of(storage, absolute(folder), ListingOptions(), Contents()))


def _root_of(storage: Storage, path: str, options: ListingOptions, contents: Contents) -> Root:
    # A pattern may ask for earlier predictions as a channel, unless they are to be replaced.
    is_output = os.path.realpath(path) == os.path.realpath(options.output or "/")
    hides_predictions = not contents.has_masks and (is_output or not options.image_patterns)
    storage = storage.with_cached_listings()
    view = SourceView(storage.remote, storage.index, path, hides_predictions)
    rules = list(map(rule_of, options.series))
    folder = path if view.is_folder(path) else os.path.dirname(path)
    headers = Headers(view, keywords_of(rules), options.cache)
    return Root(view, folder, options, contents, rules, headers)


def _may_be_export(root: Root) -> bool:
    """Guesses without reading a header whether listing will need them all."""
    options = root.options
    if root.rules or options.layout == "dicom":
        return True
    if options.layout or options.image_patterns or options.label_pattern or paired.recognises(root):
        return False
    volumes = len(root.tree.volumes)
    return bool(root.tree.maybe_dicom) and (not volumes or volumes < len(root.scans_and_folders[1]))


def _is_table(storage: Storage, path: str) -> bool:
    return path.lower().endswith(table.SUFFIXES) and not storage.is_folder(path)


def _list(root: Root, path: str) -> Source:
    storage, options = root.storage, root.options
    if _is_table(storage, path):
        return table.list_table(storage, path, options, root.contents)
    if path != root.path and not storage.is_file(path):
        raise UsageError(f"{path} does not exist. Give {LAYOUTS}.")
    if path == root.path or files.is_index(path):
        return _layout_of(root).list_cases(root)
    if os.path.basename(path) == "dataset.json":
        return paired.list_cases(root)
    is_scan = files.suffix(path) or files.unread_format(path) or files.is_dicom_file(storage, path)
    if is_scan and not root.contents.has_masks:
        return plain.list_paths([path], len(root.contents.channels))
    raise UsageError(f"{path} is not a list of cases. Give {LAYOUTS}.")


def _layout_of(root: Root) -> _Layout:
    options = root.options
    if patterns.recognises(root):
        return patterns
    if options.layout or options.image_patterns or options.label_pattern:
        return _LAYOUTS.get(options.layout or "folders", folders)
    for layout in _LAYOUTS.values():
        if layout.recognises(root):
            return layout
    if root.tree.volumes or not root.dicom.series:
        raise root.without_cases()
    drafts = sum(what == OWN_DRAFT for _, what in root.dicom.others)
    but = f" but {OWN_DRAFT} in {counted(drafts, 'file')}" if drafts else ""
    raise UsageError(
        f"{root.path} holds {len(root.dicom.series):,} DICOM series, and no RTSTRUCT "
        f"or SEG{but}. Export the annotations too, or list other masks in a CSV."
    )


def _with_data_within(storage: Storage, case: Case, root: str) -> Case:
    """`root` is SOURCE, or the folder of its table."""
    for path in locations_of(case):
        if files.suffix(path) not in files.DETACHED_SUFFIXES:
            continue
        try:
            outside = files.data_outside(storage, path, root)
        except PermissionError as error:
            return case.with_fault(files.unreadable(error).finding)
        if outside:
            return case.with_fault(outside.finding)
    return case


def _with_valid_id(case: Case) -> Case:
    paths = locations_of(case)
    text = " ".join([case.id, *paths, case.fault.file if case.fault else ""])
    if text != _printable(text):
        cause = "a file's name is not valid UTF-8"
        shown = [masked_path(path, case.hidden) for path in paths or [case.place]]
        fault = Finding("bad-id", cause, "Rename it.", _printable(" ".join(shown)), rejects=True)
        return Case(_printable(case.id), (), fault=fault, place=_printable(case.place))
    if len(mask_file_name(case.id, "").encode()) > MAX_ID_BYTES:
        cause = f"the id, as a file's name, is longer than the limit of {MAX_ID_BYTES} bytes"
        return Case(case.id, (), fault=Finding("bad-id", cause, "Shorten it.", rejects=True))
    return case


def _printable(text: str) -> str:
    return os.fsencode(text).decode(errors="backslashreplace")


def _require_distinct_ids(cases: list[Case]) -> None:
    by_id = defaultdict(list)
    for case in cases:
        by_id[case.id].append(case)
    if shared := [group for group in by_id.values() if len(group) > 1]:
        where = " and ".join(
            first_few(masked_path(path, case.hidden) for path in locations_of(case)[:2])
            for case in shared[0][:2]
            if case.scans
        )
        raise UsageError(
            f"{counted(len(shared), 'id')} each name several cases: "
            f"{first_few(group[0].id for group in shared)}. The first names "
            f"{where or 'several folders or rows'}. Give each case an id of its own."
        )


def _with_test_cases(source: Source, root: str, contents: Contents) -> Source:
    """Marks the cases under `test/`, unless all lie there or a table has a column for it."""

    def lies_under_test(case: Case) -> bool:
        path = next(iter(locations_of(case)), case.fault.file if case.fault else "")
        if source.description.has_folds or not path.startswith(f"{root}/"):
            return False
        folders = path[len(root) + 1 :].split("/")
        return any(name.lower() in TEST_FOLDERS and name != case.id for name in folders)

    marked = list(map(lies_under_test, source.cases))
    cases = [
        msgspec.structs.replace(case, fold=TEST) if is_test and not all(marked) else case
        for case, is_test in zip(source.cases, marked, strict=True)
    ]
    others = [case for case in cases if case.fold != TEST]
    tests = [case for case in cases if case.fold == TEST]
    if contents.has_masks and others and tests and not any(case.annotations for case in tests):
        # A challenge publishes its test scans so.
        ids = first_few(case.id for case in tests)
        cause = (
            f"the test set has no masks, so it is not used: {counted(len(tests), 'case')}, {ids}"
        )
        warning = Finding("not-listed", cause, "`python -m train predict` takes such scans.")
        return source.with_cases(others).with_warnings(warning)
    # Each folder may number its cases from 1. In a table, a shared id is a mistake.
    if source.description.layout != table.TABLE_LAYOUT and {c.id for c in others} & {
        c.id for c in tests
    }:
        tests = [msgspec.structs.replace(case, id=f"test_{case.id}") for case in tests]
    return source.with_cases(others + tests)
