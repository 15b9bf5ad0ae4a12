"""TensorFlow and JAX agree, on one device and on two, and JAX needs no TensorFlow."""

import json
import shutil
import subprocess
from pathlib import Path

import nibabel
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from tests.helpers import command, read_json
from tests.train.runs import assert_same_weights, predict, run_train, trained, weights
from train.backend.startup import find_backend

SETTINGS = {
    "steps": 10,
    "filters": 4,
    "patch": [11, 12, 7],
    "batch_size": 2,
    "precision": "float32",
    "augmentation": "full",
    "checkpoint_seconds": 0,
}


def stopped_before_its_last_step(run, copy):
    shutil.copytree(
        run, copy, ignore=shutil.ignore_patterns("weights.npz", "validation", "*10.npz")
    )
    return copy


@pytest.fixture(scope="module")
def folder(data, run, tmp_path_factory):
    """With what each back end made of the same work."""
    folder = tmp_path_factory.mktemp("backends")
    (folder / "settings.json").write_text(json.dumps(SETTINGS))
    assert run_train(data, folder / "tensorflow", "--config", folder / "settings.json") == 0
    stopped_before_its_last_step(folder / "tensorflow", folder / "begun-on-tensorflow")
    for backend in ("tensorflow", "jax"):
        with open(folder / f"{backend}.log", "w") as log:
            words = command("tests.train.elsewhere", backend, data, run, folder)
            done = subprocess.run(words, stdout=log, stderr=log, cwd=Path(__file__).parents[2])
        assert done.returncode == 0, (folder / f"{backend}.log").read_text()[-3000:]
    return folder


@pytest.mark.slow
def test_one_seed_gives_one_run_on_either(folder):
    ours, theirs = (
        make_ndarray(
            EventAccumulator(str(run / "tensorboard"))
            .Reload()
            .Tensors("train/loss")[0]
            .tensor_proto
        )
        for run in (folder / "tensorflow", folder / "jax")
    )
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert_same_weights(weights(folder / "jax"), weights(folder / "tensorflow"), 2e-3)
    assert "CPU, " in (log := (folder / "jax.log").read_text()) and "as 2 devices, with JAX" in log


@pytest.mark.slow
def test_a_run_stopped_on_either_goes_on_in_the_other(data, folder, capsys):
    assert "Resuming from step 9" in (folder / "jax.log").read_text()
    assert_same_weights(
        weights(folder / "begun-on-tensorflow"), weights(folder / "tensorflow"), 1e-4
    )
    run = stopped_before_its_last_step(folder / "jax", folder / "begun-on-jax")
    assert run_train(data, run, "--config", folder / "settings.json") == 0
    assert "Resuming from step 9" in capsys.readouterr().out
    assert_same_weights(weights(run), weights(folder / "jax"), 1e-4)


@pytest.mark.slow
def test_one_model_gives_one_mask_on_either(run, folder, tmp_path):
    flags = ("--precision", "float32", "--probabilities")
    assert predict(run, run.parent / "cases.csv", tmp_path, *flags) == 0
    paths = [path.relative_to(tmp_path) for path in tmp_path.rglob("*.nii.gz")]
    assert len(paths) == 20
    for path in paths:
        ours, theirs = (nibabel.load(top / path).dataobj for top in (tmp_path, folder / "masks"))
        np.testing.assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.slow
def test_budgets_and_folds_work_without_tensorflow_and_what_needs_it_says_so(folder):
    assert len(read_json(folder / "folds/validation/metrics.json")["cases"]) == 10
    assert sum(read_json(folder / "timed/config.json")["settings"]["pace"]) > 0
    log = (folder / "jax.log").read_text()
    assert "ONNX needs TensorFlow" in log and "tensorflow is not installed. Run: pip" in log


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_float16_on_two_devices_as_on_gpus_follows_float32_on_one(data, folder, backend):
    sizes = {"patch": tuple(SETTINGS["patch"]), "batch_size": SETTINGS["batch_size"]}
    losses, trainer = trained(data, find_backend(), augmentation="none", **sizes)
    found = np.load(folder / f"{backend}.npz")
    np.testing.assert_allclose(found["losses"], losses, rtol=2e-3)
    assert found["updates"] == 3 and found["loss_scale"] > 1
    # The means follow the gradient's size, to which the updates themselves are blind.
    error = np.linalg.norm(found["means"] - trainer.state.means)
    assert error < 0.1 * np.linalg.norm(trainer.state.means)


def test_a_process_cannot_change_its_back_end(data, tmp_path, capsys):
    assert run_train(data, tmp_path, "--backend", "jax") == 2
    assert "has loaded Keras on tensorflow" in capsys.readouterr().err
