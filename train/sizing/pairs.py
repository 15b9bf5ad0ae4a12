"""Finds the left and right labels that let a symmetric anatomy be mirrored, if they swap."""

import re

import numpy as np

from train.config.targets import Targets
from train.sizing.anatomy import Anatomy

_WORDS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")
_SIDES = {"left": "left", "lt": "left", "l": "left", "right": "right", "rt": "right", "r": "right"}
# How far a label's centre may lie from the middle of a pair, as a share of the pair's width.
_OFF_MIDLINE = 0.12


def mirror_pairs(targets: Targets, anatomy: Anatomy) -> tuple[tuple[int, int], ...]:
    """Labels whose names differ only in a word for the side.

    There are none unless all other labels lie between them: a liver has no mirror image.
    """
    by_side: dict[str, dict[tuple[str, ...], int]] = {"left": {}, "right": {}}
    for label in targets.labels[1:]:
        words = [word.lower() for word in _WORDS.findall(label.name)]
        if len(sides := [_SIDES[word] for word in words if word in _SIDES]) == 1:
            by_side[sides[0]][tuple(word for word in words if word not in _SIDES)] = label.value
    left, right = by_side.values()
    pairs = tuple((left[name], right[name]) for name in left if name in right)
    if targets.regions or not pairs:
        return ()
    alone = set(targets.values[1:]).difference(*pairs)
    return pairs if all(_is_between(anatomy, value, pairs) for value in alone) else ()


def _is_between(anatomy: Anatomy, value: int, pairs: tuple[tuple[int, int], ...]) -> bool:
    own, offsets = anatomy.found.get(value, {}), []
    for pair in pairs:
        left, right = (anatomy.found.get(one, {}) for one in pair)
        for case in own.keys() & left.keys() & right.keys():
            middle, width = (left[case].x + right[case].x) / 2, abs(left[case].x - right[case].x)
            offsets.append((own[case].x - middle) / max(width, 1))
    # A lesion that lies on either side as often is as likely in a mirror image.
    return bool(offsets) and abs(float(np.mean(offsets))) <= _OFF_MIDLINE
