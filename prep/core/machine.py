"""Finds the cores and memory that this process may use, and shares that memory among threads.

The limits of a container's control groups, in either version, and those of Slurm are heeded.
"""

import importlib
import math
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

import psutil

TINY_BYTES = 1 << 19
_PROCESS = Path("/proc/self")
_MEBIBYTE = 1 << 20
_THREAD_VARIABLES = ("TF_NUM_INTRAOP_THREADS", "PJRT_NPROC", "OPENBLAS_NUM_THREADS")
# The share of the free memory that the scans in work may fill.
_GATE_SHARE = 0.7
# What a worker needs before it meets a large scan. Large scans wait their turn at the memory gate.
_WORKER_BYTES = 512 << 20

_importing = threading.Lock()
_tiny_work = threading.Lock()
_making_gate = threading.Lock()
_worker_limit_bytes = math.inf


def cores() -> int:
    """Counts the cores that this process may run on, as far as a quota allows."""
    return math.ceil(min(_visible_cores(), _cpu_limit()))


def total_bytes() -> int:
    """Returns all memory, or a container's or Slurm's limit where that is lower."""
    return int(min(psutil.virtual_memory().total, _memory_limit()))


def available_bytes() -> int:
    """Returns the memory that is free, within those limits."""
    return int(min(psutil.virtual_memory().available, _memory_left()))


def default_workers(held_bytes: int = 0) -> int:
    """Counts one worker for each core, as far as the memory allows."""
    return max(1, min(cores(), available_bytes() // (_WORKER_BYTES + held_bytes)))


def limit_library_threads() -> None:
    """Tells TensorFlow, JAX and OpenBLAS of a quota, before they load and count the cores."""
    if (count := cores()) < _visible_cores():
        for name in _THREAD_VARIABLES:
            os.environ.setdefault(name, str(count))
        # Some of TensorFlow's operations wait for another, which needs a thread of its group.
        os.environ.setdefault("TF_NUM_INTEROP_THREADS", str(max(2, count)))


def cache_folder() -> str:
    """Names the user's cache folder, or returns an empty text if caching is turned off."""
    import platformdirs

    return os.environ.get("VOXSHARD_CACHE", platformdirs.user_cache_dir("voxshard"))


def import_without(module: str, unwanted: str) -> Any:
    """Imports a module that would load `unwanted` if it could, and does without it otherwise."""
    with _importing, kept_out(unwanted):
        return importlib.import_module(module)


@contextmanager
def kept_out(*modules: str) -> Iterator[None]:
    """Makes those modules seem not installed for a while, unless they are loaded already."""
    absent = [name for name in modules if name not in sys.modules]
    sys.modules.update(dict.fromkeys(absent))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in absent:
            del sys.modules[name]


def serial_if_tiny(case_bytes: int) -> AbstractContextManager[object]:
    """Lets one thread at a time work on tiny scans, as threads would only fight for the GIL."""
    return _tiny_work if case_bytes < TINY_BYTES else nullcontext()


class MemoryGate:
    """Keeps threads from loading more scans than the memory holds."""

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


def limit_memory(most_bytes: int) -> None:
    """Sets the memory of a cluster's worker, which may have only a part of its machine."""
    global _worker_limit_bytes
    _worker_limit_bytes = most_bytes


def gate() -> MemoryGate:
    """Returns the gate that all threads of this process share."""
    with _making_gate:
        return _gate(_worker_limit_bytes)


@cache
def _gate(limit_bytes: float) -> MemoryGate:
    held = psutil.Process().memory_info().rss
    return MemoryGate(max(1, int(_GATE_SHARE * min(available_bytes(), limit_bytes - held))))


def _visible_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def _cpu_limit() -> float:
    """Returns the quota in cores, perhaps with a fraction, or infinity if there is none."""
    # A batch script has all the job's processors on its node, and a task of srun only its group.
    of_task = _slurm("CPUS_PER_TASK") if "SLURM_STEP_ID" in os.environ else math.inf
    return min(_cgroup_cores(_PROCESS), _slurm("CPUS_ON_NODE"), of_task)


def _memory_limit() -> float:
    """Returns the limit in bytes, or infinity if there is none."""
    of_slurm = min(_slurm("MEM_PER_NODE"), _slurm("MEM_PER_CPU") * _slurm("CPUS_ON_NODE"))
    return min([of_slurm * _MEBIBYTE, *map(_limit_bytes, _cgroups(_PROCESS, "memory"))])


def _memory_left() -> float:
    """Returns the bytes that the limits leave. Cached files do not count, as they can go."""
    groups = _cgroups(_PROCESS, "memory")
    return max(
        0, min([_memory_limit(), *(_limit_bytes(group) - _held_bytes(group) for group in groups)])
    )


def _slurm(name: str) -> float:
    """Reads a limit from Slurm's variables, in which 0 stands for none."""
    text = os.environ.get(f"SLURM_{name}", "")
    return (int(text) if text.isdecimal() else 0) or math.inf


@cache
def _cgroup_cores(process: Path) -> float:
    cores = math.inf
    for group in _cgroups(process, "cpu"):
        of_version_1 = _words(group / "cpu.cfs_quota_us") + _words(group / "cpu.cfs_period_us")
        with suppress(ValueError):  # No such files, or "max".
            quota, period = map(int, _words(group / "cpu.max") or of_version_1)
            cores = min(cores, quota / period if quota > 0 else math.inf)
    return cores


def _limit_bytes(group: Path) -> float:
    names = "memory.max", "memory.high", "memory.limit_in_bytes"
    words = [word for name in names for word in _words(group / name)]
    return min((int(word) for word in words if word.isdecimal()), default=math.inf)


def _held_bytes(group: Path) -> int:
    words = _words(group / "memory.stat")
    counts = dict(zip(words[::2], words[1::2], strict=False))
    return int(counts.get("anon") or counts.get("total_rss") or 0)


@cache
def _cgroups(process: Path, controller: str) -> tuple[Path, ...]:
    """Finds the folders of this process's control group and of its parents."""
    folders = []
    for line in _lines(process / "cgroup"):
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        for root, mounted in _mounts(process, controller if controllers else None):
            group = PurePosixPath(path)
            # A container may be told its path on the host, and see only that folder.
            is_below = group.is_relative_to(root) and ".." not in group.parts
            inner = group.relative_to(root) if is_below else PurePosixPath()
            folders += [Path(mounted, part) for part in (inner, *inner.parents)]
    return tuple(folders)


def _mounts(process: Path, controller: str | None) -> Iterator[tuple[str, str]]:
    """Yields each mount's top group and its place. The controller None means version 2."""
    for line in _lines(process / "mountinfo"):
        mount, _, system = (part.split(" ") for part in line.partition(" - "))
        has_it = system[0] == "cgroup" and controller in system[-1].split(",")
        if has_it or (system[0] == "cgroup2" and controller is None):
            yield mount[3], mount[4]


def _words(path: Path) -> list[str]:
    return " ".join(_lines(path)).split()


def _lines(path: Path) -> list[str]:
    try:
        return os.fsdecode(path.read_bytes()).splitlines()
    except OSError:
        return []
