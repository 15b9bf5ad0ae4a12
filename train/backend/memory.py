"""Running out of memory, which each library reports in its own words."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from prep.findings import JobError, UsageError

LOWER_FOR_TRAINING = "Lower --batch-size (--accumulate makes up for it), --patch or --filters."
LOWER_FOR_PREDICTION = (
    "Close other programs that use it, and leave --precision at auto. Or else set "
    "CUDA_VISIBLE_DEVICES=-1 to predict on the CPU, or train with a lower --patch."
)
# XLA also reports it as an internal or unknown error, so the type does not tell.
_WORDS = re.compile(
    r"RESOURCE_?EXHAUSTED|out.of.memory|\bOOM\b|Dst tensor is not initialized|bad_alloc"
    r"|CU[A-Z]+_STATUS_\w*ALLOC\w*_FAILED|failed to allocate",
    re.IGNORECASE,
)


def is_out_of_memory(error: BaseException) -> bool:
    # Our own messages quote the user's names and paths, which may hold any words.
    if isinstance(error, UsageError | JobError | OSError):
        return False
    return isinstance(error, MemoryError) or bool(_WORDS.search(f"{type(error)} {error}"))


@contextmanager
def explained_if_out_of_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise JobError(f"the device ran out of memory. {remedy}") from None
