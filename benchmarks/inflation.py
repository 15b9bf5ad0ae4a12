"""The rate of decompression, which limits both conversion and the input pipeline."""

import time

from isal import igzip


def inflating(paths):
    """Inflates gzipped files, and returns their content's bytes and the processor's seconds."""
    size, started = 0, time.thread_time()
    room = bytearray(1 << 18)
    for path in paths:
        with igzip.open(path) as file:
            while count := file.readinto(room):
                size += count
    return size, time.thread_time() - started
