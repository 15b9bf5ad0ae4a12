"""How a case names a scan, what every format's reader gives for it, and the readers' shared errors.

Also the `Header` that listing keeps of a file, and the errors that all readers share.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, NamedTuple
from urllib.parse import quote, unquote

import msgspec
import nibabel
import numpy as np
import xxhash

from prep.core.findings import BadCase, Finding, sizes_text
from prep.core.grid import Grid, Shape, as_shape
from prep.core.limits import check_size

_SERIES_MARK = "#series="


class SeriesRef(msgspec.Struct, frozen=True, array_like=True):
    """The DICOM files of one series, in a folder that holds other scans too."""

    folder: str
    # A digest of the series' UIDs.
    key: str
    # The --series rule that takes these files from a longer series, as one echo is taken.
    rule: str = ""
    # The files' paths within the folder. Empty until listing has found them.
    names: tuple[str, ...] = ()

    def __str__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        """Returns the text that stands for the series in a CSV and in messages."""
        rule = f"&{quote(self.rule, safe='=&*')}" if self.rule else ""
        return f"{self.folder}{_SERIES_MARK}{self.key}{rule}"

    @property
    def paths(self) -> tuple[str, ...]:
        """Lists the whole path of each file."""
        return tuple(f"{self.folder}/{name}" for name in self.names)


ScanRef = str | SeriesRef


def parse_scan_ref(text: str) -> ScanRef:
    """Reads a path, or the `FOLDER#series=KEY&RULE` that `SeriesRef.name` writes."""
    folder, mark, choice = text.rpartition(_SERIES_MARK)
    key, _, rule = choice.partition("&")
    return SeriesRef(folder, key, unquote(rule)) if mark else text


def location_of(scan: ScanRef) -> str:
    """Returns the scan's own path, or the folder of its series."""
    return scan if isinstance(scan, str) else scan.folder


if TYPE_CHECKING:
    from prep.io.dicom.frames import Frame

EXPORT_AGAIN = "Copy or export the file again."
MM_PER_UNIT = {"m": 1000.0, "cm": 10.0, "um": 1e-3, "µm": 1e-3, "micron": 1e-3, "microns": 1e-3}
# What listing calls a result of `predict` that nobody has approved or edited.
OWN_DRAFT = "voxshard's own result, which nobody has approved or edited,"

# By body weight.
SUV = "SUV"
BQ_ML = "Bq/ml"
# The codes of two warnings that other modules look for.
NO_ORIENTATION = "no-orientation"
NO_SUV = "no-suv"
# SUV and Bq/ml lie thousands apart, and scans in one of them a few times.
_FAR = math.log(30)

# "foreign" is no DICOM, and names no structures. "other" is valid DICOM, but no scan or annotation.
Kind = Literal["image", "rtstruct", "seg", "slicer", "other", "damaged", "foreign"]


@dataclass(frozen=True)
class Scan:
    """One file or DICOM series. Only its path, grid, channels and `read` are always needed."""

    path: str
    grid: Grid
    channels: int
    # Gives X × Y × Z × C in the file's axis order, with slope and intercept applied. The array is
    # new each time, as its caller changes it. A damaged file raises `BadCase`.
    read: Callable[[], np.ndarray]
    warnings: tuple[Finding, ...] = ()
    # A mask copies its geometry from here, so that every viewer places it as it places the scan.
    nifti_header: nibabel.Nifti1Header | None = None
    # The UIDs that a DICOM annotation refers to; empty for other formats. They are never stored.
    series: str = ""
    frame_of_reference: str = ""
    # Of DICOM, the source's own slices in the grid's order.
    frames: Sequence["Frame"] = ()
    # The header of each of their files, by its path, for the results that refer to them.
    headers: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    # If their step changes, where each lies along the grid's third axis. Else they are its slices.
    places: np.ndarray | None = None
    # Of PET, the units that `read` gives, and a reader for all units that it can be given in.
    units: "Units | None" = None
    read_in: Mapping[str, Callable[[], np.ndarray]] = field(default_factory=dict)
    # Within a case that has registrations: from each frame of reference's LPS mm to the grid's.
    registered: Mapping[str, np.ndarray] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if any(warning.code == NO_ORIENTATION for warning in self.warnings):
            object.__setattr__(self, "grid", replace(self.grid, is_oriented=False))

    def matrix_from(self, frame_of_reference: str) -> np.ndarray | None:
        """Returns the matrix from that frame's LPS mm to the scan's, or None if none is known.

        An empty UID stands for the scan's own frame.
        """
        frame = frame_of_reference or self.frame_of_reference
        if frame in self.registered:
            return self.registered[frame]
        return np.eye(4) if self.frame_of_reference in ("", frame) else None


