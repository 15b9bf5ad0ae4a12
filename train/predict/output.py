"""The folder that `predict` writes, and how a rerun knows its finished masks.

Each file's header says which model, settings and scan it came from, so a mask and the proof that it
is finished appear in one rename.
"""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import nibabel
import numpy as np
import xxhash

from prep.findings import BadCase, Finding, UsageError
from prep.outputs.receipts import digest_at
from prep.outputs.rule import Outputs
from prep.report.text import csv_text, findings_csv
from prep.scans import files
from prep.scans.formats import open_scan
from prep.scans.streams import inflated
from prep.scans.write import mask_file_name, nifti_bytes
from prep.sources.case import Case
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
class MaskFolder:
    """`recipe` stands for the model and every setting that changes a mask."""

    outputs: Outputs
    folder: str
    recipe: str
    probabilities: bool

    def paths(self, case: Case) -> list[str]:
        """The mask's, then that of the probabilities if they are wanted."""
        folders = ["", PROBABILITIES_FOLDER] if self.probabilities else [""]
        return [os.path.join(self.folder, one, mask_file_name(case.id)) for one in folders]

    def claim(self, cases: Sequence[Case], inputs: Iterable[str], *tables: str) -> set[str]:
        """Gives the ids of the cases whose masks the user has corrected, which are to be kept.

        Such a mask is in the way only if another model or scan would have it written anew.
        """
        paths = [(path, case) for case in cases for path in self.paths(case)]
        if twice := [path for path, count in Counter(p for p, _ in paths).items() if count > 1]:
            raise UsageError(f"two cases would both be written to {twice[0]}. Rename one.")
        case_at, corrected = dict(paths), set()

        def accept(path: str) -> bool:
            case, receipt = case_at.get(path), self.outputs.receipt(path)
            if case is None or self.outputs.overwrite or not os.path.isfile(path):
                return False
            # An editor may keep the stamp or drop it.
            made_from = receipt.made_from if receipt else _stamp_in(path)
            if not made_from.startswith(_MARK):
                return False
            if _is_damaged(path):
                return True
            (mask, *others), stamp = self.paths(case), self.stamp(case)
            if path == mask and made_from == stamp and self._are_current(others, stamp):
                corrected.add(case.id)
            return path == mask and case.id in corrected

        named = [os.path.join(self.folder, name) for name in tables]
        self.outputs.claim([*case_at, *named], inputs, accept=accept)
        return corrected

    def stamp(self, case: Case) -> str:
        storage = self.outputs.storage
        digest = xxhash.xxh3_128(repr((self.recipe, case.covariates)).encode())
        for path in (one for scan in case.inputs for one in files.members(storage, scan)):
            if storage.is_file(path):
                digest.update(bytes.fromhex(digest_at(storage, path) or ""))
        return _MARK + digest.hexdigest()

    def is_finished(self, case: Case, stamp: str) -> bool:
        return self._are_current(self.paths(case), stamp)

    def _are_current(self, paths: Sequence[str], stamp: str) -> bool:
        return all(_stamp_in(path) == stamp and self.outputs.owns(path) for path in paths)

    def volumes(self, case: Case) -> Volumes:
        """Of the mask as it lies in the folder."""
        scan = open_scan(self.paths(case)[0])
        mask = read_mask(scan.read()[..., 0], None, scan.path)
        return volumes_ml(mask.classes, mask.values, scan.grid.voxel_ml)

    def write(self, case: Case, stamp: str, images: Sequence[nibabel.Nifti1Image]) -> None:
        for path, image in reversed(list(zip(self.paths(case), images, strict=True))):
            header: Any = image.header
            header["descrip"] = stamp
            self.outputs.write(path, nifti_bytes(image), made_from=stamp)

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
            self.outputs.write(os.path.join(self.folder, name), content)


def _stamp_in(path: str) -> str:
    try:
        header: Any = open_scan(path).nifti_header
    except BadCase:
        return ""
    return header["descrip"].item().decode(errors="replace")


def _is_damaged(path: str) -> bool:
    """Whether it is an archive that is cut short or broken, and so holds no correction."""
    try:
        with inflated(path) as file:
            while file.read(1 << 22):
                pass
    except BadCase:
        return True
    return os.path.getsize(path) == 0
