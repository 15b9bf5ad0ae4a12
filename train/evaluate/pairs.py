"""Lists the truth's cases, finds each one's predictions, and settles how they are read."""

import os
from collections.abc import Callable, Container, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import msgspec

from prep.core.findings import Finding, UsageError
from prep.core.storage import Storage, require_local
from prep.io import files
from prep.sources.case import (
    Annotations,
    Case,
    Contents,
    Description,
    Labels,
    ListingOptions,
    Source,
    whole_mask,
)
from prep.sources.coded_ids import Aliases
from prep.sources.columns import is_impersonal
from prep.sources.dataset_json import read_labels_file
from prep.sources.discover import is_published
from prep.sources.headers import Headers
from prep.sources.joined import with_columns, without_row
from prep.sources.labels import as_painted
from prep.sources.layouts.paired import image_folder
from prep.sources.layouts.root import Root
from prep.sources.listing import label_truth, list_truth
from prep.sources.patients import with_patients
from prep.sources.spec import Entry, read_spec
from prep.sources.table import column_name
from train.evaluate.groups import BUILT_IN_COLUMNS, checked_columns, column_of, groups_of
from train.evaluate.masks import Truth, first_path, require_equal_grids, truth_in_files
from train.evaluate.matching import (
    LabelMapping,
    foreground,
    label_mapping,
    labels_beside,
    maps_values,
    matched_files,
)
from train.evaluate.predictions import find_predictions, name_among, named_masks, scans_by_stem
from train.evaluate.seen import seen_cases

# The listing's warnings that bear on a score.
_RELEVANT_WARNINGS = ("not-listed", "near-spelling", "partly-labelled", "mask-values", "table")
_MOST_GROUPS = 200


@dataclass(frozen=True)
class Request:
    """What `evaluate` is asked to score. The fields are its options."""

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
    predicted_pattern: str | None = None
    # If the predictions were made for this request: each model's name, and its digest.
    models: tuple[tuple[str, str], ...] = ()
    # For each folder, how its masks become the labels. `find_pairs` settles it.
    mappings: tuple[LabelMapping, ...] = (LabelMapping(), LabelMapping())

    @property
    def titles(self) -> tuple[str, ...]:
        """Names the predictions in the results. Two models go by their own names."""
        return tuple(name for name, _ in self.models) if self.models[1:] else self.predictions


class Pair(NamedTuple):
    """A true case, with its prediction's files, if any, in each folder."""

    case: Case
    predictions: tuple[Annotations, ...]
    # For a case that lies in a data set's records, and not in files.
    stored: Callable[[], Truth] | None = None

    @property
    def paths(self) -> list[str | None]:
        return list(map(first_path, self.predictions))

    def truth(self) -> Truth:
        return self.stored() if self.stored else truth_in_files(self.case, self.paths)


class Pairs(NamedTuple):
    """The cases to score, and the truth's labels, which have no names if none are declared."""

    pairs: list[Pair]
    labels: Labels
    warnings: list[Finding]
    # The number of cases that `only_predicted` leaves out.
    left_out: int
    # The ids of the cases that are not among `pairs`, as a model was trained on their patients.
    trained_on: tuple[str, ...] = ()


def find_pairs(storage: Storage, request: Request) -> tuple[Request, Pairs]:
    """Returns the request with its columns and label mappings settled, and the cases to score."""
    folders = request.predictions
    if len(folders) > 2:
        raise UsageError("--predictions is given more than twice. Compare two folders at a time.")
    spec_text = request.predicted_structures
    predicted_spec = read_spec(storage, spec_text) if spec_text else ()
    declared = [labels_beside(storage, folder) for folder in folders]
    model_labels = [as_painted(labels) if labels else None for labels in declared]
    named = [named_masks(storage, folder) for folder in folders]

    planned = _planned(request, predicted_spec, model_labels[0])
    source = _list_truth(storage, request, planned, named[0])
    for scan in (scan for case in source.cases for scan in case.scans if isinstance(scan, str)):
        require_local(scan)
    by = _group_columns(request, source)
    cases = _with_safe_columns(source, [*request.listing.keep_columns, *map(column_of, by)])
    cases = _with_images(storage, cases, request.images) if request.images else cases
    labels = source.description.labels or Labels({})
    labels = msgspec.structs.replace(labels, ignore=request.ignore_label or labels.ignore)

    output, cache = os.path.abspath(request.output), request.listing.cache
    options = ListingOptions(label_pattern=request.predicted_pattern, output=output, cache=cache)
    warnings: list[Finding] = []
    seen: set[str] = set()
    sides, mappings = [], []
    for folder, by_name, predicted in zip(folders, named, model_labels, strict=True):
        found = find_predictions(storage, folder, by_name, options, cases, request.truth)
        cases = list(map(_also_hiding, cases, found.hidden))
        mapping = label_mapping(folder, labels, predicted, source.description.spec, predicted_spec)
        masks, unmatched = matched_files(folder, found.masks, cases, mapping)
        paths = list(map(first_path, masks))
        ids, doubts = seen_cases(storage, folder, cases, paths, request.only_predicted)
        seen |= ids
        warnings += [*found.warnings, *unmatched, *doubts, *mapping.warnings]
        sides.append(masks)
        mappings.append(mapping)
    trained_on = tuple(case.id for case in cases if case.id in seen)
    pairs = [
        Pair(case, tuple(predictions))
        for case, *predictions in zip(cases, *sides, strict=True)
        if case.id not in seen and (any(predictions) or not request.only_predicted)
    ]
    require_equal_grids(((pair.case, pair.paths) for pair in pairs), request.align)

    has_numbers = any(not name for masks in sides for mask in masks for name, _ in mask)
    of_truth = [
        warning
        for warning in source.description.warnings
        if warning.code in _RELEVANT_WARNINGS
        and (has_numbers or not warning.cause.startswith("the predictions' values"))
    ]
    left_out = len(cases) - len(trained_on) - len(pairs)
    request = replace(request, by=by, mappings=tuple(mappings))
    return request, Pairs(pairs, labels, of_truth + warnings, left_out, trained_on)