class Units(msgspec.Struct, frozen=True, array_like=True):
    """The units of a PET scan: it is read in `name`, and its files hold `stored`.

    `factors` has all units that it can be read in, each with about what that does to its values.
    """

    name: str
    stored: str
    factors: Mapping[str, float]

    def restated(self, name: str) -> "Units":
        """Returns the units of the same scan when it is read in `name`."""
        factors = {other: factor / self.factors[name] for other, factor in self.factors.items()}
        return Units(name, self.stored, factors)

    def for_plan(self, planned: str | None, high: float, planned_high: float) -> str:
        """Chooses the units that come nearest to a plan's. `high` is the scan's high percentile.

        A plan that records none was made from the values as stored, or from files with no units.
        So its intensities tell whether other units fit where the stored ones do not.
        """
        if planned is not None:
            return planned if planned in self.factors else self.name
        if min(high, planned_high) <= 0:
            return self.stored
        gaps = {
            name: abs(math.log(high * factor / planned_high))
            for name, factor in self.factors.items()
        }
        return self.stored if gaps[self.stored] <= _FAR else min(gaps, key=gaps.__getitem__)


class NamedStructure(NamedTuple):
    """A structure as an annotation names it."""

    name: str
    # Its number in the file, or 0 if it has none.
    number: int = 0
    # What its codes say besides its name, such as the side.
    code: str = ""

    @property
    def coded_name(self) -> str:
        """Returns the name, followed by the code in brackets."""
        return f"{self.name} ({self.code})" if self.code else self.name


class Header(msgspec.Struct, frozen=True, array_like=True, cache_hash=True):
    """What listing knows of a file. It is cached, so it holds identifiers only as digests."""

    kind: Kind
    # What an "other" file is, or why a file cannot be read.
    what: str = ""
    patient: str = ""
    study: str = ""
    series: str = ""
    frame_of_reference: str = ""
    is_multiframe: bool = False
    # The tags that series are chosen by. Several values are joined by slashes.
    tags: tuple[tuple[str, str], ...] = ()
    # The parts of the file's path that hold its patient's name, id or dates.
    phi_parts: tuple[int, ...] = ()
    refers_to: tuple[str, ...] = ()
    # Each name with its number in the file, or 0 if it has none.
    structures: tuple[tuple[str, int], ...] = ()
    # For each of them, what its codes say besides its name.
    codes: tuple[str, ...] = ()
    # Unlike `patient`, it is the same in any export, and empty for an id such as 1 or anonymous.
    identity: str = ""
    # The words and numbers of the identifying tags.
    words: tuple[str, ...] = ()

    @property
    def is_annotation(self) -> bool:
        """Tells whether the file holds named structures."""
        return self.kind in ("rtstruct", "seg", "slicer")

    def tag(self, keyword: str) -> str:
        """Returns the value of one of `tags`, or an empty text."""
        return next((value for name, value in self.tags if name == keyword), "")


