"""A CSV with a row for each case, as a program writes it or as a spreadsheet saves it."""

import csv
import io
import os
import re
import shlex
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

from prep.core.findings import Finding, UsageError, first_few
from prep.core.manifest import NO_MASK
from prep.core.storage import Storage, absolute, read_text, scheme_of
from prep.io.files import mentions_scan, suffix
from prep.io.scan import parse_scan_ref
from prep.sources.case import (
    TEST,
    Case,
    Contents,
    Description,
    ListingOptions,
    Source,
    lacking,
)
from prep.sources.columns import PATIENT_COLUMN, is_impersonal, key_columns, with_decimal_points

TABLE_LAYOUT = "CSV"
SUFFIXES = (".csv", ".tsv", ".txt")
_OWN_COLUMNS = ("case", "label", "patient", "fold")
_MAX_FOLD = 999
# A column that starts so is for the reader alone.
NOTE = "#"
_FURTHER_LABEL = re.compile(r"label\.\d+")
_REGISTRATION = re.compile(r"registration(\.\d+)?")
_TEST_WORDS = ("test", "testing")
_UNLABELLED = re.compile("unlabell?ed", re.IGNORECASE)
_PATH = re.compile(r"(/|\.\.?[/\\]|[A-Za-z]:\\|\w+://).+|.+\.gz", re.IGNORECASE)
_START_BYTES = 1 << 16

Row = dict[str, str]


class Sheet(NamedTuple):
    """A table as read: each column with its spelling, and the rows by line number."""

    path: str
    columns: dict[str, str]
    rows: dict[int, Row]
    delimiter: str


def list_table(storage: Storage, path: str, options: ListingOptions, contents: Contents) -> Source:
    """Lists a case for each row, with the further columns that are safe to store."""

    def is_header(names: Collection[str]) -> bool:
        return "case" in names and (not contents.has_images or any(map(_is_image, names)))

    needed = "image (or image_<channel>)" if contents.has_images else "label"
    sheet = read_sheet(storage, path, is_header, f"the columns case and {needed}")
    columns, rows = sheet.columns, sheet.rows
    joined = read_joined(storage, absolute(options.table)).columns if options.table else ()
    dropped, named = named_columns(options, [*columns, *joined], path)
    images = [name for name in columns if _is_image(name) and name not in dropped]
    if not images and contents.has_images:
        raise UsageError(f"--drop-columns leaves {path} with no image column. Keep one.")
    if "image" in images and len(images) > 1:
        raise UsageError(
            f"{path} has the columns {first_few(images)}. Use either image, or one image_<channel> "
            "for each channel; rename any that is not a scan, or pass it to --drop-columns."
        )
    labels = _label_columns(storage, columns, list(rows.values()), dropped, path)
    is_marked = (
        _UNLABELLED.fullmatch(row.get("split") or row.get("fold", "")) for row in rows.values()
    )
    if contents.has_masks and "label" not in columns and not labels and not all(is_marked):
        raise UsageError(
            f"{path} has the columns {first_few(columns, 12)}, but no label column with the masks."
        )
    # A column of that name may as well hold a fact about the patient.
    registrations = [
        name
        for name in filter(_REGISTRATION.fullmatch, columns)
        if name not in dropped
        and _hold_paths(storage, [row[name] for row in rows.values() if row[name]], path)
    ]
    _settle_own_columns(list(rows.values()), columns, dropped)
    used = *_OWN_COLUMNS, *images, *labels, *registrations, *dropped
    further = [name for name in columns if name not in used]
    # Prediction and scores use only the columns that the model or --by names.
    allowed = named if contents.is_stored else further
    kept, warnings = covariates_of(storage, list(rows.values()), further, allowed, sheet)
    cases = [
        _case(row, line, images, labels, registrations, kept, path) for line, row in rows.items()
    ]
    channels = () if images == ["image"] else tuple(name.removeprefix("image_") for name in images)
    has_folds = any(name in columns and name not in dropped for name in ("fold", "split"))
    description = Description(
        TABLE_LAYOUT, channels, columns=tuple(kept), warnings=tuple(warnings), has_folds=has_folds
    )
    return Source(description, tuple(cases))


def column_name(cell: str) -> str:
    """Returns a header cell in lower case, with underscores for spaces."""
    return re.sub(r"\s+", "_", cell.strip().lower())


def read_joined(storage: Storage, path: str) -> Sheet:
    """Reads the spreadsheet of `--table`."""
    if path.lower().endswith((".xlsx", ".xls", ".ods")):
        raise UsageError(f"{path} is a workbook. Save its sheet as CSV UTF-8, and give that.")
    return read_sheet(storage, path, key_columns, "a column case, patient or id")


