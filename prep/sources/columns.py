"""Judges the further columns of a table: whether one may identify someone, and its numbers."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from prep.sources.safe_names import GENERIC, is_full_name

# A column that says whose the scan is, where none is called patient.
PATIENT_COLUMN = re.compile(
    r"(patient|subject|participant|pat|pt)[-_.]?(id|no|nr|num|number|code)?\.?|pid|mrn"
    r"|(hospital|nhs|medical_record)_?(no|nr|number)\.?"
)
_CASE_COLUMN = re.compile(r"case[-_.]?(id|no|nr|number|name)?\.?|(scan|image)_?id|file_?(name)?")
_PERSONAL = re.compile(
    r"name|birth|born|mrn|accession|address|phone|mail|initials|geb|naiss|naci"
    r"|(^|[\W_])(dob|date|datum|nom|nombre|zip|postcode|ssn|nhs)($|[\W_])"
)
_NUMBERING = re.compile(r"(^|[\W_])(id|no|nr|number)\.?$|.id$")
_ORDINARY = re.compile(
    r"(.+_)?(site|cent(re|er)|scanner|vendor|manufacturer|institution|model|protocol|sequence"
    r"|modality|sex|gender|split|group|stage|grade|phase|cohort|diagnosis|histology|side"
    r"|age|bmi|height)"
    r"(_?(name|id|code|type))?|hospital(_name)?"
)
_WORDS = """
    na nan inf infinity none null unknown missing yes no true false male female other
    positive negative low medium high mild moderate severe good fair poor north south east west
    i ii iii iv
"""
_PLAIN_WORDS = GENERIC.union(_WORDS.split())
# Dates, hospital numbers, and the ways in which DICOM and mail write people.
_IDENTIFIER = re.compile(r"(?<![\d.])\d{5}|\d+[-/. ]\w+[-/. ,]+\d|[\^@]")
_MEASUREMENT = re.compile(r"[-+]?\d{0,7}[.,]\d*[1-9]\d*|[-+]?\d([.,]\d+)?[eE][-+]?\d+")
_SPREADSHEET_ERROR = re.compile(r"#[A-Z/0]+[!?]")
_LONG_NUMBER = re.compile(r"(?<![\d.])\d{4}")
_DECIMAL_COMMA = re.compile(r"[-+]?(\d+|[1-9]\d{0,2}([. \u00a0\u202f']\d{3})+),\d+([eE][-+]?\d+)?")
_GROUPED_BY_COMMA = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_GROUPED_WITH_POINT = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+\.\d+")
_GROUPED_BY_POINTS = re.compile(r"[-+]?[1-9]\d{0,2}(\.\d{3})+")
_PATIENTS_OF_A_CATEGORY = 3


def key_columns(names: Collection[str]) -> list[str]:
    """Lists the columns by which a table may be joined to cases, the likeliest first."""
    of_cases = filter(_CASE_COLUMN.fullmatch, names)
    of_patients = filter(PATIENT_COLUMN.fullmatch, names)
    likeliest = "case", *of_cases, "patient", *of_patients, "id"
    return [name for name in dict.fromkeys(likeliest) if name in names]


def is_impersonal(name: str, values: Sequence[str], patients: Sequence[str]) -> bool:
    """Tells whether a column holds only small numbers, generic words or shared categories.

    `patients` has the patient of each value.
    """
    holders = defaultdict(set)
    for value, patient in zip(values, patients, strict=True):
        holders[value].add(patient)
    holders.pop("", None)
    count = len(set[str]().union(*holders.values()))
    others = [value for value in holders if not _is_plain(value)]
    if any(map(_MEASUREMENT.fullmatch, holders)):  # Some measurements come out whole.
        others = [value for value in others if not re.fullmatch(r"[-+]?\d{1,5}(\.0*)?", value)]
    if any(map(_IDENTIFIER.search, others)):
        return False
    if _ORDINARY.fullmatch(name):
        return True
    if _PERSONAL.search(name) or PATIENT_COLUMN.fullmatch(name):
        return False
    repeats = 2 * len(holders) <= count
    if not others:
        return repeats or not _NUMBERING.search(name)
    return (
        repeats
        and len(holders) <= max(3, count / 4)
        and not any(map(is_full_name, others))
        and all(
            re.fullmatch("[a-z]+|[0-9]+", value) or len(holders[value]) >= _PATIENTS_OF_A_CATEGORY
            for value in others
        )
    )


def with_decimal_points(values: Sequence[str], delimiter: str) -> list[str] | str:
    """Rewrites a column's 1.041,25 as 1041.25, so that both spellings give one record.

    Returns the value that leaves it open what the numbers are, if there is one.
    """
    with_comma = [value for value in values if "," in value]
    if with_comma and all(map(_GROUPED_WITH_POINT.fullmatch, with_comma)):
        return [value.replace(",", "") for value in values]
    if not with_comma or not all(map(_DECIMAL_COMMA.fullmatch, with_comma)):
        return list(values)
    if delimiter != ";" and all(map(_GROUPED_BY_COMMA.fullmatch, with_comma)):
        return with_comma[0]
    grouped = [value for value in values if _GROUPED_BY_POINTS.fullmatch(value)]
    if grouped and not any("." in value for value in with_comma):
        return grouped[0]
    return [
        re.sub(r"[^-+\deE,]", "", value).replace(",", ".")
        if "," in value or _GROUPED_BY_POINTS.fullmatch(value)
        else value
        for value in values
    ]


def _is_plain(value: str) -> bool:
    if _MEASUREMENT.fullmatch(value) or _SPREADSHEET_ERROR.fullmatch(value):
        return True
    words = re.findall(r"[^\W\d_]+", value.lower())
    has_number = bool(re.search(r"\d", value))
    return (
        value.isascii()
        and not (_IDENTIFIER.search(value) or _LONG_NUMBER.search(value))
        and len(re.findall(r"\d+", value)) <= (3 if words else 2)
        and all(len(word) == 1 or word in _PLAIN_WORDS for word in words)
        # Letters alone may be initials.
        and (has_number or value.lower() == "n/a" or sum(len(word) == 1 for word in words) < 2)
    )
