"""Keeps the threads of one process from loading more scans than its memory holds."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

import psutil

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def available_bytes() -> int:
    """Free memory, or a container's limit where that is lower."""
    available = int(psutil.virtual_memory().available)
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # No such file, or "max".
            available = min(available, int(Path(path).read_text()))
    return available


class MemoryGate:
    def __init__(self, budget_bytes: int) -> None:
        self._budget = self._free = budget_bytes
        self._changed = threading.Condition()

    @contextmanager
    def reserve(self, size: int) -> Iterator[None]:
        """Waits until `size` bytes are free. A case larger than the budget runs alone."""
        size = min(size, self._budget)
        with self._changed:
            self._changed.wait_for(lambda: self._free >= size)
            self._free -= size
        try:
            yield
        finally:
            with self._changed:
                self._free += size
                self._changed.notify_all()


_first_use = threading.Lock()


def gate() -> MemoryGate:
    """The gate that all threads of this process share."""
    with _first_use:
        return _gate()


@cache
def _gate() -> MemoryGate:
    return MemoryGate(int(0.7 * available_bytes()))
