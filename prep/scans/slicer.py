"""The segments that 3D Slicer lists in the header of an NRRD file."""

import re
from collections import defaultdict
from typing import NamedTuple

from prep.scans.files import text_header
from prep.storage import Storage


class Segment(NamedTuple):
    name: str
    layer: int
    # Before version 4.11, each segment had a layer to itself, and no value. That is 0 here.
    value: int


def segments_in(storage: Storage, path: str) -> list[Segment]:
    """None for a plain mask."""
    fields: dict[int, dict[str, str]] = defaultdict(dict)
    lines = text_header(storage, path).decode(errors="replace")
    for index, key, text in re.findall(r"^Segment(\d{1,9})_(\w+):=(.*)", lines, re.MULTILINE):
        fields[int(index)][key] = text.strip()

    def number(text: str, otherwise: int) -> int:
        return int(text) if re.fullmatch(r"\d{1,9}", text) else otherwise

    return [
        Segment(
            one.get("Name") or one.get("ID") or f"segment {index + 1}",
            number(one.get("Layer", ""), 0 if "LabelValue" in one else index),
            number(one.get("LabelValue", ""), 0),
        )
        for index, one in sorted(fields.items())
    ]
