"""Prediction at a run's own spacing, and within the region that its coarse view finds."""

import itertools
import json
import zlib
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace
from scipy import ndimage

import train
from prep.core.grid import Grid, whole
from prep.core.plan import Label
from prep.core.storage import Storage
from prep.dataset.record import Record
from tests.helpers import add_case, convert, read_csv, read_json, records, save
from tests.train.runs import (
    every_window,  # noqa: F401
    predict,
    run_train,
    variant,
)
from train.backend.forward import Forward
from train.backend.startup import find_backend
from train.config.run_folder import read_config
from train.config.settings import Requested, read_settings
from train.fit import validation
from train.model.weights import get_weights, model_of
from train.predict import runtime
from train.predict.ensemble import open_ensemble
from train.predict.predictor import Predictor

SHAPE = (60, 50, 40)
# Not a half, which resampling would meet exactly.
LEVEL = np.float32(0.4871)


class Threshold:
    """A perfect network for a bright structure on a dark ground. It counts its windows."""

    most_windows, windows, is_unmirrored = 1, 0, False

    def __init__(self, base, **settings):
        labels = (Label(0, "background"), Label(1, "bright"))
        plan = replace(base.plan, spacing_mm=(1.0, 1.0, 1.0), labels=labels)
        usual = {
            "patch": (16, 16, 12),
            "spacing": None,
            "coarse_spacing": (4, 4, 4),
            "keep_largest": (),
            "stray_ml": {},
        }
        self.config = replace(base, plan=plan, settings=replace(base.settings, **usual | settings))

    def __call__(self, windows, covariates, copies):
        self.windows += len(windows)
        windows = np.asarray(windows)
        return np.concatenate([LEVEL - windows, windows - LEVEL], axis=-1).astype(np.float32)

    def unmirrored(self):
        self.is_unmirrored = True
        return self

    def head(self, covariates):
        return np.zeros((4, 2), np.float32), np.zeros(2, np.float32)


@pytest.fixture(scope="module")
def base(run):
    """Without the intensity levels of its two channels, as the images here are masks."""
    config = read_config(Storage(), str(run))
    return replace(config, surveyed=replace(config.surveyed, levels=(), organs=()))


def predicted(networks, mask, grid=None, crop=None, **options):
    grid = grid or Grid(mask.shape, np.eye(4))
    image = mask[..., None].astype(np.float16)
    return Predictor(networks, **options).predict(image, grid, crop or whole(grid.shape), {})


def box_at(corner, size=9):
    mask = np.zeros(SHAPE, np.uint8)
    mask[tuple(slice(start, start + size) for start in corner)] = 1
    return mask


@given(
    st.tuples(*(st.integers(0, size - 9) for size in SHAPE)), st.tuples(*[st.integers(20, 90)] * 3)
)
def test_the_region_alone_gives_the_whole_scans_mask_on_any_grid(base, corner, scanned):
    grid = Grid(tuple(np.add(scanned, 3)), np.diag([*np.divide(SHAPE, scanned), 1]))
    crop, mask = tuple(slice(2, 2 + size) for size in scanned), box_at(corner)
    skipping, looking = Threshold(base), Threshold(base)
    ours = predicted([skipping], mask, grid, crop).classes
    theirs = predicted([looking], mask, grid, crop, whole_scan=True).classes
    assert ours.any() and np.array_equal(ours, theirs)
    assert skipping.windows < looking.windows / 5


def test_the_coarse_view_is_quick_for_an_organ_and_thorough_for_a_lesion(base):
    mask = box_at((30, 20, 16))
    organ, lesion = (Threshold(base, coarse_spacing=(2, 2, 2), keep_largest=k) for k in ((1,), ()))
    for network in (organ, lesion):
        np.testing.assert_array_equal(predicted([network], mask).classes, mask)
    assert organ.is_unmirrored and not lesion.is_unmirrored


def test_a_tail_too_thin_for_the_coarse_view_is_followed_to_its_end(base):
    mask = box_at((4, 20, 16))
    mask[4:58, 24, 20] = 1
    np.testing.assert_array_equal(predicted([Threshold(base)], mask).classes, mask)


def test_a_coarse_view_that_finds_nothing_rules_out_nothing(base):
    mask = box_at((50, 3, 30), size=1)
    np.testing.assert_array_equal(predicted([Threshold(base)], mask).classes, mask)


