"""Recognises the layout of SOURCE, lists its cases, and refuses ids that collide."""

import os
from collections import defaultdict

import msgspec

from prep.findings import Finding, UsageError, counted, first_few
from prep.limits import MAX_ID_BYTES
from prep.remote import absolute
from prep.scans import files
from prep.sources import table
from prep.sources.case import Case, Description, ListingOptions, Source, lacking
from prep.sources.folders import case_folders, list_folders
from prep.sources.paired import CHANNEL_NUMBER, group_channels, image_folder, list_paired, scans_in
from prep.storage import Storage

_LAYOUTS = (
    "a Decathlon or nnU-Net raw folder (imagesTr and labelsTr), a folder with a folder for each "
    "case, or a CSV with the columns case, image and label"
)
_COMPANIONS = (".raw", ".zraw", ".raw.gz", ".mat", ".json", ".csv", ".txt", ".md")


def list_source(storage: Storage, path: str, options: ListingOptions) -> Source:
    """The cases in order of id."""
    source = _list(storage.with_cached_listings(), absolute(path), options)
    if not source.cases:
        raise UsageError(f"{path} lists no cases (read as {source.description.layout}).")
    cases = sorted((_checked(case, options) for case in source.cases), key=lambda case: case.id)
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
    return Source(source.description, tuple(cases))


def _list(storage: Storage, path: str, options: ListingOptions) -> Source:
    is_table = path.lower().endswith(table.SUFFIXES) and not storage.is_folder(path)
    if options.drop_columns and not is_table:
        raise UsageError(f"--drop-columns applies to a CSV, and {path} is not one.")
    if is_table:
        return table.list_table(storage, path, options)
    if storage.is_folder(path):
        return _list_folder(storage, path, options)
    if not storage.is_file(path):
        raise UsageError(f"{path} does not exist. Give {_LAYOUTS}.")
    if os.path.basename(path) == "dataset.json":
        return list_paired(storage, os.path.dirname(path), options)
    if options.predict_channels and (files.suffix(path) or files.is_dicom_file(storage, path)):
        return _plain([path], options.predict_channels)
    raise UsageError(f"{path} is not a list of cases. Give {_LAYOUTS}.")


def _list_folder(storage: Storage, root: str, options: ListingOptions) -> Source:
    listing = storage.list(root)
    if options.predict_channels and files.is_dicom_series(storage, root, listing.files):
        return _plain([root], options.predict_channels)
    by_pattern = bool(options.image_patterns or options.label_pattern)
    layout = options.layout or ("folders" if by_pattern else None)
    images = image_folder(listing.folders)
    if layout == "paired" or (not layout and (images or _lists_cases(storage, root))):
        return list_paired(storage, root, options)
    loose = scans_in(storage, root)
    folders = list(case_folders(storage, root, options.output))
    # A folder of DICOM slices is a plain scan, unless masks are needed and lie in such folders.
    both = set(loose).intersection(folder.path for folder in folders)
    if options.needs_labels and any(
        len(folder.scans) > (folder.path in both) for folder in folders
    ):
        loose = [path for path in loose if path not in both]
    else:
        folders = [folder for folder in folders if folder.path not in both]
    has_folders = any(folder.scans for folder in folders)
    if options.predict_channels and loose and layout != "folders":
        if has_folders and not layout:
            raise UsageError(
                f"{root} holds both scans ({first_few(map(os.path.basename, loose), 3)}) and "
                f"folders of scans ({first_few((f.id for f in folders if f.scans), 3)}). Pass "
                "--layout scans or --layout folders."
            )
        others = [
            n
            for n in listing.files
            if not (files.suffix(n) or files.is_clutter(n) or n.lower().endswith(_COMPANIONS))
        ]
        return _with_unused(
            _plain(loose, options.predict_channels), others, "in no known scan format"
        )
    if has_folders and layout != "scans":
        return _with_unused(list_folders(folders, options), loose, "in no case's folder")
    tables = [name for name in listing.files if name.lower().endswith(".csv")]
    found = (
        f"{counted(len(loose), 'scan')} with no folder of masks beside them"
        if loose
        else "no scans"
    )
    hint = f" To use {tables[0]}, give that file as --input." if tables else ""
    raise UsageError(f"{root} holds {found}. Give {_LAYOUTS}.{hint}")


def _lists_cases(storage: Storage, root: str) -> bool:
    path = os.path.join(root, "dataset.json")
    return storage.is_file(path) and any(
        key in storage.read(path) for key in (b'"training"', b'"dataset"')
    )


def _with_unused(source: Source, paths: list[str], why: str) -> Source:
    if not paths:
        return source
    cause = f"not used, being {why}: {first_few(map(os.path.basename, paths))}"
    warning = Finding("not-listed", cause, "Check that no scan is among them.")
    warnings = (*source.description.warnings, warning)
    return Source(msgspec.structs.replace(source.description, warnings=warnings), source.cases)


def _plain(paths: list[str], channels: int) -> Source:
    """Scans without masks. `_0001` is a channel only if the files cannot be a numbered cohort."""
    numbers = defaultdict(list)
    for path in paths:
        if named := CHANNEL_NUMBER.fullmatch(files.stem(path)):
            numbers[named[1]].append((int(named[2]), path))
    nnunet_style = any(
        min(found)[0] == 0 and max(found)[0] < channels for found in numbers.values()
    )
    grouped = {
        p
        for found in numbers.values()
        if nnunet_style and max(found)[0] < channels
        for _, p in found
    }
    cases = [Case(files.stem(path), (path,)) for path in paths if path not in grouped]
    for case in group_channels(sorted(grouped), channels):
        # A lone _0000 file may hold every channel; its header decides.
        lone = len(case.images) == 1 and files.stem(case.images[0]).endswith("_0000")
        cases.append(Case(case.id, case.images) if lone else case)
    return Source(Description("plain scans"), tuple(cases))


def _checked(case: Case, options: ListingOptions) -> Case:
    text = " ".join(
        [case.id, *case.images, case.label or "", case.fault.file if case.fault else ""]
    )
    if text != _printable(text):
        fault = Finding(
            "bad-id",
            "a file's name is not valid UTF-8",
            "Rename it.",
            _printable(text),
            rejects=True,
        )
        return Case(_printable(case.id), (), fault=fault)
    if len(case.id.encode()) > MAX_ID_BYTES:
        cause = f"the id is longer than the limit of {MAX_ID_BYTES} bytes"
        return Case(case.id, (), fault=Finding("bad-id", cause, "Shorten it.", rejects=True))
    if not options.needs_labels:
        return case
    if case.label is None and case.fault is None:
        remedy = "Add its mask; one that is all background marks a negative case."
        return msgspec.structs.replace(
            case, fault=lacking("mask", remedy, case.images[0] if case.images else "")
        )
    if not case.images and case.fault is None:
        return msgspec.structs.replace(case, fault=lacking("image", "List its images."))
    return case


def _printable(text: str) -> str:
    return os.fsencode(text).decode(errors="backslashreplace")
