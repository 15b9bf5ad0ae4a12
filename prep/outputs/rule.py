"""The one rule: a command replaces only what it wrote itself, and only if that is unchanged."""

import os
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from prep.findings import UsageError, counted, first_few
from prep.outputs import first_release
from prep.outputs.receipts import (
    RECEIPTS_FOLDER,
    Receipt,
    delete_receipt,
    digest_at,
    digest_of,
    read_receipt,
    write_receipt,
)
from prep.remote import absolute, scheme_of
from prep.storage import PARTIAL, Storage, exclusive


@dataclass(frozen=True)
class Outputs:
    """One command's files. It claims them before any work, and each write looks again."""

    storage: Storage
    command: str
    overwrite: bool = False
    # The digest of each file that is not the command's own, and that `claim` let pass.
    _accepted: dict[str, str | None] = field(default_factory=dict)

    def claim(
        self,
        paths: Sequence[str],
        inputs: Iterable[str | None] = (),
        *,
        folders: Sequence[str] = (),
        accept: Callable[[str], bool] = lambda _: False,
    ) -> None:
        """Refuses if writing the files `paths`, or the whole `folders`, would lose anything.

        `accept` is asked about each file in the way, and says if the command has a use for it.
        """
        taken = [path for path in (*paths, *folders) if self._exists(path)]
        self._spare(taken, inputs)
        for path in taken:
            if path not in folders and self.storage.is_folder(path):
                raise UsageError(f"{path} is a folder, and a file must be written there. Move it.")
        others = [path for path in taken if not self.owns(path)]
        self._accepted.update((p, digest_at(self.storage, p)) for p in others if accept(p))
        self._refuse([path for path in others if path not in self._accepted])

    def owns(self, path: str) -> bool:
        """Whether the file is there, just as this command wrote it."""
        receipt = read_receipt(self.storage, path)
        if receipt is None:
            return first_release.wrote(self.storage, self.command, path)
        return receipt.command == self.command and digest_at(self.storage, path) in receipt.digests

    def receipt(self, path: str) -> Receipt | None:
        """Of this command's last write there, whatever has become of the file."""
        receipt = read_receipt(self.storage, path)
        return receipt if receipt and receipt.command == self.command else None

    def write(self, path: str, content: bytes, made_from: str = "") -> None:
        self._announce(path, digest_of(content), made_from)
        self.storage.write(path, content)

    @contextmanager
    def folder(self, path: str) -> Iterator[str]:
        """Gives a local folder to fill, which then appears as `path` whole, or not at all."""
        temporary, _ = _aside(path, "new"), _aside(path, "old")  # A kill may have left either.
        try:
            yield temporary
            self._announce(path, digest_at(self.storage, temporary) or "")
            self._remove(path)
            os.rename(temporary, path)
        finally:
            shutil.rmtree(temporary, ignore_errors=True)

    def delete(self, path: str) -> None:
        if self._exists(path):
            self._require_free(path)
            self._remove(path)
        delete_receipt(self.storage, path)

    def _announce(self, path: str, digest: str, made_from: str = "") -> None:
        """The receipt comes first, so no kill can leave a file of ours without one."""
        digests = [digest]
        if self._exists(path) and self._require_free(path):
            digests.append(digest_at(self.storage, path) or digest)
        receipt = Receipt(self.command, tuple(dict.fromkeys(digests)), made_from)
        write_receipt(self.storage, path, receipt)

    def _require_free(self, path: str) -> bool:
        """False if only `overwrite` frees it."""
        accepted = path in self._accepted and self._accepted[path] == digest_at(self.storage, path)
        free = accepted or self.owns(path)
        self._refuse([] if free else [path])
        return free

    def _refuse(self, paths: Sequence[str]) -> None:
        if paths and not self.overwrite:
            named = first_few(f"{path} ({self._origin(path)})" for path in paths)
            raise UsageError(
                f"{counted(len(paths), 'file')} would be lost: {named}. Use another --output, or "
                "pass --overwrite."
            )

    def _origin(self, path: str) -> str:
        receipt = read_receipt(self.storage, path)
        if receipt is None:
            return f"not written by {self.command}, or changed since"
        if receipt.command != self.command:
            return f"written by {receipt.command}"
        return f"changed since {self.command} wrote it"

    def _spare(self, taken: Sequence[str], inputs: Iterable[str | None]) -> None:
        places = {_identity(path) for path in taken}
        for path in filter(None, inputs if places else ()):
            if _identity(path) in places:
                raise UsageError(
                    f"a result would overwrite the input {path}, which no flag allows. Use another "
                    "--output."
                )

    def _exists(self, path: str) -> bool:
        return self.storage.is_file(path) if scheme_of(path) else os.path.lexists(path)

    def _remove(self, path: str) -> None:
        if os.path.isdir(path) and not os.path.islink(path):
            # Renamed first, as a kill would otherwise leave half of it under its name.
            os.rename(path, old := _aside(path, "old"))
            shutil.rmtree(old)
        else:
            self.storage.delete(path)


@contextmanager
def locked(storage: Storage, folder: str, *within: str) -> Iterator[None]:
    """Keeps other commands out of `folder`, and clears what a killed one left half written."""
    with exclusive(folder):
        # A bucket has no lock, so there they may be the files of a job that still runs.
        for name in () if scheme_of(folder) else ("", *within):
            storage.delete_partial_files(os.path.join(folder, name))
            storage.delete_partial_files(os.path.join(folder, name, RECEIPTS_FOLDER))
        yield


def _aside(path: str, which: str) -> str:
    """An unused hidden name beside `path`. The caller holds the folder's lock."""
    folder, name = os.path.split(path)
    aside = os.path.join(folder, f".{name}.{which}{PARTIAL}")
    shutil.rmtree(aside, ignore_errors=True)
    return aside


def _identity(path: str) -> object:
    """The same for one file, through any link or spelling."""
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return absolute(path)
    return found.st_dev, found.st_ino
