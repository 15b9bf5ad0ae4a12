"""Every file below a folder, for the layouts that may have any depth."""

import os
import re
from dataclasses import dataclass
from functools import cached_property

from prep.outputs import first_release
from prep.outputs.receipts import RECEIPTS_FOLDER, read_receipt
from prep.outputs.rule import Outputs
from prep.remote import Listing, scheme_of
from prep.scans import files
from prep.storage import Storage

# Files that lie among scans, and that nobody expects to be read as one.
COMPANIONS = (
    ".raw", ".zraw", ".raw.gz", ".mat", ".json", ".csv", ".tsv", ".txt", ".md", ".xml", ".html",
    ".htm", ".pdf", ".cfg", ".bval", ".bvec",
)  # fmt: skip
_OWN_NAMES = (
    "surveys",
    "manifest.json",
    "report.html",
    "config.json",
    "ensemble.json",
    "model-card.md",
    "volumes.csv",
)
_OWN_FOLDER = re.compile(
    r"\..*|shards|surveys|spool|checkpoints|tensorboard|validation|saved_model|held-out|fold_\d+"
    r"|probabilities|predictor"
)


@dataclass(frozen=True)
class Tree:
    """`names` has each folder with its files, and `denied` the folders that may not be read."""

    storage: Storage
    root: str
    names: dict[str, list[str]]
    denied: list[str]

    def relative(self, path: str) -> str:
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
        return [
            f"{folder}/{name}"
            for folder, names in self.names.items()
            for name in names
            if may_be_dicom(name)
        ]


def may_be_dicom(name: str) -> bool:
    if suffix := files.suffix(name):
        return suffix in files.DICOM_SUFFIXES
    return not (name.lower().endswith(COMPANIONS) or files.unread_format(name))


def is_ours(storage: Storage, folder: str, listing: Listing, *, even_masks: bool = False) -> bool:
    """Whether it holds a command's results, and no scan or folder of the user's beside them.

    Masks that a command wrote count only with `even_masks`, as a pattern may ask for them.
    """
    if {*listing.files, *listing.folders}.isdisjoint((".lock", RECEIPTS_FOLDER)):
        return False
    scans = [os.path.join(folder, name) for name in files.scan_names(listing.files)]
    if scans and not (even_masks and all(_is_result(storage, path) for path in scans)):
        return False
    rest = [n for n in listing.files if not (files.is_clutter(n) or n.endswith((".npz", ".onnx")))]
    rest = [name for name in rest if not files.suffix(name)]
    return (
        not any(map(may_be_dicom, rest))
        and all(_OWN_FOLDER.fullmatch(name) for name in listing.folders)
        and bool(scans or {*listing.files, *listing.folders}.intersection(_OWN_NAMES))
    )


def _is_result(storage: Storage, path: str) -> bool:
    return read_receipt(storage, path) is not None or first_release.wrote(storage, "predict", path)


def walk(storage: Storage, root: str, output: str = "") -> Tree:
    """Follows links to folders, but not one that leads back to where it lies."""
    tree = Tree(storage, root, {}, [])
    waiting: list[tuple[str, tuple[str, ...]]] = [(root, (os.path.realpath(root),))]
    while waiting:
        folder, above = waiting.pop()
        try:
            listing = storage.list(folder)
        except PermissionError:
            if folder == root:
                raise
            tree.denied.append(folder)
            continue
        if folder != root and is_ours(storage, folder, listing):
            continue
        tree.names[folder] = [name for name in listing.files if not files.is_clutter(name)]
        if folder != root and RECEIPTS_FOLDER in listing.folders:
            # These would be paired with their series, and trained on as if a person had drawn them.
            is_predicted = Outputs(storage, "predict").owns
            tree.names[folder] = [
                name
                for name in tree.names[folder]
                if not (name.endswith(".dcm") and is_predicted(os.path.join(folder, name)))
            ]
        for name in reversed(listing.folders):
            path = os.path.join(folder, name)
            is_link = not scheme_of(path) and os.path.islink(path)
            real = os.path.realpath(path) if is_link else os.path.join(above[-1], name)
            if not (files.is_clutter(name) or path == output or real in above):
                waiting.append((path, (*above, real)))
    return tree
