"""Finds each true mask's predictions, and checks their grids before anything is scored."""

import os
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from prep.findings import BadCase, Finding, UsageError, counted, first_few
from prep.loading.load import faults_as_bad_case, open_case
from prep.scans import files
from prep.scans.align import place
from prep.scans.formats import open_scan
from prep.scans.grid import Grid
from prep.scans.write import mask_file_name
from prep.sources.case import Case, Description, Labels, ListingOptions, Source
from prep.sources.dataset_json import read_labels_file
from prep.sources.listing import list_source
from prep.sources.paired import image_folder, scans_in
from prep.storage import Storage
from prep.structures.masks import Mask


@dataclass(frozen=True)
class Request:
    predictions: tuple[str, ...]
    truth: str
    output: str
    listing: ListingOptions
    images: str | None = None
    labels: str | None = None
    ignore_label: int | None = None
    tolerance_mm: float = 1.0
    only_predicted: bool = False
    align: bool = False


class Pair(NamedTuple):
    """`predictions` has a path, or None, for each folder."""

    case: Case
    predictions: tuple[str | None, ...]


class Pairs(NamedTuple):
    """`labels.names` is empty if none are declared. `left_out` counts by `only_predicted`."""

    pairs: list[Pair]
    labels: Labels
    warnings: list[Finding]
    left_out: int


def find_pairs(storage: Storage, request: Request) -> Pairs:
    if len(request.predictions) > 2:
        raise UsageError("--predictions is given more than twice. Compare two folders at a time.")
    source = _truth(storage, request)
    warnings = [one for one in source.description.warnings if one.code == "not-listed"]
    images = _by_name(storage, request.images) if request.images else {}
    folders = [_by_name(storage, folder) for folder in request.predictions]
    pairs = []
    for case in source.cases:
        if image := _named(images, case.id) or _named(images, f"{case.id}_0000"):
            case = msgspec.structs.replace(case, images=(image,))
        pairs.append(Pair(case, tuple(_named(masks, case.id) for masks in folders)))
    for number, (folder, masks) in enumerate(zip(request.predictions, folders, strict=True)):
        used = {pair.predictions[number] for pair in pairs}
        unused = [name for name, path in masks.items() if path not in used]
        if len(unused) == len(masks):
            raise UsageError(
                f"{folder} holds {first_few(unused, 3)}, but the cases of {request.truth} are "
                f"{first_few((pair.case.id for pair in pairs), 3)}. Name each mask after its case."
            )
        if unused:
            count = counted(len(unused), "prediction")
            cause = f"{count} with no truth, not scored: {first_few(unused)}"
            warnings.append(Finding("no-truth", cause, "Check their names.", folder))
    if request.only_predicted:
        pairs = [pair for pair in pairs if any(pair.predictions)]
    labels = source.description.labels or Labels({})
    if request.labels:
        labels = read_labels_file(storage, request.labels)
    labels = msgspec.structs.replace(labels, ignore=request.ignore_label or labels.ignore)
    _require_equal_grids(pairs, request.align)
    return Pairs(pairs, labels, warnings, len(source.cases) - len(pairs))


def load_mask(path: str, truth: str, align: bool) -> tuple[Mask, Grid, tuple[Finding, ...]]:
    """The mask at `path` on the grid of `truth`, in RAS order."""
    try:
        with faults_as_bad_case(path):
            opened = open_case([truth], path, align=align)
            mask = opened.load_mask(None)
    except PermissionError as error:
        raise files.unreadable(error) from None
    assert mask is not None
    return mask, opened.grid, tuple(one for one in opened.warnings if one.file == path)


def _truth(storage: Storage, request: Request) -> Source:
    path, listing = request.truth, request.listing
    plain = not (listing.layout in ("paired", "folders") or listing.label_pattern)
    if storage.is_file(path) and files.suffix(path):
        masks = {files.stem(path): path}
    elif (
        plain
        and files.scan_names((found := storage.list(path)).files)
        and not image_folder(found.folders)
    ):
        masks = _by_name(storage, path)
    else:
        options = msgspec.structs.replace(
            listing, output=os.path.abspath(request.output), scoring=True
        )
        return list_source(storage, path, options)
    return Source(Description("plain masks"), tuple(Case(id, (), p) for id, p in masks.items()))


def _by_name(storage: Storage, folder: str) -> dict[str, str]:
    named: dict[str, str] = {}
    for path in scans_in(storage, folder):
        if (other := named.setdefault(files.stem(path), path)) != path:
            raise UsageError(f"{other} and {path} are named after one case. Remove one.")
    if not named:
        raise UsageError(f"{folder} is not a folder that holds masks or scans. Check the path.")
    return named


def _named(paths: dict[str, str], case: str) -> str | None:
    return paths.get(files.stem(mask_file_name(case))) or paths.get(case)


def _require_equal_grids(pairs: list[Pair], align: bool) -> None:
    unequal = []
    for case, predictions in pairs:
        for path in filter(None, predictions):
            try:
                with faults_as_bad_case(path):
                    truth, predicted = open_scan(case.label or ""), open_scan(path)
                    place(predicted, "mask", truth, truth.grid.in_ras_order(), align)
            except PermissionError:
                continue  # Like any other fault, it is named when the case is scored.
            except BadCase as error:
                if error.finding.code == "other-grid":
                    unequal.append(
                        (case.id, f"{path} is {predicted.grid}, and the truth {truth.grid}")
                    )
    if unequal:
        raise UsageError(
            f"the grids of prediction and truth differ in {counted(len(unequal), 'case')}: "
            f"{first_few((id for id, _ in unequal), 20)}. {unequal[0][1]}. Write each prediction "
            "on its scan's grid"
            + ("." if align else ", or pass --align to resample it by world position.")
        )