def named_columns(
    options: ListingOptions, columns: Collection[str] | None = None, path: str = ""
) -> tuple[list[str], list[str]]:
    """Returns the columns to drop and those to keep. They must be among `columns`, if given."""
    dropped = list(map(column_name, options.drop_columns))
    kept = list(map(column_name, options.keep_columns))
    for flag, names in (("--drop-columns", dropped), ("--keep-columns", kept)):
        if columns is not None and (unknown := [name for name in names if name not in columns]):
            has = first_few(columns, 20) or "no columns: it applies to a CSV, --table or a pattern"
            raise UsageError(f"{flag} names {first_few(unknown)}, but {path} has {has}.")
    return dropped, kept


def _label_columns(
    storage: Storage, columns: dict[str, str], rows: list[Row], dropped: list[str], path: str
) -> dict[str, str]:
    """Finds the columns of further annotations, each with its one structure's name or none.

    In a row that has a whole mask, `label_<name>` is some other fact about that mask.
    """
    labels = {}
    for name in (name for name in columns if name not in dropped):
        filled = [row for row in rows if row[name]]
        if _FURTHER_LABEL.fullmatch(name):
            labels[name] = ""
        elif name.startswith("label_") and not any(row.get("label") for row in filled):
            values = [row[name] for row in filled]
            if _hold_paths(storage, values, path) if values else "label" not in columns:
                labels[name] = columns[name][len("label_") :].strip() or name
    return labels


def _is_image(column: str) -> bool:
    return column == "image" or column.startswith("image_")


