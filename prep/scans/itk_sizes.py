"""Checks that an NRRD or MetaImage file holds the voxels that its header says, before any are read.

ITK would allocate for them first. It also ignores zlib's errors, and any further voxels.
"""

import os
import re

from prep.findings import BadCase
from prep.scans import files
from prep.scans.scan import EXPORT_AGAIN
from prep.scans.streams import inflated_size
from prep.storage import Storage

_MOST_AXES = 16


def _values(header: bytes, nrrd: str = "", metaimage: str = "") -> list[str]:
    """Of a field, by its name in each format, in lower case. NRRD's `key:=value` is no field."""
    name, mark = (nrrd, ":(?!=)") if header.startswith(b"NRRD") else (metaimage, "[:=]")
    lines = re.findall(rf"(?im)^[ \t]*{name}[ \t]*{mark}(.*)".encode(), header) if name else []
    return [line.decode(errors="replace").strip().lower() for line in lines]


def _field(header: bytes, nrrd: str = "", metaimage: str = "") -> str:
    return next(iter(_values(header, nrrd, metaimage)), "")


def check_axes(header: bytes, path: str) -> None:
    """MetaImage's reader has room for ten, and writes past it."""
    for given in _values(header, "dimension", "NDims"):
        if not (len(given) < 3 and given.isdecimal() and 0 < int(given) < _MOST_AXES):
            cause = f"the header gives {given[:20]!r} as its number of axes"
            raise BadCase("bad-header", cause, EXPORT_AGAIN, path)


def check_voxels(path: str, header: bytes, values: int, value_bytes: int, row: int) -> None:
    """`header` is all of it, up to any attached voxels. `row` is the number of values in a row."""
    parts = [(one, 0) for one in files.members(Storage(), path)[1:]] or [(path, len(header))]
    encoding, skip = _field(header, "encoding"), _field(header, "byte ?skip", "HeaderSize")
    skips_lines = _field(header, "line ?skip") not in ("", "0")
    binary, compressed = (_field(header, metaimage=one) for one in ("BinaryData", "CompressedData"))
    is_text = encoding in ("ascii", "txt", "text") or binary.startswith(("f", "0"))
    is_packed = encoding in ("gz", "gzip") or compressed.startswith(("t", "1"))
    if encoding.startswith("bz"):
        return  # ITK refuses it by name.
    wanted = values * (1 if is_text else value_bytes)
    if is_packed:
        own_skip = int(skip) if skip.isdecimal() and len(skip) < 12 else 0
        # MetaImage skips before it inflates, and NRRD after.
        before, most = (0, wanted + own_skip) if encoding else (own_skip, wanted)
        most = 4 * most + (1 << 20) if skip == "-1" else most
        held = sum(_unpacked(one, start + before, header, most) for one, start in parts)
    else:
        held = sum(os.path.getsize(one) - start for one, start in parts)
    # A pattern may take only some of the files that fit it.
    is_pattern = "%" in _field(header, "data ?file", "ElementDataFile")
    may_hold_more = (
        is_pattern or is_text or encoding == "hex" or skips_lines or skip not in ("", "0")
    )
    # Some writers end a file with a line break.
    spare = 0 if is_packed else len(parts) * max(2, row * value_bytes - 1)
    if held < wanted or (held > wanted + spare and not may_hold_more):
        amount = f"only {held:,} of" if held < wanted else "more than"
        cause = f"the file holds {amount} the header's {wanted:,} voxel bytes"
        cause += ": it may be truncated" * (held < wanted)
        raise BadCase("damaged-file", cause, EXPORT_AGAIN, path)


def _unpacked(path: str, start: int, header: bytes, most: int) -> int:
    lines = _field(header, "line ?skip")
    with open(path, "rb") as file:
        file.seek(start)
        for _ in range(int(lines) if lines.isdecimal() and len(lines) < 7 else 0):
            file.readline(1 << 20)
        return inflated_size(file, path, most)
