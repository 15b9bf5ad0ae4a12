"""A user's own network, from its function to its export."""

import json
import os
import random
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import keras
import nibabel
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import train
import train.cli
from prep.core.findings import UsageError
from prep.core.storage import Storage
from tests.helpers import add_case, convert, read_json, volumes
from tests.train import own_code
from tests.train.runs import assert_same_weights, configured, run_train, trained, weights
from train.backend.kernels import MatmulConv3DTranspose, PlanewiseConv3D
from train.backend.startup import find_backend
from train.config import user_code
from train.config.run_folder import read_config
from train.config.settings import read_settings
from train.config.user_code import allow, function_named
from train.export.own_graph import own_graph, warn_unless_exportable
from train.fit.step import Trainer
from train.model.description import described, description_of
from train.model.optimiser import Optimiser
from train.model.own import called, with_layer_types
from train.model.probe import examine_network
from train.model.unet import LayerTypes
from train.model.weights import TrainingPasses, get_weights, model_of
from train.predict.runtime import RunOptions, load_predictor

SMALL = "--patch", "13,11,10", "--augmentation", "none", "--learning-rate", 0.03
WITH_NO_FRAMEWORK = """
import sys
sys.modules.update(dict.fromkeys(["tensorflow", "keras", "jax", "onnx", "apache_beam", "mine"]))
import train.cli
sys.exit(train.cli.main(sys.argv[1:]))
"""


def command(*words):
    return train.cli.main(list(map(str, words)))


