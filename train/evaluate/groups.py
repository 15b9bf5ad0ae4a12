"""Follows `--by`: groups the cases by a column's values, or by ranges of its numbers."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from prep.core.findings import UsageError, first_few
from prep.sources.case import TEST, Case
from prep.sources.table import column_name

BUILT_IN_COLUMNS = ("patient", "fold")
_EACH = "each"
_NUMBER = r"[-+]?\d*\.?\d+(?:e[-+]?\d{1,2})?"
_WITH_BINS = re.compile(rf"(.+?)_?:_?({_EACH}|{_NUMBER}(?:_?,_?{_NUMBER})*)")
_QUARTILES = (0.25, 0.5, 0.75)
# A column with more numbers than this is a measurement, and not a grade or a site's code.
_MOST_GRADES = 12


class Group(NamedTuple):
    """The cases of one value, by their places in the list. Ranges have a `rank`, from 0 up."""

    value: str
    members: list[int]
    rank: float


def checked_columns(by: Sequence[str], known: Sequence[str], source: str) -> tuple[str, ...]:
    """Returns the texts of `--by` as columns are spelt, and refuses any that `source` lacks."""
    texts = tuple(dict.fromkeys(map(column_name, by)))
    if unknown := [text for text in texts if column_of(text) not in known]:
        has = f"It has {first_few(known, 20)}." if known else "Give a CSV with that column."
        raise UsageError(f"--by names {first_few(unknown)}, which is no column of {source}. {has}")
    return texts


def column_of(by: str) -> str:
    """Returns `age` for `age:40,60`."""
    return match[1] if (match := _WITH_BINS.fullmatch(by)) else by


def groups_of(cases: Sequence[Case], by: str) -> list[Group]:
    """Groups the cases. As for covariates, letter case makes no new group."""
    values = [_value_of(case, column_of(by)) for case in cases]
    numbers = {value: float(value) for value in values if re.fullmatch(_NUMBER, value, re.I)}
    patients = len({case.patient or case.id for case in cases})
    edges = _edges(by, [numbers[value] for value in values if value in numbers], patients)
    ranges = _range_names(edges)
    members = defaultdict(list)
    spellings: dict[str, str] = {}
    for place, value in enumerate(values):
        if edges and value in numbers:
            members[ranges[bisect_right(edges, numbers[value])]].append(place)
        else:
            members[spellings.setdefault(value.casefold(), value)].append(place)
    return [
        Group(value, places, ranges.index(value) if value in ranges else np.inf)
        for value, places in members.items()
    ]


def _value_of(case: Case, column: str) -> str:
    built_in = {"patient": case.patient, "fold": "test" if case.fold == TEST else case.fold}
    value = case.covariates.get(column, built_in.get(column))
    return " ".join(str("" if value is None else value).split()) or "(empty)"


def _edges(by: str, numbers: Sequence[float], patients: int) -> list[float]:
    """Returns the lowest number of each range but the first. With none, each value is a group."""
    if match := _WITH_BINS.fullmatch(by):
        return sorted(set(map(float, re.findall(_NUMBER, match[2]))))
    distinct = len(set(numbers))
    are_grades = distinct <= min(_MOST_GRADES, max(len(_QUARTILES) + 1, patients / 2))
    if are_grades or by in BUILT_IN_COLUMNS:
        return []
    return sorted(set(np.quantile(numbers, _QUARTILES, method="higher").tolist()))


def _range_names(edges: Sequence[float]) -> list[str]:
    if not edges:
        return []
    texts = [f"{edge:.15g}" for edge in edges]
    between = (f"{low} to under {high}" for low, high in pairwise(texts))
    return [f"under {texts[0]}", *between, f"{texts[-1]} and over"]
