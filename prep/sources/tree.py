"""Every file below a folder, for the layouts that may have any depth."""

import os
from dataclasses import dataclass
from functools import cached_property

from prep.remote import scheme_of
from prep.scans import files
from prep.storage import Storage

# Files that lie among scans, and that nobody expects to be read as one.
COMPANIONS = (
    ".raw", ".zraw", ".raw.gz", ".mat", ".json", ".csv", ".tsv", ".txt", ".md", ".xml", ".html",
    ".htm", ".pdf", ".cfg", ".bval", ".bvec",
)  # fmt: skip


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
        tree.names[folder] = [name for name in listing.files if not files.is_clutter(name)]
        for name in reversed(listing.folders):
            path = os.path.join(folder, name)
            is_link = not scheme_of(path) and os.path.islink(path)
            real = os.path.realpath(path) if is_link else os.path.join(above[-1], name)
            if not (files.is_clutter(name) or path == output or real in above):
                waiting.append((path, (*above, real)))
    return tree
