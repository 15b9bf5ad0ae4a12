"""Runs the model in a child process, so that a scan that crashes or hangs it costs one request."""

import logging
import multiprocessing
import os
import signal
import threading
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, TypeVar

from prep.core.findings import BadCase, JobError, UsageError
from train.predict.ensemble import Ensemble
from train.predict.runtime import RunOptions, start_predictor
from train.predict.segmenter import Segmenter

MOST_MINUTES = 30

_Answer = TypeVar("_Answer")


class ModelProcess:
    """Calls functions with a loaded `Segmenter`, one at a time. Threads may share it."""

    def __init__(self, ensemble: Ensemble, running: RunOptions) -> None:
        self.ensemble = ensemble
        self.running = running
        self.is_usable = False
        self._is_closed = False
        self._turn = threading.Lock()
        self._start()

    def call(self, function: Callable[..., _Answer], *arguments: Any) -> _Answer:
        """Returns `function(segmenter, *arguments)`. Raises `JobError` if the child fails."""
        with self._turn:
            if not self._child.is_alive():
                self._start()
            return self._ask((function, arguments))

    def switch_to(self, ensemble: Ensemble) -> None:
        """Has another model answer from the next call on."""
        with self._turn:
            self._kill()
            self.ensemble = ensemble
            self._start()

    def close(self) -> None:
        """Ends the child. It writes nothing that lasts, so it may end at any moment."""
        self._is_closed = True
        self._kill()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._child = context.Process(target=_answer_calls, args=(theirs,))
        with theirs:
            self._child.start()
        try:
            if self._is_closed:  # Only here can no other thread's `close` be missed.
                raise JobError("the server is stopping. Try again later.")
            self._ask((self.ensemble, self.running))
        except BaseException:
            self.is_usable = False
            self._kill()
            raise
        self.is_usable = True

    def _ask(self, question: object) -> Any:
        try:
            self._pipe.send(question)
            if not self._pipe.poll(60 * MOST_MINUTES):
                self._kill()
                raise JobError(f"the model took over {MOST_MINUTES} minutes. Crop the scan.")
            answer = self._pipe.recv()
        except (EOFError, OSError):
            self._kill()
            raise JobError(
                "the model's process ended, as when the memory runs out. Give the server more."
            ) from None
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _kill(self) -> None:
        self._child.kill()
        self._child.join()


def without_identity(error: BaseException) -> str:
    """Names an error and where it arose, but not its message, which may quote a patient's tags."""
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno)
    frames = traceback.extract_tb(error.__traceback__)[-1:]
    places = (f" at {os.path.basename(frame.filename)}:{frame.lineno}" for frame in frames)
    return type(error).__name__ + "".join(places)


def _answer_calls(pipe: Connection) -> None:
    """Is the child's program. It ends with its parent, whose end closes the pipe."""
    for number in (signal.SIGINT, signal.SIGTERM):  # These may go to a whole group.
        signal.signal(number, signal.SIG_IGN)
    try:
        segmenter = _attempt(partial(_load, *pipe.recv()))
        pipe.send(segmenter if isinstance(segmenter, Exception) else None)
        # What libraries say of a scan may identify its patient.
        logging.disable()
        warnings.simplefilter("ignore")
        while True:
            function, arguments = pipe.recv()
            pipe.send(_attempt(partial(function, segmenter, *arguments)))
    except (EOFError, OSError):
        return


def _load(ensemble: Ensemble, running: RunOptions) -> Segmenter:
    predictor = start_predictor(ensemble, running)
    return Segmenter.of(ensemble, lambda: predictor)


def _attempt(task: Callable[[], object]) -> object:
    try:
        return task()
    except (BadCase, UsageError, JobError) as error:
        return error
    except MemoryError:
        return JobError("the memory ran out. Give the server more.")
    except Exception as error:
        return JobError(f"the model failed: {without_identity(error)}. If it recurs, report it.")
