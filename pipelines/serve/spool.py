"""Keeps received series on disk until their results are delivered, whenever the server is killed.

    spool-records/CODE.json                  what became of a series; it outlasts the scans
    series/CODE/CHANNEL/PLACE-INSTANCE.dcm   the instances, as they came
    series/CODE/result.dcm                   what is sent, however often that takes

Every name is a digest, as a sender's UID may be any text. A record changes before its files do.
"""

import errno
import logging
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from prep.core.findings import UsageError
from prep.core.storage import Storage, exclusive, read_json

logger = logging.getLogger(__name__)

MOST_QUEUED = 1000
RESULT_FILE = "result.dcm"
_MOST_RECENT = 50
# Kept free, or a twentieth of a smaller disk, so that results can be written and scans deleted.
_RESERVE_BYTES = 500_000_000
# This folder also tells a spool from a folder of the user's.
_RECORDS = "spool-records"


class Stage(StrEnum):
    """How far a series has come. A new instance takes it back to the start from any stage."""

    RECEIVED = "received"
    WAITING = "waiting for more slices"
    READY = "to be sent"
    FAILED = "failed"
    DELIVERED = "delivered"
    PASSED_OVER = "passed over"


_ENDED = (Stage.DELIVERED, Stage.PASSED_OVER)


class Instance(NamedTuple):
    """Says where an instance belongs. `place` stands for its channel and position."""

    code: str
    title: str
    channel: int = 0
    place: str = ""
    uid: str = ""


class SpooledSeries(msgspec.Struct, frozen=True):
    """The record of a series, or of a study for a model of several. It identifies nobody."""

    code: str
    title: str
    stage: Stage = Stage.RECEIVED
    # The cause and remedy of a failure, or the warning that went with a result.
    note: str = ""
    changed: float = 0
    # Whether its sender has neither released the association nor gone on to other series.
    is_open: bool = False
    # Attempts at its present stage. Each is counted first, as it may kill the server.
    tries: int = 0
    # Those of them that the model's process is known to have failed in.
    crashes: int = 0
    # The places of the slices that were used and deleted, and of those that were refused.
    used: frozenset[str] = frozenset()
    refused: frozenset[str] = frozenset()
    # The UID of its last delivered result, and how often that was delivered.
    result: str = ""
    deliveries: int = 0
    # On the monotonic clock, and so reset at each start: its last instance, and its next turn.
    heard: float = 0
    due: float = 0


