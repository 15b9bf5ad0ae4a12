"""`evaluate` reads as predictions whatever it reads as truth."""

import json

import numpy as np
import pytest

from tests.dicom_files import planned_case
from tests.helpers import read_csv, read_json, save, volumes, write_csv
from tests.train.test_evaluate import box, evaluate

NAMES = {1: "spleen", 2: "vertebrae_T1", 3: "Left kidney"}
MASK = box(slice(0, 4)) + 2 * box(slice(4, 10)) + 3 * box(slice(12, 14))
SCAN = volumes(0, MASK.shape)[0]


@pytest.fixture
def folder(tmp_path):
    """Two true masks that differ, so that a prediction of the other case would show."""
    for case, mask in masks():
        save(tmp_path / f"truth/{case}.nii", mask)
    labels = {"background": 0} | {name: value for value, name in NAMES.items()}
    (tmp_path / "truth/labels.json").write_text(json.dumps({"labels": labels}))
    return tmp_path


def masks():
    return ("c1", MASK), ("c2", MASK[::-1])


def save_structures(folder, pattern, names=NAMES):
    for case, mask in masks():
        for value, name in {**names, 9: "aorta"}.items():
            path = folder / "ours" / pattern.format(case=case, structure=name.replace(" ", "_"))
            save(path, np.uint8(mask == value))


def dice(folder):
    labels = read_json(folder / "scores/metrics.json")["labels"]
    return [label["mean_dice"] for label in labels.values()]


def causes(folder):
    return [row["cause"] for row in read_csv(folder / "scores/findings.csv")]


@pytest.mark.parametrize("scan", [None, "{0}/ct.nii", "{0}/{0}.nii"])
@pytest.mark.parametrize("name", ["{structure}", "segmentations/{structure}", "{case}_{structure}"])
def test_a_file_for_each_structure(folder, name, scan):
    save_structures(folder, f"{{case}}/{name}.nii.gz")
    for case, _ in masks() if scan else ():
        save(folder / "ours" / scan.format(case), SCAN)
    assert evaluate(folder) == 0
    assert dice(folder) == [1, 1, 1] and not causes(folder)


@pytest.mark.parametrize(
    ("mask", "scan"),
    [
        ("{}/seg.nii", None),
        ("{}/segmentation.nii", "{}/imaging.nii"),
        ("{0}/{0}_seg.nii", "{0}/{0}_flair.nii"),
        ("labelsTr/{}.nii", "imagesTr/{}_0000.nii"),
        ("batch/{}/mask.nii", "batch/{}/ct.nii"),
    ],
)
def test_whole_masks_in_folders(folder, mask, scan):
    for case, voxels in masks():
        save(folder / "ours" / mask.format(case), voxels)
        if scan:
            save(folder / "ours" / scan.format(case), SCAN)
    assert evaluate(folder) == 0 and dice(folder) == [1, 1, 1]


def test_a_table_and_a_pattern(folder):
    rows = [{"case": c, "label": save(folder / f"x{n}.nii", m)} for n, (c, m) in enumerate(masks())]
    write_csv(folder / "ours.csv", rows)
    assert evaluate(folder, predictions="ours.csv") == 0 and dice(folder) == [1, 1, 1]
    save_structures(folder, "{structure}/out-{case}.nii")
    assert evaluate(folder, "--predicted-pattern", "{structure}/out-{case}.nii") == 0
    assert dice(folder) == [1, 1, 1]


def test_a_planning_systems_export(tmp_path):
    for side in ("truth", "ours"):
        for patient in range(2):
            planned_case(tmp_path / side / f"case{patient}", patient)
    assert evaluate(tmp_path) == 0 and dice(tmp_path) == [1, 1]


def test_a_structure_with_no_file_is_missed_and_names_are_never_guessed(folder, capsys):
    save_structures(folder, "{case}/{structure}.nii", {1: "spleen", 2: "vertebrae_T1", 3: "ren"})
    (folder / "ours/c2/spleen.nii").unlink()
    assert evaluate(folder) == 0 and dice(folder) == [0.5, 1, 0]
    assert causes(folder) == ["no case has a file for Left kidney, which counts as missed"]
    (folder / "truth/labels.json").unlink()
    assert evaluate(folder) == 2 and "the truth has only numbers" in capsys.readouterr().err
    assert evaluate(folder, "--predicted-structures", "1=spleen,2=vert*,3=ren") == 0
    assert dice(folder) == [0.5, 1, 1]


def test_one_file_of_any_name_is_the_whole_mask(folder):
    for case, mask in masks():
        save(folder / f"ours/{case}/output.nii", mask)
    assert evaluate(folder) == 0 and dice(folder) == [1, 1, 1]
    assert "read as a whole mask" in causes(folder)[0]


def test_structures_that_overlap_are_painted_as_in_the_truth(tmp_path):
    for side in ("truth", "ours"):
        save(tmp_path / side / "c/ct.nii", SCAN)
        save(tmp_path / side / "c/cyst.nii", box(slice(2, 4)))
        save(tmp_path / side / "c/liver.nii", box(slice(0, 10)))
    assert evaluate(tmp_path) == 0 and dice(tmp_path) == [1, 1]
    assert not any("values are taken" in cause for cause in causes(tmp_path))
