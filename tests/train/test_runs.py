"""`python -m train` from start to end: learning, precision, resuming and refusing."""

import itertools
import json
import re
import shutil
import signal
import subprocess
import time
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
from PIL import Image
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import train.cli
from tests.helpers import AFFINE, add_case, command, convert, read_csv, read_json, save, volumes
from tests.train.runs import (
    TINY,
    assert_same_weights,
    exhaust_memory,
    predict,
    run_train,
    take_no_steps,
    weights,
)
from train.fit.step import Trainer

FLAGS = (*TINY, "--steps", 150, "--precision", "float32", "--learning-rate", 0.01)


@pytest.fixture(scope="module")
def finished(data, tmp_path_factory):
    run = tmp_path_factory.mktemp("finished")
    assert run_train(data, run, *FLAGS) == 0
    return run


def test_the_network_learns_and_is_scored_on_whole_scans(finished):
    metrics = read_json(finished / "validation/metrics.json")
    assert (
        metrics["mean_dice"] > 0.9 and metrics["labels"]["1"]["count"] == len(metrics["cases"]) == 2
    )


def test_tensorboard_has_curves_and_slices(finished):
    tags = EventAccumulator(str(finished / "tensorboard")).Reload().Tags()["tensors"]
    assert {
        "train/loss",
        "train/learning_rate",
        "train/input_wait_share",
        "validation/dice",
        "validation/patch_0",
    } <= set(tags)


def test_a_finished_run_is_never_overwritten(data, finished, capsys):
    before = (finished / "weights.npz").stat()
    assert run_train(data, finished, *FLAGS) == 0 and "finished already" in capsys.readouterr().out
    assert run_train(data, finished, *FLAGS, "--seed", 1) == 2
    assert "a finished run, and seed was 0 and is now 1" in capsys.readouterr().err
    assert (finished / "weights.npz").stat().st_mtime_ns == before.st_mtime_ns


@pytest.mark.slow
def test_a_run_stopped_in_every_way_ends_with_the_same_weights(data, finished, tmp_path, capsys):
    run = tmp_path / "run"

    def stop(how, seconds, ready):
        arguments = command(
            "train", "--data", data, "--output", run, *FLAGS, "--checkpoint-seconds", seconds
        )
        job = subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
        while not ready():
            assert job.poll() is None, job.stderr.read()
            time.sleep(0.005)
        job.send_signal(how)
        return job.communicate(timeout=60)

    def checkpoints():
        return sorted(run.glob("checkpoints/step-*"))

    stop(signal.SIGKILL, 0, lambda: len(checkpoints()) >= 2)
    *_, sound, newest = checkpoints()
    newest.write_bytes(newest.read_bytes()[:-100])
    assert run_train(data, run, *FLAGS, "--batch-size", 3) == 2
    assert "an unfinished run, and batch_size was unset and is now 3" in capsys.readouterr().err

    old_logs = set(run.glob("tensorboard/*"))
    output, errors = stop(
        signal.SIGTERM,
        1000,
        lambda: any(log.stat().st_size > 300 for log in set(run.glob("tensorboard/*")) - old_logs),
    )
    assert (
        f"{newest.name} is damaged" in errors
        and f"Resuming from step {int(sound.stem[5:])}," in output
    )
    assert (
        f"stopped and saved at step {int(checkpoints()[-1].stem[5:])}" in errors
        and "Traceback" not in errors
    )

    assert run_train(data, run, *FLAGS) == 0
    assert_same_weights(weights(run), weights(finished))


def test_changed_data_never_resumes(finished, tmp_path, capsys):
    assert (
        convert(
            [add_case(tmp_path, f"c{seed}", *volumes(seed)) for seed in range(3)], tmp_path / "data"
        )
        == 0
    )
    run = shutil.copytree(
        finished, tmp_path / "run", ignore=shutil.ignore_patterns("weights.npz", "validation")
    )
    assert run_train(tmp_path / "data", run, *FLAGS) == 2
    assert "the data set's records have changed" in capsys.readouterr().err


