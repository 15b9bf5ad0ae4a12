"""Training, `cross-validate` and `voxshard run` in a folder that holds earlier work."""

import json
import shutil
from unittest import mock

import numpy as np
import pytest

import pipelines.command
import train
import train.cli
from prep.core.findings import JobError, UsageError
from tests.helpers import (
    AFFINE,
    add_case,
    cohort,
    contents,
    convert,
    folds,
    records,
    save,
    volumes,
    write_csv,
)
from tests.train.runs import TINY, assert_same_weights, run_train, take_no_steps, weights

SETTINGS = {"patch": (8, 8, 8), "filters": 2, "batch_size": 2, "steps": 4, "precision": "float32"}


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    take_no_steps(monkeypatch)
    monkeypatch.setattr("train.export.run.is_installed", lambda _: False)


def cases(*seeds):
    return [(*volumes(seed), AFFINE) for seed in seeds]


def stopped():
    """Training stops after its last checkpoint."""
    return mock.patch("train.fit.run.write_weights", side_effect=JobError("stopped"))


def voxshard_run(folder, rows, *flags, output=None):
    table, settings = write_csv(folder / "cases.csv", rows), folder / "settings.json"
    settings.write_text('{"filters": 2, "patch": [8, 8, 8], "validate_cases": 0}')
    words = "run", table, output or folder, "--config", settings, "--steps", 1, *flags
    return pipelines.command.main(list(map(str, words)))


def test_train_on_never_returns_another_runs_score(tmp_path):
    options = {"validation": cases(9), "plan_cases": 1, "patches_per_case": 1, **SETTINGS}
    score = train.train_on(lambda: cases(0, 1, 2), tmp_path, **options)
    assert train.train_on(lambda: cases(2, 0, 1), tmp_path, **options) == score
    for source, changes in (
        (lambda: cases(3, 4, 5), {}),
        (lambda: cases(0, 1, 5), {}),
        (lambda: cases(0, 1, 2, 3), {}),
        (lambda: cases(0, 1, 2), {"validation": cases(8)}),
        (lambda: cases(0, 1, 2), {"labels": {1: "liver"}}),
        (lambda: cases(0, 1, 2), {"modality": "CT"}),
    ):
        with pytest.raises(UsageError, match="holds a finished run"):
            train.train_on(source, tmp_path, **(options | changes), overwrite=True)


def test_train_on_resumes_only_the_cases_that_it_began_with(tmp_path, caplog):
    caplog.set_level("INFO", "train")
    with stopped(), pytest.raises(JobError):
        train.train_on(cases(0, 1), tmp_path, plan_cases=1, **SETTINGS)
    with pytest.raises(UsageError, match="begun on other cases"):
        train.train_on(cases(0, 2), tmp_path, plan_cases=1, **SETTINGS)
    train.train_on(cases(1, 0), tmp_path, plan_cases=1, **SETTINGS)
    assert "Resuming from step 4" in caplog.text


@pytest.mark.parametrize("left_out", [(), (".voxshard", "report.html")], ids=["receipts", "none"])
def test_lost_weights_are_written_again_from_the_checkpoint(run, tmp_path, left_out):
    ignore = shutil.ignore_patterns("weights.npz", *left_out)
    copy = shutil.copytree(run, tmp_path / "run", ignore=ignore)
    flags = *TINY, "--steps", 200, "--learning-rate", 0.01, "--validate-cases", 0
    assert run_train(run.parent / "data", copy, *flags) == 0
    assert_same_weights(weights(copy), weights(run))


