"""The folder that `predict` writes, and how a rerun knows its finished cases.

Each file's receipt says which model, settings and scan it came from. A NIfTI mask says so in its
header too, so that a corrected one is known in a copy that left out hidden files.
"""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec
import nibabel
import xxhash

from prep.findings import BadCase, UsageError
from prep.outputs.receipts import RECEIPTS_FOLDER, digest_at
from prep.outputs.rule import Outputs
from prep.scans import files
from prep.scans.formats import open_scan
from prep.scans.streams import inflated
from prep.scans.write import mask_file_name, nifti_bytes
from prep.sources.case import Case
from train.predict.formats import ENDINGS, NIFTI
from train.predict.outcome import Outcome

PROBABILITIES_FOLDER = "probabilities"
_MARK = "voxshard "


@dataclass(frozen=True)
class MaskFolder:
    """`recipe` stands for the model and every setting that changes a mask."""

    outputs: Outputs
    folder: str
    recipe: str
    probabilities: bool = False
    formats: tuple[str, ...] = (NIFTI,)

    def masks(self, case: Case) -> list[str]:
        """One for each format."""
        return [
            os.path.join(self.folder, mask_file_name(case.id, ENDINGS[n])) for n in self.formats
        ]

    def paths(self, case: Case) -> list[str]:
        """The masks', then that of the probabilities if they are wanted."""
        shares = os.path.join(self.folder, PROBABILITIES_FOLDER, mask_file_name(case.id))
        return [*self.masks(case), *[shares] * self.probabilities]

    def claim(self, cases: Sequence[Case], inputs: Iterable[str], *tables: str) -> dict[str, str]:
        """Gives, by id, the path of a mask that the user has corrected, which is to be kept.

        Such a mask is in the way only if another model or scan would have it written anew, or if
        the case lacks another of its files.
        """
        paths = [(path, case) for case in cases for path in self.paths(case)]
        if twice := [path for path, count in Counter(p for p, _ in paths).items() if count > 1]:
            raise UsageError(f"two cases would both be written to {twice[0]}. Rename one.")
        case_at, corrected = dict(paths), dict[str, str]()

        def accept(path: str) -> bool:
            case = case_at.get(path)
            if case is None or self.outputs.overwrite or not self._made_from(path):
                return False
            if _is_damaged(path):
                return True
            stamp, own = self.stamp(case), self.paths(case)
            is_kept = path in self.masks(case) and all(
                self._made_from(one) == stamp and not _is_damaged(one) for one in own
            )
            if is_kept:
                corrected.setdefault(case.id, path)
            return is_kept

        self.outputs.claim([*case_at, *tables], inputs, accept=accept)
        for case in () if self.outputs.overwrite else cases:
            if case.id not in corrected and (path := self._corrected_in_another_format(case)):
                corrected[case.id] = path
        return corrected

    def _corrected_in_another_format(self, case: Case) -> str | None:
        for name in (name for name in ENDINGS if name not in self.formats):
            path = os.path.join(self.folder, mask_file_name(case.id, ENDINGS[name]))
            if self._made_from(path) and not (self.outputs.owns(path) or _is_damaged(path)):
                stamp = self.stamp(case)
                if all(self._made_from(one) == stamp for one in (path, *self.paths(case))):
                    return path
                raise UsageError(
                    f"you have corrected {path}, and a mask in another format would lack your "
                    "corrections. Export it from your editor, or use another --output."
                )
        return None

    def stamp(self, case: Case) -> str:
        storage = self.outputs.storage
        digest = xxhash.xxh3_128(repr((self.recipe, case.covariates)).encode())
        for path in (one for scan in case.inputs for one in files.members(storage, scan)):
            if storage.is_file(path):
                digest.update(bytes.fromhex(digest_at(storage, path) or ""))
        return _MARK + digest.hexdigest()

    def finished(self, case: Case, stamp: str) -> Outcome | None:
        """What was noted of the case, if all its files are there as they were written."""
        if all(self._is_current(path, stamp) for path in self.paths(case)):
            with suppress(FileNotFoundError, msgspec.DecodeError):
                content = self.outputs.storage.read(os.path.join(self.folder, _note_name(case.id)))
                noted, outcome = msgspec.msgpack.decode(content, type=tuple[str, Outcome])
                return outcome if noted == stamp else None
        return None

    def write(
        self, case: Case, stamp: str, contents: Sequence[bytes | nibabel.Nifti1Image]
    ) -> None:
        """One for each of `paths`."""
        for path, content in reversed(list(zip(self.paths(case), contents, strict=True))):
            if not isinstance(content, bytes):
                header: Any = content.header
                header["descrip"] = stamp
                content = nifti_bytes(content)
            self.outputs.write(path, content, made_from=stamp)

    def note(self, outcome: Outcome, stamp: str, picture: bytes) -> None:
        """Before `write`, so that a case whose masks are there is finished."""
        for name, content in (
            (picture_name(outcome.case), picture),
            (_note_name(outcome.case), msgspec.msgpack.encode((stamp, outcome))),
        ):
            self.outputs.storage.write(os.path.join(self.folder, name), content, durable=False)

    def _is_current(self, path: str, stamp: str) -> bool:
        if self._made_from(path) != stamp:
            return False
        # `owns` also takes the file before, which a kill just after the receipt leaves there.
        receipt, storage = self.outputs.receipt(path), self.outputs.storage
        return (
            receipt.digests[0] == digest_at(storage, path) if receipt else self.outputs.owns(path)
        )

    def _made_from(self, path: str) -> str:
        """Empty unless `predict` wrote that file. An editor may keep its stamp or drop it."""
        if not os.path.isfile(path):
            return ""
        receipt = self.outputs.receipt(path)
        stamp = receipt.made_from if receipt else _stamp_in(path)
        return stamp if stamp.startswith(_MARK) else ""


def picture_name(case: str) -> str:
    """Within the folder."""
    return f"{_note_name(case)}.jpg"


def _note_name(case: str) -> str:
    return f"{RECEIPTS_FOLDER}/case-{xxhash.xxh3_128_hexdigest(case.encode())}"


def _stamp_in(path: str) -> str:
    try:
        header: Any = open_scan(path).nifti_header if path.endswith(ENDINGS[NIFTI]) else None
    except BadCase:
        return ""
    return header["descrip"].item().decode(errors="replace") if header else ""


def _is_damaged(path: str) -> bool:
    """Whether it is empty or a broken archive, and so holds no correction."""
    try:
        with inflated(path) as file:
            while file.read(1 << 22):
                pass
    except BadCase:
        return True
    return os.path.getsize(path) == 0
