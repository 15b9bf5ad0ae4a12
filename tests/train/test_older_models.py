"""A model is tested and fine-tuned on data that has other labels, or another plan."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

import train.cli
from prep.core.findings import UsageError
from prep.core.plan import Axes, Channel, IntensityWindow, Label
from prep.sources.case import Labels
from tests.helpers import add_case, convert, plan_of, read_json, record_of, save, volumes
from train.config.fine_tuning import carry_over_note, parent_outputs
from train.config.targets import Targets
from train.evaluate.matching import lacking_labels
from train.evaluate.other_plan import check_plans, input_for


def labels(*names):
    return Labels({value: name for value, name in enumerate(("background", *names)) if name})


@pytest.mark.parametrize(
    ("truth", "model", "lacking"),
    [
        (("liver", "spleen"), ("Liver",), [2]),
        (("spleen", "liver"), ("liver",), [1]),
        (("liver", "spleen"), ("liver", "kidney"), [2]),
        (("liver", "spleen", "aorta"), ("label 1", "label 2"), [3]),
        (("label 1", "label 2"), ("label 1",), [2]),
        (("liver",), ("liver", "spleen"), []),
        (("tumour",), ("", "GTV"), []),
    ],
)
def test_which_labels_a_model_lacks(truth, model, lacking):
    assert lacking_labels("run", labels(*truth), labels(*model)) == lacking


def test_a_model_with_no_label_of_the_data_is_refused():
    with pytest.raises(UsageError, match="has aorta, and nothing like liver, spleen"):
        lacking_labels("run", labels("liver", "spleen"), labels("", "", "aorta"))


def test_a_new_structure_and_spacing_do_not_count_against_the_model(run, tmp_path, capsys):
    rows = []
    for seed, fold in ((30, 0), (31, "test")):
        image, mask = volumes(seed, value=255)
        mask[-2:, -2:, -2:] = 7
        row = add_case(tmp_path, f"c{seed}", image, mask, fold=fold)
        noise = save(tmp_path / f"n{seed}.nii", volumes(seed + 100)[0])
        rows.append({"image_t1": row.pop("image"), "image_noise": noise, **row})
    assert convert(rows, tmp_path / "data") == 0
    words = "test", f"--model={run}", f"--data={tmp_path}/data", f"--output={tmp_path}/scores"
    assert train.cli.main(words) == 0
    metrics = read_json(tmp_path / "scores/metrics.json")
    assert metrics["labels"]["7"]["mean_dice"] is None
    assert metrics["mean_dice"] == metrics["labels"]["255"]["mean_dice"] > 0.7
    said = capsys.readouterr().err
    assert "not trained on label 7, which is not scored" in said and "a second time" in said


def windowed(plan, low, high):
    window = IntensityWindow(low, high, (low + high) / 2, (high - low) / 4)
    return replace(plan, channels=(Channel("ct", "ct", window),))


@settings(max_examples=12)
@given(
    axes=st.permutations(range(3)),
    flip=st.sampled_from((1, -1)),
    spacing=st.sampled_from(((1.0, 1.25, 2.0), (0.8, 0.8, 1.5), (1.5, 1.5, 1.5))),
    low=st.sampled_from((0, 40, 90)),
)
def test_a_record_becomes_what_the_models_own_plan_would_store(
    tmp_path_factory, axes, flip, spacing, low
):
    folder = tmp_path_factory.mktemp("scan")
    image, mask = volumes()
    image[(image > 40) & (image < 101)] = 101  # The two windows differ only where no voxel lies.
    image[image <= 40] = -1000
    paths = save(folder / "ct.nii", image), save(folder / "mask.nii", mask)
    stored = windowed(plan_of(*paths), 40, 300)
    directions = np.eye(3)[list(axes)] * [[flip], [1], [1]]
    directions[2] *= np.linalg.det(directions)
    turned = Axes(tuple(map(tuple, directions.tolist())))
    trained = replace(windowed(stored, low, 260), spacing_mm=spacing, axes=turned)
    assert [finding.code for finding in check_plans("data", stored, "run", trained)] == ["plan-fit"]
    source, own = input_for(record_of(*paths, stored), stored, trained), record_of(*paths, trained)
    np.testing.assert_allclose(source.image, own.image, atol=0.01)
    np.testing.assert_allclose(source.grid.affine, own.source_grid.affine, atol=1e-6)
    assert source.box == own.crop

    for other in (windowed(stored, -1000, 300), replace(stored, channels=(Channel("", "zscore"),))):
        with pytest.raises(UsageError, match="another normalisation"):
            check_plans("data", stored, "run", other)


@pytest.mark.parametrize(
    ("old", "new", "places", "note"),
    [
        (("RV", "LV"), ("lv", "wall"), [0, 2, None], "LV as lv; new, and learned afresh: wall; "),
        (("label 1",), ("liver", "spleen"), [0, 1, None], "label 1 as liver; new"),
        (("label 1", "liver"), ("liver", "label 2"), [0, 2, None], "dropped: label 1"),
        (("left kidney",), ("Left_Kidney",), [0, 1], "left kidney as Left_Kidney"),
        (("liver",), ("spleen",), [0, None], "over: none; new"),
    ],
)
def test_fine_tuning_says_which_labels_carry_over(old, new, places, note):
    parent, targets = (
        Targets(tuple(Label(*pair) for pair in labels(*names).names.items()), None, {})
        for names in (old, new)
    )
    assert parent_outputs(targets, parent) == places
    assert note in carry_over_note(targets, parent)
