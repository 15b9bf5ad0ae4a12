"""Reads a model's `structures.csv`: the user's codes, types and colours for its results."""

import re
from difflib import get_close_matches

from PIL import ImageColor

from prep.core.findings import UsageError, first_few
from prep.core.storage import Storage
from prep.io.dicom.codes import (
    CodeTable,
    Coding,
    Concept,
    Words,
    category_of,
    standard_list,
    term_named,
    words_of,
)
from prep.sources.table import Row, read_sheet

TABLE_FILE = "structures.csv"
_COLUMNS = ("name", "code", "scheme", "meaning", "category", "side", "type", "colour")


def read_code_table(storage: Storage, path: str) -> CodeTable:
    """Reads and checks the table. It may have rows for structures that the model lacks."""
    sheet = read_sheet(storage, path, lambda names: "name" in names, "a column name")
    for column in sorted(sheet.columns.keys() - {*_COLUMNS, "color"}):
        # Other columns are notes, but one such as colur or snomed_code is meant to count.
        near = get_close_matches(column, _COLUMNS, 1, 0.8) or set(_COLUMNS) & set(column.split("_"))
        if near:
            raise UsageError(
                f"{path} has the column {column}. Call it {min(near)}, or start it with # if it is "
                "a note."
            )
    table: dict[Words, Coding] = {}
    for line, row in sheet.rows.items():
        words = words_of(row["name"])
        try:
            if not words:
                raise ValueError("the name is empty. Give a label's name")
            coding = _coding(dict.fromkeys((*_COLUMNS, "color"), "") | row)
            if table.setdefault(words, coding) != coding:
                raise ValueError(f"an earlier row describes {row['name']} otherwise. Keep one")
        except ValueError as error:
            raise UsageError(f"{path}, line {line}: {error}.") from None
    return table


def _coding(row: Row) -> Coding:
    known = _term(row["code"], row["scheme"] or "SCT", row["meaning"])
    roi_type = row["type"].upper().replace(" ", "_")
    if not re.fullmatch(r"[A-Z_]{0,16}", roi_type):
        raise ValueError(f"the type is {row['type']!r}. Use one such as ORGAN, GTV or EXTERNAL")
    return Coding(
        known.term,
        _listed(9580, "category", row["category"]) or known.category,
        _listed(244, "side", row["side"]) or known.side,
        roi_type,
        _colour(row["colour"] or row["color"]),
    )


def _term(code: str, scheme: str, meaning: str) -> Coding:
    if not code:
        known = term_named(meaning) if meaning else Coding()
        if known is None:
            raise ValueError(f"no code is known for {meaning!r}. Give it in the column code")
        return known
    scheme = "SCT" if scheme.upper() == "SCT" else scheme
    if scheme == "SCT" and not re.fullmatch(r"[1-9][0-9]{5,17}", code):
        raise ValueError(
            f"the code is {code!r}, but SNOMED CT's have 6 to 18 digits. Keep a spreadsheet from "
            "changing it, or name another scheme"
        )
    for column, text, most in (
        ("code", code, 64),
        ("scheme", scheme, 16),
        ("meaning", meaning, 64),
    ):
        if not (0 < len(text) <= most and text.isascii() and text.isprintable()) or "\\" in text:
            raise ValueError(
                f"the {column} is {text!r}. With a code, it needs 1 to {most} characters of ASCII"
            )
    term = Concept(code, scheme, meaning)
    return Coding(term, category_of(term) or standard_list(9580)["tissue",])


def _listed(number: int, column: str, cell: str) -> Concept | None:
    """Finds the term that a cell names, in that list of the standard."""
    terms = standard_list(number).values()
    found = next((term for term in terms if words_of(term.meaning) == words_of(cell)), None)
    if cell and not found:
        meanings = first_few((term.meaning for term in terms), 20)
        raise ValueError(f"the {column} is {cell!r}. Use one of {meanings}")
    return found


def _colour(cell: str) -> tuple[int, ...]:
    if not cell:
        return ()
    is_numbers = re.fullmatch(r"\d+([ ,;/\\]+\d+){2}", cell)
    try:
        parts = ImageColor.getrgb(f"rgb({re.sub('[^0-9]+', ',', cell)})" if is_numbers else cell)
    except ValueError:
        parts = None
    if parts is None or max(parts) > 255:
        raise ValueError(f"the colour is {cell!r}. Write it as #ff8000, 255 128 0 or orange")
    return parts[:3]
