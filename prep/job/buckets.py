"""Cloud Storage and S3, through the clients of Beam's file systems.

`FileSystems` itself reads names as patterns when it lists or deletes, inflates `.gz` files, and
connects anew for every call.
"""

import errno
import importlib
import shutil
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, Any

import xxhash

from prep.findings import UsageError
from prep.job.options import checked_options
from prep.remote import Stat, scheme_of
from prep.storage import Storage

# For each scheme: its extra, and a module that the extra brings.
_EXTRAS = {"gs": ("gcp", "google.cloud.storage"), "s3": ("aws", "boto3")}
_STEP = 8 << 20
_this_thread = threading.local()


def storage_with_buckets(beam_arguments: Sequence[str] = ()) -> Storage:
    return Storage(Buckets(tuple(beam_arguments)))


def require_extra(scheme: str) -> None:
    if scheme not in _EXTRAS:
        raise UsageError(f"{scheme}:// cannot be read. Use a local path, gs:// or s3://.")
    extra, module = _EXTRAS[scheme]
    try:
        importlib.import_module(module)
    except ImportError:
        raise UsageError(
            f"{scheme}:// needs the {extra} extra: pip install '.[{extra}]'."
        ) from None


@dataclass(frozen=True)
class Buckets:
    beam_arguments: tuple[str, ...]

    def walk(self, folder: str) -> Iterator[tuple[str, Stat]]:
        with self._client(folder) as client:
            scheme, (bucket, prefix) = scheme_of(folder), _split(f"{folder}/")
            if scheme == "gs":
                blobs = client.client.list_blobs(bucket, prefix=prefix)
                yield from ((f"gs://{bucket}/{blob.name}", _of_blob(blob)) for blob in blobs)
                return
            # Beam's own listing leaves out the checksums.
            pages = client.client.client.get_paginator("list_objects_v2")
            for page in pages.paginate(Bucket=bucket, Prefix=prefix):
                for one in page.get("Contents", ()):
                    yield f"s3://{bucket}/{one['Key']}", _stat(one["Size"], one["ETag"])

    def stat(self, path: str) -> Stat | None:
        if "/" not in path.partition("://")[2].rstrip("/"):
            return None  # A bucket itself.
        try:
            with self._client(path) as client:
                bucket, name = _split(path)
                if scheme_of(path) != "gs":
                    return _stat(client.size(path), client.checksum(path))
                blob = client.client.bucket(bucket).get_blob(name)
                return _of_blob(blob) if blob else None
        except FileNotFoundError:
            return None

    def download(self, path: str, file: IO[bytes], most: int) -> None:
        size = _STEP if most < 0 else most
        with self._client(path) as client, client.open(path, read_buffer_size=size) as source:
            if most < 0:
                shutil.copyfileobj(source, file, _STEP)
            else:
                file.write(source.read(most))

    def upload(self, file: IO[bytes], path: str) -> None:
        with self._client(path) as client, client.open(path, "wb") as target:
            shutil.copyfileobj(file, target, _STEP)

    def rename(self, old: str, new: str) -> None:
        with self._client(new) as client:
            client.copy(old, new)

    def delete(self, path: str) -> None:
        with self._client(path) as client:
            client.delete(path)

    @contextmanager
    def _client(self, path: str) -> Iterator[Any]:
        """One for each thread, as Beam's S3 client keeps a download's position in itself."""
        scheme, clients = scheme_of(path), vars(_this_thread)
        key = repr((scheme, self.beam_arguments))
        require_extra(scheme)
        try:
            if key not in clients:
                clients[key] = _connect(scheme, checked_options(self.beam_arguments))
            yield clients[key]
        except UsageError:
            raise
        except Exception as error:  # Each library has errors of its own.
            if _status_of(error) == 404 or isinstance(error, FileNotFoundError):
                raise FileNotFoundError(errno.ENOENT, "no such object or bucket", path) from error
            clients.pop(key, None)
            raise OSError(f"{path}: {error}") from error


def _status_of(error: Exception) -> object:
    answer = getattr(error, "response", None)
    of_boto = answer.get("ResponseMetadata", {}) if isinstance(answer, dict) else {}
    return of_boto.get("HTTPStatusCode") or getattr(error, "code", None)


def _split(path: str) -> tuple[str, str]:
    bucket, _, name = path.partition("://")[2].partition("/")
    return bucket, name


def _of_blob(blob: Any) -> Stat:
    return _stat(blob.size, f"{blob.generation} {blob.crc32c}")


def _stat(size: int, revision: str) -> Stat:
    """Not by its time, which Beam gives an hour off wherever summer time holds."""
    return Stat(size, xxhash.xxh3_64_intdigest(revision.encode()) >> 1)


def _connect(scheme: str, options: Any) -> Any:
    if scheme == "gs":
        from apache_beam.io.gcp.gcsio import GcsIO

        return GcsIO(pipeline_options=options)
    from apache_beam.io.aws.s3io import S3IO

    return S3IO(options=options)
