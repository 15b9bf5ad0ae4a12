"""Looks into the folders of SOURCE, past voxshard's own results and past links that loop."""

import os
import re
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property

from prep.core.receipts import RECEIPTS_FOLDER, is_result
from prep.core.storage import Listing, Storage, parents, scheme_of
from prep.io import files
from prep.io.drafts import SUGGESTED_FILE
from prep.io.scan import ScanRef
from prep.sources.case import Case

TEST_FOLDERS = ("test", "testing")
SPLIT_FOLDERS = ("train", "training", "val", "valid", "validation", *TEST_FOLDERS)
# What commands write into a folder that may be SOURCE itself.
_OWN_FOLDERS = ("shards", "surveys", "probabilities")
_Paths = list[str]

# Files that lie among scans, and that nobody expects to be read as one.
COMPANIONS = (
    ".raw", ".zraw", ".raw.gz", ".mat", ".json", ".csv", ".tsv", ".txt", ".md", ".xml", ".html",
    ".htm", ".pdf", ".cfg", ".bval", ".bvec",
)  # fmt: skip
# What may lie in a folder that is wholly a command's.
_RESULT_FOLDER = re.compile(
    r"\..*|shards|surveys|spool|checkpoints|tensorboard|validation|saved_model|held-out|fold_\d+"
    r"|probabilities|predictor"
)


@dataclass(frozen=True)
class SourceView(Storage):
    """Storage whose listings leave out our own results and links that loop.

    A table may still name any file.
    """

    root: str = ""
    # Whether `predict`'s results are left out, even those that the user has corrected.
    hides_predictions: bool = False
    _links: dict[str, _Paths] = field(default_factory=dict)

    def list(self, folder: str) -> Listing:
        """Lists what a folder holds that may belong to a case."""
        names, folders = super().list(folder)
        if RECEIPTS_FOLDER in folders or ".lock" in names:
            folders = [name for name in folders if name not in _OWN_FOLDERS]
        if RECEIPTS_FOLDER in folders and self.hides_predictions:
            names = [n for n in names if not is_result(self, os.path.join(folder, n), "predict")]
        if not scheme_of(folder):
            folders = [name for name in folders if not self._leads_back(folder, name)]
        return Listing(names, folders)

    def _leads_back(self, folder: str, name: str) -> bool:
        """Tells whether it is a link to this folder or one above, at once or by more links."""
        if not os.path.islink(path := os.path.join(folder, name)):
            return False
        real = os.path.realpath(folder)
        above = {real, *parents(real), *map(os.path.realpath, parents(folder))}
        waiting = [target := os.path.realpath(path)]
        if target in above:
            return True
        if folder == self.root:  # A case with a link to SOURCE is still one of its cases.
            return False
        seen = {target}
        while waiting:
            further = set(self._links_in(waiting.pop())) - seen
            if real in further:
                return True
            seen |= further
            waiting += further - above
        return False

    def _links_in(self, folder: str) -> _Paths:
        if folder not in self._links:
            self._links[folder] = []
            with suppress(PermissionError):
                paths = (os.path.join(folder, name) for name in Storage.list(self, folder).folders)
                self._links[folder] = [os.path.realpath(p) for p in paths if os.path.islink(p)]
        return self._links[folder]


@dataclass(frozen=True)
class Tree:
    """Every folder below `root` with its files' names. `denied` are those that may not be read."""

    storage: Storage
    root: str
    names: dict[str, list[str]]
    denied: list[str]

    def relative(self, path: str) -> str:
        """Returns a path as seen from the root."""
        return path[len(self.root.rstrip("/")) + 1 :]

    @cached_property
    def volumes(self) -> list[str]:
        """The scan files that are no DICOM."""
        return [
            f"{folder}/{name}"
            for folder, names in self.names.items()
            for name in files.scan_names(names)
            if files.suffix(name) not in files.DICOM_SUFFIXES
        ]

    @cached_property
    def maybe_dicom(self) -> list[str]:
        """The files that may be DICOM, by their names."""
        return [
            f"{folder}/{name}"
            for folder, names in self.names.items()
            for name in names
            if may_be_dicom(name)
        ]