def test_a_timed_bfloat16_run_is_repeated_by_its_config(data, tmp_path, capsys, monkeypatch):
    # A clock that only steps move, so that the test does not depend on the machine's speed.
    now, stepped = [0.0], Trainer._stepped

    def slow_step(*arguments):
        now[0] += 0.25
        return stepped(*arguments)

    monkeypatch.setattr(Trainer, "_stepped", slow_step)
    for module in ("cli", "fit.run", "fit.timing"):
        monkeypatch.setattr(f"train.{module}.time", SimpleNamespace(monotonic=lambda: now[0]))
    assert (
        run_train(
            data,
            tmp_path / "timed",
            *TINY,
            "--minutes",
            0.3,
            "--precision",
            "mixed_bfloat16",
            "--fold",
            "all",
        )
        == 0
    )
    assert 15 < now[0] <= 16.5
    output = capsys.readouterr().out
    assert all(
        text in output
        for text in (
            "Device: ",
            "mixed_bfloat16",
            "Patch: 14 × 12 × 10 (as given)",
            "0.25 s a step",
            "Batch: ",
            "Parameters: ",
            "Nothing was scored",
        )
    )
    assert read_json(tmp_path / "timed/validation/metrics.json")["mean_dice"] is None
    assert run_train(data, tmp_path / "again", "--config", tmp_path / "timed/config.json") == 0
    assert_same_weights(weights(tmp_path / "again"), weights(tmp_path / "timed"))


def test_float16_fine_tuning_keeps_its_loss_scale_and_stops_early(data, finished, tmp_path, capsys):
    (tmp_path / "checks.json").write_text(
        '{"steps": 400, "monitor_checks": 100, "learning_rate": 1e-6}'
    )
    flags = (
        "--patch",
        "14,12,10",
        "--precision",
        "mixed_float16",
        "--patience",
        2,
        "--config",
        tmp_path / "checks.json",
    )
    assert run_train(data, tmp_path / "run", *flags, "--init", finished, "--validate-cases", 1) == 0
    assert "Stopped early" in capsys.readouterr().out
    metrics = read_json(tmp_path / "run/validation/metrics.json")
    assert metrics["mean_dice"] > 0.9 and (len(metrics["cases"]), metrics["held_out"]) == (1, 2)
    assert (
        "train/loss_scale"
        in EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Tags()["tensors"]
    )


def test_a_loss_that_is_not_finite_ends_the_run_and_leaves_a_good_checkpoint(
    data, tmp_path, capsys
):
    assert (
        run_train(
            data, tmp_path, *TINY, "--steps", 50, "--learning-rate", 1e12, "--checkpoint-seconds", 0
        )
        == 1
    )
    assert (
        "the loss stopped being finite" in capsys.readouterr().err
        and not (tmp_path / "weights.npz").exists()
    )
    with np.load(max(tmp_path.glob("checkpoints/step-*"))) as checkpoint:
        assert all(np.isfinite(array).all() for array in checkpoint.values())


def test_running_out_of_memory_says_what_to_lower(data, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(Trainer, "_stepped", exhaust_memory)
    assert run_train(data, tmp_path, *TINY, "--steps", 1) == 1
    assert "ran out of memory. Lower --batch-size" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--fold", 5), "has folds 0 to 4"),
        (("--ignore-label", 9), "not among the labels"),
        (("--minutes", "nan"), "minutes"),
        (("--checkpoint-seconds", "inf"), "checkpoint_seconds"),
    ],
)
def test_mistakes_end_in_a_message(data, tmp_path, capsys, flags, message):
    assert run_train(data, tmp_path, *flags) == 2 and message in capsys.readouterr().err


def sided_case(seed):
    """Two like balls, told apart only by the side of a gradient that they lie on."""
    random = np.random.default_rng(seed)
    places, mask = np.moveaxis(np.indices((20, 12, 7)), 0, -1), np.zeros((20, 12, 7), np.uint8)
    for value, x in ((1, 4.5), (2, 14.5)):
        mask[np.linalg.norm(places - (x, 5.5, 3) - random.uniform(-1, 1, 3), axis=-1) < 3.2] = value
    return (100.0 * (mask > 0) + random.uniform(10, 40, mask.shape)).astype(np.float32), mask


