"""The folder of `--studies`: scans, and the masks that people have saved for them.

It is laid out as MONAI Label's own, with the scans at the top and the masks in `labels/final`.
"""

import os
import shutil
import threading
import uuid
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from pipelines.serve.masks import NumberedSegment, checked_scan, saved_mask
from pipelines.serve.model_process import ModelProcess
from prep.core.findings import UsageError
from prep.core.limits import MAX_ID_BYTES
from prep.core.storage import Storage
from prep.io import files
from prep.io.nifti import mask_file_name


class Studies:
    """Lists the folder anew for each request, so that scans may be copied in at any time."""

    def __init__(self, folder: str, model: ModelProcess) -> None:
        self.folder = Path(folder).absolute()
        self._final = self.folder / "labels" / "final"
        self._model = model
        self._saving = threading.Lock()

    def scans(self) -> dict[str, str]:
        """Gives the path of each scan file and DICOM folder, by its name without the suffix."""
        storage = Storage()
        listing = storage.list(str(self.folder))
        paths = [str(self.folder / name) for name in files.scan_names(list(listing.files))]
        for name in listing.folders:
            path = str(self.folder / name)
            if not files.is_clutter(name) and files.is_dicom_series(
                storage, path, list(storage.list(path).files)
            ):
                paths.append(path)
        return _by_stem(paths)

    def masks(self) -> dict[str, str]:
        """Gives the path of each saved mask, by its scan's id."""
        names = files.scan_names(os.listdir(self._final) if self._final.is_dir() else [])
        return _by_stem([str(self._final / name) for name in names])

    def find(self, id: str) -> str | None:
        """Finds a scan by its id, or by the name under which it was uploaded."""
        scans = self.scans()
        return scans.get(id) or scans.get(mask_file_name(id, ""))

    def add_scan(self, id: str, upload: str) -> None:
        """Adds a scan. Its name may be taken only by the same scan, which then stays as it is."""
        name = mask_file_name(id, files.suffix(upload))
        if not id or len(name.encode()) > MAX_ID_BYTES or files.annotation_suffix(name):
            raise UsageError("the scan's name is empty, too long or ends in .seg. Rename it.")
        identity = self._model.call(checked_scan, upload)
        with self._saving:
            if not (taken := self.find(id)):
                _copy(upload, self.folder / name)
            elif self._model.call(checked_scan, taken) != identity:
                raise UsageError("another scan of the studies has that name. Rename the volume.")

    def save_mask(self, scan: str, upload: str, numbered: Sequence[NumberedSegment]) -> None:
        """Saves a scan's mask, after keeping any earlier one in `labels/earlier`."""
        content = self._model.call(saved_mask, scan, upload, numbered)
        id = files.stem(scan)
        path = str(self._final / f"{id}.nii.gz")
        with self._saving:
            if earlier := self.masks().get(id):
                stamp = f"{datetime.now():%Y%m%d-%H%M%S-%f}-{uuid.uuid4().hex[:4]}"
                for member in files.members(Storage(), earlier):
                    kept = self.folder / "labels" / "earlier" / stamp / os.path.basename(member)
                    _copy(member, kept)
                if earlier != path:
                    os.remove(earlier)
            Storage().write(path, content)


def _copy(source: str, target: Path) -> None:
    with open(source, "rb") as file, Storage().create(str(target)) as copy:
        shutil.copyfileobj(file, copy)


def _by_stem(paths: Sequence[str]) -> dict[str, str]:
    found = {files.stem(path): path for path in sorted(paths)}
    if len(found) < len(paths):
        folder = os.path.dirname(paths[0])
        raise UsageError(f"two files in {folder} differ only in their suffix. Keep one of them.")
    return found
