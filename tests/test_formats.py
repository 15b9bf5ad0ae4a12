"""What earlier releases stored opens whole, and gives the same masks. See tests/data/make.py."""

import shutil
from pathlib import Path

import nibabel
import numpy as np
import pytest

import train
from pipelines.command import main as voxshard
from prep.core.storage import Storage, json_text
from tests.helpers import folds, read_json, records
from train.config.formats import MODEL_VERSION
from train.config.lineage import CaseSplit, overlap, trained_on_by
from train.config.run_folder import read_config, read_weights
from train.data.dataset import open_data

CASES = [f"c{number}" for number in range(4)]


@pytest.fixture(params=[1, 2, 3])
def version(request, tmp_path, monkeypatch):
    shutil.copytree(Path(__file__).parent / f"data/format-{request.param}", tmp_path / "old")
    monkeypatch.chdir(tmp_path / "old")
    assert read_json("run/config.json")["format_version"] == request.param
    # Only lined-up slices need a manifest of version 3.
    assert read_json("data/manifest.json")["format_version"] == min(request.param, 2)
    return request.param


def voxels(path):
    return np.asarray(nibabel.load(path).dataobj)


def test_a_data_set_opens_whole_and_a_rerun_keeps_its_voxels_and_folds(version):
    assert voxshard(["verify", "--data", "data"]) == 0
    stored, stored_folds = records(Path("data")), folds(Path("data"))
    assert sorted(stored) == CASES and stored["c2"].covariates == {"age": "42"}
    assert stored["c3"].unlabelled_classes == ((1,) if version > 1 else ())
    assert voxshard(["prep", "--input", "cases.csv", "--output", "data"]) == 0
    assert folds(Path("data")) == stored_folds
    for case, record in records(Path("data")).items():
        np.testing.assert_array_equal(record.image, stored[case].image)
        np.testing.assert_array_equal(record.label, stored[case].label)


def test_a_model_predicts_the_masks_that_it_did(version):
    segment = train.Segmenter("run", precision="float32")
    for number, case in enumerate(CASES):
        mask = segment(f"scans/{case}_image.nii.gz", {"age": 40 + number})
        assert np.count_nonzero(mask.dataobj) > 100
        np.testing.assert_array_equal(mask.dataobj, voxels(f"masks/{case}.nii.gz"))


def test_a_checkpoint_gives_the_weights_again_in_a_run_of_the_newest_format(version):
    weights = read_weights(Storage(), "run")
    Path("run/weights.npz").unlink()
    shutil.rmtree("run/validation")
    Path("settings.json").write_bytes(json_text(read_config(Storage(), "run").requested))
    assert voxshard(["train", "--data", "data", "--output", "run", "--config=settings.json"]) == 0
    np.testing.assert_equal(read_weights(Storage(), "run"), weights)
    assert read_json("run/config.json")["format_version"] == MODEL_VERSION


def test_a_model_is_traced_to_its_cases_even_if_it_recorded_nobody(version):
    record = trained_on_by(Storage(), ["run"], [read_config(Storage(), "run")])
    split = CaseSplit(open_data("data").fingerprints, (), CASES)
    assert overlap(record, split).left_out == ("c1", "c2", "c3")
