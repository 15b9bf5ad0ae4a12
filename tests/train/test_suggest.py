"""`suggest`, its drafts, and their way back into a data set through `prep --masks`."""

import shutil
from itertools import islice

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk

from pipelines.command import main
from tests.dicom_files import Series, ct, nrrd, two_organs
from tests.helpers import (
    AFFINE,
    ORIENTATIONS,
    add_case,
    cohort,
    contents,
    findings,
    read_csv,
    read_json,
    records,
    save,
    volumes,
    write_csv,
)
from tests.train.runs import TINY, take_no_steps
from train.predict.variety import most_typical, worst_apart


def voxshard(*words):
    return main([str(word) for word in words])


def suggested(folder, *flags, count=3):
    words = "--data", folder / "data", "--count", count, "--output", folder / "masks"
    assert voxshard("suggest", *words, *flags) == 0
    return read_csv(folder / "masks/suggested.csv")


def labelled(data):
    return {id for shard in read_json(data / "manifest.json")["shards"] for id in shard["cases"]}


def voxels(path):
    return np.asarray(nibabel.load(path).dataobj)


def clusters():
    """Three groups of 12, 8 and 4 scans, and then one scan far from them all."""
    centres = np.repeat([[0, 0], [10, 0], [0, 10], [500, 500]], [12, 8, 4, 1], axis=0)
    looks = centres + np.random.default_rng(0).normal(0, 0.3, centres.shape)
    return looks, np.repeat([0, 1, 2, 3], [12, 8, 4, 1]), [str(n) for n in range(25)]


def test_typical_scans_come_from_each_group_that_lacks_a_label_and_an_outlier_comes_last():
    looks, groups, patients = clusters()
    rows = [row for row, _ in most_typical(looks, patients, np.zeros((0, 2)))]
    assert sorted(groups[rows[:3]]) == [0, 1, 2] and rows[-1] == 24
    assert sorted(rows) == list(range(25))
    picks = list(islice(most_typical(looks, patients, np.zeros((1, 2))), 2))
    assert [groups[row] for row, _ in picks] == [1, 2]
    assert picks[1][1] == 4  # The rest of its group, and the outlier.


def test_the_worst_scan_comes_first_and_those_like_it_move_down():
    looks, groups, patients = clusters()
    losses = np.array([0.5, 0.2, 0.3, 0.01])[groups]
    losses[5] = 0.6
    rows = list(islice(worst_apart(looks, patients, losses), 3))
    assert rows[0] == 5 and list(groups[rows]) == [0, 2, 1]


def test_each_rule_takes_one_scan_of_a_patient():
    looks, _, _ = clusters()
    patients = [str(n % 4) for n in range(25)]
    typical = [row for row, _ in most_typical(looks, patients, np.zeros((0, 2)))]
    for rows in (typical, list(worst_apart(looks, patients, np.ones(25)))):
        assert sorted(row % 4 for row in rows) == [0, 1, 2, 3]


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """Fits the session's model. u0 and u1 are one patient, u2 a tested and u3 a labelled one.

    u7 is faint, and each unlabelled scan is stored in another axis order.
    """
    folder, rows = tmp_path_factory.mktemp("archive"), []
    patients = {"u1": "u0", "u2": "t0", "u3": "l0"}
    for seed, id in enumerate(["l0", "l1", "l2", "t0", *(f"u{n}" for n in range(8))], 20):
        image, mask = volumes(seed, value=255)
        image = image - 135 * (mask > 0).astype(np.int16) * (id == "u7")
        arrays = {"image_t1": image, "image_noise": volumes(seed + 100)[0], "label": mask}
        row = {"case": id, "patient": patients.get(id, id)}
        for column, array in arrays.items():
            stored = nibabel.Nifti1Image(array, AFFINE).as_reoriented(ORIENTATIONS[seed])
            row[column] = save(folder / f"scans/{id}_{column}.nii.gz", stored)
        split = {"l": "train", "t": "test", "u": "unlabelled"}[id[0]]
        rows.append(row | {"split": split} | ({"label": ""} if id[0] == "u" else {}))
    source = write_csv(folder / "cases.csv", rows)
    assert voxshard("prep", "--input", source, "--output", folder / "data") == 0
    return folder


