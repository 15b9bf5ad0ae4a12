"""Short ways to configure and run tiny trainings."""

import json

import numpy as np

import train.cli
from tests.helpers import read_json
from train.backend.device import find_device
from train.config.settings import Requested
from train.fit.run import new_config
from train.inputs.data import open_data
from train.inputs.supply import Shards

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


def configured(data, device=None, **settings):
    opened = open_data(str(data))
    requested = Requested(
        **({"steps": 10, "filters": 4, "patch": (12, 12, 6), "precision": "float32"} | settings)
    )
    return opened, new_config(Shards(opened, requested.fold), requested, device or find_device())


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


def batches_of(opened, config, step=0):
    return Shards(opened, config.settings.fold).batches(config, step)
