"""The folder that `predict` writes, and how a rerun knows its finished masks.

Each file's header says which model, settings and scan it came from, so a mask and the proof that it
is finished appear in one rename.
"""

import hashlib
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import nibabel
import numpy as np
import xxhash

from prep.findings import BadCase, Finding, UsageError, counted
from prep.report.text import csv_text, findings_csv
from prep.scans import files
from prep.scans.formats import open_scan
from prep.scans.write import mask_file_name, save
from prep.sources.case import Case
from prep.storage import Storage
from prep.structures.masks import read_mask
from train.config.targets import Targets

VOLUMES_FILE, REJECTED_FILE, PROBABILITIES_FOLDER = "volumes.csv", "rejected.csv", "probabilities"
_MARK = "voxshard "
Volumes = dict[int, float]


def volumes_ml(classes: np.ndarray, values: Sequence[int], voxel_ml: float) -> Volumes:
    flat, counts = classes.ravel("K"), np.zeros(len(values))
    for part in np.array_split(flat, flat.size // 2**20 + 1):
        counts += np.bincount(part[part != 0], minlength=len(values))
    return dict(zip(values, (counts * voxel_ml).tolist(), strict=True))


@dataclass(frozen=True)
class Output:
    """`recipe` stands for the model and every setting that changes a mask."""

    storage: Storage
    folder: str
    recipe: str
    probabilities: bool

    def paths(self, case: Case) -> list[str]:
        """The mask's, then that of the probabilities if they are wanted."""
        folders = ["", PROBABILITIES_FOLDER] if self.probabilities else [""]
        return [os.path.join(self.folder, one, mask_file_name(case.id)) for one in folders]

    def check(self, cases: Sequence[Case], *, overwrite: bool) -> None:
        """Refuses to lose a file of the user's."""
        paths = [os.path.realpath(path) for case in cases for path in self.paths(case)]
        if twice := [path for path, count in Counter(paths).items() if count > 1]:
            raise UsageError(f"two cases would both be written to {twice[0]}. Rename one.")
        inputs = {os.path.realpath(files.name_of(p)) for case in cases for p in case.scans}
        if overwritten := inputs.intersection(paths):
            raise UsageError(
                f"a mask would overwrite the input {min(overwritten)}. Use another --output."
            )
        if foreign := [p for p in paths if not (overwrite or _stamp_in(p).startswith(_MARK))]:
            raise UsageError(
                f"{counted(len(foreign), 'file')} that voxshard did not write would be replaced, "
                f"such as {foreign[0]}. Use another --output, or pass --overwrite."
            )

    def stamp(self, case: Case) -> str:
        digest = xxhash.xxh3_128(repr((self.recipe, case.covariates)).encode())
        for path in (one for scan in case.inputs for one in files.members(self.storage, scan)):
            if self.storage.is_file(path):
                with self.storage.open(path) as file:
                    digest.update(hashlib.file_digest(file, xxhash.xxh3_128).digest())  # type: ignore[call-overload]
        return _MARK + digest.hexdigest()

    def finished(self, case: Case, stamp: str) -> Volumes | None:
        """The volumes in a mask that needs no writing. Reading it also shows that it is whole."""
        paths = self.paths(case)
        if any(_stamp_in(path) != stamp for path in paths):
            return None
        try:
            scan = open_scan(paths[0])
            mask = read_mask(scan.read()[..., 0], None, scan.path)
        except BadCase:
            return None
        return volumes_ml(mask.classes, mask.values, scan.grid.voxel_ml)

    def write(self, case: Case, stamp: str, images: Sequence[nibabel.Nifti1Image]) -> None:
        for path, image in reversed(list(zip(self.paths(case), images, strict=True))):
            header: Any = image.header
            header["descrip"] = stamp
            save(self.storage, path, image)

    def write_tables(
        self, volumes: Mapping[str, Volumes], targets: Targets, findings: Sequence[Finding]
    ) -> None:
        structures = [(one.value, one.name, {one.value}) for one in targets.labels[1:]]
        regions = [(None, name, set(values)) for name, values in targets.regions.items()]
        labels = [one[1:] for one in structures]
        rows = [
            (case, value, name, float(f"{sum(found.get(one, 0) for one in values):.7g}"))
            for case, found in sorted(volumes.items())
            for value, name, values in (*structures, *(r for r in regions if r[1:] not in labels))
        ]
        for name, content in (
            (VOLUMES_FILE, csv_text([("case", "label", "name", "volume_ml"), *rows])),
            (REJECTED_FILE, findings_csv(one for one in findings if one.rejects)),
        ):
            self.storage.write(os.path.join(self.folder, name), content)

    def delete_partial_files(self) -> None:
        for name in ("", PROBABILITIES_FOLDER):
            self.storage.delete_partial_files(os.path.join(self.folder, name))


def _stamp_in(path: str) -> str:
    """The bare mark if there is no readable file, and so nothing to keep."""
    try:
        header: Any = open_scan(path).nifti_header
    except BadCase:
        return _MARK
    return header["descrip"].item().decode(errors="replace")
