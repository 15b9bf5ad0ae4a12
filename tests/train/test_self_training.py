"""Learning from unlabelled scans and from scribbles."""

import json
import shutil

import numpy as np
import pytest
from msgspec.structs import replace

from prep.commands.shell import FAILED
from prep.core.resample import Scale
from tests.helpers import add_case, cohort, convert, read_json, records, save, volumes
from tests.train.runs import TINY, assert_same_weights, configured, run_train, weights
from train.backend.startup import find_backend
from train.cli import requested_settings
from train.config.targets import UNLABELLED
from train.data.dataset import open_data
from train.data.sampler import at_run_spacing
from train.data.shards import Shards
from train.data.source import CaseToLabel
from train.fit import self_training
from train.fit.step import Trainer
from train.fit.teacher import ModelLabelled, Teacher
from train.options import TrainOptions
from train.recipe.scribbles import marked_pieces

ROUNDS = {"first_step": 40, "round_steps": 6, "scans_per_round": 3, "share": 0.5}
FREE = {f"u{seed}" for seed in range(20, 27)}


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """Five labelled cases, one in each fold, and one test case. Beside the `FREE` unlabelled scans
    there are scans of a patient of fold 0 and of the test patient, and a copy of fold 0's case."""
    folder = tmp_path_factory.mktemp("archive")
    rows = cohort(folder, 6)
    for number, row in enumerate(rows):
        row |= {"patient": f"p{number}", "fold": number if number < 5 else "test"}
    scans = {id: (int(id[1:]), id) for id in FREE}
    scans |= {"of-fold-0": (30, "p0"), "of-test": (31, "p5"), "copy": (0, "someone")}
    for id, (seed, patient) in sorted(scans.items()):
        image = save(folder / f"{id}.nii.gz", volumes(seed)[0])
        rows.append({"case": id, "image": image, "patient": patient, "fold": "unlabelled"})
    assert convert(rows, folder / "data") == 0
    (folder / "rounds.json").write_text(json.dumps({"self_training": ROUNDS}))
    return folder / "data"


def flags(archive):
    config = archive.parent / "rounds.json"
    return *TINY, "--steps", 60, "--learning-rate", 0.02, "--config", config


@pytest.fixture(scope="module")
def self_trained(archive):
    assert run_train(archive, archive.parent / "run", *flags(archive)) == 0
    return archive.parent / "run"


def names_of(items, data):
    by_voxels = {record.image.tobytes(): id for id, record in records(data).items()}
    return [by_voxels[item.case.image.tobytes()] for item in items]


@pytest.mark.parametrize(("fold", "expected"), [(0, FREE), (1, FREE | {"of-fold-0"})])
def test_no_scan_of_a_held_out_or_test_patient_is_labelled(archive, fold, expected):
    opened, config = configured(archive, fold=fold)

    def order(first, count):
        scans = Shards(opened, fold).to_label(config, find_backend(), first)
        return names_of([next(scans) for _ in range(count)], archive)

    count = len(expected)
    whole = order(0, 3 * count)
    assert config.unlabelled_scans == count
    assert sorted(whole[:count]) == sorted(whole[count : 2 * count]) == sorted(expected)
    assert order(count + 3, count) == whole[count + 3 : 2 * count + 3]


def test_model_labelled_masks_are_trained_on_and_reported_and_never_scored(
    archive, self_trained, tmp_path
):
    assert [
        case["case"] for case in read_json(self_trained / "validation/metrics.json")["cases"]
    ] == ["c00"]
    page = (self_trained / "report.html").read_text()
    assert "made 12 masks" in page and "model-labelled" in page and "on the 0 " not in page
    config = read_json(self_trained / "config.json")
    assert (config["training_cases"], config["unlabelled_scans"]) == (4, 7)

    assert run_train(archive, tmp_path, *flags(archive), "--no-unlabelled") == 0
    config = read_json(tmp_path / "config.json")
    assert config["settings"]["self_training"] is None and config["unlabelled_scans"] == 0
    assert "model-labelled" not in (tmp_path / "report.html").read_text()
    assert (weights(tmp_path)["head/kernel"] != weights(self_trained)["head/kernel"]).any()


