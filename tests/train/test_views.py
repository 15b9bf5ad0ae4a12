"""What the survey finds in the training masks, and the spacing and coarse view that follow."""

import math
from types import SimpleNamespace

import msgspec
import numpy as np
import pytest

from prep import UsageError
from prep.core.plan import Channel, IntensityWindow, Label
from tests.train.test_choices import CPU, GPU, SPEEDS, Machine, plan_of
from train.config.run_folder import RunConfig
from train.config.settings import Requested
from train.config.targets import targets_of
from train.recipe.anatomy import survey
from train.recipe.choices import Recipe


def balls(shape, spacing, *organs):
    """Each organ is its class, its centre as a share of the scan, and its radius in mm."""
    label = np.zeros(shape, np.uint8)
    for number, centre, radius in organs:
        middle, reach = np.multiply(centre, shape), np.divide(radius, spacing)
        box = tuple(
            map(slice, np.maximum(0, middle - reach).astype(int), (middle + reach + 1).astype(int))
        )
        places = np.ix_(*(np.arange(n)[side] for n, side in zip(shape, box, strict=True)))
        label[box][
            sum(((p - m) / r) ** 2 for p, m, r in zip(places, middle, reach, strict=True)) < 1
        ] = number
    return label


class Cohort:
    """A plan with its survey. The image of each label is `values` of it, plus a little noise."""

    def __init__(self, labels, spacing, names=None, scanned=None, values=None, **changes):
        names = names or [f"organ {n}" for n in range(1, max(map(np.max, labels)) + 1)]
        named = tuple(Label(*entry) for entry in enumerate(["background", *names]))
        self.plan = msgspec.structs.replace(
            plan_of(labels[0].shape, spacing), labels=named, **changes
        )
        records = [
            SimpleNamespace(
                label=label,
                unlabelled_classes=(),
                image=np.broadcast_to(0, (*label.shape, 1))
                if values is None
                else values(label)[..., None],
                source_grid=SimpleNamespace(spacing_mm=scanned or spacing),
            )
            for label in labels
        ]
        self.anatomy = survey(records, targets_of(self.plan, None, None), self.plan)

    def settled(self, device=CPU, init=None, cases=100, **settings):
        requested = Requested(**settings)
        recipe = Recipe(requested, self.plan, device, init, cases=cases, anatomy=self.anatomy)
        return Machine(SPEEDS[device]).settle(recipe)

    def forbid_mirroring(self):
        suggested = msgspec.structs.replace(self.plan.suggested, mirror_axes=())
        self.plan = msgspec.structs.replace(self.plan, suggested=suggested)
        return self


@pytest.fixture(scope="module")
def abdomen():
    """Large organs, all over a scan of fine voxels."""
    organs = (1, (0.3, 0.4, 0.7), 60), (2, (0.8, 0.6, 0.7), 35), (3, (0.3, 0.8, 0.2), 28)
    return Cohort([balls((240, 180, 100), (1.5, 1.5, 2.5), *organs)] * 2, (1.5, 1.5, 2.5))


def test_large_organs_get_a_coarse_grid_in_minutes_and_a_finer_one_with_more_time(abdomen):
    minutes, hour, day = (
        abdomen.settled(device, minutes=budget)[0]
        for device, budget in ((CPU, 5), (GPU, 5), (GPU, 900))
    )
    assert min(minutes.spacing) > 3 and math.prod(minutes.spacing) > math.prod(hour.spacing)
    assert np.prod(np.multiply(minutes.patch, minutes.spacing)) > 200**3
    assert day.spacing == abdomen.plan.spacing_mm and day.coarse_spacing == "none"


def test_the_run_says_what_the_spacing_covers_and_costs(abdomen):
    (note,) = (line for line in abdomen.settled(minutes=5)[1] if line.startswith("Spacing"))
    assert "from the plan's 1.5 × 1.5 × 2.5" in note and "a patch covers" in note
    assert "organ 3 loses most to this grid, and keeps a Dice of 0.9" in note


def test_a_given_spacing_or_patch_stands(abdomen):
    given, notes = abdomen.settled(minutes=5, spacing=(2, 2, 8), coarse_spacing=(9, 9, 9))
    assert (given.spacing, given.coarse_spacing) == ((2, 2, 8), (9, 9, 9))
    assert given.network.strides[1] == (2, 2, 1) and "Spacing: 2 × 2 × 8 mm (as given" in notes[1]
    assert abdomen.settled(minutes=5, patch=(32, 32, 32))[0].spacing == abdomen.plan.spacing_mm
    with pytest.raises(UsageError, match=r"at 0.01 × 0.01 × 0.01 mm a scan would be .* limit"):
        abdomen.settled(steps=1, spacing=(0.01,) * 3)


