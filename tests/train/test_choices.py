"""What a run chooses for its plan, device and budget."""

import dataclasses
import math

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prep import UsageError
from prep.cohort.network import design_network, shrink_patch
from prep.core.plan import Channel, Cohort, Label, Plan, Suggested
from prep.core.storage import Storage
from train.backend.interface import Device
from train.config.run_folder import RunConfig
from train.config.settings import AUGMENTATIONS, Requested, read_settings
from train.fit.timing import overrun_note, reserve_validation
from train.model.unet import unet
from train.recipe.choices import Recipe
from train.recipe.cost import _weights, step_work

CPU = Device("CPU", 1, False, 20 * 10**9, "mixed_bfloat16")
GPU = Device("GPU", 1, True, 80 * 10**9, "mixed_float16")
SPEEDS = {CPU: 6e10, GPU: 2e13}


def plan_of(shape, spacing=(1, 1, 1), cases=200, batch_size=2):
    patch = shrink_patch(shape, spacing, 128**3)
    return Plan(
        1,
        spacing,
        (Channel("image", "zscore"),),
        (Label(0, "background"), Label(1, "lesion")),
        Suggested(patch, batch_size, design_network(patch, spacing), (0, 1, 2)),
        Cohort(cases, shape, spacing, spacing, ()),
    )


SMALL, THICK = plan_of((40, 56, 40), batch_size=9), plan_of((512, 512, 90), (0.8, 0.8, 5))


class Machine:
    """Its steps and its compiling take made-up time. Patches over `room` voxels do not fit it."""

    def __init__(self, speed, compiling=5, room=math.inf):
        self.speed, self.compiling, self.room = speed, compiling, room
        self.now, self.timed = 0, []

    def step(self, settings):
        self.now += self.compiling
        if voxels(settings) > self.room:
            raise RuntimeError("RESOURCE_EXHAUSTED")
        self.timed.append((settings.patch, settings.batch_size, settings.network))
        return step_work(settings.network, settings.patch, settings.batch_size, 1) / self.speed

    def settle(self, recipe):
        while (proposal := recipe.propose(self.now)).needs_timing:
            started = self.now
            try:
                recipe.record_time(self.step(proposal.settings), self.now - started)
            except RuntimeError:
                if not recipe.shrink(started):
                    raise
        return proposal.settings, proposal.notes


def chosen(plan, device=CPU, speed=None, init=None, machine=None, **settings):
    machine = machine or Machine(speed or SPEEDS[GPU if device.is_gpu else CPU])
    recipe = Recipe(Requested(**settings), plan, device, init, cases=plan.cohort.cases)
    return machine.settle(recipe)


def voxels(settings):
    return settings.batch_size * math.prod(settings.patch)


@given(
    st.tuples(*[st.integers(1, 400)] * 3),
    st.sampled_from([(1, 1, 1), (0.7, 0.7, 5), (4, 0.5, 0.5)]),
    st.floats(0.01, 500),
)
def test_more_time_never_gives_a_smaller_step(shape, spacing, minutes):
    plan = plan_of(shape, spacing)
    less, more = (chosen(plan, minutes=factor * minutes)[0] for factor in (1, 4))
    assert voxels(less) <= voxels(more) and less.filters <= more.filters
    assert math.prod(more.patch) <= math.prod(plan.suggested.patch)


@given(st.floats(9, 14), st.floats(0.1, 500), st.sampled_from([1, 10, 100]))
def test_the_chosen_size_is_one_of_few_that_were_timed(exponent, minutes, compiling):
    machine = Machine(10**exponent, compiling)
    settings = chosen(THICK, GPU, machine=machine, minutes=minutes)[0]
    assert (settings.patch, settings.batch_size, settings.network) in machine.timed
    assert len(set(machine.timed)) == len(machine.timed) <= 3