class Spool:
    """Holds the series in a folder. Threads may share it."""

    def __init__(self, folder: Path, quiet_seconds: float) -> None:
        self.folder = folder
        self.quiet_seconds = quiet_seconds
        self._lock = threading.Lock()
        self._held: dict[str, SpooledSeries] = {}
        self._recent: dict[str, SpooledSeries] = {}
        shutil.rmtree(folder / "incoming", ignore_errors=True)
        for name in (_RECORDS, "series", "incoming"):
            (folder / name).mkdir(exist_ok=True)
        records = sorted((folder / _RECORDS).glob("*.json"), key=os.path.getmtime)
        for path in records[-_MOST_RECENT:]:
            if (series := self._read(path.stem, "")).stage in _ENDED:
                self._keep(series)
        for path in filter(Path.is_dir, (folder / "series").iterdir()):
            series = replace(self._read(path.name, "a series"), **self._just_heard())
            self._keep(replace(series, due=0) if series.stage == Stage.READY else series)

    def store(self, instance: Instance, content: bytes) -> None:
        """Returns once an instance would outlast a power cut. With no room, raises `OSError`."""
        disk = shutil.disk_usage(self.folder)
        if disk.free - len(content) < min(_RESERVE_BYTES, disk.total // 20):
            raise OSError(errno.ENOSPC, "the disk is full")
        with self._staged(content) as staged, self._lock:
            folder = self.folder_of(self._reopen(instance)) / str(instance.channel)
            _make_durably(folder)
            os.replace(staged, folder / f"{instance.place}-{instance.uid}.dcm")
            _sync(folder)

    def refuse(self, instance: Instance) -> None:
        """Notes that a series lacks a slice, which at either end would leave no gap."""
        with self._lock, suppress(OSError):
            series = self._reopen(instance)
            series = replace(series, refused=series.refused | {instance.place})
            self._keep(series)  # The disk may have no room even for the record.
            self._save(series)

    def pass_over(self, instance: Instance, why: str) -> None:
        """Lists an instance that is not stored, once for its series."""
        with self._lock:
            if (code := f"{instance.code[:-1]}-") not in self._recent:
                series = SpooledSeries(code, instance.title, Stage.PASSED_OVER, why, time.time())
                self._keep(series)
                _log(series)

    def mark_closed(self, code: str) -> None:
        """Notes that a series' sender has finished with it in good order."""
        with self._lock:
            if (series := self._held.get(code)) and series.is_open:
                due = min(series.due, series.heard + self.quiet_seconds)
                self._save(replace(series, is_open=False, tries=0, due=due))

    def update(self, series: SpooledSeries, content: bytes = b"", **changes: Any) -> None:
        """Changes a record, with `content` as its result, and deletes the scans if it has ended.

        If its sender has added to it or closed it since `series` was read, nothing is changed.
        """
        with self._lock:
            now = self._held.get(series.code)
            if now is None or (now.heard, now.is_open) != (series.heard, series.is_open):
                return
            if content:
                with self._staged(content) as staged:
                    os.replace(staged, self.folder_of(series) / RESULT_FILE)
                _sync(self.folder_of(series))
            changed = replace(now, changed=time.time(), **changes)
            if changed.stage in _ENDED:
                changed = replace(changed, used=now.used | self.places(now), refused=frozenset())
            self._save(changed)
        if (changed.stage, changed.note) != (now.stage, now.note):
            _log(changed)

    def due(self, *stages: Stage) -> list[SpooledSeries]:
        """Lists the series at those stages whose turn has come, the least tried first."""
        with self._lock:
            now = time.monotonic()
            found = [s for s in self._held.values() if s.stage in stages and s.due <= now]
        return sorted(found, key=lambda series: (series.tries, series.due))

    def listing(self) -> list[SpooledSeries]:
        """Lists what is held and what has lately ended, the newest first."""
        with self._lock:
            for series in list(self._held.values()):
                if series.stage == Stage.FAILED and not self.folder_of(series).exists():
                    del self._held[series.code]  # That is how an operator dismisses it.
            found = (self._recent | self._held).values()
        return sorted(found, key=lambda series: -series.changed)

    def folder_of(self, series: SpooledSeries) -> Path:
        """Names the folder that has a series' channels and its result."""
        return self.folder / "series" / series.code

    def places(self, series: SpooledSeries) -> frozenset[str]:
        """Gives the places of the slices that are on disk."""
        paths = self.folder_of(series).glob("*/*.dcm")
        return frozenset(path.name.partition("-")[0] for path in paths)

    def _reopen(self, instance: Instance) -> SpooledSeries:
        """Takes a series back to the start. Only its first instance costs a write."""
        before = self._held.get(instance.code)
        if not before and sum(s.stage != Stage.FAILED for s in self._held.values()) >= MOST_QUEUED:
            raise OSError(errno.EBUSY, "the queue is full")
        series = before or self._read(instance.code, instance.title)
        series = replace(series, stage=Stage.RECEIVED, note="", is_open=True, tries=0, crashes=0)
        is_saved = series == before
        series = replace(series, changed=time.time(), **self._just_heard())
        (self._keep if is_saved else self._save)(series)
        _make_durably(self.folder_of(series))
        return series

    def _just_heard(self) -> dict[str, float]:
        return {"heard": time.monotonic(), "due": time.monotonic() + self.quiet_seconds}

    def _read(self, code: str, title: str) -> SpooledSeries:
        """Reads a record. Without a sound one, a series is taken as new."""
        try:
            return read_json(Storage(), str(self.folder / _RECORDS / f"{code}.json"), SpooledSeries)
        except UsageError:
            return SpooledSeries(code, title, is_open=True)

    def _save(self, series: SpooledSeries) -> None:
        with self._staged(msgspec.json.encode(series)) as staged:
            os.replace(staged, self.folder / _RECORDS / f"{series.code}.json")
        _sync(self.folder / _RECORDS)
        self._keep(series)

    def _keep(self, series: SpooledSeries) -> None:
        self._recent.pop(series.code, None)
        if series.stage not in _ENDED:
            self._held[series.code] = series
            return
        self._held.pop(series.code, None)
        shutil.rmtree(self.folder_of(series), ignore_errors=True)
        self._recent[series.code] = series
        if len(self._recent) > _MOST_RECENT:
            del self._recent[next(iter(self._recent))]

    @contextmanager
    def _staged(self, content: bytes) -> Iterator[str]:
        """Writes a file through to the disk, and deletes it unless the block has moved it."""
        handle, path = tempfile.mkstemp(dir=self.folder / "incoming")
        try:
            with open(handle, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(handle)
            yield path
        finally:
            Storage().delete(path)


@contextmanager
def open_spool(folder: str, quiet_seconds: float) -> Iterator[Spool]:
    """Makes or opens a spool that only this user can read, and keeps other servers out of it."""
    names = set(os.listdir(folder) if os.path.isdir(folder) else ()) - {".lock", "lost+found"}
    if names and _RECORDS not in names:
        raise UsageError(f"{folder} holds other files, and is no spool. Give --spool a new folder.")
    with exclusive(folder):
        os.chmod(folder, 0o700)
        yield Spool(Path(folder), quiet_seconds)


def _log(series: SpooledSeries) -> None:
    level = logging.WARNING if series.stage == Stage.FAILED or series.tries else logging.INFO
    logger.log(level, f"Series {series.code} ({series.title}): {series.stage}. {series.note}")


def _make_durably(folder: Path) -> None:
    if not folder.is_dir():
        folder.mkdir()
        _sync(folder.parent)


def _sync(folder: Path) -> None:
    """Writes a folder's list of names through to the disk, where the system can."""
    if os.name == "posix":
        handle = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(handle)
        finally:
            os.close(handle)
