import json

import numpy as np
import pytest

import train.cli
from tests.helpers import AFFINE, add_case, convert, read_csv, read_json, save, volumes
from tests.train.runs import variant, weights


@pytest.fixture(scope="module")
def newer(tmp_path_factory):
    """Another spacing than `run`'s and a further label. Most of c0 to c3 were trained on."""
    folder, rows = tmp_path_factory.mktemp("newer"), []
    for seed in (*range(4), *range(30, 36)):
        affine = AFFINE * [1 + seed / 30 if seed < 30 else 1, 1, 1, 1]
        image, mask = volumes(seed, value=255)
        mask[-2:, -2:, -2:] = 7
        row = add_case(folder, f"c{seed}", image, mask, affine, fold=0 if seed == 30 else "test")
        noise = save(folder / f"n{seed}.nii", volumes(seed + 100)[0], affine)
        rows.append({"image_t1": row.pop("image"), "image_noise": noise, **row, "age": seed})
    assert convert(rows, folder / "data") == 0
    return folder / "data"


def compare(data, output, *models, flags=()):
    named = (f"--model={model}" for model in models)
    return train.cli.main(["compare", *named, f"--data={data}", f"--output={output}", *flags])


def test_two_models_are_compared_on_the_cases_and_labels_that_they_share(
    run, export, newer, tmp_path, capsys
):
    zeros = {name: np.zeros_like(w) for name, w in weights(run).items() if name.startswith("head")}
    blind = variant(run, tmp_path / "blind", **zeros)
    assert compare(newer, tmp_path / "out", blind, export, flags=["--by=age:33"]) == 0
    metrics = read_json(tmp_path / "out/metrics.json")
    held_out = {case["case"] for case in read_json(run / "validation/metrics.json")["cases"]}
    seen = sorted({f"c{seed}" for seed in range(4)} - held_out)
    assert metrics["trained_on"] == seen and len(seen) >= 2
    assert metrics["changes"] == {"better": 0, "worse": 9 - len(seen), "same": 0}
    assert metrics["labels"]["7"]["mean_dice"] is None and metrics["mean_dice"] == 0
    difference = metrics["difference"]["overall"]["means"]["dice"]
    assert difference["mean"] == -metrics["baseline"]["mean_dice"]
    assert difference["low"] <= difference["mean"] <= difference["high"] < -0.4
    assert list(metrics["by"]["age"]) == ["under 33", "33 and over"]
    assert len(set(metrics["models"])) == 2
    assert f"{export} is better, on {9 - len(seen)} patients" in capsys.readouterr().out
    rows = read_csv(tmp_path / "out/cases.csv")
    assert {row["predictions"] for row in rows} == {str(blind), str(export)}
    assert all(row["patient"] == row["case"] == f"c{row['age']}" for row in rows)
    assert (tmp_path / "out/report.html").read_text().count("<img") == min(6, 9 - len(seen))
    assert (tmp_path / "out/masks-2/c31.nii.gz").exists()


def test_a_case_that_any_fold_of_either_model_saw_is_left_out(run, tmp_path, capsys):
    variant(run, tmp_path / "folds/fold_0")
    listed = {"format_version": 3, "runs": ["fold_0"], "clean_up": {}}
    (tmp_path / "folds/ensemble.json").write_text(json.dumps(listed))
    stranger = variant(run, tmp_path / "stranger", lambda config: config.update(trained_on={}))
    rows = read_csv(run.parent / "cases.csv")
    held_out = {case["case"] for case in read_json(run / "validation/metrics.json")["cases"]}
    for row in rows:
        row["fold"] = 0 if row["case"] in held_out else "test"
        row.update({key: run.parent / row[key] for key in ("image_t1", "label")})
    assert convert(rows, tmp_path / "data") == 0
    assert compare(tmp_path / "data", tmp_path / "out", stranger, tmp_path / "folds") == 0
    assert "no usable case is new to both models" in capsys.readouterr().out
    metrics = read_json(tmp_path / "out/metrics.json")
    assert len(metrics["trained_on"]) == 8 and metrics["difference"]["mean_dice"] is None


def test_it_takes_two_models(run, newer, tmp_path, capsys):
    assert compare(newer, tmp_path / "out", run) == 2 and not (tmp_path / "out").exists()
    assert "Give --model twice" in capsys.readouterr().err
