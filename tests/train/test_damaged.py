"""Model folders and settings that cannot be used."""

import numpy as np
import pytest

from tests.train.runs import predict, run_train, variant, weights


@pytest.mark.parametrize("patch", [None, [10**9] * 3, [8000] * 3])
def test_an_impossible_patch_gets_a_message(run, tmp_path, capsys, patch):
    model = variant(run, tmp_path / "model", lambda config: config["settings"].update(patch=patch))
    assert predict(model, run.parent / "cases.csv", tmp_path / "masks") == 2
    assert "patch" in capsys.readouterr().err and not (tmp_path / "masks").exists()


def test_weights_with_nan_give_no_mask(run, tmp_path, capsys):
    name, values = next(iter(weights(run).items()))
    model = variant(run, tmp_path / "model", **{name: values * np.nan})
    assert predict(model, run.parent / "cases.csv", tmp_path / "masks") == 2
    assert f"{name} holds NaN" in capsys.readouterr().err and not (tmp_path / "masks").exists()


@pytest.mark.parametrize("flag", ["filters", "batch_size", "accumulate"])
def test_a_billion_of_anything_gets_a_message(data, tmp_path, capsys, flag):
    assert run_train(data, tmp_path, "--" + flag.replace("_", "-"), 10**9) == 2
    assert flag in capsys.readouterr().err