def test_fine_tuning_on_the_same_plan_keeps_the_spacing(abdomen):
    old = abdomen.settled(minutes=5)[0]
    init = RunConfig(2, old, old, abdomen.plan, "")
    assert abdomen.settled(GPU, init, minutes=900)[0].spacing == old.spacing


def test_specks_all_over_a_scan_keep_the_fine_grid_and_are_sought_everywhere():
    random = np.random.default_rng(0)
    labels = [
        balls((160,) * 3, (1, 1, 1), *((1, random.uniform(0.1, 0.9, 3), 1.3) for _ in range(9)))
        for _ in range(4)
    ]
    settings = Cohort(labels, (1, 1, 1)).settled(minutes=5)[0]
    assert (settings.spacing, settings.coarse_spacing) == ((1, 1, 1), "none")


def test_one_small_organ_in_a_large_scan_is_found_coarsely_and_drawn_finely():
    cohort = Cohort([balls((200, 200, 150), (1, 1, 1), (1, (0.4, 0.5, 0.6), 15))] * 2, (1, 1, 1))
    settings = cohort.settled(minutes=10)[0]
    assert settings.spacing == (1, 1, 1) and min(settings.coarse_spacing) > 2.5
    assert min(settings.patch) >= 32
    assert cohort.settled(minutes=10, coarse_spacing="none")[0].coarse_spacing == "none"


def test_very_thick_slices_are_taken_as_scanned_and_one_at_a_time():
    label = balls((200, 200, 20), (1.5, 1.5, 5), (1, (0.5, 0.5, 0.5), 45))
    cohort = Cohort([label] * 2, (1.5, 1.5, 5), scanned=(1.5, 1.5, 10))
    settings = cohort.settled(minutes=10)[0]
    assert settings.spacing == (1.5, 1.5, 10)
    assert {sides[2] for sides in (*settings.network.kernels, *settings.network.strides)} == {1}
    assert cohort.settled(minutes=10, dimensions=3)[0].network.kernels[-1] == (3, 3, 3)


def test_three_masks_show_organs_only_if_several_labels_all_keep_their_place():
    def organs(*places):
        liver = (1, (0.25, 0.25, 0.25), 5)
        masks = [balls((40, 40, 40), (1, 1, 1), liver, (2, (0.7, y, 0.7), 4)) for y in places]
        return Cohort(masks, (1, 1, 1)).anatomy.summary((1, 1, 1)).organs

    assert (organs(0.6, 0.7, 0.75), organs(0.2, 0.7, 0.75), organs(0.7, 0.7)) == ((1, 2), (), ())


def test_few_stacks_of_thick_mri_slices_are_turned_by_any_angle():
    def degrees(cases, spacing):
        label = balls((40, 40, 8), spacing, (1, (0.5, 0.5, 0.5), 12))
        settings, _ = Cohort([label], spacing).settled(cases=cases, steps=4000)
        return settings.augmentation.turn_degrees

    assert [degrees(6, (1, 1, 8)), degrees(40, (1, 1, 8)), degrees(6, (1, 1, 2))] == [180, 50, 50]


def test_a_ceiling_is_the_dice_of_a_round_trip():
    label = np.zeros((24, 24, 24), np.uint8)
    label[4:20, 4:20, 4:20], label[22, 4:20, 4:20] = 1, 2
    anatomy = Cohort([label], (1, 1, 1)).anatomy
    assert anatomy.ceilings((1, 1, 1)) == anatomy.ceilings((0.5, 1, 1)) == {1: 1, 2: 1}
    assert anatomy.ceilings((4, 1, 1)) == {1: 1, 2: 0}


def test_stray_pieces_are_dropped_of_organs_and_never_of_what_may_come_in_several():
    def case(n):
        organ, tumour = (1, (0.2, 0.2, 0.2), 5), (2, (0.7, 0.7, 0.3), 2 + n % 8)
        several = [(3, (0.3, 0.7, 0.8), 5), *[(3, (0.8, 0.2, 0.8), 1.6)] * (n % 4 == 0)]
        label = balls((40, 40, 40), (1, 1, 1), organ, tumour, *several)
        label[0, 0, 39] = 1
        return label

    def kept(cases):
        return Cohort([case(n) for n in range(cases)], (1, 1, 1)).settled(steps=9)[0].stray_ml

    assert (kept(4), list(kept(12)), list(kept(40))) == ({}, [1], [1])
    assert kept(12)[1] == pytest.approx(np.sum(case(0) == 1) / 2000, rel=0.05)


