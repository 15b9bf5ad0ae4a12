"""Makes the training step's batches, and prefetches them to the device."""

import itertools
import threading
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np

from prep.core.grid import Shape, as_shape
from prep.core.threads import map_in_background
from train.augment.augmenter import augmenter_of
from train.augment.batch import Batch
from train.backend.interface import Backend
from train.config.covariates import width_of
from train.config.run_folder import RunConfig
from train.data.pool import Pool
from train.data.sampler import Sampler

# A GPU can take windows faster than one thread copies them.
_CPU_SENDERS, _GPU_SENDERS = 2, 4
# Finding a region takes far less learning than drawing outlines.
_COARSE_SHARE = 1 / 8


def sampler_of(config: RunConfig, shapes: Sequence[Shape]) -> Sampler:
    """Makes a run's sampler. Its window is the augmentation's reach, within the largest scan."""
    settings, augmenter = config.settings, augmenter_of(config)
    largest = config.scale.largest_shape(np.max(shapes, 0).tolist())
    return Sampler(
        settings.patch,
        as_shape(np.maximum(settings.patch, np.minimum(augmenter.reach, largest))),
        settings.foreground_share,
        settings.seed,
        shifts=True,
        random_count=augmenter.random_count,
        coarse_share=_COARSE_SHARE,
    )


def samples_of(pool: Pool, sampler: Sampler, first: int = 0) -> Iterator[Batch]:
    """Yields the run's samples without end, from number `first` on."""
    return (sampler.draw(number, pool.volume(number)) for number in itertools.count(first))


def sent_batches(
    samples: Iterator[Batch], size: int, backend: Backend
) -> Generator[Any, None, None]:
    """Draws samples in the caller's thread, and has other threads stack and prefetch them."""
    per_thread = threading.local()

    def send(group: Sequence[Batch]) -> Any:
        if backend.name != "TensorFlow":
            return backend.split(_stacked(group))
        if not hasattr(per_thread, "batcher"):
            from train.data.tf_reader import batcher

            per_thread.batcher = batcher(group[0], size)
        return backend.split(per_thread.batcher(group))

    groups = iter(lambda: list(itertools.islice(samples, size)), [])
    return map_in_background(send, groups, _GPU_SENDERS if backend.device.is_gpu else _CPU_SENDERS)


def made_up_batch(config: RunConfig, sampler: Sampler, backend: Backend) -> Any:
    """Makes a batch of noise with the run's shapes, to time a step without reading a case."""
    random = np.random.default_rng(0)
    classes = len(config.targets.labels)
    # Noise for one slice, repeated: drawing a whole window would take longer than a GPU's step.
    plane = random.standard_normal((*sampler.window[1:], len(config.plan.channels)))
    image = np.stack([np.roll(plane.astype(np.float16), n, 0) for n in range(sampler.window[0])])
    label = ((image[..., 0] > 0) * (classes - 1)).astype(np.uint8)
    row = np.ones(width_of(config.encoding), np.float32)
    offset = (np.subtract(sampler.window, sampler.patch) // 2).astype(np.float32)
    unknown = np.zeros(config.unknown_columns, np.float32)
    samples = [
        Batch(image, label, offset, random.random(sampler.random_count, np.float32), row, unknown)
        for _ in range(config.settings.batch_size)
    ]
    return backend.split(_stacked(samples))


def _stacked(samples: Sequence[Batch]) -> Batch:
    return Batch(*map(np.stack, zip(*samples, strict=True)))