@pytest.fixture
def study(archive, tmp_path):
    shutil.copytree(archive / "data", tmp_path / "data")
    return tmp_path


def convert_again(archive, study):
    flags = "--output", study / "data", "--masks", study / "masks"
    return voxshard("prep", "--input", archive / "cases.csv", *flags)


def test_a_conversion_that_forgets_the_new_masks_is_stopped(archive, study, capsys):
    (study / "masks").mkdir()
    assert convert_again(archive, study) == 0
    prep = "prep", "--input", archive / "cases.csv", "--output", study / "data"
    assert voxshard(*prep) == 2 and "converted with --masks" in capsys.readouterr().err
    assert voxshard(*prep, "--masks", "") == voxshard(*prep) == 0


def test_a_test_patient_is_never_suggested_and_a_labelled_one_last(archive, study, capsys):
    rows = suggested(study, count=20)
    cases = [row["case"] for row in rows]
    assert len(cases) == 6 and cases[-1] == "u3" and "Only 6 patients" in capsys.readouterr().err
    assert set(cases) - {"u0", "u1"} == {"u3", "u4", "u5", "u6", "u7"}
    assert rows[-1]["scan"] == str(archive / "scans/u3_image_t1.nii.gz")
    assert all(row["reason"] and not row["draft"] for row in rows)


def test_scans_that_only_a_third_one_links_are_one_patient(study):
    from train.data.dataset import open_data
    from train.predict.suggest import suggest

    data = open_data(str(study / "data"))
    linked = {"u4": ("name",), "u5": ("number",), "u6": ("name", "number")}
    for id, fingerprints in linked.items():
        del data.fingerprints[id]  # The link then comes last.
        data.fingerprints[id] = fingerprints
    assert sum(pick.case in linked for pick in suggest(data, 20)) == 1


def test_a_large_archive_is_sampled_and_only_a_shortlist_is_predicted(study, monkeypatch):
    from train.data.dataset import open_data
    from train.predict import suggest
    from train.predict.review import Review

    monkeypatch.setattr(suggest, "MOST_PREDICTED", 2)
    data, asked = open_data(str(study / "data")), []
    picks = suggest.suggest(data, 1, lambda id: asked.append(id) or Review(0.5, 1, 1, ()))
    assert len(asked) == 2 and picks[0].case in asked
    monkeypatch.setattr(suggest, "MOST_COMPARED", 1)
    assert len({pick.case for pick in suggest.suggest(data, 4)} - {"u2", "u3"}) == 4


def test_only_a_corrected_draft_becomes_a_label_and_none_is_lost(archive, study, export):
    rows = suggested(study, "--model", export)
    assert rows[0]["case"] == "u7" and "expected Dice" in rows[0]["reason"]
    for row in rows[1:]:
        scan, draft = nibabel.load(row["scan"]), nibabel.load(study / "masks" / row["draft"])
        np.testing.assert_allclose(draft.affine, scan.affine)
        truth = voxels(archive / f"scans/{row['case']}_label.nii.gz")
        assert np.mean(np.asarray(draft.dataobj) == truth) > 0.98
    correction = study / "masks/u7.nii.gz"
    shutil.copy(archive / "scans/u7_label.nii.gz", correction)
    again = suggested(study, "--model", export, "--overwrite", count=1)
    assert again[0]["case"] != "u7"
    assert correction.read_bytes() == (archive / "scans/u7_label.nii.gz").read_bytes()
    assert {path.name for path in study.glob("masks/*.gz")} == {"u7.nii.gz", again[0]["draft"]}

    assert convert_again(archive, study) == 0
    assert labelled(study / "data") == {"l0", "l1", "l2", "u7"}
    (warning,) = (row for row in findings(study / "data") if row["code"] == "draft")
    assert again[0]["draft"] in warning["cause"]
    truth = volumes(31)[1]
    np.testing.assert_array_equal(records(study / "data")["u7"].source_label(), truth)


