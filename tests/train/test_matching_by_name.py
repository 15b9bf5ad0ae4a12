"""`evaluate` on masks from other tools: their label names, values, headers and file names."""

import json

import nibabel
import numpy as np
import pytest
from msgspec.structs import replace

import train.cli
from prep.core.plan import Label
from prep.sources.coded_ids import Aliases
from tests.dicom_files import nrrd, ras
from tests.helpers import (
    AFFINE,
    add_case,
    contents,
    convert,
    read_csv,
    read_json,
    save,
    volumes,
    write_csv,
)
from tests.train.runs import configured, variant
from tests.train.test_matching import PARTS, dice_by_name, evaluate, name_values
from train.model.weights import get_weights, model_of, transferred

HEART = {1: "RV", 2: "myocardium", 3: "LV"}


def cases(folder, truth, predicted, name="{}.nii", affines=(AFFINE, AFFINE)):
    for case in ("c1", "c10"):
        save(folder / f"truth/{case}.nii", np.uint8(truth), affines[0])
        save(folder / "masks" / name.format(case), np.uint8(predicted), affines[1])


def declare(path, labels):
    path.write_text(json.dumps({"labels": labels}))
    return path


def causes(folder):
    return [f"{row['cause']}. {row['remedy']}" for row in read_csv(folder / "scores/findings.csv")]


@pytest.mark.parametrize("truth", ["flag", "dataset", "labelsTr"])
@pytest.mark.parametrize("tool", ["ours", "nnU-Net"])
def test_labels_are_matched_by_name(tmp_path, truth, tool):
    for name in ("labelsTr", "imagesTr"):
        save(tmp_path / f"raw/{name}/a.nii", PARTS)
    save(tmp_path / "masks/a.nii", np.uint8([0, 3, 2, 1])[PARTS])
    if tool == "ours":
        name_values(tmp_path / "masks", {1: "lv", 2: "Myocardium", 3: "rv"})
    else:
        declare(tmp_path / "masks/dataset.json", {"LV": 1, "myocardium": 2, "RV": 3})
    path = declare(tmp_path / ("given.json" if truth == "flag" else "raw/dataset.json"), HEART)
    flags = [f"--labels={path}"] if truth == "flag" else []
    assert evaluate(tmp_path, *flags, truth="raw" if truth == "dataset" else "raw/labelsTr") == 0
    assert dice_by_name(tmp_path) == dict.fromkeys(HEART.values(), 1) and not causes(tmp_path)


@pytest.mark.parametrize(
    ("names", "values", "dice", "told"),
    [
        ({1: "LV", 2: "wall", 3: "RV"}, [0, 3, 2, 1], [1, 1, 1], "wall for myocardium"),
        ({1: "a", 2: "b", 3: "c"}, [0, 1, 2, 3], [1, 1, 1], "a for RV, b for"),
        ({1: "LV", 2: "RV"}, [0, 2, 0, 1], [1, 0, 1], "nothing like myocardium"),
        ({1: "LV", 2: "wall", 3: "right"}, [0, 3, 2, 1], None, "nothing like RV, myocardium"),
    ],
)
def test_names_that_differ_are_told_or_refused(tmp_path, capsys, names, values, dice, told):
    cases(tmp_path, PARTS, np.array(values)[PARTS])
    name_values(tmp_path / "masks", names)
    declare(tmp_path / "truth/dataset.json", HEART)
    assert evaluate(tmp_path) == (0 if dice else 2) and told in capsys.readouterr().err
    assert not dice or list(dice_by_name(tmp_path).values()) == dice


def test_nameless_labels_are_matched_by_their_regions(tmp_path):
    cases(tmp_path, np.array([0, 2, 1, 4])[PARTS], PARTS)
    declare(tmp_path / "truth/dataset.json", {"whole": [1, 2, 4], "core": [1, 4], "enhancing": 4})
    declare(tmp_path / "masks/dataset.json", {"whole": [1, 2, 3], "core": [2, 3], "enhancing": 3})
    assert evaluate(tmp_path) == 0 and set(dice_by_name(tmp_path).values()) == {1}


def test_swapped_segments_go_by_name_beside_one_that_is_named_otherwise(tmp_path):
    save(tmp_path / "truth/a.nii", PARTS, ras())
    segments = [("LV", 1, 0), ("wall", 2, 0), ("RV", 3, 0)]
    nrrd(tmp_path / "masks/a.seg.nrrd", np.uint8([0, 3, 2, 1])[PARTS], segments)
    assert evaluate(tmp_path, f"--labels={declare(tmp_path / 'given.json', HEART)}") == 0
    assert set(dice_by_name(tmp_path).values()) == {1}


