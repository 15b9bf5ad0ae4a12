"""Gives the cases of any layout their columns: those of `--table`, and those that patterns name."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from prep.core.advice import as_typed
from prep.core.findings import Finding, UsageError, counted, first_few
from prep.core.storage import Storage, absolute
from prep.io import files
from prep.sources.case import TEST, Case, Source
from prep.sources.coded_ids import Aliases
from prep.sources.columns import PATIENT_COLUMN, key_columns
from prep.sources.headers import Headers
from prep.sources.layouts.root import Root
from prep.sources.patients import tags_of
from prep.sources.safe_names import is_safe, siblings_of
from prep.sources.table import (
    TABLE_LAYOUT,
    Row,
    Sheet,
    covariates_of,
    fold_of,
    named_columns,
    read_joined,
)

# Files of a case that are tried, until one has a patient's id.
_MOST_TRIES = 12


def with_columns(source: Source, root: Root) -> tuple[Source, list[int]]:
    """Stores the columns that are safe. Also returns the places of the cases that have no row."""
    options = root.options
    is_table = source.description.layout == TABLE_LAYOUT
    sheet = read_joined(root.storage, absolute(options.table)) if options.table else None
    if not is_table:  # A CSV's own columns have been judged already.
        in_paths = source.description.columns
        known = [*in_paths, *(sheet.columns if sheet else ())]
        named_columns(options, known, options.table or root.path)
        if in_paths:
            rows = [[(0, case.covariates)] for case in source.cases]
            bare = [replace(case, covariates={}) for case in source.cases]
            source = source.with_cases(bare).described(columns=())
            source = _with_rows(source, root, Sheet(root.path, {}, {}, ","), rows, in_paths)
    return _with_table(source, root, sheet) if sheet else (source, [])


def without_row(source: Source, places: Sequence[int], table: str | None) -> Source:
    """Warns of the cases that have no row. It is called once their ids may be shown."""
    if not places:
        return source
    ids = first_few(sorted(source.cases[place].id for place in places), 20)
    cause = f"the table has no row for {counted(len(places), 'case')}: {ids}"
    remedy = "Add their rows. Until then, their columns are empty."
    return source.with_warnings(Finding("table", cause, remedy, table or ""))


def without_case(source: Source, table: str | None) -> Source:
    """Warns of the rows that belong to no case."""
    if not (idle := source.idle_rows):
        return source
    cause = f"no case belongs to {counted(len(idle), 'row')} of the table: {_told(idle)}"
    return source.with_warnings(
        Finding("table", cause, "Check how the ids are spelt.", table or "")
    )


def _with_table(source: Source, root: Root, sheet: Sheet) -> tuple[Source, list[int]]:
    by_case, by_patient, has_dicom = _names(source.cases, root.storage)
    keys = key_columns(sheet.columns)
    patient = next((name for name in keys if PATIENT_COLUMN.fullmatch(name)), "")
    key, lines = _match(sheet, patient, by_case, by_patient)
    shown = _shown({line: row[key or keys[0]] for line, row in sheet.rows.items()}, has_dicom)
    if key is None and root.contents.is_unlabelled:
        return replace(source, idle_rows=shown), []
    if key is None:
        ids = _shown(dict(enumerate(case.id for case in source.cases)), has_dicom)
        raise UsageError(
            f"no row of {sheet.path} names a case or a patient of SOURCE. Its column "
            f"{sheet.columns[keys[0]]} has {first_few(shown.values(), 3) or 'no rows'}, and the "
            f"cases are {first_few(ids.values(), 3)}. `{as_typed('voxshard list')}` "
            "shows what each case and patient is called."
        )
    rows = [
        [(n, sheet.rows[n] | {"patient": sheet.rows[n].get(patient, "")}) for n in of_case]
        for of_case in lines
    ]
    names = [name for name in sheet.columns if name not in (key, patient)]
    if twice := set(names).intersection(source.description.columns):
        raise UsageError(
            f"both SOURCE and {sheet.path} have the column {first_few(twice)}. Rename one."
        )
    source = _with_rows(
        source, root, sheet, rows, names, regroups=not PATIENT_COLUMN.fullmatch(key)
    )

    used = {line for of_case in lines for line in of_case}
    source = replace(source, idle_rows={line: shown[line] for line in shown if line not in used})
    if doubled := {line: shown[line] for of_case in lines if of_case[1:] for line in of_case}:
        cause = f"the table has several rows for one case or patient, which agree: {_told(doubled)}"
        warning = Finding("table", cause, "Check the ids, and keep one.", sheet.path)
        source = source.with_warnings(warning)
    return source, [place for place, of_case in enumerate(lines) if not of_case]


def _with_rows(
    source: Source,
    root: Root,
    sheet: Sheet,
    rows: Sequence[Sequence[tuple[int, Row]]],
    names: Sequence[str],
    *,
    regroups: bool = False,
) -> Source:
    """Gives each case its patient, its fold and the columns `names`, from its rows by line."""
    dropped, allowed = named_columns(root.options)
    names = [name for name in names if name not in dropped]
    further = [name for name in names if name not in ("case", "patient", "fold")]
    cells = [
        [
            {name: row[name] for name in names}
            | {"case": case.id, "patient": row.get("patient") or case.patient or ""}
            for _, row in of_case
        ]
        for case, of_case in zip(source.cases, rows, strict=True)
    ]
    every = [row for of_case in cells for row in of_case]
    allowed = allowed if root.contents.is_stored else further
    kept, warnings = covariates_of(root.storage, every, further, allowed, sheet)

    cases = []
    patients: dict[str | None, str] = {}
    for case, of_case, numbered in zip(source.cases, cells, rows, strict=True):
        lines = [line for line, _ in numbered]
        _require_agreement(of_case, [*kept, "patient", "fold", "split"], lines, sheet.path)
        row = of_case[0] if of_case else {}
        fold = fold_of(row, f"{sheet.path}, line {lines[0]}" if any(lines) else sheet.path)
        patient = row.get("patient") if regroups or not case.patient else None
        if patient and case.patient not in (None, patient):
            patients[case.patient] = patient
        cases.append(
            replace(
                case,
                patient=patient or case.patient,
                fold=case.fold if fold is None or case.fold == TEST else fold,
                covariates=case.covariates | {name: row.get(name, "") for name in kept},
            )
        )
    # A scan that has no row stays with its patient's other scans.
    cases = [
        replace(case, patient=patients.get(case.patient, case.patient))
        if case.patient == listed.patient
        else case
        for case, listed in zip(cases, source.cases, strict=True)
    ]
    description = source.description
    has_folds = description.has_folds or "fold" in names or "split" in names
    described = source.described(columns=(*description.columns, *kept), has_folds=has_folds)
    return described.with_cases(cases).with_warnings(*warnings)


def _require_agreement(
    rows: Sequence[Row], names: Iterable[str], lines: Sequence[int], path: str
) -> None:
    if differing := [name for name in names if len({row.get(name) for row in rows}) > 1]:
        raise UsageError(
            f"{path}, lines {first_few(lines)}: these rows name one case or patient, but differ "
            f"in {first_few(set(differing))}. Keep one row, give each scan its own under a column "
            "case, or pass those columns to --drop-columns."
        )


def _names(
    cases: Sequence[Case], storage: Storage
) -> tuple[list[list[str]], list[list[str]], bool]:
    """Lists all that a table may call each case, and its patient, and tells if any is DICOM."""
    # Not cached, as the tag is personal.
    headers = Headers(storage, ["PatientID"], "")
    aliases = Aliases()
    by_case, by_patient, has_dicom = [], [], False
    for case in cases:
        tags = tags_of(case, headers)
        has_dicom |= bool(tags.files)
        own = [case.id, *case.other_ids[:1], *tags.series_ids[:1], *aliases.ids_of(case.id)]
        read = (headers.of([path])[path].header for path in tags.files[:_MOST_TRIES])
        in_tags = next(filter(None, (header.tag("PatientID") for header in read)), "")
        patient = [case.patient, os.path.basename(case.patient)] if case.patient else own
        by_case.append([*own, *(os.path.basename(str(image)) for image in case.images[:1])])
        by_patient.append([in_tags, *patient, *case.other_ids[1:2]])
    return by_case, by_patient, has_dicom


def _match(
    sheet: Sheet, patient: str, by_case: list[list[str]], by_patient: list[list[str]]
) -> tuple[str | None, list[list[int]]]:
    """Finds the first column that names any case, and the lines that each case has by it."""
    for key in key_columns(sheet.columns):
        own = {line: row[key] for line, row in sheet.rows.items() if row[key]}
        # Where patients' cases are called alike, an id starts with the patient.
        longer = {line: f"{sheet.rows[line][patient]}_{own[line]}" for line in own if patient}
        attempts = [(own, by_case), (longer, by_case), (own, by_patient)]
        if PATIENT_COLUMN.fullmatch(key):
            attempts = [(own, by_patient), (own, by_case)]
        for cells, names in attempts:
            lines: list[list[int]] = [[] for _ in names]
            for line, place in _matches(cells, names, one_each=names is by_case):
                lines[place].append(line)
            if any(lines):
                return key, lines
    return None, []


def _matches(
    cells: Mapping[int, str], names: Sequence[Collection[str]], *, one_each: bool
) -> Iterator[tuple[int, int]]:
    """Yields each line with the place of each case that it names, or with `one_each` the case.

    A cell may have lost its case or its leading zeros, as long as only one name then fits.
    """
    places, spellings = defaultdict(set), defaultdict(set)
    for place, of_case in enumerate(names):
        for name in filter(None, of_case):
            places[name].add(place)
            spellings[_loosely(name)].add(name)
    for line, cell in cells.items():
        alike = [cell] if cell in places else spellings[_loosely(cell)]
        fitting = {frozenset(places[name]) for name in alike}
        if len(fitting) == 1 and (len(found := fitting.pop()) == 1 or not one_each):
            yield from ((line, place) for place in found)


def _loosely(name: str) -> tuple[str, ...]:
    """Splits an id so that 007 meets 7 and 7.0, and Case_1.nii.gz meets case-001."""
    bare = files.stem(name) if files.suffix(name) else re.sub(r"^(\d+)[.,]0+$", r"\1", name)
    return tuple(token.lstrip("0") for token in re.findall(r"[^\W\d_]+|\d+", bare.casefold()))


def _shown(ids: Mapping[int, str], has_dicom: bool) -> dict[int, str]:
    """Puts a star in place of each id that may identify someone."""
    siblings = siblings_of([[id] for id in ids.values()])
    return {n: "*" if has_dicom or not is_safe(id, siblings) else id for n, id in ids.items()}


def _told(ids: Mapping[int, str]) -> str:
    """Lists rows by their lines and ids."""
    return first_few((f"line {line} ({ids[line]})" for line in sorted(ids)), 20)
