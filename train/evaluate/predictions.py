"""Lists the masks of one `--predictions`, in whatever layout, and finds each true case's own."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Container, Mapping, Sequence
from typing import NamedTuple

from prep.core.findings import Finding, UsageError, counted, first_few
from prep.core.receipts import is_result, read_receipt
from prep.core.storage import Storage, require_local
from prep.io import files
from prep.io.nifti import mask_file_name
from prep.sources.case import Annotations, Case, Contents, ListingOptions, whole_mask, without_parts
from prep.sources.discover import discover
from prep.sources.layouts.structure_files import MASK_FOLDER, named_structures
from prep.sources.tree import scans_in

_POSTFIX = re.compile(r"(.+)[_.-]([^\W\d_]+)")
_USUAL_POSTFIX = re.compile(
    r"(.+)[_.-](?:seg|segmentation|trans|pred|prediction|masks?|labels?|gt|out|output)", re.I
)


class Predictions(NamedTuple):
    """One source's masks, in the order of the true cases. A case with none has no annotations."""

    masks: list[Annotations]
    warnings: list[Finding]
    # Parts of each case's paths that may identify someone.
    hidden: list[tuple[str, ...]]


def named_masks(storage: Storage, path: str) -> dict[str, Annotations]:
    """Returns the masks that are named after their cases: each a file, or a folder of files."""
    if not storage.is_folder(path):
        return {files.stem(path): whole_mask(path)} if files.suffix(path) else {}
    by_folder = {} if scans_in(storage, path) else _case_folders(storage, path)
    by_stem = {} if any(masks[1:] for masks in by_folder.values()) else scans_by_stem(storage, path)
    if by_folder and len(by_stem) != len(by_folder):
        return by_folder
    return {stem: whole_mask(file) for stem, file in by_stem.items()}


def find_predictions(
    storage: Storage,
    path: str,
    named: Mapping[str, Annotations],
    options: ListingOptions,
    cases: Sequence[Case],
    truth: str,
) -> Predictions:
    """Finds each case's mask among those `named`, or else in `path` as conversion would list it."""
    listed: dict[str, Case] = {}
    names = _names_of(cases, named)
    # A DICOM series under a case's name is likely its scan, with the annotation beside it.
    has_series = any(storage.is_folder(named[name][0][1]) for name in names if name)
    if options.label_pattern or has_series or not any(names):
        try:
            listed = _listed(storage, path, options)
        except UsageError:
            if options.label_pattern or not named:
                raise
        if listed:
            named = {name: case.annotations for name, case in listed.items()}
            names = _names_of(cases, named)
    used = {named[name] for name in names if name}
    unused = [*{masks: name for name, masks in named.items() if masks not in used}.values()]
    if not used:
        raise UsageError(
            f"{path} holds {first_few(unused, 3) or 'no mask'}, but the cases of {truth} are "
            f"{first_few((case.id for case in cases), 3)}. Name each mask after its case, or give "
            "--predicted-pattern."
        )
    warnings = []
    if unused:
        cause = f"{counted(len(unused), 'prediction')} with no truth, not scored: "
        warnings.append(Finding("no-truth", cause + first_few(unused), "Check their names.", path))
    masks = [named[name] if name else () for name in names]
    hidden = [listed[name].hidden if name in listed else () for name in names]
    for number, name in enumerate(names):
        fault = listed[name].fault if name in listed else None
        if fault and fault.code != "missing-file":  # A prediction needs no image.
            warnings.append(without_parts(fault, hidden[number]).of_case(cases[number].id))
            masks[number] = ()
    return Predictions(masks, warnings, hidden)


def scans_by_stem(storage: Storage, folder: str) -> dict[str, str]:
    """Returns each file's path by its stem. MONAI puts each mask in a folder named for its scan."""
    named: dict[str, str] = {}

    def made_from(path: str) -> str:
        receipt = read_receipt(storage, path)
        is_predicted = is_result(storage, path, "predict", unchanged=True)
        return receipt.made_from if receipt and is_predicted else path

    paths = scans_in(storage, folder) or [
        path
        for name in storage.list(folder).folders
        for path in scans_in(storage, os.path.join(folder, name))
        if files.stem(path).startswith(name)
    ]
    for path in paths:
        other = named.setdefault(files.stem(path), path)
        # `predict` may have written one mask in several formats.
        if other != path and made_from(other) != made_from(path):
            raise UsageError(f"{other} and {path} are named after one case. Remove one.")
    return named


