"""Predicting from an export, and what makes prediction quick."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import nibabel
import numpy as np
import pytest
from msgspec.structs import replace

import train.cli
from prep.core.grid import Grid, whole
from prep.core.plan import Channel, IntensityWindow, Label, Network
from prep.core.storage import Storage
from tests.helpers import AFFINE, contents, save
from tests.train.runs import predict, variant
from tests.train.test_predict import two_channels, voxels
from train import Segmenter
from train.backend.on_openvino import Compiled, find_runtime
from train.backend.startup import find_backend
from train.config.covariates import Term
from train.config.run_folder import Validated, read_config
from train.config.settings import Stretch
from train.model.weights import get_weights, model_of
from train.predict.predictor import Predictor
from train.predict.runtime import predictor_on
from train.predict.task import head_comes_last
from train.predict.windows import window_for

WITH_NO_FRAMEWORK = """
import socket, sys
def refuse(*_): raise SystemExit("a connection was made")
socket.socket.connect = socket.getaddrinfo = refuse
import train, train.cli
assert train.cli.main(sys.argv[1:]) == 0
assert train.Segmenter(sys.argv[3])(sys.argv[5]).shape == (31, 12, 17)
loaded = {name.split(".")[0] for name in sys.modules}
assert "openvino" in loaded and "openvino.tools.ovc" not in sys.modules
assert not loaded & {"tensorflow", "keras", "jax", "apache_beam", "openvino_telemetry"}, loaded
"""


def test_an_export_gives_the_runs_mask_with_no_framework_and_no_telemetry(run, export, tmp_path):
    scan = save(tmp_path / "a.nii", two_channels(0, (31, 12, 17)))
    words = ["predict", "--model", export, "--input", scan, "--output", tmp_path / "slim"]
    subprocess.run(
        [sys.executable, "-c", WITH_NO_FRAMEWORK, *words, "--precision=float32"], check=True
    )
    assert predict(run, scan, tmp_path / "full", "--precision=float32") == 0
    mask = voxels(tmp_path / "slim/a.nii.gz")
    assert mask.any() and np.array_equal(mask, voxels(tmp_path / "full/a.nii.gz"))


def test_an_export_with_no_predictor_says_what_to_do(export, tmp_path, capsys):
    shutil.copytree(export, tmp_path / "old", ignore=shutil.ignore_patterns("predictor"))
    assert predict(tmp_path / "old", tmp_path, tmp_path / "masks") == 2
    assert "Export its run again" in capsys.readouterr().err


@pytest.fixture
def base(run):
    return read_config(Storage(), str(run))


def changed(base, labels=3, **settings):
    plan = replace(base.plan, labels=tuple(Label(n, str(n)) for n in range(labels)))
    settings = replace(base.settings, keep_largest=(), **settings)
    return replace(base, plan=plan, settings=settings, surveyed=None)


def random_weights(config, seed=0):
    random, shapes = np.random.default_rng(seed), get_weights(model_of(config, "float32"))
    return {
        name: random.normal(size=array.shape).astype("f4") / 2 for name, array in shapes.items()
    }


def on_openvino(configs, weights, kind=Compiled):
    options = {"mirror": True, "before_head": head_comes_last(configs)}
    pairs = zip(configs, weights, strict=True)
    return Predictor([kind(c, w, find_runtime(), "float32", **options) for c, w in pairs])


def answer(predictor, image, config, **covariates):
    grid = Grid(image.shape[:3], np.diag([*config.plan.spacing_mm, 1]))
    return predictor.predict(image, grid, whole(grid.shape), covariates, probabilities=True)


@pytest.mark.parametrize(
    ("light", "residual", "labels"), [(False, True, 3), (False, False, 3), (True, False, 9)]
)
def test_openvino_computes_what_keras_does(base, light, residual, labels):
    """With 9 labels and 8 filters in all, the heads are applied after the blending."""
    strides, kernels = ((1, 1, 1), (2, 2, 1), (2, 1, 2)), ((3, 3, 1), (3, 3, 3), (3, 1, 3))
    config = changed(
        base,
        labels,
        network=Network(strides, kernels, 4, light=light, residual=residual),
        patch=(11, 8, 7),
        stretch=(Stretch(1, 0.3, 0.5),),
        mirror_axes=(0, 2),
        mirror_pairs=((1, 2),),
    )
    config = replace(config, encoding=(Term({"age": (50, 10)}, (), ((),)),))
    configs, weights = [config] * 2, [random_weights(config, seed) for seed in range(2)]
    image = np.random.default_rng(0).normal(size=(19, 5, 12, 2)).astype(np.float16)
    ours, theirs = (
        answer(predictor, image, config, age="57")
        for predictor in (
            on_openvino(configs, weights),
            predictor_on(find_backend(), configs, weights, precision="float32"),
        )
    )
    np.testing.assert_allclose(ours.probabilities, theirs.probabilities, atol=1e-3)
    np.testing.assert_allclose(ours.uncertainty.agreement, theirs.uncertainty.agreement, atol=0.02)


def counting(seen):
    class Counting(Compiled):
        def __call__(self, windows, *more):
            seen.extend([windows.shape[1:4]] * len(windows) * len(self._mirroring.flips))
            return super().__call__(windows, *more)

    return Counting


@pytest.mark.parametrize("labels", [3, 6])
def test_windows_of_air_are_background_and_cost_nothing(base, labels):
    config = changed(base, labels, patch=(8, 12, 10), mirror_axes=())
    window = IntensityWindow(-1000, 200, 0, 100)
    channels = Channel("ct", "ct", window), Channel("pet", "zscore_nonzero")
    config = replace(config, plan=replace(config.plan, channels=channels))
    random, image, seen = np.random.default_rng(0), np.zeros((64, 12, 10, 2), np.float16), []
    image[..., 0] = random.uniform(-10, -9, image.shape[:3])
    image[:8] = random.normal(size=image[:8].shape)
    weights = random_weights(config)
    weights["head/kernel"][..., 0, :] = [3] + [0] * (labels - 1)
    predictor = on_openvino([config], [weights], counting(seen))
    found = answer(predictor, image, config)
    assert len(seen) == 2 and not found.classes[12:].any()
    assert found.probabilities[12:, ..., 0].min() > 0.98
    image[61, 5, 5, 1] = 1  # One voxel in one channel, off the lattice of the first look.
    answer(predictor, image, config)
    assert len(seen) >= 5


def test_a_scan_that_is_a_little_too_large_is_one_window(base):
    network = Network(((1, 1, 1), (2, 2, 2)), ((3, 3, 3),) * 2, 4)
    config, seen = changed(base, patch=(16, 16, 8), network=network, mirror_axes=()), []
    assert window_for((21, 9, 9), config) == (16, 16, 8)
    assert window_for((17, 9, 9), changed(config, window_growth=0)) == (16, 16, 8)
    predictor = on_openvino([config], [random_weights(config)], counting(seen))
    answer(predictor, np.random.default_rng(0).normal(size=(17, 9, 9, 2)), config)
    assert seen == [(20, 20, 10)]


@pytest.mark.parametrize(("gain", "copies"), [(None, 2), (0.01, 2), (0.0001, 1)])
def test_copies_are_mirrored_unless_validation_showed_no_gain(base, gain, copies):
    config, seen = replace(changed(base), validated=Validated(gain)), []
    predictor = on_openvino([config], [random_weights(config)], counting(seen))
    answer(predictor, two_channels(0).astype(np.float16), config)
    assert len(seen) == copies


def test_an_unmirrored_network_leaves_its_original_mirrored(base):
    config = changed(base, mirror_axes=(0,))
    weights, options = [random_weights(config)], {"precision": "float32"}
    windows = np.random.default_rng(0).normal(size=(1, *config.settings.patch, 2)).astype("f4")
    plain, mirrored = (
        predictor_on(find_backend(), [config], weights, mirror=mirror, **options).groups[0]
        for mirror in (False, True)
    )
    expected = [np.asarray(group.networks[0](windows, {})) for group in (plain, mirrored)]
    assert not np.allclose(*expected, atol=0.01)
    for (network,) in (mirrored.networks, on_openvino([config], weights).groups[0].networks):
        found = [one(windows, {}) for one in (network.unmirrored(), network)]
        np.testing.assert_allclose(found, expected, atol=2e-3)


def test_a_cross_validated_models_clean_up_travels_with_its_export(run, tmp_path, monkeypatch):
    variant(run, tmp_path / "model/a")
    listed = {"format_version": 1, "runs": ["a"], "clean_up": {"255": {"least_ml": 99}}}
    (tmp_path / "model/ensemble.json").write_text(json.dumps(listed))
    monkeypatch.setattr("train.export.run.is_installed", lambda _: False)
    words = ["export", f"--model={tmp_path}/model", f"--output={tmp_path}/export"]
    assert train.cli.main(words) == 0
    before = contents(tmp_path / "export")
    assert train.cli.main(words) == 0 and contents(tmp_path / "export") == before
    scan = nibabel.Nifti1Image(two_channels(0), AFFINE)
    masks = [Segmenter(tmp_path / "export", clean_up=on)(scan).dataobj for on in (True, False)]
    assert [mask.any() for mask in masks] == [False, True]


def test_threads_may_share_a_segmenter(export):
    segment = Segmenter(export)
    scans = [nibabel.Nifti1Image(two_channels(seed), AFFINE) for seed in range(6)]
    with ThreadPoolExecutor(3) as pool:
        masks = [mask.dataobj for mask in pool.map(segment, scans * 4)]
    np.testing.assert_array_equal(masks, [segment(scan).dataobj for scan in scans] * 4)