def test_whole_scan_finds_what_the_coarse_view_ruled_out(base):
    mask = box_at((4, 4, 4)) | box_at((55, 45, 35), size=1)
    assert predicted([Threshold(base)], mask).classes.sum() == mask.sum() - 1
    np.testing.assert_array_equal(predicted([Threshold(base)], mask, whole_scan=True).classes, mask)


def test_runs_at_different_spacings_are_one_ensemble(base):
    mask = box_at((20, 12, 24), size=12)
    networks = [Threshold(base), Threshold(base, spacing=(2, 2, 2), coarse_spacing=(5, 5, 5))]
    np.testing.assert_array_equal(predicted(networks, mask).classes, mask)
    assert all(network.windows for network in networks)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A real run at twice the plan's spacing, with a coarse view, on scans stored right to left."""
    folder, rows = tmp_path_factory.mktemp("coarse"), []
    for seed in range(10):
        random = np.random.default_rng(seed)
        mask = box_at(random.integers(2, 26, 3), size=12)
        image = (random.integers(20, 80, SHAPE) + 150 * mask).astype(np.int16)
        rows.append(add_case(folder, f"c{seed}", image, mask, np.diag([-1, 1, 1, 1])))
    assert convert(rows, folder / "data") == 0
    flags = "--spacing 2,2,2 --coarse-spacing 4,4,4 --patch 14,12,10 --filters 4 --steps 250"
    assert run_train(folder / "data", folder / "run", *flags.split(), "--learning-rate", 0.01) == 0
    return folder


def dice(first, second):
    return 2 * np.sum((first > 0) & (second > 0)) / (np.sum(first > 0) + np.sum(second > 0))


def test_predict_follows_the_models_spacing_and_gives_validations_score(trained, tmp_path):
    scores = read_json(trained / "run/validation/metrics.json")
    assert scores["mean_dice"] > 0.8 and not scores["warnings"]
    case = scores["cases"][0]
    assert predict(trained / "run", trained / f"{case['case']}.nii.gz", tmp_path) == 0
    found, truth = (
        np.asarray(nibabel.load(path).dataobj)
        for path in (tmp_path / f"{case['case']}.nii.gz", trained / f"{case['case']}_mask.nii.gz")
    )
    assert dice(found, truth) == pytest.approx(case["dice"]["1"], abs=1e-6)


def test_load_model_still_takes_the_voxels_of_records(trained):
    record = records(trained / "data")["c0"]
    corner = np.maximum(0, np.argwhere(record.label).min(axis=0) - 5)
    box = tuple(map(slice, corner, corner + np.array([28, 24, 20])))
    logits = train.load_model(trained / "run")(record.image[box][None].astype(np.float32))
    assert dice(np.argmax(logits[0], axis=-1), record.label[box]) > 0.8


def test_an_export_takes_the_plans_spacing_and_states_the_coarse_view(trained, tmp_path):
    train.export_model(trained / "run", tmp_path, onnx=False)
    plan = read_json(tmp_path / "plan.json")
    assert (plan["spacing_mm"], plan["suggested"]["patch"]) == ([1, 1, 1], [28, 24, 20])
    card = (tmp_path / "model-card.md").read_text()
    assert "is resampled to 2 × 2 × 2 mm" in card and "on the scan at\n2 × 2 × 2 mm" in card


def test_a_mirrored_copy_has_its_left_and_right_swapped_back(base):
    labels = tuple(Label(value, str(value)) for value in range(3))
    settings = replace(base.settings, mirror_axes=(0,), mirror_pairs=((1, 2),))
    config = replace(base, plan=replace(base.plan, labels=labels), settings=settings)
    forward = Forward(config, find_backend().first_devices(1), "float32", mirror=True)
    forward.load(get_weights(model_of(config, "float32")))
    window = np.random.default_rng(0).normal(size=(1, *settings.patch, 2)).astype(np.float16)
    plain, mirrored = (np.asarray(forward(shown.copy(), {})) for shown in (window, window[:, ::-1]))
    np.testing.assert_allclose(mirrored, plain[:, ::-1][..., [0, 2, 1]], atol=1e-5)
    assert np.abs(plain[..., 1] - plain[..., 2]).mean() > 0.01


def scan_of(mask):
    image = np.random.default_rng(0).integers(20, 80, SHAPE) + 150 * mask
    return nibabel.Nifti1Image(image.astype(np.int16), np.eye(4))