def _records(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    # Strict, because a stray quote would otherwise swallow the cases after it.
    reader = csv.reader(
        io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    for cells in reader:
        if any(cell.strip() for cell in cells):
            yield reader.line_num, [cell.strip() for cell in cells]


def read_sheet(
    storage: Storage, path: str, is_header: Callable[[Collection[str]], object], needed: str
) -> Sheet:
    """Reads a table from its header on, as titles may stand above that."""
    if b"\0" in (storage.read(path, _START_BYTES) if storage.is_file(path) else b""):
        raise UsageError(f"{path} is not UTF-8 text, as it holds zero bytes. Save it as CSV UTF-8.")
    lines = io.StringIO(read_text(storage, path), newline="").readlines()
    for start, line in enumerate(lines[:100]):
        for delimiter in ",;\t|":
            header = [column_name(cell.strip().strip('"')) for cell in line.split(delimiter)]
            if is_header(header):
                try:
                    records = [
                        (start + n, cells)
                        for n, cells in _records("".join(lines[start:]), delimiter)
                    ]
                except csv.Error as error:
                    raise UsageError(
                        f"{path} is not valid CSV: {error}. Look for a stray quote."
                    ) from None
                columns, rows = _rows(records, path)
                if not is_header(columns):
                    raise UsageError(
                        f"the header of {path} has the columns {first_few(columns)}. Look for a "
                        "stray quote."
                    )
                return Sheet(path, columns, rows, delimiter)
    # Only a line that may be a header is shown, as a case's row may name a patient.
    first = "".join(lines[:1]).strip()
    is_row = re.search(r"[/\\]", first) or mentions_scan(first)
    told = "Its first row names files." if is_row else f"It starts with: {first[:80]!r}"
    raise UsageError(f"{path} has no header row with {needed}. {told}")


def _rows(records: list[tuple[int, list[str]]], path: str) -> tuple[dict[str, str], dict[int, Row]]:
    header = [column_name(cell) for cell in records[0][1]]
    columns = [name for name in header if name and not name.startswith(NOTE)]
    if twice := [name for name, count in Counter(columns).items() if count > 1]:
        raise UsageError(f"{path} has the column {first_few(twice)} twice. Rename or remove one.")
    rows = {}
    for line, cells in records[1:]:
        if any(cells[len(header) :]):
            raise UsageError(
                f"{path}, line {line}: {len(cells)} cells under a header of {len(header)}. "
                "Put quotes around any value that holds the delimiter."
            )
        if [column_name(cell) for cell in cells] != header:  # Joined files repeat their header.
            rows[line] = dict.fromkeys(header, "") | dict(zip(header, cells, strict=False))
    if any(name.startswith(NOTE) for name in header):  # As `prep list` writes it.
        own = [name for name in columns if name.startswith(("case", "image", "label"))] or columns
        rows = {n: _unguarded(row) for n, row in rows.items() if any(map(row.get, own))}
    spelt = dict(zip(header, records[0][1], strict=True))
    return {name: spelt[name] for name in columns}, rows


def _unguarded(row: Row) -> Row:
    """Removes the quote that keeps a spreadsheet from running a cell as a formula."""
    return {name: re.sub(r"^'(?=[-=+@])", "", cell) for name, cell in row.items()}


def _resolved(cell: str, path: str) -> str:
    return absolute(cell.replace("\\", "/"), os.path.dirname(path))


def _case(
    row: Row,
    line: int,
    images: list[str],
    labels: dict[str, str],
    registrations: list[str],
    kept: list[str],
    path: str,
) -> Case:
    if not row["case"]:
        raise UsageError(f"{path}, line {line}: the case cell is empty. Give the case an id.")
    empty = [name for name in images if not row[name]]
    return Case(
        id=row["case"],
        images=() if empty else tuple(parse_scan_ref(_resolved(row[c], path)) for c in images),
        annotations=tuple(
            (name, _resolved(row[column], path))
            for column, name in {"label": "", **labels}.items()
            if row.get(column)
        ),
        patient=row.get("patient") or None,
        fold=fold_of(row, f"{path}, line {line}"),
        registrations=tuple(_resolved(row[name], path) for name in registrations if row[name]),
        covariates={name: row[name] for name in kept},
        fault=lacking(first_few(empty), f"Fill the cell on line {line}.", path) if empty else None,
    )


def fold_of(row: Row, where: str) -> int | None:
    """Returns the fold that a row's columns fold and split give its case, if any."""
    cell = row.get("fold", "")
    if cell.lower() in _TEST_WORDS or row.get("split", "").lower() in _TEST_WORDS:
        return TEST
    if _UNLABELLED.fullmatch(cell) or _UNLABELLED.fullmatch(row.get("split", "")):
        return NO_MASK
    if cell.lower() in ("", "train", "training"):
        return None
    whole = re.fullmatch(r"(\d{1,9})([.,]0*)?", cell)
    if not whole or int(whole[1]) > _MAX_FOLD:
        raise UsageError(
            f"{where}: the fold is {cell!r}. "
            f"Use a whole number from 0 to {_MAX_FOLD}, test or unlabelled, or leave it empty."
        )
    return int(whole[1])


def _hold_paths(storage: Storage, values: list[str], path: str) -> bool:
    """Tells whether values are paths. A slash may be a date's, so a few are looked up."""
    sample = sorted({value for value in values if not scheme_of(value)})[:10]
    places = [_resolved(value, path) for value in sample if re.search(r"\w[/\\]\w", value)]
    existing = sum(storage.is_file(place) or storage.is_folder(place) for place in places)
    named = sum(bool(suffix(value) or _PATH.fullmatch(value)) for value in values)
    return 2 * named > len(values) or 2 * existing > len(sample)


def _settle_own_columns(rows: list[Row], columns: Collection[str], dropped: list[str]) -> None:
    """Fills `patient` from a column such as patient_id. It groups scans even if it is dropped."""
    alike = [name for name in ("patient", *columns) if PATIENT_COLUMN.fullmatch(name)]
    patient = next((name for name in alike if any(row.get(name) for row in rows)), "patient")
    for row in rows:
        row["patient"] = row.get(patient, "")
        if "fold" in dropped:
            row["fold"] = ""


def covariates_of(
    storage: Storage, rows: list[Row], names: Sequence[str], allowed: Collection[str], sheet: Sheet
) -> tuple[list[str], list[Finding]]:
    """Returns the columns to store, and warnings. Their numbers in `rows` get decimal points."""
    path = sheet.path
    kept, warnings = [], []
    patients = [row["patient"] or row["case"] for row in rows]
    for name in names:
        values = [row[name] for row in rows]
        if _hold_paths(storage, list(filter(None, values)), path):
            cause = f"the column {name} holds paths, and is not stored"
            remedy = "Call it image_<channel> if it is a channel."
            warnings.append(Finding("column", cause, remedy, path))
            continue
        read = with_decimal_points(values, sheet.delimiter)
        values = values if isinstance(read, str) else read
        if name not in allowed and not is_impersonal(name, values, patients):
            cause = f"the column {name} may identify someone, so it is not stored"
            remedy = f"If it is safe and you need it, pass --keep-columns {shlex.quote(name)}."
            warnings.append(Finding("personal-column", cause, remedy, path))
            continue
        if isinstance(read, str):
            cause = f"{read} in the column {name} may be a decimal or thousands; it is kept as text"
            remedy = "Write numbers with a decimal point and no grouping."
            warnings.append(Finding("column", cause, remedy, path))
        kept.append(name)
        for row, value in zip(rows, values, strict=True):
            row[name] = value
    return kept, warnings