def test_a_run_that_is_stopped_within_and_between_rounds_gets_the_same_weights(
    archive, self_trained, tmp_path, monkeypatch
):
    taken, step = [], Trainer.step

    def stopping(*arguments):
        taken.append(None)
        if len(taken) in (44, 54):  # With 43 and with 52 steps done.
            raise KeyboardInterrupt
        return step(*arguments)

    monkeypatch.setattr(Trainer, "step", stopping)
    statuses = [run_train(archive, tmp_path, *flags(archive)) for _ in range(3)]
    assert statuses == [FAILED, FAILED, 0]
    assert_same_weights(weights(tmp_path), weights(self_trained))
    assert "made 12 masks" in (tmp_path / "report.html").read_text()


def test_a_run_does_not_go_on_with_other_unlabelled_scans(archive, self_trained, tmp_path, capsys):
    data = shutil.copytree(archive, tmp_path / "data")
    manifest = read_json(data / "manifest.json")
    (data / "manifest.json").write_text(json.dumps(manifest | {"unlabelled": []}))
    assert run_train(data, self_trained, *flags(archive)) == 2
    assert "records have changed" in capsys.readouterr().err


def test_the_share_follows_how_often_the_labelled_cases_are_seen(archive, self_trained):
    short, long, adapting = (
        configured(archive, **settings)[1].settings.self_training
        for settings in (
            {"steps": 100},
            {"steps": 5000},
            {"steps": 100, "init": str(self_trained), "filters": None},
        )
    )
    assert (short.share, short.first_step) == (0.125, 50)
    assert long.share == 0.6 and 500 <= long.first_step < 2500
    assert (adapting.share, adapting.first_step) == (0.5, 0)


def test_with_fewer_patients_than_folds_none_is_held_out_unless_that_is_asked_for(
    tmp_path, archive
):
    rows = cohort(tmp_path, 3)
    rows.append(
        {"case": "u", "image": save(tmp_path / "u.nii", volumes(9)[0]), "split": "unlabelled"}
    )
    assert convert(rows, tmp_path / "data") == 0
    few, five = open_data(str(tmp_path / "data")), open_data(str(archive))
    assert requested_settings(TrainOptions(), few).fold == "all"
    assert requested_settings(TrainOptions(fold=0), few).fold == 0
    assert requested_settings(TrainOptions(), five).fold == 0


def teacher_that_sees(config, mask, monkeypatch):
    """A teacher whose network is sure of `mask`, whatever it is shown."""
    teacher = Teacher(config, find_backend(), mask.shape)
    classes = np.eye(len(config.targets.labels), dtype=np.float32)
    monkeypatch.setattr(teacher, "_probabilities", lambda *_: classes[mask])
    return teacher


@pytest.fixture(scope="module")
def two_labels(tmp_path_factory):
    """Every case has label 1, and half of them label 2."""
    folder, rows = tmp_path_factory.mktemp("two"), []
    for seed in range(6):
        image, mask = volumes(seed)
        mask[-2:, -2:, -2:] = 2 * (seed % 2)
        rows.append(add_case(folder, f"c{seed}", image, mask))
    rows.append(
        {"case": "u", "image": save(folder / "u.nii", volumes(9)[0]), "split": "unlabelled"}
    )
    assert convert(rows, folder / "data") == 0
    return configured(folder / "data", fold="all")[1], records(folder / "data")["u"]


def test_a_mask_that_lacks_an_organ_is_not_used_and_a_rare_label_is_not_taught_as_absent(
    two_labels, monkeypatch
):
    config, record = two_labels
    mask = volumes(9)[1]

    def labelled(mask):
        return teacher_that_sees(config, mask, monkeypatch).label(CaseToLabel(record, {}, False))

    organ_only, lesion_only, empty = map(labelled, (mask, 2 * mask, 0 * mask))
    assert (organ_only.certainty, lesion_only.certainty, empty.certainty) == (1, 0, 0)
    assert organ_only.volume.unknown.tolist() == [0, 0, 1]
    np.testing.assert_array_equal(organ_only.volume.label, mask)