def scan_files(storage: Storage, scans: Iterable[ScanRef]) -> Iterator[str]:
    """Yields every file that is read for these scans. Results that lie among slices are not."""
    view = SourceView(storage.remote, storage.index, hides_predictions=True)
    for scan in scans:
        try:
            yield from files.members(view, scan)
        except PermissionError:  # Its case is rejected by name.
            yield str(scan)


def case_files(storage: Storage, cases: Iterable[Case]) -> Iterator[str]:
    """Yields every file that these cases name, as an image or as an annotation."""
    for case in cases:
        yield from scan_files(storage, case.scans)
        if case.fault and case.fault.file:
            yield case.fault.file


def may_be_dicom(name: str) -> bool:
    """Tells whether a file of this name may be DICOM, which often has no suffix."""
    if suffix := files.suffix(name):
        return suffix in files.DICOM_SUFFIXES
    return not (name.lower().endswith(COMPANIONS) or files.unread_format(name))


def is_ours(storage: Storage, folder: str, listing: Listing, *, even_masks: bool = False) -> bool:
    """Tells whether a folder holds a command's results, and no scan or folder of the user's.

    Masks that a command wrote count only with `even_masks`, as a pattern may ask for them.
    """
    if {*listing.files, *listing.folders}.isdisjoint((".lock", RECEIPTS_FOLDER)):
        return False
    if SUGGESTED_FILE in listing.files:  # Its masks enter by --masks alone.
        return True
    scans = [os.path.join(folder, name) for name in files.scan_names(listing.files)]
    if scans and not (even_masks and all(is_result(storage, path) for path in scans)):
        return False
    rest = [n for n in listing.files if not (files.is_clutter(n) or n.endswith((".npz", ".onnx")))]
    rest = [name for name in rest if not files.suffix(name)]
    return not any(map(may_be_dicom, rest)) and all(map(_RESULT_FOLDER.fullmatch, listing.folders))


def walk(storage: Storage, root: str, output: str = "", *, aliases: bool = False) -> Tree:
    """Lists every file below `root`, but for the folder `output` and voxshard's own folders.

    Links to folders are followed, and each folder is visited once, under its own name if possible.
    With `aliases` it is also visited through a link, as a pattern may name it so.
    """
    tree = Tree(storage, root, {}, [])
    visited = set[str]()
    # Each folder with its real path, and the number of links on the way there. Links come last.
    waiting = deque([(root, os.path.realpath(root), 0)])
    while waiting:
        folder, real, links = waiting.pop()
        if real in visited and not (aliases and links == 1):
            continue
        visited.add(real)
        try:
            listing = storage.list(folder)
        except PermissionError:
            if folder == root:
                raise
            tree.denied.append(folder)
            continue
        if folder != root and is_ours(storage, folder, listing):
            continue
        names = [name for name in listing.files if not files.is_clutter(name)]
        if folder != root and RECEIPTS_FOLDER in listing.folders:
            # These would be paired with their series, and trained on as if a person had drawn them.
            names = [name for name in names if not _is_predicted_dicom(storage, f"{folder}/{name}")]
        tree.names[folder] = names
        inner = []
        for name in listing.folders:
            path = os.path.join(folder, name)
            if files.is_clutter(name) or path == output:
                continue
            if scheme_of(path) or not os.path.islink(path):
                inner.append((path, os.path.join(real, name), links))
            elif (target := os.path.realpath(path)) not in (real, *parents(real)):
                waiting.appendleft((path, target, links + 1))
        waiting.extend(reversed(inner))
    return tree


def scans_in(storage: Storage, folder: str) -> list[str]:
    """Returns the scan files and DICOM folders that lie directly in a folder."""
    listing = storage.list(folder)
    inner = [os.path.join(folder, name) for name in listing.folders if not files.is_clutter(name)]
    series = [path for path in inner if _may_be_series(storage, path)]
    return [os.path.join(folder, name) for name in files.scan_names(listing.files)] + series


def _is_predicted_dicom(storage: Storage, path: str) -> bool:
    return path.endswith(".dcm") and is_result(storage, path, "predict", unchanged=True)


def _may_be_series(storage: Storage, folder: str) -> bool:
    try:
        listing = storage.list(folder)
        is_series = files.is_dicom_series(storage, folder, listing.files)
        return is_series and not is_ours(storage, folder, listing)
    except PermissionError:
        return True  # Listed as a scan, so that it is rejected by name.