def _group_columns(request: Request, source: Source) -> tuple[str, ...]:
    cases = source.cases
    built_in = [n for n in BUILT_IN_COLUMNS if any(getattr(c, n) is not None for c in cases)]
    columns = checked_columns(request.by, [*source.description.columns, *built_in], request.truth)
    for column in columns:
        count = len(groups_of(cases, column))
        if count > _MOST_GROUPS:
            raise UsageError(
                f"--by {column} would make {count:,} groups, over the limit of {_MOST_GROUPS}. "
                "Add a column that groups its values."
            )
    return columns


def _list_truth(
    storage: Storage, request: Request, planned: dict[int, str], predicted: Container[str]
) -> Source:
    """Lists the truth, which is one mask, a folder of masks or any source of conversion."""
    path = request.truth
    options = msgspec.structs.replace(
        request.listing,
        output=os.path.abspath(request.output),
        labels=read_labels_file(storage, request.labels) if request.labels else None,
        planned=planned,
    )
    if storage.is_file(path) and files.suffix(path):
        masks = {files.stem(path): path}
        declared = None
    elif _holds_plain_masks(storage, path, options):
        masks = scans_by_stem(storage, path)
        declared = labels_beside(storage, path)
    else:
        return list_truth(storage, path, options)
    aliases = Aliases()
    cases = tuple(
        _plain_case(name, os.path.abspath(mask), aliases.ids_of(name), predicted)
        for name, mask in masks.items()
    )
    source = Source(Description("plain masks", labels=declared), cases)
    headers = Headers(storage, (), options.cache)
    root = Root(storage, path, options, Contents(has_images=False), [], headers)
    source, unjoined = with_columns(source, root)
    source = without_row(source, unjoined, options.table)
    unnamed = with_patients(source.cases, [""] * len(cases), "", to_convert=False)
    return label_truth(storage, source.with_cases(unnamed), options)


def _plain_case(name: str, path: str, coded: Sequence[str], predicted: Container[str]) -> Case:
    """Makes a mask's case. One named after a patient's folder takes its prediction's coded id."""
    if id := next((id for id in coded if id in predicted), None):
        return Case(
            id, (), whole_mask(path), other_ids=(name,), hidden=(name, os.path.basename(path))
        )
    return Case(name, (), whole_mask(path), other_ids=tuple(coded))


def _planned(request: Request, spec: Sequence[Entry], predicted: Labels | None) -> dict[int, str]:
    """Returns the values that the truth's named structures take if --structures gives none."""
    if request.listing.structures:
        return {}
    if spec and not maps_values(spec):
        return dict(enumerate(["background", *(entry.label for entry in spec)]))
    return {0: "background", **foreground(predicted)} if predicted else {}


def _holds_plain_masks(storage: Storage, folder: str, options: ListingOptions) -> bool:
    if options.layout in ("paired", "folders", "dicom") or options.label_pattern:
        return False
    entries = storage.list(folder)
    names = files.scan_names(entries.files)
    dicom = [f"{folder}/{name}" for name in names if files.suffix(name) in files.DICOM_SUFFIXES]
    reads = Headers(storage, (), options.cache).of(dicom).values()
    has_images = any(read.header.kind == "image" for read in reads)
    if not names or has_images or image_folder(entries.folders):
        return False
    return not is_published(storage, folder)


def _with_safe_columns(source: Source, named: Sequence[str]) -> list[Case]:
    """Keeps the columns that conversion would store, and those that the user has `named`."""
    cases, asked_for = source.cases, set(map(column_name, named))
    patients = [case.patient or case.id for case in cases]
    kept = [
        name
        for name in source.description.columns
        if name in asked_for
        or is_impersonal(name, [case.covariates.get(name, "") for case in cases], patients)
    ]
    return [
        msgspec.structs.replace(case, covariates={n: case.covariates.get(n, "") for n in kept})
        for case in cases
    ]


def _also_hiding(case: Case, parts: Sequence[str]) -> Case:
    return msgspec.structs.replace(case, hidden=(*case.hidden, *parts))


def _with_images(storage: Storage, cases: Sequence[Case], folder: str) -> list[Case]:
    """Gives each case the scan of `--images` that is named after it."""
    images = scans_by_stem(storage, folder)
    if not images:
        raise UsageError(f"{folder} is not a folder that holds masks or scans. Check the path.")
    names = [name_among(images, case.id, f"{case.id}_0000", *case.other_ids) for case in cases]
    return [
        msgspec.structs.replace(case, images=(images[name],)) if name else case
        for case, name in zip(cases, names, strict=True)
    ]
