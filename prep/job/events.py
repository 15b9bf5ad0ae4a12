"""How a local job's workers, threads or processes, talk to their launcher: one appended file.

Beam reports nothing until a job ends, and wraps a worker's error in pages of traceback.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec

from prep.findings import JobError, UsageError
from prep.job.retry import DISK_FULL


class Cancelled(Exception):
    """The launcher has given up, and removed the file to say so."""


@dataclass(frozen=True)
class Events:
    """With no path, as on a cluster, nothing is sent."""

    path: str | None = None

    def send(self, kind: str, value: object) -> None:
        if self.path is None:
            return
        try:
            descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND)
        except FileNotFoundError:
            raise Cancelled from None
        with open(descriptor, "wb", buffering=0) as file:
            file.write(msgspec.json.encode([kind, value]) + b"\n")

    @contextmanager
    def reporting_errors(self) -> Iterator[None]:
        """Sends the errors that a user can act on, and raises them all the same."""
        try:
            yield
        except (UsageError, JobError, OSError, MemoryError) as error:
            self.send(
                "usage-error" if isinstance(error, UsageError) else "job-error", explain(error)
            )
            raise


def explain(error: Exception) -> str:
    resume = "and run the same command: finished shards are kept."
    if isinstance(error, MemoryError):
        return f"out of memory. Lower --workers, {resume}"
    if isinstance(error, OSError) and error.errno in DISK_FULL:
        return f"the disk is full ({error.strerror}). Free some space, {resume}"
    return f"{error}. Mend that, {resume}" if isinstance(error, OSError) else str(error)


class EventReader:
    def __init__(self, path: str) -> None:
        self._path, self._position = path, 0

    def read(self) -> list[tuple[str, Any]]:
        """The whole lines that have arrived since the last call."""
        with open(self._path, "rb") as file:
            file.seek(self._position)
            lines = file.read().rpartition(b"\n")[0].splitlines()
        self._position += sum(len(line) + 1 for line in lines)
        return [msgspec.json.decode(line, type=tuple[str, Any]) for line in lines]