def test_compiling_counts_in_the_budget():
    def steps(compiling):
        fixed = {"patch": (32, 32, 32), "batch_size": 1, "filters": 8, "architecture": "light"}
        notes = chosen(SMALL, machine=Machine(6e10, compiling), minutes=2, **fixed)[1]
        return int(notes[0].split("roughly ")[1].split()[0].replace(",", ""))

    assert steps(60) == pytest.approx(steps(0) / 2, abs=1)


def test_a_size_that_runs_out_of_memory_gives_way_to_a_smaller_unless_it_was_given():
    settings, notes = chosen(THICK, GPU, machine=Machine(2e13, room=2.5e6), minutes=240)
    assert 1.5e6 < voxels(settings) <= 2.5e6 and "cut to fit" in notes[3]
    with pytest.raises(RuntimeError, match="RESOURCE_EXHAUSTED"):
        chosen(THICK, GPU, machine=Machine(2e13, room=1), minutes=240, patch=(64, 64, 64))


def test_a_faster_machine_is_as_good_as_more_time():
    slow, fast = (chosen(THICK, minutes=10, speed=speed)[0] for speed in (2e10, 1e12))
    assert voxels(fast) > 4 * voxels(slow)


def test_hours_on_a_gpu_give_the_plans_full_network():
    for plan in (SMALL, THICK):
        settings = chosen(plan, GPU, minutes=240)[0]
        suggested = plan.suggested
        # Small scans have the steps to spare for a residual encoder.
        network = msgspec.structs.replace(suggested.network, residual=plan is SMALL)
        assert (settings.network, settings.patch) == (network, suggested.patch)
        assert settings.batch_size == suggested.batch_size and settings.deep_supervision
        assert settings.augmentation == AUGMENTATIONS["strong"]
        assert settings.mirror_axes == (0, 1, 2)


def test_minutes_on_large_thick_scans_give_flat_patches_on_the_target():
    settings = chosen(THICK, minutes=5)[0]
    assert settings.network.light and settings.network.strides[1] == (2, 2, 1)
    assert settings.patch[0] > 4 * settings.patch[2] and settings.foreground_share > 0.5


def test_augmentation_grows_as_cases_are_seen_more_often():
    strengths = [
        chosen(plan_of((40, 56, 40), cases=cases), steps=2000)[0].augmentation
        for cases in (5000, 50, 30, 5)
    ]
    light, full, strong = (AUGMENTATIONS[name] for name in ("light", "full", "strong"))
    # It has 4,000 patches, which is half of what all of `light` needs, or 80 from each case.
    assert strengths == [
        light.scaled(0.5),
        light.scaled(0.8),
        full,
        msgspec.structs.replace(strong, tissue=0),
    ]
    assert strengths[0].noise == light.noise / 2 and strengths[0].mirror == light.mirror


def test_all_mirrors_wait_for_many_steps_on_few_cases():
    def axes(steps, cases):
        return chosen(plan_of((40, 56, 40), cases=cases), steps=steps)[0].mirror_axes

    assert axes(12_000, 200) == (0, 1, 2)
    assert axes(12_000, 5000) == axes(2000, 5) == (0,)


def test_each_choice_has_a_reason_and_flags_come_first():
    flags = {"patch": (9, 9, 9), "batch_size": 3, "filters": 5, "architecture": "full"}
    settings, notes = chosen(SMALL, minutes=2, learning_rate=0.5, augmentation="full", **flags)
    assert {name: getattr(settings, name) for name in flags} == flags
    assert not settings.network.light and settings.augmentation == AUGMENTATIONS["full"]
    assert sum("(as given)" in note for note in notes) == 6
    assert all(": " in note and " (" in note for note in chosen(SMALL, minutes=2)[1])


def test_the_full_network_is_as_wide_as_nnunets_whatever_the_budget():
    plan = plan_of((128, 128, 128))
    for budget in ({"steps": 10}, {"minutes": 2}):
        network = chosen(plan, architecture="full", filters=32, patch=(128,) * 3, **budget)[
            0
        ].network
        assert list(network.widths) == [32, 64, 128, 256, 320, 320]