def test_cross_validate_checks_everything_before_it_trains(tmp_path, capsys):
    rows = [row | {"fold": number % 2} for number, row in enumerate(cohort(tmp_path, 4))]
    (truth := tmp_path / "mine/held-out").mkdir(parents=True)
    rows[3]["label"] = shutil.move(tmp_path / rows[3]["label"], truth / "c03.nii.gz")
    assert convert(rows, tmp_path / "data") == 0

    def cross_validate(output, *flags):
        words = "cross-validate", "--data", tmp_path / "data", "--output", output, *TINY, *flags
        return train.cli.main(list(map(str, words)))

    before = contents(truth.parent)
    assert cross_validate(truth.parent, "--steps", 1, "--overwrite") == 2
    assert contents(truth.parent) == before

    model = tmp_path / "model"
    assert cross_validate(model, "--steps", 1) == 0
    assert (model / "held-out/labels.json").exists()
    shutil.rmtree(model / "fold_0")
    before = contents(model)
    assert cross_validate(model, "--steps", 2) == 2 and contents(model) == before
    assert "steps was 1 and is now 2" in capsys.readouterr().err
    with stopped():
        assert cross_validate(model, "--steps", 1) == 1
    assert not {"ensemble.json", "validation/metrics.json"} & contents(model).keys()
    assert sorted(path.name for path in model.glob("held-out/*.gz")) == ["c01.nii.gz", "c03.nii.gz"]


def test_no_flag_lets_run_or_test_replace_the_true_masks(run, tmp_path, capsys):
    rows = cohort(tmp_path, 3)
    (truth := tmp_path / "test/masks").mkdir(parents=True)
    moved = shutil.move(tmp_path / rows[2]["label"], truth / "c02.nii.gz")
    rows[2] |= {"label": moved, "fold": "test"}
    before = contents(tmp_path / "test")
    for flags in ((), ("--overwrite",)):
        assert voxshard_run(tmp_path, rows, *flags) == 2 and not (tmp_path / "data").exists()
        assert "which no flag allows. Use another OUTPUT" in capsys.readouterr().err

    assert convert(rows, tmp_path / "data") == 0
    assert run_train(tmp_path / "data", tmp_path / "m", *TINY, "--steps", 1, "--fold", "all") == 0
    words = ["test", f"--model={tmp_path}/m", f"--data={tmp_path}/data", "--overwrite"]
    for output in (tmp_path / "test", tmp_path):  # The second has cases.csv, which is SOURCE.
        assert train.cli.main([*words, f"--output={output}"]) == 2
        assert "No flag replaces" in capsys.readouterr().err
    assert contents(tmp_path / "test") == before


def test_run_finishes_on_the_cases_that_it_began_with(tmp_path, capsys):
    rows = cohort(tmp_path, 5)
    rows[0]["fold"] = "test"
    with stopped():
        assert voxshard_run(tmp_path, rows[:4]) == 1
    assert voxshard_run(tmp_path, rows, "--steps", 2) == 2
    assert "steps was 1 and is now 2. Give the first" in capsys.readouterr().err
    assert voxshard_run(tmp_path, rows) == 0 and "finished on those" in capsys.readouterr().err
    assert len(records(tmp_path / "data")) == 4 and (tmp_path / "test/metrics.json").exists()
    assert voxshard_run(tmp_path, rows) == 2
    assert f"move {tmp_path}/model away" in capsys.readouterr().err

    shutil.rmtree(tmp_path / "model")
    (tmp_path / "test/means.csv").write_text("edited")
    assert voxshard_run(tmp_path, rows[1:]) == 0 and "c04" in records(tmp_path / "data")
    left = [name for name in contents(tmp_path / "test") if "/." not in f"/{name}"]
    assert left == ["means.csv"]


@pytest.mark.parametrize("scored", [0, 5], ids=["on patches", "on cases"])
def test_run_does_not_say_done_of_a_model_that_has_learned_nothing(tmp_path, capsys, scored):
    mask = np.pad(np.ones((2, 2, 2), np.uint8), ((11, 1), (9, 1), (7, 1)))
    rows = [add_case(tmp_path, f"c{seed}", volumes(seed)[0], mask) for seed in range(3)]
    settings = tmp_path / "scored.json"
    settings.write_text(json.dumps({"filters": 2, "patch": [14, 12, 10], "validate_cases": scored}))
    assert voxshard_run(tmp_path, rows, "--config", settings) == 0
    ending = "".join(capsys.readouterr().out.splitlines()[-2:])
    assert "The model has learned nothing" in ending and "Done" not in ending