@pytest.mark.parametrize("format", ["nifti", "seg.nrrd"])
def test_a_copy_of_a_draft_is_no_truth_until_an_editor_has_saved_it(study, export, format):
    (row,) = suggested(study, "--model", export, "--format", format, count=1)
    copy = shutil.copy(study / "masks" / row["draft"], study / f"copy-{row['draft']}")
    table = write_csv(study / "truth.csv", [{"case": "u7", "image": row["scan"], "label": copy}])
    assert voxshard("prep", "--input", table, "--output", study / "new") != 0
    assert [row["code"] for row in findings(study / "new")] == ["draft"]
    scoring = "evaluate", "--predictions", study / "masks", "--truth", table, "--output"
    assert voxshard(*scoring, study / "scores") != 0
    sitk.WriteImage(sitk.ReadImage(copy), copy)
    assert voxshard("prep", "--input", table, "--output", study / "new") == 0


def test_two_masks_for_a_case_reject_it_and_a_stray_one_is_told(archive, study):
    for name in ("u4.nii.gz", "u4.nii", "Segmentation.nii.gz"):
        save(study / "masks" / name, nibabel.load(archive / "scans/u4_label.nii.gz"))
    assert convert_again(archive, study) == 3
    found = {row["code"]: row for row in findings(study / "data")}
    assert found["ambiguous-files"]["case"] == "u4" and "1 mask" in found["not-listed"]["cause"]


def test_wrong_usage_is_refused_and_changes_nothing(archive, study, data, capsys):
    before = contents(archive)
    for words, told in (
        ((data, "--output", study / "masks"), "has no unlabelled scan"),
        ((study / "data", "--output", archive / "scans"), "holds the unlabelled scans"),
    ):
        assert voxshard("suggest", "--count", 1, "--data", *words) == 2
        assert told in capsys.readouterr().err
    assert contents(archive) == before and not (study / "masks").exists()


def renumbered_study(folder):
    """Six cases whose masks have the value 7, and six scans with no mask."""
    rows = []
    for seed in range(6):
        image, mask = volumes(seed)
        rows.append(add_case(folder, f"c{seed}", image, np.where(mask, 7, 0).astype(np.uint8)))
        save(folder / f"archive/u{seed}.nii.gz", volumes(seed + 50)[0])
    return write_csv(folder / "cases.csv", rows), folder / "archive"


@pytest.mark.slow
@pytest.mark.parametrize("flags", [(), ("--structures", "box=7")])
def test_corrected_drafts_keep_their_labels_in_either_format(tmp_path, monkeypatch, flags):
    take_no_steps(monkeypatch)
    source, archive = renumbered_study(tmp_path)
    data, masks = tmp_path / "data", tmp_path / "masks"
    prep = "prep", "--input", source, "--unlabelled", archive, "--output", data, *flags
    assert voxshard(*prep) == 0
    training = "--output", tmp_path / "run", "--steps", 1, "--no-unlabelled", *TINY
    assert voxshard("train", "--data", data, *training) == 0
    formats = "--format", "nifti", "--format", "seg.nrrd"
    rows = suggested(tmp_path, "--model", tmp_path / "run", *formats, count=2)
    truths = {row["case"]: volumes(50 + int(row["case"][1]))[1] for row in rows}
    for (id, truth), ending in zip(truths.items(), (".nii.gz", ".seg.nrrd"), strict=True):
        draft = sitk.ReadImage(masks / f"{id}{ending}")
        edited = sitk.GetImageFromArray(truth.T * (1 if flags else 7))
        edited.CopyInformation(draft)
        for key in (key for key in draft.GetMetaDataKeys() if key.startswith("Segment")):
            edited.SetMetaData(key, draft.GetMetaData(key))
        sitk.WriteImage(edited, masks / f"{id}{ending}")
    assert voxshard(*prep, "--masks", masks) == 0
    stored = records(data)
    for id, truth in truths.items():
        np.testing.assert_array_equal(stored[id].source_label(), truth)