def test_with_no_budget_one_is_chosen_and_stated():
    (few, notes), (many, _) = (chosen(plan_of((40, 56, 40), cases=n)) for n in (200, 50_000))
    assert 10 <= few.minutes < many.minutes <= 120
    assert notes[0].startswith(f"Budget: {few.minutes:g} minutes (to suit this device and data")


def test_steps_and_settled_settings_never_ask_the_clock():
    settled = msgspec.structs.replace(chosen(THICK, minutes=5)[0], pace=(7,) * 50)
    again, short = (
        Recipe(requested, THICK, CPU, cases=200).propose()
        for requested in (settled, Requested(steps=10))
    )
    assert again.settings == settled and short.settings.network.light
    assert not again.needs_timing and not short.needs_timing


def test_fine_tuning_keeps_the_network_whatever_the_budget():
    old = chosen(SMALL, minutes=2)[0]
    init = RunConfig(1, old, old, SMALL, "")
    assert chosen(SMALL, GPU, init=init, minutes=600)[0].network == old.network
    with pytest.raises(UsageError, match="--init fixes the network"):
        chosen(SMALL, init=init, minutes=2, architecture="full")


def test_patch_and_batch_shrink_to_the_devices_memory():
    plan = plan_of((128, 128, 128), batch_size=4)

    def fitted(gigabytes, device=GPU, **settings):
        device = dataclasses.replace(device, memory_bytes=gigabytes * 10**9)
        settled = chosen(plan, device, steps=1, **settings)[0]
        return settled.patch, settled.batch_size

    assert fitted(80) == ((128,) * 3, 4) and fitted(10) == ((128,) * 3, 2)
    assert math.prod(fitted(4)[0]) < 128**3 / 2
    with pytest.raises(UsageError, match=r"needs about .* GB.*Lower --batch-size"):
        fitted(4, CPU, patch=(256, 256, 256))


@pytest.mark.parametrize("light", [False, True])
def test_the_cost_is_estimated_for_the_real_network(light):
    network = msgspec.structs.replace(SMALL.suggested.network, filters=8, light=light)
    assert _weights(network).sum() == pytest.approx(unet(network, 1, 2).count_params(), rel=0.15)


def test_a_short_fine_tuning_takes_a_patch_that_suits_the_inherited_stride():
    plan = plan_of((128, 128, 128))
    old = chosen(plan, GPU, minutes=600)[0]
    assert chosen(plan, init=RunConfig(1, old, old, plan, ""), minutes=1)[0].patch == (64, 64, 64)


def test_validation_is_cut_only_at_the_start_and_a_missed_budget_is_said():
    settings, cases = Requested(minutes=10), [5.0] * 20
    assert reserve_validation(settings, cases, 10)[0] == settings
    assert reserve_validation(settings, cases * 5, 10)[0].validate_cases == 39
    assert reserve_validation(settings, cases, 480, resumed=True)[0] == settings
    assert "cannot end within 10 minutes" in reserve_validation(settings, cases, 599)[2][-1]
    assert overrun_note(settings, 620) is None and "11.0 minutes" in overrun_note(settings, 660)


def test_a_budget_flag_keeps_the_other_settings_of_a_config(tmp_path):
    (tmp_path / "config.json").write_text('{"steps": 5, "monitor_checks": 100}')
    settings = read_settings(Storage(), str(tmp_path / "config.json"), {"minutes": 60})
    assert settings == Requested(minutes=60, monitor_checks=100)


def test_dice_is_taken_over_the_batch_where_a_patch_is_a_small_part_of_the_scan():
    assert chosen(THICK, steps=9)[0].batch_dice and not chosen(SMALL, steps=9)[0].batch_dice
    assert not chosen(THICK, steps=9, batch_size=1)[0].batch_dice


def test_only_days_on_a_gpu_choose_the_residual_encoder_and_a_flag_always_does():
    assert chosen(THICK, GPU, minutes=3000)[0].network.residual
    assert chosen(THICK, minutes=2, residual=True)[0].network.residual
    assert not chosen(THICK, GPU, minutes=3000, residual=False)[0].network.residual
