"""Finds the names that may be spellings of one structure. They are pointed out, never merged."""

import difflib
import re
from collections import defaultdict
from collections.abc import Mapping
from itertools import product

_SIDES = {"l": "left", "lt": "left", "li": "left", "r": "right", "rt": "right", "re": "right"}
# Comparing letters takes time by the square of the names, so only the commonest are compared so.
_MOST_COMPARED = 500
_ALIKE = 0.85


def near_spellings(cases_of: Mapping[str, set[str]]) -> dict[str, tuple[str, ...]]:
    """For each name, with the cases that have it, the names that are like it."""
    groups, pairs = defaultdict(list), set[tuple[str, str]]()
    for name in cases_of:
        marks, words = _parts(name)
        for letters in {"".join(words), "".join(sorted(words))}:
            groups[marks, letters].append(name)
    pairs.update((a, b) for names in groups.values() for a in names for b in names if a != b)
    common = sorted(cases_of, key=lambda name: -len(cases_of[name]))[:_MOST_COMPARED]
    spelt = defaultdict[tuple[str, ...], dict[str, list[str]]](dict)
    for name in common:
        marks, words = _parts(name)
        spelt[marks].setdefault("".join(words), []).append(name)
    for named in spelt.values():
        for letters, names in named.items():
            close = difflib.get_close_matches(letters, named, 6, _ALIKE)
            for name, other in product(names, (one for near in close for one in named[near])):
                # Two structures of one case are different things.
                if cases_of[name].isdisjoint(cases_of[other]):
                    pairs.update([(name, other), (other, name)])
    alike = defaultdict(list)
    for name, other in sorted(pairs):
        alike[name].append(other)
    return {name: tuple(others) for name, others in alike.items()}


def _parts(name: str) -> tuple[tuple[str, ...], list[str]]:
    """The sides and numbers, which must agree, and the other words."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", name)
    words = [_SIDES.get(one, one) for one in re.findall(r"[^\W\d_]+|\d+", spaced.casefold())]
    marks = [one for one in words if one in ("left", "right") or one.isdigit()]
    return tuple(sorted(marks)), [one for one in words if one not in marks]