@pytest.fixture
def new_process(tmp_path, monkeypatch):
    """Puts mine.py in the current folder. A call forgets that the user has given its code."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    shutil.copy(own_code.__file__, "mine.py")

    def forget():
        sys.modules.pop("mine", None)
        user_code._allowed.clear()

    yield forget
    forget()


def scan_of(data):
    return data.parent / (data.parent / "cases.csv").read_text().splitlines()[1].split(",")[1]


def test_the_sizes_that_a_network_takes_are_found_and_the_host_is_left_as_it_was():
    state = random.getstate()
    own = examine_network(allow(own_code.pooled), 1, 2, 0)
    assert own.multiple == (2, 2, 1) and own.size == (None,) * 3 and own.description
    assert examine_network(own.function, 1, 2, 0) == own
    assert examine_network(allow(own_code.gated), 1, 2, 0).description is None
    mixed = called(own.function, 1, 2, "mixed_float16", 0)
    assert mixed.layers[1].compute_dtype == "float16" and random.getstate() == state
    assert keras.config.dtype_policy().name == "float32"


def test_a_fixed_size_becomes_the_patch(data):
    name = allow(partial(own_code.pooled, size=(8, 6, None)))
    assert configured(data, own_network=name, patch=None)[1].settings.patch == (8, 6, 10)
    with pytest.raises(UsageError, match=r"makes it 8 × 6 × 6\. Leave out --patch"):
        configured(data, own_network=name)


def stack(*steps, axes=3):
    return lambda channels, _: keras.Sequential([keras.Input((None,) * axes + (channels,)), *steps])


@pytest.mark.parametrize(
    ("function", "said"),
    [
        (lambda channels: 0, r"called as f\(channels, outputs\)"),
        (lambda *_: None, "returns a NoneType, and no keras.Model"),
        (lambda _, outputs: own_code.pooled(3, outputs), "channel axis has size 1 in the image"),
        (lambda channels, _: own_code.pooled(channels, 5), "End the network with 2 filters"),
        (stack(layers.Conv3D(2, 3)), "unpadded convolutions trim it"),
        (stack(layers.Conv2D(2, 1), axes=2), "3D scans need 5"),
        (partial(own_code.pooled, last="softmax"), "Leave out its last softmax"),
        (partial(own_code.pooled, last="sigmoid"), "Leave out its last softmax or sigmoid"),
    ],
)
def test_a_wrong_network_is_refused_before_training(function, said):
    with pytest.raises(UsageError, match=said):
        examine_network(allow(function), 1, 2, 0)


def test_a_wrong_name_says_where_it_was_looked_for(new_process, tmp_path):
    Path("broken.py").write_text("import keras\n1 / 0\n")
    Path("train.py").write_text("raise SystemExit")
    assert function_named(allow("mine.py:pooled")).__module__ == "mine"
    for name, said in {
        "absent:f": f"importing absent, from {tmp_path} or the installed packages",
        "mine:f": "mine.py has no function 'f'",
        "broken:f": "in line 2 of .*broken.py: ZeroDivisionError",
        "train:f": "Rename it",
    }.items():
        with pytest.raises(UsageError, match=said):
            function_named(allow(name))
    assert str(tmp_path) not in sys.path


@pytest.mark.parametrize(
    "part",
    [
        {"module": "mine", "class_name": "Gate", "registered_name": "Gate"},
        {"module": "keras.layers", "class_name": "Lambda"},
        {"module": "keras.layers", "class_name": "TFSMLayer"},
        {"module": "keras.layers", "class_name": "ReLU", "registered_name": "Custom>Other"},
        {"module": "mine", "class_name": "function"},
    ],
)
def test_a_stored_network_may_name_only_plain_layers(part, new_process):
    stored = json.loads(description_of(own_code.pooled(1, 2)))
    stored["config"]["layers"][3] |= part
    with pytest.raises(UsageError, match="not one of Keras's plain layers"):
        described(json.dumps(stored))
    assert "mine" not in sys.modules


def test_a_models_config_runs_its_code_only_if_that_is_given_too(new_process):
    settings = {"own_network": "mine:gated", "loss": "mine:careless"}
    Path("config.json").write_text(json.dumps({"format_version": 4, "settings": settings}))
    with pytest.raises(UsageError, match="give it as --network too"):
        read_settings(Storage(), "config.json", {"loss": "mine:careless"})
    with pytest.raises(UsageError, match="--trust-code"):
        function_named("mine:gated")
    requested = read_settings(Storage(), "config.json", {"loss": "focal", "network": "full"})
    assert (requested.own_network, requested.architecture) == (None, "full")


def test_tracked_weights_take_the_mean_change_and_no_gradient_or_decay():
    shapes = {"a/kernel": (2, 2), "b/mean": (1,)}
    optimiser = Optimiser(shapes, with_muon=True, scales_loss=True, tracked={"b/mean": 100})
    state = optimiser.start({name: np.ones(shape) for name, shape in shapes.items()})
    gradients = {name: np.ones(shape, "f4") for name, shape in shapes.items()}
    total = sum(optimiser.gradient(gradients, {"b/mean": np.float32([x])}) for x in (0.01, 0.03))
    for updates, expected in ((0, 3.0), (10_000, 1.02)):
        begun = state._replace(updates=np.float32(updates))
        stored = optimiser.stored(optimiser.update(begun, total, np.float32([0.1, 0.4, 1e-3])))
        assert stored["b/mean"] == pytest.approx(expected)
        np.testing.assert_equal(optimiser.stored(optimiser.restored(stored)), stored)


def test_statistics_move_frozen_weights_stay_and_dropout_is_repeatable(data):
    settings = {"own_network": allow(own_code.pooled), "augmentation": "none"}
    first = Trainer(configured(data, **settings)[1], find_backend()).weights()
    losses, trainer = trained(data, find_backend(), **settings)
    moved = {name for name, array in trainer.weights().items() if (array != first[name]).any()}
    assert first.keys() - moved == {"own6/kernel", "own7/bias"} and "own4/moving_mean" in moved
    again, repeated = trained(data, find_backend(), **settings)
    assert again == losses
    assert_same_weights(trainer.weights(), repeated.weights())


def test_faster_convolutions_stand_in_only_where_they_compute_the_same():
    expansion = MatmulConv3DTranspose
    options = {"bias_initializer": "ones", "activation": "tanh"}
    model = stack(
        layers.Conv3D(2, (2, 3, 3), 2, "same", **options),
        layers.Conv3DTranspose(2, (2, 1, 3), (2, 1, 3), **options),
        layers.Conv3D(2, 2),
        layers.Conv3DTranspose(2, 3, 2),
    )(1, 2)
    image = np.random.default_rng(0).normal(size=(2, 7, 6, 5, 1))
    expected = model(image)
    with_layer_types(model, LayerTypes(PlanewiseConv3D, expansion))
    assert list(map(type, model.layers[:3])) == [PlanewiseConv3D, expansion, layers.Conv3D]
    np.testing.assert_allclose(model(image), expected, atol=1e-5)


def test_dropout_differs_from_step_to_step():
    model = stack(layers.Conv3D(1, 1), layers.Dropout(0.5))(1, 1)
    image, none = np.ones((1, 4, 4, 4, 1), "f4"), np.zeros((1, 0))
    masks = [
        np.asarray(TrainingPasses(model, given)(image, none)[0]) == 0
        for step in (0, 0, 1e-4)
        for given in [{name: array + step for name, array in get_weights(model).items()}]
    ]
    assert masks[0].any() and (masks[0] == masks[1]).all() and (masks[0] != masks[2]).any()


@pytest.mark.slow
@pytest.mark.parametrize("network", ["pooled", "gated"])
def test_a_run_resumes_predicts_and_exports_without_its_code(network, data, new_process, capsys):
    flags = *SMALL, "--steps", 60, "--network", f"mine:{network}", "--loss", "mine:careless"
    step = Trainer.step

    def interrupted(trainer, *arguments):
        if float(trainer.state.updates) == 30:
            raise KeyboardInterrupt
        return step(trainer, *arguments)

    assert run_train(data, "whole", *flags) == 0
    assert read_json("whole/validation/metrics.json")["mean_dice"] > 0.8
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "step", interrupted)
        assert run_train(data, "run", *flags) != 0
    source = Path("mine.py").read_text()
    edits = {"pooled": ("Dropout(0.2)", "Dropout(0.3)"), "gated": ("2 * x", "3 * x")}
    for name, edit in ((network, edits[network]), ("careless", ("ops.square", "ops.abs"))):
        new_process()
        Path("mine.py").write_text(source.replace(*edit))
        assert run_train(data, "run", *flags) == 2
        assert f"mine:{name} has changed" in capsys.readouterr().err
    new_process()
    Path("mine.py").write_text(f"{source}# A comment changes nothing.\n")
    assert run_train(data, "run", *flags) == 0
    assert_same_weights(weights(Path("run")), weights(Path("whole")))

    new_process()
    scan = "--input", scan_of(data), "--precision", "float32", "--output"
    assert command("predict", "--model", "run", *scan, "masks") == 0
    assert command("export", "--model", "run", "--output", "export") == 0
    assert Path("export/model.onnx").exists() == (network == "pooled")
    tuning = *SMALL, "--steps", 1, "--init", "export", "--learning-rate", 1e-6
    if network == "gated":
        with pytest.raises(UsageError, match="trust_code=True"):
            train.load_model("export")
        assert run_train(data, "tuned", *tuning) == 2
        assert "That was mine:gated" in capsys.readouterr().err
        tuning += ("--network", "mine:gated")
    assert "mine" not in sys.modules
    assert run_train(data, "tuned", *tuning) == 0
    np.testing.assert_allclose(
        *(weights(Path(r))["head/kernel"] for r in ("run", "tuned")), atol=1e-4
    )

    new_process()
    assert train.load_model("export", trust_code=True)(np.ones((1, 5, 7, 3, 1))).shape[1] == 5
    assert command("predict", "--model", "run", "--trust-code", *scan, "keras") == 0
    slim = [sys.executable, "-c", WITH_NO_FRAMEWORK, "predict", "--model", "export", *scan, "slim"]
    subprocess.run(slim, check=True, env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)})
    masks = [
        nibabel.load(next(Path(folder).glob("*.nii.gz"))).get_fdata()
        for folder in ("masks", "keras", "slim")
    ]
    assert masks[0].any() and (masks == masks[0]).all()


@pytest.mark.slow
def test_folds_with_covariates_regions_and_a_coarse_view_export_as_one_model(new_process, tmp_path):
    rows = []
    for n in range(6):
        image, mask = volumes(n)
        mask[7:] *= 2
        rows.append(add_case(tmp_path, f"c{n}", image, mask) | {"fold": n % 2, "age": 30 + n})
    assert convert(rows, tmp_path / "data") == 0
    settings = {"regions": {"whole": [1, 2], "part": [2]}, "coarse_spacing": [2, 2, 4]}
    Path("settings.json").write_text(json.dumps(settings | {"network": "mine:pooled"}))
    flags = "--config", "settings.json", "--covariates", "age", "--loss", "focal", "--steps", 40
    assert command("cross-validate", "--data", "data", "--output", "folds", *SMALL, *flags) == 0
    new_process()
    train.export_model("folds", "export")
    scan = tmp_path / rows[0]["image"]
    run, export = (
        train.Segmenter(model, precision="float32").run(scan, {"age": 50}).probabilities
        for model in ("folds", "export")
    )
    np.testing.assert_allclose(run, export, atol=5e-3)
    with pytest.raises(
        UsageError, match=r"has 2 networks\. Give one, such as export/predictor/net"
    ):
        train.load_model("export")
    # With labels in place of the regions, there is one more output.
    tuning = *SMALL, "--steps", 1, "--init", "folds/fold_0"
    assert run_train("data", "tuned", *tuning) == 2
    assert run_train("data", "tuned", *tuning, "--network", "mine:pooled") == 0


def many_layers(channels, outputs):
    image = keras.Input((None, None, None, channels))
    x = layers.Conv3D(4, 3, padding="same", dilation_rate=2, activation="gelu")(image)
    x = layers.PReLU(shared_axes=[1, 2, 3])(layers.GroupNormalization(-1)(x))
    x = layers.SpatialDropout3D(0.1)(layers.AveragePooling3D(2)(x))
    x = layers.LayerNormalization()(layers.Conv3D(4, 1, activation="mish")(x))
    gate = layers.Dense(4, "sigmoid")(layers.GlobalAveragePooling3D(keepdims=True)(x))
    x = layers.LeakyReLU()(x * gate + keras.ops.silu(x))
    x = layers.Conv3DTranspose(4, 3, 2, "same", activation="elu")(x)
    return keras.Model(image, layers.Dense(outputs)(x))


@pytest.mark.slow
def test_usual_layers_train_in_mixed_precision_and_convert_to_onnx(data):
    settings = {"own_network": allow(many_layers), "augmentation": "none"}
    losses, trainer = trained(data, find_backend(), precision="mixed_bfloat16", **settings)
    config = configured(data, **settings)[1]
    assert np.isfinite(losses).all() and config.settings.own.description
    assert own_graph(config, trainer.weights())  # It compares OpenVINO's logits with Keras's.


def test_a_network_that_onnx_cannot_hold_is_named_before_training(data, caplog):
    odd = layers.Lambda(lambda x: tf.math.lgamma(1 + x * x))
    config = configured(data, own_network=allow(stack(layers.Conv3D(2, 1), odd)))[1]
    warn_unless_exportable(config, get_weights(model_of(config, "float32")))
    assert "cannot export its network" in caplog.text and "ONNX has no Lgamma" in caplog.text


@pytest.mark.slow
def test_a_run_on_jax_is_exported_by_tensorflow(data, new_process):
    flags = *SMALL, "--steps", 60, "--network", "mine:pooled", "--loss", "mine:careless"
    words = "-m", "train", "--data", data, "--output", "run", "--backend", "jax", *flags
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, *map(str, words)], check=True, env=environment)
    assert read_json("run/validation/metrics.json")["mean_dice"] > 0.8
    assert run_train(data, "run", *flags) == 0  # Its code answers alike on both back ends.
    with pytest.raises(UsageError, match="Run voxshard export"):
        load_predictor(train.Segmenter("run").ensemble, RunOptions("openvino"))
    train.export_model("run", "export", onnx=False)
    run, export = (
        train.Segmenter(m, precision="float32")(scan_of(data)) for m in ("run", "export")
    )
    np.testing.assert_array_equal(run.dataobj, export.dataobj)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["softmax", "gated", "unet"])
def test_a_model_from_the_users_loop_becomes_a_folder(kind, data, tmp_path):
    keras.utils.set_random_seed(0)
    model = {
        "softmax": lambda: own_code.pooled(1, 2, last="softmax"),
        "gated": lambda: own_code.gated(1, 2),
        "unet": lambda: train.build_unet(data, filters=4, precision="mixed_bfloat16"),
    }[kind]()
    loss = "sparse_categorical_crossentropy" if kind == "softmax" else train.DiceCrossEntropy()
    model.compile(keras.optimizers.Adam(0.02), loss)
    model.fit(train.load_dataset(data).repeat(), steps_per_epoch=300, verbose=0, shuffle=False)
    with pytest.raises(UsageError, match=r"voxshard\.save_model\(model, data, folder\)"):
        train.Segmenter(model)
    before = [layer.dtype_policy.name for layer in model.layers]
    assert train.save_model(model, data, tmp_path / "saved", fold=0) > 0.8
    assert [layer.dtype_policy.name for layer in model.layers] == before
    with pytest.raises(UsageError, match="holds a model already"):
        train.save_model(model, data, tmp_path / "saved")
    train.export_model(tmp_path / "saved", tmp_path / "export")
    saved, export = (
        train.Segmenter(tmp_path / name, precision="float32")(scan_of(data)).get_fdata()
        for name in ("saved", "export")
    )
    assert saved.any() and (saved == export).all()


def test_a_saved_model_counts_as_trained_on_every_fold_unless_one_is_named(
    data, tmp_path, monkeypatch
):
    monkeypatch.setattr("train.fit.saved.write_own_graph", lambda *_: None)
    model = stack(layers.Conv3D(2, 1))(1, 2)
    assert train.save_model(model, data, tmp_path / "saved") is None
    record = read_config(Storage(), str(tmp_path / "saved")).trained_on
    assert len(record.among(configured(data)[0].fingerprints, set())) == 10
    image = np.ones((1, 3, 3, 3, 1), "f4")
    np.testing.assert_allclose(train.load_model(tmp_path / "saved")(image), model(image))