def test_names_never_come_from_the_table_of_volumes(tmp_path):
    save(tmp_path / "masks/a.nii", np.uint8([0, 2, 1, 0])[PARTS], ras())
    name_values(tmp_path / "masks", {1: "primary", 2: "+ve nodes"})
    (tmp_path / "masks/volumes.csv").write_text("case,label,name\na,1,'+ve nodes\na,2,other\n")
    nrrd(tmp_path / "truth/a.seg.nrrd", PARTS % 3, [("+ve nodes", 1, 0), ("primary", 2, 0)])
    assert evaluate(tmp_path) == 0
    assert dice_by_name(tmp_path) == {"primary": 1, "+ve nodes": 1}


@pytest.mark.parametrize(("true", "predicted"), [(1, 255), (255, 1)])
@pytest.mark.parametrize("declared", [False, True])
def test_two_binary_masks_are_matched(tmp_path, true, predicted, declared):
    cases(tmp_path, true * (PARTS == 1), predicted * (PARTS == 1))
    if declared:
        declare(tmp_path / "truth/dataset.json", {"lesion": true})
    assert evaluate(tmp_path) == 0
    assert list(dice_by_name(tmp_path).values()) == [1]
    assert ["both sides are binary" in cause for cause in causes(tmp_path)] == [True]


def test_a_case_with_the_wrong_one_of_two_labels_is_not_taken_for_binary(tmp_path):
    cases(tmp_path, PARTS == 1, PARTS == 1)
    save(tmp_path / "masks/c10.nii", np.uint8(2 * (PARTS == 1)))
    assert evaluate(tmp_path) == 0 and dice_by_name(tmp_path) == {"label 1": 0.5, "label 2": 0}


def test_a_value_in_place_of_another_is_named_with_a_flag_that_works(tmp_path):
    cases(tmp_path, np.array([0, 1, 2, 4])[PARTS], PARTS)
    assert evaluate(tmp_path) == 0
    (told,) = causes(tmp_path)
    assert "hold 3" in told and "truth's 4" in told
    assert evaluate(tmp_path, *told.rstrip(".").split()[-2:]) == 0 and not causes(tmp_path)
    assert dice_by_name(tmp_path) == {"label 1": 1, "label 2": 1, "label 4": 1}


@pytest.mark.parametrize(
    ("affines", "side"),
    [
        ((np.diag([0.8, 0.8, 2.5, 1]), np.eye(4)), "prediction"),
        ((AFFINE, np.diag([-1, -1.25, 2, 1])), "prediction"),
        ((np.eye(4), AFFINE), "truth"),
    ],
)
def test_a_lost_header_is_named_and_never_aligned(tmp_path, capsys, affines, side):
    cases(tmp_path, PARTS, PARTS, affines=affines)
    for flags in ([], ["--align"]):
        assert evaluate(tmp_path, *flags) == 2
        told = capsys.readouterr().err
        assert f"The {side}'s header seems lost" in told and "--align" not in told


def test_a_mask_saved_with_no_affine_has_lost_its_header(tmp_path, capsys):
    save(tmp_path / "truth/a.nii", PARTS)
    save(tmp_path / "masks/a.nii", nibabel.Nifti1Image(PARTS.T, None))
    assert evaluate(tmp_path) == 2 and "header seems lost" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["{0}/{0}_seg.nii.gz", "{}_trans.nii", "{0}_0000/{0}_0000_unet.nii", "{0}/{0}.nii"]
)
def test_masks_named_as_monai_names_them_are_scored(tmp_path, name):
    cases(tmp_path, PARTS, PARTS, name)
    for folder in ("truth/c10.nii", "masks/" + name.format("c10")):
        save(tmp_path / folder, PARTS[::-1])
    assert evaluate(tmp_path) == 0
    assert set(dice_by_name(tmp_path).values()) == {1} and not causes(tmp_path)


def test_two_masks_that_fit_one_case_are_refused(tmp_path, capsys):
    for name in ("{}_seg.nii", "{}_pred.nii"):
        cases(tmp_path, PARTS, PARTS, name)
    assert evaluate(tmp_path) == 2 and "both fit case c1." in capsys.readouterr().err