def split_axes(sizes: Sequence[int], path: str) -> tuple[Shape, int]:
    """Splits a header's sizes into a shape and a channel count, if they are within the limits."""
    sizes = [int(size) for size in sizes]
    if not sizes or min(sizes) < 1:
        raise BadCase(
            "bad-header", f"the header gives the size {sizes_text(sizes)}", EXPORT_AGAIN, path
        )
    if len(sizes) < 3:
        raise not_3d(sizes, path)
    beyond = [size for size in sizes[3:] if size > 1]
    if len(beyond) > 1:
        cause = f"the image is {sizes_text(sizes)}, with more than one axis beyond X, Y and Z"
        raise BadCase("not-3d", cause, "Export one time point, with its channels.", path)
    channels = beyond[0] if beyond else 1
    check_size(sizes[:3], channels, "the header claims", "Crop or downsample the scan.", path)
    return as_shape(sizes[:3]), channels


def checked_grid(shape: Shape, affine: np.ndarray, path: str) -> Grid:
    """Makes a grid from an affine to RAS mm, or raises `BadCase` if it places no voxels."""
    remedy = "Export the scan again with its geometry, or repair the header."
    if not (np.abs(affine) < 1e15).all():
        raise BadCase(
            "bad-geometry", "the affine holds NaN, infinite or absurd values", remedy, path
        )
    grid = Grid(shape, affine.astype(np.float64))
    if min(grid.spacing_mm) < 1e-9:
        cause = f"the spacing is zero on an axis ({sizes_text(grid.spacing_mm)} mm)"
        raise BadCase("bad-geometry", cause, remedy, path)
    if abs(np.linalg.det(grid.directions)) < 1e-3:
        cause = "the affine is singular: its three axes lie in one plane"
        raise BadCase("bad-geometry", cause, remedy, path)
    return grid


def usual_units(cases: Iterable[Sequence[Units | None]], channel: int) -> str | None:
    """Finds the units that most cases have in that channel, of those with any. SUV wins a tie."""
    counts = Counter(units.name for case in cases for units in case[channel : channel + 1] if units)
    return max(sorted(counts), key=lambda name: (counts[name], name == SUV), default=None)


def code_text(name: str, meanings: Iterable[str]) -> str:
    """Joins the meanings of a structure's codes, without the signs of `--structures`."""
    words = (" ".join(re.sub(r"[,+=*?]", " ", meaning).split()) for meaning in meanings)
    return " ".join(dict.fromkeys(w for w in words if w and w.casefold() != name.casefold()))


def names_with_several_codes(structures: Iterable[NamedStructure]) -> set[str]:
    """Finds, in lower case, the names that only their codes tell apart, as of two kidneys."""
    codes = defaultdict(set)
    for structure in structures:
        codes[structure.name.casefold()].add(structure.code.casefold())
    return {name for name, texts in codes.items() if len(texts) > 1}


def digest_of(identifier: str) -> str:
    """Hashes an identifier to 12 hex digits. An empty one stays empty."""
    return xxhash.xxh3_64_hexdigest(identifier.encode(errors="replace"))[:12] if identifier else ""


def damaged(cause: str, path: str) -> BadCase:
    """Makes the error for a file that is cut short or corrupt."""
    return BadCase("damaged-file", cause, EXPORT_AGAIN, path)


def not_3d(sizes: Sequence[int], path: str) -> BadCase:
    """Makes the error for a 2D image."""
    cause = f"the image is 2D ({sizes_text(sizes)})"
    return BadCase("not-3d", cause, "Export the whole 3D volume.", path)


def passed_over(what: str, path: str, remedy: str = "Nothing is needed.") -> Finding:
    """Makes the warning that a file, or a part of one, is not used."""
    return Finding("passed-over", f"{what} is passed over", remedy, path)


def not_scalar(kind: str, path: str) -> BadCase:
    """Makes the error for voxels such as colours or complex numbers."""
    cause = f"the voxels are {kind}, not plain numbers"
    return BadCase("not-scalar", cause, "Export real-valued grey levels.", path)


def no_orientation(path: str, why: str = "the header sets no anatomical orientation") -> Finding:
    """Makes the warning that a header does not say how its axes lie in the body."""
    remedy = "Check the sides in a viewer, and export with an orientation if they matter."
    return Finding(NO_ORIENTATION, f"{why}, so left and right are unknown", remedy, path)
