"""Short ways to configure and run tiny trainings."""

import dataclasses
import json
from unittest import mock

import numpy as np
import pytest

import train.cli
from tests.helpers import read_json
from train.backend.startup import find_backend
from train.config.settings import Requested
from train.data.batches import sampler_of, samples_of, sent_batches
from train.data.dataset import open_data
from train.data.shards import Shards
from train.fit.configure import new_config
from train.fit.step import Trainer

TINY = ("--filters", 4, "--patch", "14,12,10")


def run_train(data, run, *flags):
    return train.cli.main(["--data", str(data), "--output", str(run), *map(str, flags)])


def predict(run, source, output, *flags):
    return train.cli.main(
        [
            "predict",
            "--model",
            str(run),
            "--input",
            str(source),
            "--output",
            str(output),
            *map(str, flags),
        ]
    )


def configured(data, backend=None, **settings):
    opened = open_data(str(data))
    requested = Requested(
        **({"steps": 10, "filters": 4, "patch": (12, 12, 6), "precision": "float32"} | settings)
    )
    return opened, new_config(Shards(opened, requested.fold), requested, backend or find_backend())


def weights(run):
    with np.load(run / "weights.npz") as archive:
        return dict(archive)


def variant(run, folder, edit=lambda config: None, **changed):
    """A copy of a run, with its config.json and some of its weights changed."""
    folder.mkdir(parents=True)
    config = read_json(run / "config.json")
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))
    np.savez(folder / "weights.npz", **(weights(run) | changed))
    return folder


def assert_same_weights(first, second, tolerance=0.0):
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(first[name], second[name], atol=tolerance, rtol=0, err_msg=name)


def samples(opened, config):
    supply = Shards(opened, config.settings.fold)
    sampler = sampler_of(config, supply.training_shapes)
    return samples_of(supply.pool(config, sampler.window, find_backend()), sampler)


def trained(data, backend, steps=3, **settings):
    opened, config = configured(data, backend, **settings)
    trainer = Trainer(config, backend)
    batches = sent_batches(samples(opened, config), config.settings.batch_size, backend)
    losses = [
        float(trainer.step([next(batches) for _ in range(config.settings.accumulate)], 1e-3))
        for _ in range(steps)
    ]
    return losses, trainer


def as_gpu(memory_bytes=10**10):
    """The CPU's logical devices, taking every path that a GPU would."""
    backend = find_backend()
    device = dataclasses.replace(backend.device, is_gpu=True, memory_bytes=memory_bytes)
    return dataclasses.replace(backend, device=device)


def take_no_steps(monkeypatch, seen=None):
    """Compiling the step takes most of a tiny run. `seen` gets the images of each batch."""

    def step(trainer, batches, rate):
        if seen is not None:
            seen.append(batches[0][0].image)
        return 0.0

    monkeypatch.setattr(Trainer, "step", step)
    monkeypatch.setattr(Trainer, "rehearse", lambda *_: None)


def exhaust_memory(*_, **__):
    """TensorFlow's own allocator would first wait ten seconds."""
    return np.empty(2**60, np.uint8)


@pytest.fixture(autouse=True, scope="module")
def every_window():
    """The predictor would else skip those that are empty."""
    with mock.patch("train.predict.task.background_answer", return_value=None):
        yield
