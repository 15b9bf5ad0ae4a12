"""NRRD and MetaImage, through SimpleITK."""

import math
import re
from typing import Any

import numpy as np

from prep.findings import BadCase
from prep.scans import files
from prep.scans.grid import LPS_TO_RAS
from prep.scans.itk_process import read_header, read_voxels
from prep.scans.itk_sizes import check_axes, check_voxels
from prep.scans.scan import Scan, checked_grid, no_orientation, not_scalar, split_axes
from prep.storage import Storage

_READERS = {
    ".nrrd": "NrrdImageIO",
    ".nhdr": "NrrdImageIO",
    ".mha": "MetaImageIO",
    ".mhd": "MetaImageIO",
}
_MM_PER_UNIT = {
    "m": 1000.0,
    "cm": 10.0,
    "um": 0.001,
    "µm": 0.001,
    "micron": 0.001,
    "microns": 0.001,
}
# The signs that take each of NRRD's anatomical spaces to RAS.
_SPACES = {"ras": (1, 1, 1), "las": (-1, 1, 1), "lps": (-1, -1, 1)}


def open_with_itk(path: str) -> Scan:
    image_io, header = _READERS[files.suffix(path)], files.text_header(Storage(), path)
    check_axes(header, path)
    facts, text = read_header(path, image_io), header.decode(errors="replace")
    components = facts["components"]
    if "complex" in facts["kind"]:
        raise not_scalar("complex", path)
    is_list = re.search(r"^(kinds:.*\blist\b|Segment0_)", text, re.MULTILINE)
    if facts["kind"] == "vector of 8-bit unsigned integer" and components in (3, 4) and not is_list:
        raise not_scalar("RGB", path)
    sizes = [*facts["size"], components] if len(facts["size"]) > 2 else facts["size"]
    shape, channels = split_axes(sizes, path)
    affine, is_oriented = _affine(facts, text, path)
    units = re.search(r'^(?:(?:space )?units:[^"\n]*"|DistanceUnits *= *)([^"\s]+)', text, re.M)
    affine[:3] *= _MM_PER_UNIT.get(units[1].lower(), 1.0) if units else 1.0
    grid = checked_grid(shape, affine, path)
    why = "the header sets no anatomical orientation"
    warnings = () if is_oriented else (no_orientation(path, why),)

    def read() -> np.ndarray:
        values, value_bytes = math.prod(shape) * channels, facts["value_bytes"]
        check_voxels(path, header, values, value_bytes, shape[0])
        voxels = read_voxels(path, image_io, values * value_bytes)
        if components > 1:
            voxels = np.moveaxis(voxels, -1, 0)
        return np.asarray(voxels.reshape(channels, *shape[::-1]).T)

    return Scan(path, grid, channels, read, warnings)


def _affine(facts: dict[str, Any], text: str, path: str) -> tuple[np.ndarray, bool]:
    """To RAS, and whether the header says how its axes lie in the body."""
    affine, axes = np.eye(4), len(facts["size"])
    named = re.search(r"^space: *(\S+)", text, re.MULTILINE)
    words = named[1].lower().split("-") if named else [""]
    space = "".join(word[0] for word in words) if len(words) > 1 else words[0]
    if space[3:] == "t" and space[:3] in _SPACES:
        # ITK would take each of these for LPS.
        origin = _vectors(text, "space origin") or [[0.0] * 4]
        directions = _vectors(text, "space directions")[:3]
        if len(directions) < 3 or any(one[3] for one in directions):
            cause = "time is mixed into the first three axes"
            raise BadCase("bad-geometry", cause, "Export it with time as the last axis.", path)
        affine[:3] = np.array([*directions, origin[0]]).T[:3]
        return np.diag([*_SPACES[space[:3]], 1]) @ affine, True
    affine[:3, :3] = np.reshape(facts["direction"], (axes, axes))[:3, :3] * facts["spacing"][:3]
    affine[:3, 3] = facts["origin"][:3]
    has_matrix = re.search(r"^(TransformMatrix|Orientation|Rotation) *=", text, re.MULTILINE)
    return LPS_TO_RAS @ affine, space in _SPACES or bool(has_matrix)


def _vectors(text: str, field: str) -> list[list[float]]:
    line = re.search(rf"^{field}:(.*)", text, re.MULTILINE)
    found = re.findall(r"\(([^)]*)\)", line[1]) if line else []
    return [list(map(float, one.split(","))) for one in found]
