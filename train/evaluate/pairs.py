"""Finds each true mask's predictions, and checks their grids before anything is scored."""

import os
from collections import Counter
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec

from prep.findings import BadCase, Finding, UsageError, counted, first_few
from prep.outputs.receipts import read_receipt
from prep.outputs.rule import Outputs
from prep.remote import absolute
from prep.scans import files
from prep.scans.align import place, starts_alike
from prep.scans.formats import open_scan
from prep.scans.write import mask_file_name
from prep.sources.case import Case, Description, Labels, ListingOptions, Source
from prep.sources.dataset_json import read_labels_file
from prep.sources.headers import Headers
from prep.sources.listing import list_source
from prep.sources.naming import with_labels
from prep.sources.paired import image_folder, scans_in
from prep.sources.published import list_published
from prep.sources.spec import read_spec
from prep.sources.tree import walk
from prep.storage import Storage
from prep.structures.formats import is_dicom_annotation
from train.evaluate.columns import checked_columns, columns_in, require_few_groups
from train.evaluate.masks import named_faults, reference_of
from train.evaluate.reading import Reading, predicted_names, reading_of

_TOLD = ("not-listed", "near-spelling", "partly-labelled", "mask-values")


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
    by: tuple[str, ...] = ()
    predicted_structures: str | None = None
    # For each folder, how its masks become the labels. `find_pairs` settles it.
    readings: tuple[Reading, ...] = (Reading(), Reading())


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


def find_pairs(storage: Storage, request: Request) -> tuple[Request, Pairs]:
    """With the request, once its columns and readings are settled."""
    if len(request.predictions) > 2:
        raise UsageError("--predictions is given more than twice. Compare two folders at a time.")
    source = _truth(storage, request)
    by = checked_columns(request.by, columns_in(source), request.truth)
    require_few_groups(by, source.cases)
    warnings = [one for one in source.description.warnings if one.code in _TOLD]
    images = _by_name(storage, request.images) if request.images else {}
    folders = [_by_name(storage, folder) for folder in request.predictions]
    pairs = []
    uses = Counter(id for case in source.cases for id in {case.id, *case.other_ids})
    for case in source.cases:
        ids = [case.id, *(id for id in case.other_ids if uses[id] == 1)]
        if image := _named(images, case.id) or _named(images, f"{case.id}_0000"):
            case = msgspec.structs.replace(case, images=(image,))
        pairs.append(Pair(case, tuple(_named(masks, *ids) for masks in folders)))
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
    labels = msgspec.structs.replace(labels, ignore=request.ignore_label or labels.ignore)
    _require_equal_grids(pairs, request.align)
    readings = tuple(
        reading_of(storage, folder, labels, source.description.spec, request.predicted_structures)
        for folder in request.predictions
    )
    warnings += [one for reading in readings for one in reading.warnings]
    request = replace(request, by=by, readings=readings)
    return request, Pairs(pairs, labels, warnings, len(source.cases) - len(pairs))


def _truth(storage: Storage, request: Request) -> Source:
    path, given = request.truth, request.labels
    options = msgspec.structs.replace(
        request.listing,
        output=os.path.abspath(request.output),
        scoring=True,
        labels=read_labels_file(storage, given) if given else None,
        planned=_predicted_labels(storage, request),
    )
    if storage.is_file(path) and files.suffix(path):
        masks = {files.stem(path): path}
    elif _holds_plain_masks(storage, path, options):
        masks = _by_name(storage, path)
    else:
        return list_source(storage, path, options)
    cases = tuple(Case(id, (), os.path.abspath(one)) for id, one in masks.items())
    spec = read_spec(storage, options.structures) if options.structures else ()
    headers = Headers(storage, (), options.cache)
    return with_labels(Source(Description("plain masks"), cases), spec, headers, options)


def _predicted_labels(storage: Storage, request: Request) -> dict[int, str]:
    """Without --structures, the truth's named structures take these values."""
    if request.listing.structures:
        return {}
    if request.predicted_structures:
        spec = read_spec(storage, request.predicted_structures)
        return dict(enumerate(["background", *(entry.label for entry in spec)]))
    return predicted_names(storage, request.predictions[0])


def _holds_plain_masks(storage: Storage, folder: str, options: ListingOptions) -> bool:
    if options.layout in ("paired", "folders", "dicom") or options.label_pattern:
        return False
    found = storage.list(folder)
    names = files.scan_names(found.files)
    dicom = [f"{folder}/{name}" for name in names if files.suffix(name) in files.DICOM_SUFFIXES]
    reads = Headers(storage, (), options.cache).of(dicom).values()
    if not names or image_folder(found.folders) or any(one.header.kind == "image" for one in reads):
        return False
    return list_published(walk(storage, absolute(folder))) is None


def _by_name(storage: Storage, folder: str) -> dict[str, str]:
    named: dict[str, str] = {}
    is_predicted = Outputs(storage, "predict").owns

    def made_from(path: str) -> str:
        receipt = read_receipt(storage, path)
        return receipt.made_from if receipt and is_predicted(path) else path

    for path in scans_in(storage, folder):
        other = named.setdefault(files.stem(path), path)
        # `predict` may have written one mask in several formats.
        if other != path and made_from(other) != made_from(path):
            raise UsageError(f"{other} and {path} are named after one case. Remove one.")
    if not named:
        raise UsageError(f"{folder} is not a folder that holds masks or scans. Check the path.")
    return named


def _named(paths: dict[str, str], *ids: str) -> str | None:
    names = (name for id in ids for name in (files.stem(mask_file_name(id)), id))
    return next((paths[name] for name in names if name in paths), None)


def _require_equal_grids(pairs: list[Pair], align: bool) -> None:
    unequal = []
    for case, predictions in pairs:
        for path in filter(None, predictions if case.annotations else ()):
            truth = None
            try:
                with named_faults(path):
                    if is_dicom_annotation(path):
                        continue
                    predicted, truth = open_scan(path), reference_of(case, predictions)[0]
                    # One that only lacks its last slices is not cropped, but wrong.
                    pads = not starts_alike(predicted, truth)
                    place(predicted, "mask", truth, truth.grid.in_ras_order(), align, pads=pads)
            except BadCase as error:  # Any other fault is named when the case is scored.
                if truth and error.finding.code == "other-grid":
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