def pieces(mask):
    return ndimage.label(np.asarray(mask.dataobj), np.ones((3, 3, 3)))[1]


@pytest.mark.filterwarnings("ignore:the clean-up removed")
def test_a_second_lesion_is_kept_though_every_training_mask_has_one(trained):
    mask = box_at((4, 4, 4), 14) | box_at((36, 30, 22), 12)
    found = train.Segmenter(trained / "run")(scan_of(mask))
    assert pieces(found) == 2 and dice(np.asarray(found.dataobj), mask) > 0.75


def test_a_real_piece_that_the_clean_up_removes_is_in_the_review_list(trained, tmp_path):
    model = variant(
        trained / "run", tmp_path / "run", lambda c: c["settings"].update(keep_largest=[1])
    )
    scan = scan_of(box_at((4, 4, 4), 14) | box_at((36, 30, 22), 12))
    assert predict(model, save(tmp_path / "two.nii", scan), tmp_path / "masks") == 0
    (row,) = read_csv(tmp_path / "masks/review.csv")
    assert "removed" in row["kinds"] and "of label 1 (1.7" in row["reason"]
    with pytest.warns(UserWarning, match="the clean-up removed"):
        assert pieces(train.Segmenter(model)(scan)) == 1
    assert pieces(train.Segmenter(model, clean_up=False)(scan)) >= 2


def test_the_coarse_view_follows_the_clean_up_of_an_ensemble_and_not_of_its_runs(
    run, base, tmp_path, monkeypatch
):
    """The runs would keep only the largest piece, and the user has taken that rule out."""
    variant(run, tmp_path / "a")
    listed = {"format_version": 1, "runs": ["a"], "clean_up": {}}
    (tmp_path / "ensemble.json").write_text(json.dumps(listed))
    network, mask = Threshold(base, keep_largest=(1,)), box_at((0, 0, 0), 20)
    mask[52:56, 44:48, 36:40] = 1
    monkeypatch.setattr(runtime, "Compiled", lambda *_, **__: network)
    ensemble = open_ensemble(Storage(), [str(tmp_path)])
    predictor = runtime.load_predictor(ensemble, runtime.RunOptions("openvino"))
    image, grid = mask[..., None].astype(np.float16), Grid(SHAPE, np.eye(4))
    np.testing.assert_array_equal(predictor.predict(image, grid, whole(SHAPE), {}).classes, mask)
    assert predicted([network], mask).classes.sum() == 20**3


def test_a_model_whose_coarse_view_missed_a_structure_predicts_whole_scans(base, monkeypatch):
    mask = box_at((4, 4, 4), 4) | box_at((55, 45, 35), size=1)
    grid, network = Grid(SHAPE, np.eye(4)), Threshold(base, mirror_axes=())
    image, packed = mask[..., None].astype(np.float16), zlib.compress(mask.tobytes())
    record = Record("a", "", 0, {}, image, mask, grid, None, grid, whole(SHAPE), packed, ())
    supply = SimpleNamespace(held_out_shapes=[SHAPE], held_out=lambda: [record])
    monkeypatch.setattr(
        validation,
        "predictor_on",
        lambda *_, mirror, whole_scan: Predictor([network], whole_scan=whole_scan),
    )
    monkeypatch.setattr(validation, "shifted_copies", lambda *_: 0)
    found = validation.validate(supply, network.config, None, {}, None, lambda: 0.0)
    assert found.validated.coarse_view_misses and found.scores.mean_dice == 1
    network.config = replace(network.config, validated=found.validated)
    np.testing.assert_array_equal(predicted([network], mask).classes, mask)


def test_a_config_of_format_1_is_read_and_repeated_as_that_release_meant_it(run, tmp_path):
    def as_released(config):
        config["format_version"] = 1
        del config["surveyed"], config["settings"]["network"]["residual"]
        fields = Requested.__struct_fields__
        for part, name in itertools.product(
            ("settings", "requested"), fields[fields.index("spacing") :]
        ):
            del config[part][name]

    old = variant(run, tmp_path / "old", as_released)
    config = read_config(Storage(), str(old))
    assert config.scale.spacing_mm == config.plan.spacing_mm and config.coarse_scale is None
    again = read_settings(Storage(), str(old / "config.json"), {})
    for settings in (config.settings, again):
        assert (settings.coarse_spacing, settings.batch_dice) == ("none", False)
        assert settings.keep_largest == settings.mirror_pairs == settings.stretch == ()
