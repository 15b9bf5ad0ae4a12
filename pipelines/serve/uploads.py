"""Puts a request's files on disk under names of ours, and keeps a few for later requests."""

import os
import threading
import time
from collections.abc import Hashable, Sequence
from contextlib import ExitStack
from typing import NamedTuple

from werkzeug.datastructures import FileStorage

from prep.core.findings import UsageError
from prep.core.scratch import scratch_folder
from prep.core.storage import Storage
from prep.io import files

# The formats whose one file holds a whole scan.
WHOLE_FILES = (".nii.gz", ".nii", ".nrrd", ".mha", ".mgz", ".dcm")
MOST_KEPT, KEPT_SECONDS = 16, 3600


class _Upload(NamedTuple):
    path: str
    expiry: float
    folder: ExitStack


class Uploads:
    """Keeps scans that a client will name in a later request, for an hour at the most."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._kept: dict[Hashable, _Upload] = {}

    def add(self, key: Hashable, parts: Sequence[FileStorage]) -> None:
        """Keeps a scan. The one that had its key goes first, lest it stand in for a failed one."""
        self.remove(key)
        with ExitStack() as folder:
            path = one_file(parts, folder.enter_context(scratch_folder()))
            with self._lock:
                self.remove(key)
                self._kept[key] = _Upload(path, time.monotonic() + KEPT_SECONDS, folder.pop_all())
                self.trim()

    def path_of(self, key: Hashable) -> str | None:
        """Finds a scan that is still kept."""
        upload = self._kept.get(key)
        return upload.path if upload else None

    def remove(self, key: Hashable) -> None:
        """Deletes a scan, if it is kept."""
        with self._lock:
            if upload := self._kept.pop(key, None):
                upload.folder.close()

    def trim(self, most: int = MOST_KEPT) -> None:
        """Deletes the scans whose time is up, and the oldest beyond `most`."""
        with self._lock:
            for key, upload in list(self._kept.items()):
                if len(self._kept) > most or upload.expiry < time.monotonic():
                    self.remove(key)


def saved_channels(parts: Sequence[FileStorage], folder: str) -> list[str]:
    """Saves each file as a channel, or all as one series if they are DICOM."""
    paths = []
    for number, part in enumerate(parts):
        ending = files.suffix(part.filename or "")
        if files.starts_like_dicom(part.read(132)) and ending not in WHOLE_FILES:
            ending = ".dcm"
        if ending not in WHOLE_FILES:
            raise UsageError(f"a file's name must end in {', '.join(WHOLE_FILES)}. Convert it.")
        paths.append(os.path.join(folder, f"file-{number + 1}{ending}"))
        part.seek(0)
        part.save(paths[-1])
        if len(files.members(Storage(), paths[-1])) > 1:
            raise UsageError("the header names another file for its voxels. Send one whole file.")
    if not paths:
        raise UsageError("the request holds no whole file. Send it as multipart/form-data.")
    return [folder] if len(paths) > 1 and all(p.endswith(".dcm") for p in paths) else paths


def one_file(parts: Sequence[FileStorage], folder: str) -> str:
    """Saves the file of a request that may have only one."""
    if len(parts) > 1:
        raise UsageError(f"the request holds {len(parts)} files. Send one.")
    return saved_channels(parts, folder)[0]