@pytest.mark.slow
def test_run_fine_tunes_in_place_and_keeps_each_earlier_model(tmp_path, capsys):
    rows = cohort(tmp_path, 7)
    assert voxshard_run(tmp_path, rows[:5]) == 0
    first = {name: contents(tmp_path / name) for name in ("model", "export")}
    (tmp_path / "wider.json").write_text('{"filters": 3}')
    for flags, message in (
        ((), f"add --init {tmp_path}"),
        (("--init", tmp_path / "nowhere"), "holds no config.json"),
        (("--init", tmp_path, "--config", tmp_path / "wider.json"), "Leave out filters"),
        (("--init", tmp_path, "--fold", 7), "there is no fold 7"),
    ):
        assert voxshard_run(tmp_path, rows, *flags) == 2 and message in capsys.readouterr().err
        assert first == {name: contents(tmp_path / name) for name in first}
        assert len(records(tmp_path / "data")) == (7 if "--fold" in flags else 5)
    stray = add_case(tmp_path, "new", *volumes(9, value=2))
    assert voxshard_run(tmp_path, [*rows, stray], "--init", tmp_path) == 2
    assert "To add that structure, pass --replan" in capsys.readouterr().err

    with stopped():
        assert voxshard_run(tmp_path, rows, "--init", tmp_path / "model") == 1
    for init in (tmp_path / "model", tmp_path):
        assert voxshard_run(tmp_path, rows, "--init", init) == 0
    assert "Resuming from step 1" in capsys.readouterr().out
    assert [path.name for path in tmp_path.glob("earlier/*")] == ["1"]
    assert first == {name: contents(tmp_path / "earlier/1" / name) for name in first}
    assert_same_weights(weights(tmp_path / "model"), weights(tmp_path / "earlier/1/model"))


def test_run_into_a_new_folder_keeps_the_parents_folds_and_exclusions(tmp_path, capsys):
    rows = cohort(tmp_path, 9)
    first, second = tmp_path / "first", tmp_path / "second"
    assert voxshard_run(tmp_path, rows[:6], "--exclude", "c00", output=first) == 0
    assert voxshard_run(tmp_path, rows, "--init", tmp_path / "nowhere", output=second) == 2
    assert "holds no config.json" in capsys.readouterr().err and not second.exists()
    before = contents(first)
    assert voxshard_run(tmp_path, rows, "--init", first, output=second) == 0
    assert folds(second / "data").items() > folds(first / "data").items()
    assert len(records(second / "data")) == 8 and contents(first) == before


@pytest.mark.slow
def test_run_notices_new_unlabelled_scans_only_if_it_trains_on_them(tmp_path, capsys):
    rows, archive = cohort(tmp_path, 3), tmp_path / "archive"
    both, alone = tmp_path / "both", tmp_path / "alone"

    def run(output, *flags):
        return voxshard_run(tmp_path, rows, "--unlabelled", archive, *flags, output=output)

    save(archive / "u20.nii.gz", volumes(20)[0])
    assert run(both) == run(alone, "--no-unlabelled") == 0
    save(archive / "u21.nii.gz", volumes(21)[0])
    assert run(alone, "--no-unlabelled") == 0 and "u21" in records(alone / "data")
    assert "finished already" in capsys.readouterr().out
    assert run(both) == 2 and "u21" not in records(both / "data")
    for number in (22, 23):
        assert run(both, "--init", both) == run(both, "--init", both) == 0
        save(archive / f"u{number}.nii.gz", volumes(number)[0])
    assert sorted(path.name for path in both.glob("earlier/*")) == ["1", "2"]
