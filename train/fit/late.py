"""Work that waits for the device or a disk, done in a thread so that the loop need not."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self


class Late:
    """Does its work in order, and raises its errors from a later call."""

    def __init__(self, most_pending: int) -> None:
        self._most, self._thread = most_pending, ThreadPoolExecutor(1)
        self._pending: deque[Future[Any]] = deque()

    @property
    def pending(self) -> int:
        return len(self._pending)

    def do(self, work: Callable[..., object], *arguments: object) -> None:
        self._pending.append(self._thread.submit(work, *arguments))
        self.wait(self._most)

    def wait(self, most_pending: int = 0) -> None:
        while self._pending and (len(self._pending) > most_pending or self._pending[0].done()):
            self._pending.popleft().result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()
