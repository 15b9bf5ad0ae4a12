"""Lets the next piece of work run while the last one is used."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

A = TypeVar("A")
B = TypeVar("B")


def ahead(work: Callable[[A], B], items: Iterable[A], workers: int = 1) -> Generator[B, None, None]:
    """`map` in threads. `Executor.map` would start on all items, and hold all their results.

    `items` is read in the caller's thread. If it fails, the results before that come first.
    """
    pending: deque[Future[B]] = deque()
    source, failure = iter(items), None
    with ThreadPoolExecutor(workers) as pool:
        try:
            while True:
                try:
                    pending.append(pool.submit(work, next(source)))
                except StopIteration:
                    break
                except Exception as error:
                    failure = error
                    break
                if len(pending) > workers:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
    if failure:
        raise failure


def read_ahead(items: Iterator[A]) -> Iterator[A]:
    """A thread takes the next of `items`, none of which is None, while the last one is used."""
    pool = ThreadPoolExecutor(1)
    try:
        coming = pool.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, items, None)
            yield item
    finally:
        pool.shutdown(wait=False)
