"""The step, its schedule, and where its weights start."""

import msgspec
import numpy as np
import pytest

from benchmarks import step as step_benchmark
from benchmarks import step_voxshard
from prep import UsageError
from prep.core.plan import Channel, Label
from prep.core.storage import Storage
from tests.train.runs import assert_same_weights, configured, trained
from train.backend.startup import find_backend
from train.config.settings import Requested, read_settings
from train.fit import objective
from train.fit.loop import Budget, Schedule
from train.fit.timing import reserve_validation, size_monitor, stress_test_deadline
from train.model.weights import get_weights, model_of, transferred


def test_accumulating_two_batches_equals_one_of_twice_the_size(data):
    (losses, whole), (accumulated, halves) = (
        trained(data, find_backend(), batch_size=4 // n, accumulate=n, augmentation="light")
        for n in (1, 2)
    )
    np.testing.assert_allclose(accumulated, losses, rtol=1e-4)
    assert_same_weights(halves.weights(), whole.weights(), 2e-4)


def test_the_step_minimises_the_loss_that_its_objective_names(data, monkeypatch):
    def constant(terms):
        return 3 + 0 * terms.voxel_mean(terms.entropy)

    monkeypatch.setattr(objective, "loss_named", lambda *_: constant)
    losses, _ = trained(data, find_backend(), steps=1, accumulate=2, augmentation="none")
    assert losses == pytest.approx([3])


@pytest.mark.slow
def test_the_step_benchmark_runs(capsys, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0")  # It computes little.
    flags = ["--size", "tiny", "--seconds", "0.1", "--only", "0", "--backend", "jax"]
    rates, output = step_benchmark.main(flags), capsys.readouterr().out
    assert list(rates) == ["voxshard, mixed, augmented"], output
    assert "; JAX," in output and "nan" not in output
    switches = dict.fromkeys(("mixed", "augmented", "adamw", "first", "last"), False)
    task = step_benchmark.SIZES["tiny"] | switches | {"seconds": 0.1, "backend": "tensorflow"}
    result = step_voxshard.run(task)
    assert "; TensorFlow," in result["where"] and 0 < result["loss"] < 2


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


def test_a_machine_that_slows_keeps_more_time_for_validation():
    budget = Budget(lambda: 100.0, deadline=220, step_seconds=0.1, reserve=80)
    left = [budget.seconds_left(seconds) for seconds in (0.05, 0.1, 0.125, 1)]
    assert left == pytest.approx([120, 120, 100, 80])


def test_a_spent_budget_still_takes_one_step():
    schedule = Schedule()
    schedule.extend(0, -5, 1)
    assert schedule.total_steps == 1


def test_validation_is_bounded_by_the_budget(data):
    settings, reserve, notes = reserve_validation(Requested(minutes=10), [50] * 20, spent=20)
    assert settings.validate_cases == 3 and "only 3 will be" in notes[0]
    # The three cases, the closing, and 4% of what is left for the stress test.
    assert reserve == pytest.approx(150 + 2 + 0.04 * 578)
    assert (
        "cannot end within"
        in reserve_validation(Requested(minutes=1, validate_cases=5), [50] * 20, spent=20)[2][0]
    )
    for steps in (10, 100, 100_000):
        monitored = size_monitor(configured(data, batch_size=2)[1].settings, steps)
        assert monitored.monitor_checks * monitored.monitor_patches <= 0.1 * 2 * steps


def test_the_stress_test_keeps_its_share_within_the_budgets_margin(data):
    config = configured(data)[1]
    config = msgspec.structs.replace(
        config, settings=msgspec.structs.replace(config.settings, steps=None, minutes=10)
    )
    ends = [stress_test_deadline(config, spent) for spent in (500, 590, 700)]
    assert ends == pytest.approx([598, 612, 619])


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


def test_a_first_step_that_waits_for_its_case_does_not_use_up_the_schedule():
    schedule = Schedule()
    schedule.extend(0, 120, 2)
    schedule.extend(1, 100, 12)
    assert schedule.pace == [1, 1]
