"""Reads MetaImage (`.mha` and `.mhd`) through SimpleITK.

Sizes are checked here first. ITK would allocate whatever a header claims, and it ignores zlib's
errors and any further voxels.
"""

import importlib.util
import math
import os
import re

import numpy as np

from prep.core.findings import BadCase
from prep.core.grid import LPS_TO_RAS
from prep.core.storage import Storage, absolute
from prep.io import files, reader_process
from prep.io.reader_process import ITK, READER_FAILED
from prep.io.scan import (
    EXPORT_AGAIN,
    MM_PER_UNIT,
    Scan,
    checked_grid,
    no_orientation,
    not_scalar,
    split_axes,
)

_MOST_AXES = 15
# A LIST of files goes on to the end of the file.
_HEADER_END = re.compile(rb"(?im)^[ \t]*ElementDataFile[ \t]*[=:](?![ \t]*LIST\b).*\n")


def read_scan(path: str) -> Scan:
    """Reads and checks the header of a MetaImage file."""
    if not importlib.util.find_spec(ITK):
        cause = "MetaImage needs SimpleITK, which the slim install lacks"
        raise BadCase(READER_FAILED, cause, "Run: pip install SimpleITK", path)
    header = files.text_header(Storage(), path, _HEADER_END)
    for axes in _values(header, "NDims"):
        # With thousands, ITK's reader writes past the end of its arrays.
        if not (len(axes) < 3 and axes.isdecimal() and 0 < int(axes) <= _MOST_AXES):
            cause = f"the header gives {axes[:20]!r} as its number of axes"
            raise BadCase("bad-header", cause, EXPORT_AGAIN, path)
    facts = reader_process.read_header(path)
    sizes, components = facts["size"], facts["components"]
    if "complex" in facts["kind"]:
        raise not_scalar("complex", path)
    if facts["kind"] == "vector of 8-bit unsigned integer" and components in (3, 4):
        raise not_scalar("RGB", path)
    shape, channels = split_axes([*sizes, components] if len(sizes) > 2 else sizes, path)
    affine = np.eye(4)
    affine[:3, :3] = np.reshape(facts["direction"], (len(sizes), -1))[:3, :3] * facts["spacing"][:3]
    affine[:3, 3] = facts["origin"][:3]
    affine[:3] *= MM_PER_UNIT.get(_field(header, "DistanceUnits").lower(), 1.0)
    is_oriented = _values(header, "(?:TransformMatrix|Orientation|Rotation)")
    warnings = () if is_oriented else (no_orientation(path),)

    def read() -> np.ndarray:
        count, value_bytes = math.prod(shape) * channels, facts["value_bytes"]
        _check_size(path, header, count, value_bytes, shape[0])
        (voxels,) = reader_process.read_voxels([path], ITK, count * value_bytes)
        if components > 1:
            voxels = np.moveaxis(voxels, -1, 0)
        return np.asarray(voxels.reshape(channels, *shape[::-1]).T)

    return Scan(path, checked_grid(shape, LPS_TO_RAS @ affine, path), channels, read, warnings)


def data_files(storage: Storage, path: str) -> list[str]:
    """Names the files that a header takes its voxels from: one, a list, or a printf pattern's."""
    header = files.text_header(storage, path, _HEADER_END)
    name = _field(header, "ElementDataFile")
    if name.upper() in ("", "LOCAL"):
        return []
    if name.upper().split()[0] == "LIST":
        lines = re.split(rb"(?im)^[ \t]*ElementDataFile.*", header, maxsplit=1)[1].splitlines()
        return [os.fsdecode(line.strip()) for line in lines if line.strip()]
    if numbered := re.match(r"(.*)%\d*d(\S*)", name):
        folder, start = os.path.split(numbered[1])
        pattern = re.compile(f"{re.escape(start)} *\\d+{re.escape(numbered[2])}")
        names = storage.list(absolute(folder, os.path.dirname(path))).files
        return [os.path.join(folder, name) for name in filter(pattern.fullmatch, names)]
    return [name]


def _values(header: bytes, key: str) -> list[str]:
    lines = re.findall(rf"(?im)^[ \t]*{key}[ \t]*[:=](.*)".encode(), header)
    return [os.fsdecode(line.strip()) for line in lines]


def _field(header: bytes, key: str) -> str:
    return next(iter(_values(header, key)), "")


def _check_size(path: str, header: bytes, count: int, value_bytes: int, row: int) -> None:
    """Checks that the files hold `count` values. `row` is the number of values in a row."""
    starts = dict.fromkeys(files.members(Storage(), path)[1:], 0) or {path: len(header)}
    skip = _field(header, "HeaderSize")
    is_text = _field(header, "BinaryData").lower().startswith(("f", "0"))
    wanted = count if is_text else count * value_bytes
    if _field(header, "CompressedData").lower().startswith(("t", "1")):
        skipped = int(skip) if skip.isdecimal() and len(skip) < 12 else 0
        held = 0
        for part, start in starts.items():
            with open(part, "rb") as file:
                file.seek(start + skipped)
                held += files.inflated_size(file, part, wanted)
        spare = 0
    else:
        held = sum(os.path.getsize(part) - start for part, start in starts.items())
        # Some writers end a file with a line break.
        spare = len(starts) * max(2, row * value_bytes - 1)
    # A pattern may take only some of the files that fit it.
    may_hold_more = is_text or skip not in ("", "0") or "%" in _field(header, "ElementDataFile")
    files.check_voxel_bytes(held, wanted, math.inf if may_hold_more else spare, path)