@pytest.fixture
def sites(tmp_path):
    """Both sites are perfect on label 1. Only one case, at A, has label 2, and it is missed."""
    rows = []
    for n in range(8):
        save(tmp_path / f"masks/{n}.nii", np.uint8(PARTS == 1))
        save(tmp_path / f"other/{n}.nii", np.roll(np.uint8(PARTS == 1), n % 2, 0))
        truth = save(tmp_path / f"{n}.nii", np.uint8(PARTS == 1) if n else PARTS % 3)
        rows.append({"case": n, "label": truth, "site": "AB"[n % 2]})
    write_csv(tmp_path / "cases.csv", rows)
    return tmp_path


def test_intervals_and_groups_average_the_same_labels_as_the_mean(sites, capsys):
    assert evaluate(sites, "--by=site", truth="cases.csv") == 0
    metrics = read_json(sites / "scores/metrics.json")
    dice = metrics["overall"]["means"]["dice"]
    # One patient shows no spread of label 2, so an SD of 0.25 is assumed for half of the mean.
    expected = {"mean": 0.5, "count": 8, "low": 0.5 - 0.245, "high": 0.5 + 0.245}
    assert {key: dice[key] for key in expected} == pytest.approx(expected, abs=1e-4)
    assert [group["mean_dice"] for group in metrics["by"]["site"].values()] == [0.5, 0.5]
    assert "site B: mean Dice 0.500, over 4 cases; it has no label 2" in capsys.readouterr().out


def test_groups_of_two_folders_are_differences(sites, capsys):
    assert evaluate(sites, "--by=site", f"--predictions={sites}/other", truth="cases.csv") == 0
    said = capsys.readouterr().out
    assert "site A: mean Dice 0.000 (0.500 minus 0.500)" in said
    assert "site B: mean Dice 0.250 (0.500 minus 0.250)" in said
    groups = read_json(sites / "scores/metrics.json")["by"]["site"]
    assert groups["B"]["difference"]["mean_dice"] == 0.25


def test_the_test_sets_labels_are_matched_by_name(run, tmp_path):
    def named(config):
        config["plan"]["labels"][1]["name"] = "Lesion"

    rows = []
    for seed, fold in ((30, 0), (31, "test")):
        row = add_case(tmp_path, f"c{seed}", *volumes(seed, value=2), fold=fold)
        noise = save(tmp_path / f"n{seed}.nii", volumes(seed + 100)[0])
        rows.append({"image_noise": noise, "image_t1": row.pop("image"), **row})
    plan = read_json(run.parent / "data/plan.json")
    plan["channels"].reverse()
    plan["labels"][1:] = [{"value": 1, "name": "cyst"}, {"value": 2, "name": "lesion"}]
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    assert convert(rows, tmp_path / "data", "--plan", tmp_path / "plan.json") == 0
    variant(run, tmp_path / "model", named)
    given = {"model": "model", "data": "data", "output": "scores"}
    assert train.cli.main(["test", *(f"--{k}={tmp_path / v}" for k, v in given.items())]) == 0
    labels = read_json(tmp_path / "scores/metrics.json")["labels"]
    assert labels["1"]["mean_dice"] is None and labels["2"]["mean_dice"] > 0.7


def test_init_matches_labels_by_name(data):
    _, old = configured(data)
    labels = [
        tuple(Label(value, name) for value, name in enumerate(("background", *names)))
        for names in (("RV", "LV"), ("lv", "wall", "rv"))
    ]
    old, new = (replace(old, plan=replace(old.plan, labels=own)) for own in labels)
    before, fresh = (get_weights(model_of(config, "float32")) for config in (old, new))
    name = next(name for name in before if name.startswith("head/") and name.endswith("kernel"))
    after = transferred(fresh, new, before, old)[name]
    np.testing.assert_array_equal(after[..., [0, 3, 1]], before[name])
    np.testing.assert_array_equal(after[..., 2], fresh[name][..., 2])


def test_a_true_mask_named_after_a_folder_goes_by_its_coded_id(tmp_path):
    Aliases().remember({"Doe_Jane": "ct-3f9a"})
    save(tmp_path / "truth/Doe_Jane.nii", PARTS)
    save(tmp_path / "masks/ct-3f9a.nii", PARTS)
    assert evaluate(tmp_path) == 0 and set(dice_by_name(tmp_path).values()) == {1}
    assert not any(b"Doe_Jane" in file for file in contents(tmp_path / "scores").values())
