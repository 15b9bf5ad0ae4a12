"""The segments that 3D Slicer lists in the header of an NRRD file."""

import re
from collections import defaultdict
from typing import NamedTuple

from prep.storage import Storage

# Slicer writes about a kilobyte for each segment.
_HEADER_BYTES = 1 << 20


class Segment(NamedTuple):
    name: str
    layer: int
    # Before version 4.11, each segment had a layer to itself, and no value. That is 0 here.
    value: int


def segments_in(storage: Storage, path: str) -> list[Segment]:
    """None for a plain mask."""
    header = re.split(rb"\r?\n\r?\n", storage.read(path, _HEADER_BYTES), maxsplit=1)[0]
    fields: dict[int, dict[str, str]] = defaultdict(dict)
    lines = header.decode(errors="replace")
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
