"""Every listing, fetch and write of conversion goes through one `Storage` object."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO, NamedTuple, TypeVar

import msgspec

from prep.findings import UsageError

T = TypeVar("T")
PARTIAL = ".partial"


class Listing(NamedTuple):
    files: list[str]
    folders: list[str]


class Stat(NamedTuple):
    size: int
    modified_ns: int


class Storage:
    """The local file system. Paths are literal text, never patterns."""

    def list(self, folder: str) -> Listing:
        """The sorted names in a folder; none if it does not exist."""
        listing = Listing([], [])
        with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                (listing.folders if entry.is_dir() else listing.files).append(entry.name)
        return listing

    def is_folder(self, path: str) -> bool:
        return os.path.isdir(path)

    def is_file(self, path: str) -> bool:
        return os.path.isfile(path)

    def stat(self, path: str) -> Stat | None:
        """None unless the path is a regular file: opening a pipe would wait for ever."""
        if not self.is_file(path):
            return None
        found = os.stat(path)
        return Stat(found.st_size, found.st_mtime_ns)

    def open(self, path: str) -> BinaryIO:
        return open(path, "rb")

    def read(self, path: str, most: int = -1) -> bytes:
        with self.open(path) as file:
            return file.read(most)

    @contextmanager
    def create(self, path: str, *, durable: bool = True) -> Iterator[BinaryIO]:
        """A file that appears under its name whole, or not at all.

        Only what is `durable` survives a power cut; caches do without that wait.
        """
        folder = os.path.dirname(path) or "."
        os.makedirs(folder, exist_ok=True)
        temporary = os.path.join(folder, f".{uuid.uuid4().hex}{PARTIAL}")
        try:
            with open(temporary, "wb") as file:
                yield file
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
            os.replace(temporary, path)
        except BaseException:
            self.delete(temporary)
            raise

    def write(self, path: str, content: bytes, *, durable: bool = True) -> None:
        with self.create(path, durable=durable) as file:
            file.write(content)

    def delete(self, path: str) -> None:
        with suppress(FileNotFoundError):
            os.remove(path)

    def delete_partial_files(self, folder: str) -> None:
        """What `create` left when its process was killed. Nobody may be writing there."""
        for name in self.list(folder).files:
            if name.startswith(".") and name.endswith(PARTIAL):
                self.delete(os.path.join(folder, name))


def read_text(storage: Storage, path: str) -> str:
    if not storage.is_file(path):
        raise UsageError(f"{path} does not exist, or is not a file. Check the path.")
    try:
        return storage.read(path).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it with the UTF-8 encoding.") from None


def read_json(storage: Storage, path: str, kind: type[T]) -> T:
    """A JSON file as a checked value of `kind`."""
    try:
        return msgspec.json.decode(read_text(storage, path), type=kind, strict=False)
    except msgspec.DecodeError as error:
        raise UsageError(f"{path} cannot be used: {error}.") from None


def write_json(storage: Storage, path: str, value: object) -> None:
    storage.write(path, msgspec.json.format(msgspec.json.encode(value), indent=1) + b"\n")


def check_version(storage: Storage, path: str, newest: int) -> None:
    """Refuses a file from a later release before its unknown fields can puzzle anyone."""
    version = read_json(storage, path, _Versioned).format_version
    if version > newest:
        raise UsageError(
            f"{path} has format version {version}, and this voxshard reads up to {newest}. "
            "Upgrade voxshard."
        )


class _Versioned(msgspec.Struct):
    format_version: int