@pytest.mark.parametrize(
    ("names", "third_at", "pairs"),
    [
        (("Parotid_L", "parotid R", "cord"), 0.5, ((1, 2),)),
        (("rightKidney", "leftKidney", "bladder"), 0.5, ((2, 1),)),
        (("kidney_left", "kidney_right", "liver"), 0.7, ()),
        (("LV", "RV", "septum"), 0.5, ()),
        (("lung_left", "kidney_right", "spine"), 0.5, ()),
    ],
)
def test_left_and_right_change_places_only_in_a_symmetric_anatomy(names, third_at, pairs):
    organs = (1, (0.2, 0.5, 0.3), 4), (2, (0.8, 0.5, 0.3), 4), (3, (third_at, 0.5, 0.7), 4)
    cohort = Cohort([balls((40, 40, 40), (1, 1, 1), *organs)], (1, 1, 1), names).forbid_mirroring()
    settings = cohort.settled(steps=2000)[0]
    assert (settings.mirror_pairs, settings.mirror_axes) == (pairs, (0,) if pairs else ())


@pytest.mark.parametrize(
    "settings", [{"keep_largest": (9,)}, {"mirror_pairs": ((1, 9),)}, {"mirror_pairs": ((1, 1),)}]
)
def test_settings_that_name_no_label_are_refused(abdomen, settings):
    with pytest.raises(UsageError, match=next(iter(settings))):
        abdomen.settled(steps=1, **settings)


def test_soft_tissue_in_a_window_made_for_bone_is_stretched():
    label = balls((30, 30, 30), (1, 1, 1), (1, (0.3, 0.3, 0.3), 6), (2, (0.7, 0.7, 0.7), 6))
    noise = np.random.default_rng(0).normal(size=label.shape)

    def stretch(channel, spread):
        def values(classes):
            return np.where(classes == 1, -0.6 + spread * noise, 1 + noise)

        cohort = Cohort([label], (1, 1, 1), values=values, channels=(channel,))
        return cohort.settled(steps=9)[0].stretch

    ct = Channel("CT", "ct", IntensityWindow(-100, 1600, 270, 450))
    (found,) = stretch(ct, 0.05)
    assert found.centre == pytest.approx(-0.6, abs=0.02) and found.width == 0.1
    assert stretch(ct, 0.5) == stretch(Channel("T1", "zscore"), 0.05) == ()


@pytest.mark.parametrize(("with_organ", "has_coarse_view"), [(False, False), (True, True)])
def test_lesions_of_any_number_are_sought_everywhere_unless_they_lie_in_an_organ(
    with_organ, has_coarse_view
):
    def case(count):
        lesions = [(2, (0.4 + 0.07 * n, 0.45, 0.5), 5) for n in range(count)]
        organ = [(1, (0.45, 0.45, 0.5), 26)] * with_organ
        return balls((200, 200, 100), (1, 1, 1), *organ, *lesions)

    settings, notes = Cohort([case(n % 3) for n in range(6)], (1, 1, 1)).settled(minutes=10)
    assert (settings.coarse_spacing != "none") == has_coarse_view
    assert has_coarse_view or "finding one rules out no other" in notes[2]


def test_thick_slices_that_are_many_keep_a_3d_network():
    label = balls((200, 200, 30), (1.5, 1.5, 8), (1, (0.5, 0.5, 0.5), 45))
    assert Cohort([label], (1.5, 1.5, 8)).settled(minutes=10)[0].network.kernels[-1] == (3, 3, 3)


def test_a_small_second_lesion_in_one_mask_lowers_what_counts_as_stray():
    single = balls((40, 40, 40), (1, 1, 1), (1, (0.3, 0.3, 0.3), 6))
    second = balls((40, 40, 40), (1, 1, 1), (1, (0.8, 0.8, 0.8), 3))
    (limit_ml,) = Cohort([single] * 19 + [single | second], (1, 1, 1)).anatomy.stray_ml().values()
    assert limit_ml == pytest.approx(second.sum() / 2000, rel=0.05)


def test_a_volume_far_beyond_all_masks_is_never_usual_however_much_they_vary():
    radii = np.geomspace(4, 10, 24)
    masks = [balls((24, 24, 24), (1, 1, 1), (1, (0.5, 0.5, 0.5), radius)) for radius in radii]
    least, most = Cohort(masks, (1, 1, 1)).anatomy.summary((1, 1, 1)).labels[1].usual_ml
    smallest, largest = masks[0].sum() / 1000, masks[-1].sum() / 1000
    assert smallest / 2 < least < smallest and largest < most < 2 * largest


def test_tiny_lesions_are_no_specks_beside_each_other():
    label = np.zeros((20, 20, 20), np.uint8)
    label[2:4, 2:4, 2:4], label[12:14, 12:14, 12] = 1, 1
    assert Cohort([label] * 40, (1, 1, 1)).anatomy.stray_ml() == {}