def test_only_an_organ_loses_its_second_piece(two_labels, monkeypatch):
    config, record = two_labels
    config = replace(config, surveyed=replace(config.surveyed, organs=(1,)))
    mask = np.zeros(record.label.shape, np.uint8)
    mask[1:5, 1:5, 1:5], mask[8:11, 1:4, 1:4], mask[8:10, 8:10, 6:8] = 1, 2, 2
    stray = mask.copy()
    stray[1:3, 8:10, 6:8] = 1
    result = teacher_that_sees(config, stray, monkeypatch).label(CaseToLabel(record, {}, False))
    np.testing.assert_array_equal(result.volume.label, mask)
    assert result.certainty == pytest.approx(64 / 72)


def test_the_least_certain_masks_are_left_out():
    def kept(*certainties):
        return self_training._trusted([ModelLabelled(n, c) for n, c in enumerate(certainties)])

    assert kept(0.9, 0.6, 0.88, 0.0, 0.85) == [0, 2, 4]
    assert kept(0.3, 0.31, 0.3) == []


def partly_annotated(folder, annotated):
    rows = []
    for seed in range(3):
        image, mask = volumes(seed, (30, 30, 12))
        rows.append(add_case(folder, f"c{seed}", image, np.where(annotated, mask, 2).astype("u1")))
    (folder / "labels.json").write_text(json.dumps({"box": 1, "ignore": 2}))
    assert convert(rows, folder / "data", "--labels", folder / "labels.json") == 0
    return configured(folder / "data", fold="all", patch=(30, 30, 12))[1]


def test_scribbles_are_completed_and_what_no_stroke_touches_is_background(tmp_path, monkeypatch):
    strokes = np.zeros((30, 30, 12), bool)
    strokes[::8, :, ::2] = True
    config = partly_annotated(tmp_path, strokes)
    assert config.surveyed.is_scribbled and config.settings.self_training.share == 0.6
    assert config.surveyed.labels[1].usual_ml is None

    truth = volumes(0, (30, 30, 12))[1]
    seen = truth.copy()
    seen[26:29, 26:29, 9:11] = 1
    seen[np.unravel_index(np.argmax(strokes * truth), truth.shape)] = 0
    record = records(tmp_path / "data")["c0"]
    result = teacher_that_sees(config, seen, monkeypatch).label(CaseToLabel(record, {}, True))
    np.testing.assert_array_equal(result.volume.label, truth)
    assert UNLABELLED not in result.volume.label


def test_strokes_show_how_many_pieces_there_are_and_about_how_large():
    square = [(x, y, z) for x in range(10) for y in (0, 9) for z in range(4)]
    places = np.array([*square, (60, 60, 2), (61, 60, 2)])
    assert sorted(marked_pieces(places, (1, 1, 5), 5)) == [2, 400]


def test_a_stroke_never_reaches_the_next_thick_slice():
    slices = np.full((4, 4, 3), UNLABELLED, np.uint8)
    slices[0, :, 0], slices[2, :, 1] = 1, 2
    stored = slices[..., [0, 0, 1, 2, 2]]
    back = Scale((1, 1, 6), (1, 1, 10)).classes(stored, UNLABELLED, mix_slices=False)
    np.testing.assert_array_equal(back, slices)


def test_far_from_every_stroke_is_background(tmp_path):
    strokes = np.zeros((30, 30, 12), bool)
    strokes[1:21:4, 1:21, 1:9] = True
    config = partly_annotated(tmp_path, strokes)
    _, label, _ = at_run_spacing(records(tmp_path / "data")["c0"], config)
    assert (label[26:] == 0).all() and (label[18:24, :25] == UNLABELLED).all()


def test_whole_annotated_slices_are_no_scribbles(tmp_path):
    slices = np.zeros((30, 30, 12), bool)
    slices[:, :, ::4] = True
    config = partly_annotated(tmp_path, slices)
    assert not config.surveyed.is_scribbled and config.settings.self_training is None
