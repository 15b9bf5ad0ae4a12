"""Tuning that holds for a whole process.

Only the commands, and the worker processes that they start, may use it: a library call leaves
its host program as it was.
"""

import ctypes
import gc
import importlib
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from prep.core.machine import import_without

# From malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8


def reuse_freed_memory() -> None:
    """Makes glibc keep freed memory for the next large array.

    Faulting in an array's pages anew can take as long as working on it.
    """
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((_M_TRIM_THRESHOLD, 2**31 - 1), (_M_MMAP_MAX, 0), (_M_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def collect_garbage_rarely() -> None:
    """Makes full garbage collections rare. Young objects, which may hold voxels, go as usual.

    Searching a large cohort's summaries for cycles would take a tenth of a rerun's time.
    """
    gc.set_threshold(*gc.get_threshold()[:2], 1_000)


@contextmanager
def loading_quickly() -> Iterator[None]:
    """Spares large libraries the garbage collector, as they load and again at exit.

    Nothing that exists at the end of the block is ever collected.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def load_libraries(module: str) -> None:
    """Imports a command's heavy module in less time than a plain import takes."""
    if module in sys.modules:
        return
    # pydicom loads GDCM if it can, which only the readers' child processes use.
    sys.modules.setdefault("gdcm", None)  # type: ignore[arg-type]
    with loading_quickly():
        # nibabel loads pydicom if it can, for a kind of header extension that we do not read.
        import_without("nibabel", "pydicom")
        importlib.import_module(module)