def test_left_and_right_are_learned_with_default_settings(tmp_path):
    assert (
        convert(
            [add_case(tmp_path, f"c{seed}", *sided_case(seed), np.eye(4)) for seed in range(10)],
            tmp_path / "data",
        )
        == 0
    )
    assert run_train(tmp_path / "data", tmp_path / "run", "--steps", 250) == 0
    assert read_json(tmp_path / "run/config.json")["settings"]["mirror_axes"] == []
    assert read_json(tmp_path / "run/validation/metrics.json")["mean_dice"] > 0.9


def test_regions_and_an_ignore_label_give_masks_in_the_users_values(tmp_path, capsys):
    def nested(seed):
        image, mask = volumes(seed, value=17)
        core = (mask > 0) & np.roll(mask > 0, 2, axis=0)
        return image + np.int16(200) * core, np.where(core, 2035, mask.astype(np.uint16))

    rows = []
    for seed in range(10):
        image, mask = nested(seed)
        mask[:, :, -2:] = 9
        rows.append(add_case(tmp_path, f"c{seed}", image, mask))
    (tmp_path / "labels.json").write_text(
        json.dumps({"background": 0, "whole": [17, 2035], "core": 2035, "ignore": 9})
    )
    assert convert(rows, tmp_path / "data", "--labels", tmp_path / "labels.json") == 0
    # From about one seed in four, so few steps end on a plateau with a core that is too large.
    assert run_train(tmp_path / "data", tmp_path / "run", *FLAGS, "--filters", 8, "--seed", 1) == 0
    metrics = read_json(tmp_path / "run/validation/metrics.json")
    assert (
        list(metrics["labels"]) == ["17", "2035"]
        and min(mean["mean_dice"] for mean in metrics["regions"].values()) > 0.85
    )
    regions = [mean["mean_dice"] for mean in metrics["regions"].values()]
    assert metrics["mean_dice"] == pytest.approx(np.mean(regions))
    assert re.findall(r"^  (.+): [\d.]+ over", capsys.readouterr().out, re.M) == ["whole", "core"]
    image, mask = nested(50)
    assert predict(tmp_path / "run", save(tmp_path / "new.nii", image), tmp_path / "masks") == 0
    predicted = np.asarray(nibabel.load(tmp_path / "masks/new.nii.gz").dataobj)
    assert set(np.unique(predicted)) == {0, 17, 2035} and (predicted == mask).mean() > 0.98
    rows = read_csv(tmp_path / "masks/volumes.csv")
    assert [(row["label"], row["name"]) for row in rows] == [
        ("17", "label 17"),
        ("2035", "core"),
        ("", "whole"),
    ]
    assert float(rows[2]["volume_ml"]) == pytest.approx(np.count_nonzero(predicted) * 0.0025)


def test_preview_draws_augmented_patches(data, tmp_path):
    assert (
        train.cli.main(["preview", "--data", str(data), "--output", str(tmp_path / "patches.png")])
        == 0
    )
    picture = np.asarray(Image.open(tmp_path / "patches.png"))
    assert picture.shape == (972, 1386, 3) and (picture == (255, 80, 70)).all(axis=-1).any()


def test_a_library_call_saves_when_interrupted_and_installs_no_handler(tmp_path, monkeypatch):
    handlers, numbers = [], itertools.count(1)
    before = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]

    def step(*_):
        handlers.append([signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)])
        if next(numbers) == 3:
            raise KeyboardInterrupt
        return 0.0

    take_no_steps(monkeypatch)
    monkeypatch.setattr(Trainer, "step", step)
    with pytest.raises(KeyboardInterrupt):
        train.train_on([(*volumes(0), AFFINE)], tmp_path, steps=9, filters=2)
    assert handlers == [before] * 3
    assert [path.name for path in tmp_path.glob("checkpoints/step-*")] == ["step-000000002.npz"]