@pytest.mark.slow
def test_the_loop_leads_from_an_archive_of_dicom_to_corrected_structure_sets(tmp_path, monkeypatch):
    take_no_steps(monkeypatch)
    mask, series = two_organs(), {}
    for patient in range(8):
        folder = tmp_path / f"pacs/case_{patient}"
        series[str(folder)] = Series(patient)
        series[str(folder)].slices(folder, ct(patient, mask))
    data, masks = tmp_path / "data", tmp_path / "pacs/masks"
    prep = "prep", "--unlabelled", tmp_path / "pacs", "--output", data
    suggest = "suggest", "--data", data, "--count", 3, "--output", masks
    structures = {"Liver": mask == 1, "GTV": mask == 2}

    assert voxshard(*prep) == 0 and voxshard(*suggest) == 0
    first = read_csv(masks / "suggested.csv")
    for number, row in enumerate(first[:2]):
        series[row["scan"]].rtstruct(masks / f"RS.{number}.dcm", structures)
    nrrd(masks / f"{first[2]['case']}.seg.nrrd", mask, [("Liver", 1, 0), ("GTV", 2, 0)])
    prep += ("--masks", masks, "--structures", "liver,tumour=GTV*")
    assert voxshard(*prep) == 0
    assert labelled(data) == {row["case"] for row in first}

    training = "--output", tmp_path / "run", "--steps", 1, "--filters", 4, "--no-unlabelled"
    assert voxshard("train", "--data", data, *training) == 0
    assert voxshard(*suggest, "--model", tmp_path / "run") == 0
    corrected, exported, _ = read_csv(masks / "suggested.csv")
    draft = pydicom.dcmread(masks / f"{exported['case']}.rtstruct.dcm")
    assert draft.ApprovalStatus == "UNAPPROVED"
    draft.save_as(masks / "RS.unchanged.dcm")
    series[corrected["scan"]].rtstruct(masks / "RS.new", {"liver": mask == 1, "tumour": mask == 2})
    assert voxshard(*prep) == 0
    assert labelled(data) == {row["case"] for row in (*first, corrected)}
    stored = records(data)
    assert len(stored) == 8
    expected = stored[first[0]["case"]].source_label()
    np.testing.assert_array_equal(stored[corrected["case"]].source_label(), expected)


@pytest.mark.slow
def test_moved_changed_and_lost_scans(tmp_path, monkeypatch, export, capsys):
    take_no_steps(monkeypatch)
    source = write_csv(tmp_path / "cases.csv", cohort(tmp_path, 5))
    for seed in range(3):
        save(tmp_path / f"archive/u{seed}.nii.gz", volumes(seed + 50)[0])
    data = tmp_path / "data"
    sources = "--input", source, "--unlabelled", tmp_path / "archive"
    assert voxshard("prep", *sources, "--output", data) == 0
    flags = "--data", data, "--count", 1, "--output", tmp_path / "masks"
    assert voxshard("suggest", *flags, "--model", export) == 2
    assert "the model takes t1, noise" in capsys.readouterr().err
    training = "--output", tmp_path / "run", "--steps", 1, "--no-unlabelled", *TINY
    assert voxshard("train", "--data", data, *training) == 0

    moved = (tmp_path / "archive").rename(tmp_path / "moved")
    rows = suggested(tmp_path, "--model", tmp_path / "run")
    assert [row["scan"] for row in rows] == [""] * 3
    np.testing.assert_allclose(nibabel.load(tmp_path / "masks/u0.nii.gz").affine, AFFINE)
    save(moved / "u0.nii.gz", volumes(99)[0])
    rows = suggested(tmp_path, "--model", tmp_path / "run", "--unlabelled", moved)
    assert sorted(row["scan"] for row in rows) == [str(moved / f"u{n}.nii.gz") for n in (1, 2)]
    assert "case u0: its scan has changed" in capsys.readouterr().err
