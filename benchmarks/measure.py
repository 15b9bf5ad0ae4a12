"""What the benchmark programs share: timing whole commands, and making large scans."""

import contextlib
import os
import subprocess
import sys
import time
from dataclasses import dataclass

import numpy as np
import psutil
from scipy import ndimage

BRAIN_SHAPE = (240, 240, 155)
_MATRIX_PRODUCTS = """
import sys, timeit, tensorflow as tf
matrix = tf.cast(tf.random.normal((2048, 2048)), sys.argv[1])
seconds = timeit.repeat(lambda: float((matrix @ matrix)[0, 0]), number=1, repeat=20)
print(2 * 2048**3 / min(seconds))
"""


@dataclass(frozen=True)
class Cost:
    """What one command took."""

    seconds: float
    peak_gb: float

    def __str__(self):
        return f"{self.seconds:.1f} s, {self.peak_gb:.2f} GB"


def run_measured(command, log, statuses=(0,), **environment):
    """Measures the wall time of a command, and the peak of its process tree's resident memory."""
    peak, started = 0, time.monotonic()
    with open(log, "w") as file:
        process = psutil.Popen(
            list(map(str, command)), stdout=file, stderr=file, env=os.environ | environment
        )
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                tree = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in tree))
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(0.1)
    if process.returncode not in statuses:
        raise subprocess.CalledProcessError(process.returncode, f"{command[0]} (see {log})")
    return Cost(time.monotonic() - started, peak / 1e9)


def matrix_rate(precision):
    """Measures the operations a second of oneDNN's matrix product on all cores, at its best.

    `precision` is "float32" or "bfloat16". No network can be computed faster than this rate.
    """
    command = [sys.executable, "-c", _MATRIX_PRODUCTS, precision]
    environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": "1"}
    return float(subprocess.check_output(command, env=environment, stderr=subprocess.DEVNULL))


def make_brain(seed):
    """Makes four int16 channels and a mask: noisy texture in a brain-sized ellipsoid."""
    random = np.random.default_rng(seed)
    axes = np.ogrid[tuple(slice(size) for size in BRAIN_SHAPE)]

    def distance(centre, radii):
        return sum(
            ((axis - c) / r).astype(np.float32) ** 2
            for axis, c, r in zip(axes, centre, radii, strict=True)
        )

    middle = np.array(BRAIN_SHAPE) / 2
    brain = distance(middle, np.array([69, 86, 69]) * random.uniform(0.95, 1.05, 3)) < 1
    tumour = distance(middle + random.uniform(-20, 20, 3), random.uniform(18, 28, 3))
    mask = np.select([tumour < 0.15, tumour < 0.4, tumour < 1], [3, 2, 1]).astype(np.uint8) * brain
    channels = []
    for contrast in (90, -60, 120, 70):
        coarse = ndimage.gaussian_filter(
            random.normal(500, 400, (60, 60, 39)).astype(np.float32), 1
        )
        texture = coarse.repeat(4, 0).repeat(4, 1).repeat(4, 2)[:, :, : BRAIN_SHAPE[2]]
        values = (
            texture
            + contrast * mask.astype(np.float32)
            + 25 * random.standard_normal(BRAIN_SHAPE, np.float32)
        )
        channels.append((np.maximum(values, 1) * brain).astype(np.int16))
    return channels, mask
