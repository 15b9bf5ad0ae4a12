"""The optimiser, its step and its schedule."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import keras
import msgspec
import numpy as np
import pytest
import tensorflow as tf

from prep import UsageError
from prep.plan import Channel, Label
from prep.storage import Storage
from tests.benchmarks import step as step_benchmark
from tests.train.runs import assert_same_weights, batches_of, configured
from train.backend.device import find_device, warn_of_unusable_card
from train.backend.step import Trainer
from train.config.settings import Requested, read_settings
from train.fit.schedule import Schedule
from train.model.optimiser import Muon, orthogonalised
from train.model.weights import get_weights, model_of, transferred
from train.sizing.timing import reserve_validation, size_monitor


def trained(data, device, steps=3, **settings):
    opened, config = configured(data, device, **settings)
    trainer = Trainer(config, device)
    batches = iter(trainer.distribute(batches_of(opened, config)))
    losses = [
        float(trainer.step([next(batches) for _ in range(config.settings.accumulate)], 1e-3))
        for _ in range(steps)
    ]
    return losses, trainer


def test_accumulating_two_batches_equals_one_of_twice_the_size(data):
    (losses, whole), (accumulated, halves) = (
        trained(data, find_device(), batch_size=4 // n, accumulate=n, augmentation="light")
        for n in (1, 2)
    )
    np.testing.assert_allclose(accumulated, losses, rtol=1e-4)
    assert_same_weights(get_weights(halves.model), get_weights(whole.model), 2e-4)


def compare_devices(data):
    """Runs in a process of its own, as devices are fixed once TensorFlow has started."""
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )
    # As on GPUs: the whole gradient function is compiled, and the loss is scaled.
    one = dataclasses.replace(find_device(), is_gpu=True)
    two = dataclasses.replace(one, names=("/device:CPU:0", "/device:CPU:1"))
    (expected, _), (losses, trainer) = (
        trained(data, device, batch_size=4, precision="mixed_float16", augmentation="light")
        for device in (one, two)
    )
    np.testing.assert_allclose(losses, expected, rtol=2e-3)
    (part,) = trainer.distribute([(tf.range(4),)])
    assert trainer.one_devices_part(part)[0].numpy().tolist() == [0, 2]
    assert losses[0] != losses[2] and float(trainer.loss_scale) > 1


@pytest.fixture
def quick_compiling(monkeypatch):
    """For a process that compiles much and computes little."""
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0")


def test_two_devices_match_one(data, quick_compiling):
    script = (
        "import sys; from tests.train.test_step import compare_devices; "
        "compare_devices(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, data], cwd=Path(__file__).parents[2], check=True)


@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_the_step_benchmark_runs_on_either_back_end(monkeypatch, capsys, backend, quick_compiling):
    monkeypatch.setenv("KERAS_BACKEND", backend)
    rates = step_benchmark.main(["--size", "tiny", "--seconds", "0.1", "--only", "0"])
    output = capsys.readouterr().out
    assert list(rates) == ["voxshard, mixed, augmented"], output
    assert f"Keras on {backend}" in output and "nan" not in output


def test_a_timed_schedule_ends_on_time_when_the_machine_slows_and_can_be_replayed():
    schedule, now, factors = Schedule(), 0.0, []
    while True:
        step_seconds = 0.1 if now < 30 else 0.25
        schedule.extend(len(factors), 100 - now, step_seconds)
        if len(factors) == schedule.total_steps:
            break
        factors.append(schedule.rate_factor(len(factors)))
        now += step_seconds
    assert now == pytest.approx(100, abs=0.25)
    assert factors[0] < 0.05 and max(factors) > 0.99 and factors[-1] < 2e-3
    replay = Schedule(pace=list(schedule.final_pace()))
    assert [replay.rate_factor(step) for step in range(replay.total_steps)] == factors


def test_a_spent_budget_still_takes_one_step():
    schedule = Schedule()
    schedule.extend(0, -5, 1)
    assert schedule.total_steps == 1


def test_validation_is_bounded_by_the_budget():
    settings, reserve, notes = reserve_validation(Requested(minutes=10), [50] * 20, spent=20)
    assert (settings.validate_cases, reserve) == (3, 152) and "only 3 will be" in notes[0]
    assert (
        "cannot end within"
        in reserve_validation(Requested(minutes=1, validate_cases=5), [50] * 20, spent=20)[2][0]
    )
    for steps in (10, 100, 100_000):
        monitored = size_monitor(Requested(batch_size=2), steps)
        assert monitored.monitor_checks * monitored.monitor_patches <= 0.1 * 2 * steps


@pytest.mark.parametrize("shape", [(216, 16), (20, 20)])
def test_muon_keeps_a_matrixs_directions_and_evens_out_their_sizes(shape):
    random = np.random.default_rng(0)
    left, _, right = np.linalg.svd(random.normal(size=shape), full_matrices=False)
    matrix = (left * np.geomspace(1e-4, 5e-3, shape[1])) @ right
    sizes = left.T @ orthogonalised(tf.constant(matrix, tf.float32)).numpy() @ right.T
    np.testing.assert_allclose(sizes, np.diag(np.diag(sizes)), atol=0.01)
    assert np.diag(sizes).min() > 0.65 and np.diag(sizes).max() < 1.25
    assert not orthogonalised(tf.zeros(shape)).numpy().any()


def test_without_kernels_the_optimiser_is_keras_adamw():
    options, ends = {"learning_rate": 0.01, "weight_decay": 0.1}, []
    for optimiser in (Muon([], **options), keras.optimizers.AdamW(beta_2=0.99, **options)):
        variable = keras.Variable(np.linspace(-1, 1, 6, dtype=np.float32))
        for _ in range(5):
            optimiser.apply([tf.sin(3 * variable.value)], [variable])
        ends.append(variable.numpy())
    np.testing.assert_allclose(*ends, atol=1e-6)


def test_an_unusable_card_is_named(tmp_path, monkeypatch, capsys):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho NVIDIA A100\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    warn_of_unusable_card(dataclasses.replace(find_device(), is_gpu=False))
    warning = capsys.readouterr().err
    assert (
        warning.startswith("warning: NVIDIA A100 is present, but TensorFlow cannot use it")
        and "[gpu]" in warning
    )


def test_fine_tuning_matches_channels_and_labels_by_name(data):
    old_config = configured(data)[1]
    channels, labels = (
        (Channel("PET", "zscore"), *old_config.plan.channels),
        (Label(0, "background"), Label(3, "new"), Label(5, "label 1")),
    )
    config = msgspec.structs.replace(
        old_config, plan=msgspec.structs.replace(old_config.plan, channels=channels, labels=labels)
    )
    old = {name: value + 1 for name, value in get_weights(model_of(old_config, "float32")).items()}
    fresh = get_weights(model_of(config, "float32"))
    new = transferred(fresh, config, old, old_config)
    assert {name: value.shape for name, value in new.items()} == {
        name: value.shape for name, value in fresh.items()
    }
    np.testing.assert_array_equal(
        new["down0a_conv/kernel"][:, :, :, 1], old["down0a_conv/kernel"][:, :, :, 0]
    )
    np.testing.assert_array_equal(new["head/kernel"][..., [0, 2]], old["head/kernel"])
    np.testing.assert_array_equal(new["head/kernel"][..., 1], fresh["head/kernel"][..., 1])
    np.testing.assert_array_equal(new["down1b_conv/kernel"], old["down1b_conv/kernel"])


def test_fine_tuning_matches_as_many_channels_by_name_too(data):
    config = configured(data)[1]

    def with_channels(*names):
        channels = tuple(Channel(name, "zscore") for name in names)
        plan = msgspec.structs.replace(config.plan, channels=channels)
        return msgspec.structs.replace(config, plan=plan)

    before, name = with_channels("T1", "T2"), "down0a_conv/kernel"
    old = get_weights(model_of(before, "float32"))
    for names, source in ((("t2", "flair"), 1), (("a", "b"), 0)):
        new = transferred(old, with_channels(*names), old, before)
        np.testing.assert_array_equal(new[name][:, :, :, 0], old[name][:, :, :, source])


def test_a_config_file_gives_any_setting_and_flags_come_first(tmp_path):
    path = tmp_path / "settings.json"
    path.write_text('{"minutes": 5, "seed": 3, "augmentation": {"rotate": 0}}')
    settings = read_settings(Storage(), str(path), {"steps": 7})
    assert (settings.steps, settings.minutes, settings.seed, settings.augmentation.rotate) == (
        7,
        None,
        3,
        0,
    )
    path.write_text('{"augmentation": {"rotation": 0}}')
    with pytest.raises(UsageError, match="unknown field `rotation`"):
        read_settings(Storage(), str(path), {})
