"""Running out of memory, which each library reports in its own words."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from prep.findings import JobError, UsageError
from train.backend.cache import is_cache_fault

LOWER_FOR_TRAINING = "Lower --batch-size (--accumulate makes up for it), --patch or --filters."
FREE_FOR_SAVED_RUN = (
    "What was trained is saved, and its sizes are fixed. Close other programs that use the device, "
    "or move to a larger one; the same command then goes on."
)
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
    if isinstance(error, UsageError | JobError | OSError) or is_cache_fault(error):
        return False
    return isinstance(error, MemoryError) or bool(_WORDS.search(f"{type(error)} {error}"))


@contextmanager
def explained_if_out_of_memory(remedy: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_cache_fault(error):
            raise JobError(
                "the cache of compiled programs cannot be written. Free some space or quota for "
                "it, or turn it off with: export VOXSHARD_CACHE="
            ) from None
        if not is_out_of_memory(error):
            raise
        raise JobError(f"the device ran out of memory. {remedy}") from None
