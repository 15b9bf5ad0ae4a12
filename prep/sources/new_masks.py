"""`--masks DIR`: finds the masks that were drawn or corrected for unlabelled scans.

A drawn mask is read like those of SOURCE. A corrected draft has the data set's labels already, so
`--structures` and a region order must not renumber it again.
"""

import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from prep.core.findings import Finding, UsageError, counted, first_few
from prep.core.manifest import NO_MASK
from prep.core.receipts import RECEIPTS_FOLDER, is_result
from prep.io import files
from prep.io.drafts import SUGGESTED_FILE, is_draft
from prep.io.nifti import mask_file_name
from prep.io.scan import OWN_DRAFT
from prep.sources.case import Case, Labels, ListingOptions, Source, whole_mask
from prep.sources.headers import Headers
from prep.sources.labels import with_labels
from prep.sources.spec import Entry
from prep.sources.tree import walk


class NewMasks(NamedTuple):
    """What a folder holds: each case's masks, the unchanged drafts, and masks of no known case."""

    by_case: dict[str, list[str]]
    drafts: list[str]
    strays: list[str]


def draft_note(folder: str, id: str) -> str:
    """Names the receipt that says a case has had a draft. It outlasts the draft's file."""
    return os.path.join(folder, mask_file_name(id, ""))


def find_masks(headers: Headers, folder: str, cases: Sequence[Case]) -> NewMasks:
    """Gives each mask to the case that it is named after, or whose DICOM series it refers to."""
    storage = headers.storage
    tree = walk(storage, folder)
    dicom = {path: file.header for path, file in headers.of(tree.maybe_dicom).items()}
    by_name = {mask_file_name(case.id, ""): case.id for case in cases}
    by_series = _by_series(headers, cases) if any(h.is_annotation for h in dicom.values()) else {}
    found = NewMasks(defaultdict(list), [], [])
    for path in sorted([*tree.volumes, *dicom]):
        header = dicom.get(path)
        if header and header.kind in ("image", "foreign"):
            continue
        is_own = header.what == OWN_DRAFT if header else is_draft(storage, path)
        if is_own or is_result(storage, path, unchanged=True):
            found.drafts.append(path)
        elif not header or header.kind != "other":
            drawn_on = {id for uid in header.refers_to for id in by_series[uid]} if header else ()
            ids = [by_name[name] for name in _stems(path) if name in by_name] or [*drawn_on]
            (found.by_case[ids[0]] if len(ids) == 1 else found.strays).append(path)
    return found


def with_new_masks(
    source: Source, spec: Sequence[Entry], headers: Headers, folders: Sequence[str]
) -> tuple[Source, set[str]]:
    """Gives masks to the cases that have none. It also returns those whose mask was a draft."""
    lacking = [case for case in source.cases if not case.annotations]
    masks = defaultdict[str, list[str]](list)
    drafted = set[str]()
    for folder in folders:
        _require_usable(headers, folder, spec)
        found = find_masks(headers, folder, lacking)
        source = source.with_warnings(*_passed_over(found, folder))
        for id, paths in found.by_case.items():
            masks[id] += paths
            if is_result(headers.storage, draft_note(folder, id)):
                drafted.add(id)
    cases = [
        _with_mask(case, masks[case.id]) if case.id in masks else case for case in source.cases
    ]
    return source.with_cases(cases), drafted


def labelled_apart(
    source: Source,
    drafted: Collection[str],
    spec: Sequence[Entry],
    headers: Headers,
    options: ListingOptions,
) -> Source:
    """Does the work of `with_labels`, and reads the corrected drafts under the resulting labels."""
    others = [case for case in source.cases if case.id not in drafted]
    if not drafted or not others:
        if drafted and any(pattern.isdecimal() for entry in spec for pattern in entry.patterns):
            raise UsageError(
                "every mask is a corrected draft, whose numbers are the labels already. Leave the "
                "numbers out of --structures."
            )
        return with_labels(source, spec, headers, options)
    settled = with_labels(source.with_cases(others), spec, headers, options)
    names = options.planned or options.replanned
    labels = settled.description.labels or (Labels(names) if names else None)
    corrected = settled.with_cases([case for case in source.cases if case.id in drafted])
    corrected = with_labels(corrected, (), headers, replace(options, labels=labels))
    cases = sorted([*settled.cases, *corrected.cases], key=lambda case: case.id)
    return settled.with_cases(cases).described(warnings=corrected.description.warnings)


def _stems(path: str) -> Iterable[str]:
    """Yields the file's name without each further suffix, as Slicer saves `a.nii.gz.seg.nrrd`."""
    while (stem := files.stem(path)) != path:
        yield stem
        path = stem


def _by_series(headers: Headers, cases: Sequence[Case]) -> dict[str, list[str]]:
    """Lists the cases that have each DICOM series as a channel."""
    ids = defaultdict(list)
    for case in cases:
        for image in case.images:
            for path in files.members(headers.storage, image):
                if files.format_of(path):
                    break
                if (header := headers.of([path])[path].header).kind == "image":
                    ids[header.series].append(case.id)
                    break
    return ids


def _with_mask(case: Case, paths: Sequence[str]) -> Case:
    fold = None if case.fold == NO_MASK else case.fold
    case = replace(case, annotations=whole_mask(paths[0]), fold=fold)
    if len(paths) == 1:
        return case
    cause = f"--masks has {len(paths)} masks for it: {first_few(map(os.path.basename, paths))}"
    return case.with_fault(Finding("ambiguous-files", cause, "Keep one of them.", rejects=True))


def _require_usable(headers: Headers, folder: str, spec: Sequence[Entry]) -> None:
    if not headers.storage.is_folder(folder):
        raise UsageError(f"--masks names {folder}, which is no folder. Give suggest's --output.")
    table = os.path.join(folder, SUGGESTED_FILE)
    if spec and headers.storage.is_file(table) and not is_result(headers.storage, table):
        raise UsageError(
            f"{folder} has lost its hidden folder {RECEIPTS_FOLDER}, which tells the corrected "
            "drafts from the masks that --structures applies to. Copy that back."
        )


def _passed_over(found: NewMasks, folder: str) -> Iterable[Finding]:
    # A draft may stay beside its correction, if that was saved in another format.
    finished = {mask_file_name(id, "") for id in found.by_case}
    if drafts := [path for path in found.drafts if finished.isdisjoint(_stems(path))]:
        cause = f"not used, being model-labelled drafts that nobody has corrected: {_names(drafts)}"
        yield Finding("draft", cause, "Correct and save them. Until then the scans are unlabelled.")
    if found.strays:
        # Their names are not shown, as they may be patients'.
        cause = f"no unlabelled scan belongs to {counted(len(found.strays), 'mask')} of --masks"
        yield Finding("not-listed", cause, f"Name each after its case in {SUGGESTED_FILE}.", folder)


def _names(paths: Iterable[str]) -> str:
    return first_few(map(os.path.basename, paths))
