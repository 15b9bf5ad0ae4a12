"""`python -m prep list`: writes the cases as understood to a CSV that `--input` takes."""

from collections.abc import Iterator, Sequence

from prep.core.findings import Finding, UsageError, counted
from prep.core.logs import log_findings, progress_bar
from prep.core.manifest import NO_MASK
from prep.core.storage import Storage
from prep.core.text import csv_text
from prep.outputs import Outputs
from prep.sources.case import TEST, UNUSED_FILES, Case, ListingOptions, Source
from prep.sources.discover import unread_headers
from prep.sources.headers import Headers
from prep.sources.listing import list_scans, list_source
from prep.sources.table import NOTE, column_name
from prep.sources.tree import case_files

# Columns for the reader, which conversion passes over.
_NOTES = [
    NOTE + name for name in ("series", "structures", "problem", "where", "passed over", "why")
]
_SERIES, _STRUCTURES, _PROBLEM, _WHERE, _PASSED_OVER, _WHY = _NOTES
_MOST_NAMES = 60

_Row = dict[str, object]


def write_list(
    storage: Storage, path: str, output: str, options: ListingOptions, overwrite: bool
) -> None:
    """Writes the table, and prints the problems and the names of the structures."""
    outputs = Outputs(storage, "list", overwrite)
    outputs.claim([output], [path, options.structures, options.table])
    _read_headers(storage, path, options)
    source = _list_cases(storage, path, options)
    outputs.claim([output], case_files(storage, source.cases))
    outputs.write(output, csv_text(_table(source)))

    faults = [case.fault.of_case(case.id) for case in source.cases if case.fault]
    log_findings([*source.description.warnings, *_lost_declarations(source), *faults])
    structures = source.description.names
    for structure in structures[:_MOST_NAMES]:
        becomes = (
            "" if structure.label == structure.name else f" → {structure.label or 'background'}"
        )
        print(f"  {structure.name}: {counted(structure.cases, 'case')}{becomes}")
    if len(structures) > _MOST_NAMES:
        print(f"  and {len(structures) - _MOST_NAMES:,} rarer names, which the CSV has")
    print(
        f"Listed {counted(len(source.cases), 'case')}, {len(faults):,} with a problem, in "
        f"{output}; layout: {source.description.layout}."
    )


def _read_headers(storage: Storage, path: str, options: ListingOptions) -> None:
    """Reads a large export's headers into the cache ahead of listing, to show the progress."""
    batches = unread_headers(storage, path, options)
    if batches:
        with progress_bar("Reading headers", sum(len(batch.names) for batch in batches)) as bar:
            for batch in batches:
                Headers(storage, batch.keywords, options.cache).read(batch)
                bar.update(len(batch.names))


def _list_cases(storage: Storage, path: str, options: ListingOptions) -> Source:
    """Lists SOURCE. With no annotations it lists as `predict` does, to show whose each id is."""
    try:
        return list_source(storage, path, options, limits_labels=False)
    except UsageError as error:
        if options.structures or options.label_pattern:
            raise
        channels = max(1, len(options.series), len(options.image_patterns))
        try:
            source = list_scans(storage, path, options, [""] * channels)
        except UsageError:
            raise error from None
        cause = f"the scans are listed as for prediction, as {error}".rstrip(".")
        log_findings([Finding("not-listed", cause, "To predict, nothing is needed.")])
        return source


def _lost_declarations(source: Source) -> list[Finding]:
    """Returns a warning if dataset.json declares something that a CSV cannot hold."""
    declared = source.description
    if not declared.modalities and (not declared.labels or declared.names or declared.spec):
        return []
    cause = "the list cannot hold the labels, regions and modalities of dataset.json"
    return [Finding("not-listed", cause, "Convert it with --labels dataset.json and --modality.")]


def _table(source: Source) -> list[Sequence[object]]:
    """Returns the header, a row for each case, and a row for each file that was passed over."""
    images = _image_columns(source)
    spellings: dict[str, str] = {}
    rows = [_case_row(case, source, images, spellings) for case in source.cases]
    rows += _unused_rows(source)
    names = [name for row in rows for name in row if not name.startswith(NOTE)]
    labels = [name for name in names if name.startswith("label")] or ["label"]
    columns = [*dict.fromkeys(["case", *images, *labels, *names]), *_NOTES]
    return [columns, *([row.get(name, "") for name in columns] for row in rows)]


def _image_columns(source: Source) -> list[str]:
    count = max(len(case.images) for case in source.cases)
    if count < 2:
        return ["image"]
    names = source.description.channel_names
    return [f"image_{name}" for name in (names if len(names) == count else range(count))]


def _case_row(case: Case, source: Source, images: list[str], spellings: dict[str, str]) -> _Row:
    """Returns a case's row. `spellings` keeps each structure's column as it was first spelt."""
    masks = [path for name, path in case.annotations if not name]
    fault = case.fault
    # An ambiguous choice is left open, or handing the list back would settle it in silence.
    is_open = fault is not None and (
        fault.code in ("dicom-series", "damaged-file")
        or (fault.code == "ambiguous-files" and len(masks) == 1 and bool(case.images))
        or len(case.images) != len(images)
    )
    scans = [str(image) for image in case.images]
    return {
        "case": case.id,
        **({} if is_open else dict(zip(images, scans, strict=False))),
        **_numbered("label", masks),
        **{
            f"label_{spellings.setdefault(column_name(name), name)}": path
            for name, path in case.annotations
            if name
        },
        **_numbered("registration", case.registrations),
        "patient": case.patient or "",
        "fold": {TEST: "test", NO_MASK: "unlabelled", None: ""}.get(case.fold, case.fold),
        **case.covariates,
        _SERIES: "; ".join(filter(None, map(source.series_titles.get, scans))),
        _STRUCTURES: "; ".join(dict.fromkeys(name for name, _ in case.structures or ())),
        _PROBLEM: f"{fault.cause}. {fault.remedy}" if fault else "",
        _WHERE: case.place if fault else "",
    }


def _numbered(column: str, paths: Sequence[str]) -> _Row:
    """Spreads paths over the columns `column`, `column.2`, `column.3` and so on."""
    return {f"{column}.{n}" if n > 1 else column: path for n, path in enumerate(paths, 1)}


def _unused_rows(source: Source) -> Iterator[_Row]:
    for path, why in source.unused:
        yield {
            _SERIES: source.series_titles.get(path, ""),
            _PASSED_OVER: path,
            _WHY: why.rstrip(","),
        }
    if not source.unused:
        for warning in source.description.warnings:
            if warning.code in UNUSED_FILES:
                yield {_PASSED_OVER: warning.file, _WHY: warning.cause}
