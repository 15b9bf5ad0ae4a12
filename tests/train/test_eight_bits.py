"""Exports that are calibrated to predict in 8 bits."""

import json
import logging
from unittest import mock

import nibabel
import numpy as np
import pytest

from prep.core.findings import UsageError
from tests.helpers import AFFINE
from tests.train.test_predict import two_channels
from train import Segmenter
from train.backend.on_openvino import Runtime
from train.export import eight_bits
from train.export.run import export_model

RANGES = "predictor/network_0/ranges.json"


@pytest.fixture(autouse=True)
def on_any_processor(monkeypatch):
    """Without bfloat16 the sums may saturate, which these small networks do not notice."""
    monkeypatch.setattr(Runtime, "has_eight_bits", True)
    monkeypatch.setattr("train.export.run.is_installed", lambda _: False)


def probabilities(model, **options):
    return (
        Segmenter(model, **options).run(nibabel.Nifti1Image(two_channels(0), AFFINE)).probabilities
    )


def test_eight_bits_are_used_by_default_and_change_little(run, export, tmp_path, monkeypatch):
    monkeypatch.setattr(eight_bits, "_MOST_LOSS", 0.05)  # One voxel of two tiny cases is 0.002.
    export_model(run, tmp_path / "a", data=run.parent / "data")
    ranges = json.loads((tmp_path / "a" / RANGES).read_text())
    assert "down1b_conv" in ranges and not {"down0a_conv", "head"} & ranges.keys()
    assert Segmenter(tmp_path / "a").ensemble.digest != Segmenter(export).ensemble.digest
    change = np.abs(probabilities(tmp_path / "a") - probabilities(export))
    assert 0 < change.mean() < 0.01
    exact = [probabilities(model, precision="float32") for model in (tmp_path / "a", export)]
    np.testing.assert_array_equal(*exact)
    with mock.patch.object(Runtime, "has_eight_bits", False):
        np.testing.assert_array_equal(probabilities(tmp_path / "a"), probabilities(export))
    export_model(tmp_path / "a", tmp_path / "b")
    assert json.loads((tmp_path / "b" / RANGES).read_text()) == ranges
    (tmp_path / "b" / RANGES).write_text('{"down1b_conv": [0, 0]}')
    with pytest.raises(UsageError, match=r"ranges\.json cannot be used"):
        Segmenter(tmp_path / "b")


def test_eight_bits_that_cost_dice_are_not_kept(run, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(eight_bits, "_HEADROOM", 1e4)  # Every value is then rounded to zero.
    with caplog.at_level(logging.INFO, eight_bits.logger.name):
        export_model(run, tmp_path / "a", data=run.parent / "data")
    assert "2 held-out cases" in caplog.text and "the export uses 16" in caplog.text
    assert not (tmp_path / "a" / RANGES).exists()


def test_another_data_set_is_refused(run, data, tmp_path):
    with pytest.raises(UsageError, match="was not trained on"):
        export_model(run, tmp_path / "a", data=data)
    assert not (tmp_path / "a").exists()
