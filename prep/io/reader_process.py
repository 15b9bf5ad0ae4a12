"""Runs native readers in other processes, so a file that crashes or hangs one costs one case."""

import atexit
import os
import pickle
import signal
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import IO, Any, cast

import numpy as np

from prep.core.findings import BadCase
from prep.io.scan import EXPORT_AGAIN, damaged

READER_FAILED = "reader-failed"
# The modules that decode the kinds of JPEG in DICOM, and that read MetaImage.
GDCM, ITK = "gdcm", "SimpleITK"
_SCRIPT = os.path.join(os.path.dirname(__file__), "reader_child.py")
# A reader is taken to hang after this long, and a second more for each megabyte of voxels.
_SECONDS = 30.0
# The exit status of the child's timer.
_TIMED_OUT = 1
# The idle children by library and by this process's id, as a forked copy must not share them.
_idle: dict[tuple[str, int], list[subprocess.Popen[bytes]]] = defaultdict(list)


def read_header(path: str) -> dict[str, Any]:
    """Returns the size, pixel type and geometry that ITK finds in a MetaImage file."""
    return _ask([path], ITK, 0)[0]


def read_voxels(paths: Sequence[str], library: str, size: int) -> list[np.ndarray]:
    """Reads each file's voxels, with x last. By its checked header, none has over `size` bytes."""
    return [answer["voxels"] for answer in _ask(paths, library, size)]


def _ask(paths: Sequence[str], library: str, size: int) -> list[dict[str, Any]]:
    """Sends one request to an idle child, which answers for each file in turn."""
    child = _take(library)
    seconds = _SECONDS + size / 1e6
    requests = cast(IO[bytes], child.stdin)
    answers: list[dict[str, Any]] = []
    try:
        pickle.dump((list(map(os.path.abspath, paths)), size, seconds), requests)
        requests.flush()
        for path in paths:
            answers.append(_receive(child.stdout, path))
    except (EOFError, BrokenPipeError, pickle.UnpicklingError):
        with suppress(subprocess.TimeoutExpired):
            child.wait(_SECONDS)
        raise _failure(_end(child), seconds, paths[len(answers)]) from None
    except BaseException:
        _end(child)  # It may still be answering, and what failed may have damaged its memory.
        raise
    _idle[library, os.getpid()].append(child)
    return answers


def _receive(stream: Any, path: str) -> dict[str, Any]:
    answer: dict[str, Any] = pickle.load(stream)
    if "error" in answer:
        raise damaged(f"the file cannot be read: {answer['error']}", path)
    if "shape" in answer:
        voxels = answer["voxels"] = np.empty(answer["shape"], answer["dtype"])
        if stream.readinto(voxels.reshape(-1).view(np.uint8)) < voxels.nbytes:
            raise EOFError
    return answer


def _failure(status: int, seconds: float, path: str) -> Exception:
    if status < 0 and -status in (signal.SIGKILL, signal.SIGTERM):
        return OSError(f"the reader of {path} was killed, perhaps for lack of memory")
    what = f"gave no answer in {seconds:.0f} s" if status == _TIMED_OUT else "crashed on the file"
    remedy = f"{EXPORT_AGAIN} If a viewer opens it, save it as NIfTI."
    return BadCase(READER_FAILED, f"the reader {what}", remedy, path)


def _take(library: str) -> subprocess.Popen[bytes]:
    """Returns an idle child that is still alive, or starts one."""
    with suppress(IndexError):
        while (child := _idle[library, os.getpid()].pop()).poll() is not None:
            _end(child)
        return child
    child = subprocess.Popen(
        [sys.executable, "-P", _SCRIPT, library],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,  # Ctrl-C must not pass for a crash.
    )
    try:
        pickle.load(cast(IO[bytes], child.stdout))
    except EOFError:
        _end(child)
        raise OSError(f"{library} does not start. Try: python -c 'import {library}'") from None
    return child


def _end(child: subprocess.Popen[bytes]) -> int:
    with suppress(BrokenPipeError), child:
        child.kill()
    return child.wait()


@atexit.register
def _end_all() -> None:
    for library in (GDCM, ITK):
        for child in _idle.pop((library, os.getpid()), []):
            _end(child)