def name_among(known: Container[str], *ids: str) -> str | None:
    """Returns the first of `ids` that is known, as it is or as a file is named after it."""
    names = (name for id in ids for name in (files.stem(mask_file_name(id)), id))
    return next((name for name in names if name in known), None)


def _case_folders(storage: Storage, path: str) -> dict[str, Annotations]:
    names = (name for name in storage.list(path).folders if not files.is_clutter(name))
    masks = {name: _masks_of_case(storage, os.path.join(path, name)) for name in names}
    return {name: found for name, found in masks.items() if found}


def _masks_of_case(storage: Storage, folder: str) -> Annotations:
    """Names the files in a case's folder, or in its folder of masks.

    A scan among them does no harm, as no label has its name. Conversion's guess at which files
    are scans would: TotalSegmentator writes a vertebrae_T1.
    """
    listing = storage.list(folder)
    inner = [os.path.join(folder, name) for name in listing.folders if MASK_FOLDER.fullmatch(name)]
    paths = [path for place in inner or [folder] for path in scans_in(storage, place)]
    paths = list(filter(storage.is_file, paths))
    volumes = [path for path in paths if files.suffix(path) not in files.DICOM_SUFFIXES]
    if not volumes:
        return whole_mask(paths[0] if len(paths) == 1 else None)
    # Beside others, the file that is named just as its folder is the scan.
    volumes = [path for path in volumes if files.stem(path) != os.path.basename(folder)] or volumes
    named = named_structures(folder, volumes)
    whole = [path for name, path in named if not name]
    if whole[1:]:
        raise UsageError(f"{whole[0]} and {whole[1]} are both the case's mask. Remove one.")
    return whole_mask(whole[0]) if whole else tuple(named)


def _listed(storage: Storage, path: str, options: ListingOptions) -> dict[str, Case]:
    """Returns the cases that have a mask, by each of their ids."""
    cases = discover(storage, path, options, Contents(has_images=False)).source.cases
    for case in cases:
        for _, file in case.annotations:
            require_local(file)
    ids = _distinct([[case.id, *case.other_ids] for case in cases])
    both = zip(cases, ids, strict=True)
    return {id: case for case, names in both for id in reversed(names) if case.annotations}


def _names_of(cases: Sequence[Case], masks: Mapping[str, Annotations]) -> list[str | None]:
    """Finds the name of each case's mask.

    If none bears a case's id, they may be named as MONAI names them: after the scan's file, with a
    postfix.
    """
    ids = _distinct([[case.id, *case.other_ids] for case in cases])
    found = [name_among(masks, *names) for names in ids]
    if any(found):
        return found
    bare = _without_postfix(masks)
    found = []
    for case, names in zip(cases, _distinct(list(map(_aliases, cases))), strict=True):
        fitting = sorted({stem for name in names for stem in bare.get(name, ())})
        if len(fitting) > 1:
            first, second, *_ = (masks[stem][0][1] for stem in fitting)
            raise UsageError(f"{first} and {second} both fit case {case.id}. Remove one.")
        found.append(fitting[0] if fitting else None)
    return found


def _aliases(case: Case) -> list[str]:
    bare = _USUAL_POSTFIX.fullmatch(case.id)
    stems = (files.stem(str(image)) for image in case.images[:1])
    return [case.id, *case.other_ids, f"{case.id}_0000", *stems, *(bare.groups() if bare else ())]


def _distinct(names: Sequence[Sequence[str]]) -> list[list[str]]:
    """Keeps each case's first name, and those of its others that no other case has."""
    cases = Counter(name for case_names in names for name in set(case_names))
    return [[first, *(name for name in others if cases[name] == 1)] for first, *others in names]


def _without_postfix(masks: Collection[str]) -> dict[str, list[str]]:
    """Groups the stems by what they are without a postfix.

    An unusual postfix counts only if all masks share it, as `_ED` beside `_ES` is no postfix.
    """
    endings = {match[2] if (match := _POSTFIX.fullmatch(stem)) else stem for stem in masks}
    pattern = _POSTFIX if len(endings) == 1 < len(masks) else _USUAL_POSTFIX
    bare = defaultdict(list)
    for stem in masks:
        match = pattern.fullmatch(stem)
        bare[match[1] if match else stem].append(stem)
    return bare
