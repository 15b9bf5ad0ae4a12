"""The real Beam graph, from files to shards, and the commands that read them."""

import gzip
import json
import subprocess
import sys

import nibabel
import numpy as np
import pytest

import prep
import prep.cli
from prep.job import settings
from prep.outputs import Outputs
from tests.helpers import (
    AFFINE,
    add_case,
    cohort,
    command,
    convert,
    findings,
    folds,
    read_json,
    records,
    volumes,
    world_centre,
    write_csv,
)


@pytest.fixture
def data(tmp_path):
    return tmp_path / "data"


def run(*arguments):
    return prep.cli.main(list(map(str, arguments)))


def test_bad_cases_are_named_and_the_others_converted(tmp_path, data, capsys):
    rows = cohort(tmp_path, 6)
    image, mask = volumes(9)
    (tmp_path / "c01.nii.gz").write_bytes((tmp_path / "c01.nii.gz").read_bytes()[:900])
    (tmp_path / "c02_mask.nii.gz").unlink()
    rows += [
        add_case(tmp_path, "negative", image, mask * 0),
        add_case(tmp_path, "long", image[:, :, :9], mask),
        add_case(tmp_path, "two", np.stack([image, image], axis=-1), mask),
        add_case(tmp_path, "metres", image + 1, mask, AFFINE * [1000, 1000, 1000, 1]),
    ]
    assert convert(rows, data) == 3
    reasons = {
        entry["case"]: entry["reason"] for entry in read_json(data / "manifest.json")["rejected"]
    }
    expected = {
        "c01": "truncated",
        "c02": "missing",
        "long": "14 × 12 × 9",
        "two": "2 channels",
        "metres": "over the limit",
    }
    assert reasons.keys() == expected.keys()
    errors = capsys.readouterr().err
    for case, cause in expected.items():
        assert cause in reasons[case] and f"rejected: case {case}: {reasons[case]}" in errors
    assert sorted(records(data)) == ["c00", "c03", "c04", "c05", "negative"]
    assert convert(rows, data, "--max-rejected", 5) == 0


def test_one_case_converts_and_none_is_still_explained(tmp_path, data):
    rows = cohort(tmp_path, 1)
    assert convert(rows, data) == 0 and folds(data) == {"c00": 0}
    (tmp_path / "c00.nii.gz").unlink()
    assert convert(rows, data) == 2 and folds(data) == {"c00": 0}
    assert convert(rows, tmp_path / "fresh") == 3
    assert read_json(tmp_path / "fresh/manifest.json")["rejected"][0]["case"] == "c00"


def test_the_plan_follows_the_data(tmp_path, data, capsys):
    rows = []
    for seed, z in enumerate((2, 2, 4)):
        image, mask = volumes(seed, value=17)
        channels = np.stack([(image - 20) * 5 - 1000, image], axis=-1)
        rows.append(add_case(tmp_path, f"c{seed}", channels, mask, np.diag([1, 1, z, 1.0])))
    assert convert(rows, data) == 0
    plan = read_json(data / "plan.json")
    assert plan["spacing_mm"] == [1, 1, 2]
    assert [channel["normalisation"] for channel in plan["channels"]] == ["ct", "zscore"]
    assert [label["value"] for label in plan["labels"]] == [0, 17]
    assert "Inferred to be CT" in capsys.readouterr().out
    assert records(data)["c2"].image.shape == (14, 12, 20, 2)

    (tmp_path / "labels.json").write_text('{"17": "kidney", "20": "cyst"}')
    flags = "--modality", "MRI", "--labels", tmp_path / "labels.json"
    assert convert(rows, data, *flags) == 2 and "--replan" in capsys.readouterr().err
    assert convert(rows, data, *flags, "--replan") == 0
    plan = read_json(data / "plan.json")
    assert [channel["normalisation"] for channel in plan["channels"]] == ["zscore", "zscore"]
    assert [label["name"] for label in plan["labels"]] == ["background", "kidney", "cyst"]


def test_patients_copies_and_splits_decide_the_folds(tmp_path, data):
    rows = [row | {"patient": f"p{n // 2}"} for n, row in enumerate(cohort(tmp_path, 10))]
    rows.append(add_case(tmp_path, "copy", *volumes(3), patient="other"))
    assert convert(rows, data) == 0
    found = folds(data)
    assert found["c02"] == found["c03"] == found["copy"] and set(found.values()) == set(range(5))
    assert [(entry["case"], entry["code"]) for entry in findings(data)] == [("copy", "duplicate")]
    ids = sorted(found)
    (tmp_path / "splits.json").write_text(
        json.dumps([{"val": ids[:2], "train": ids[2:]}, {"val": ids[2:], "train": ids[:2]}])
    )
    assert convert(rows, data, "--splits", tmp_path / "splits.json") == 0
    assert folds(data) == {id: int(id not in ids[:2]) for id in ids}


def test_a_label_that_resampling_erases_is_reported_on_every_run(tmp_path, data):
    image, mask = volumes(9, (42, 36, 30))
    mask[30, 30, 27] = 2
    rows = [
        *cohort(tmp_path, 2),
        add_case(tmp_path, "fine", image, mask, AFFINE * [1 / 3, 1 / 3, 1 / 3, 1]),
    ]
    missing = "of 3 masks, some labels are missing: label 2 from 2. There they are taught as absent"
    for _ in range(2):
        assert convert(rows, data) == 0
        assert [(entry["case"], entry["cause"]) for entry in findings(data)] == [
            ("", missing),
            ("fine", "resampling erased the label 2"),
        ]


def test_records_hold_no_path_and_no_patient_name(tmp_path, data):
    rows = [
        add_case(
            tmp_path, "Müller 肺 [1]", *volumes(), patient="Jane Doe", age="63", secret="hidden"
        )
    ]
    assert convert(rows, data, "--drop-columns", "secret") == 0
    content = gzip.decompress(next((data / "shards").iterdir()).read_bytes())
    assert not any(
        text in content for text in (b"Jane", b"hidden", b".nii", tmp_path.name.encode())
    )
    assert records(data)["Müller 肺 [1]"].covariates == {"age": "63"}


def test_verify_names_each_damaged_shard_and_conversion_mends_them(tmp_path, data, capsys):
    rows = cohort(tmp_path, 4)
    assert convert(rows, data) == 0 and run("verify", "--data", data) == 0
    cut, gone, flipped, sound = sorted((data / "shards").iterdir())
    cut.write_bytes(cut.read_bytes()[:-20])
    gone.unlink()
    content = bytearray(flipped.read_bytes())
    content[len(content) // 2] ^= 1
    flipped.write_bytes(content)
    capsys.readouterr()
    assert run("verify", "--data", data) == 2
    errors = capsys.readouterr().err
    assert all(path.name in errors for path in (cut, gone, flipped)) and sound.name not in errors
    flipped.unlink()
    assert convert(rows, data) == 0 and run("verify", "--data", data) == 0


def test_extract_writes_what_is_stored(tmp_path, data, capsys):
    assert convert(cohort(tmp_path, 2), data) == 0
    assert run("extract", "--data", data, "--case", "c01", "--output", tmp_path / "out") == 0
    record = records(data)["c01"]
    for name, stored in (("image", record.image[..., 0]), ("label", record.label)):
        written = nibabel.load(tmp_path / f"out/{name}.nii.gz")
        np.testing.assert_array_equal(written.dataobj, stored)
        np.testing.assert_allclose(written.affine, AFFINE)
    assert run("extract", "--data", data, "--case", "c1", "--output", tmp_path / "out") == 2
    assert "It has c01" in capsys.readouterr().err


def test_source_is_listed_and_the_outputs_claimed_once(tmp_path, data, monkeypatch):
    calls, list_source, claim = [], settings.list_source, Outputs.claim
    monkeypatch.setattr(
        settings, "list_source", lambda *a, **k: calls.append("list") or list_source(*a, **k)
    )
    monkeypatch.setattr(Outputs, "claim", lambda *a, **k: calls.append("claim") or claim(*a, **k))
    assert convert(cohort(tmp_path, 2), data, "--overwrite") == 0 and calls == ["claim", "list"]


def test_check_audits_without_converting(tmp_path, data):
    source = write_csv(
        tmp_path / "cases.csv",
        [*cohort(tmp_path, 2), {"case": "gone", "image": "x.nii", "label": "y.nii"}],
    )
    assert run("check", "--input", source, "--output", data) == 3
    assert [entry["case"] for entry in findings(data)] == ["gone"]
    assert {path.name for path in data.glob("[!.]*")} == {
        "findings.csv",
        "proposed-plan.json",
        "report.html",
        "surveys",
    }


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--split", "x.json"], "neither voxshard nor Beam knows --split x.json"),
        (["--splits", "absent.json"], "absent.json does not exist"),
        (["--modality", "CT,MRI"], "2 modalities are declared"),
        (["--direct_num_workers", "many"], "invalid int value"),
        (["--runner", "PrismRunner"], "not supported"),
    ],
)
def test_mistakes_end_in_a_message(tmp_path, data, capsys, flags, message):
    assert convert(cohort(tmp_path, 1), data, *flags) == 2
    assert message in capsys.readouterr().err and not (data / "manifest.json").exists()


def test_a_data_set_from_a_later_release_is_refused(tmp_path, data, capsys):
    assert convert(cohort(tmp_path, 1), data) == 0
    (data / "manifest.json").write_text('{"format_version": 99}')
    assert run("verify", "--data", data) == 2 and "Upgrade voxshard" in capsys.readouterr().err


def test_direct_runner_uses_no_network_and_no_tensorflow(tmp_path, data):
    script = """
import sys
def refuse(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo", "urllib.Request"):
        raise SystemExit(event)
sys.addaudithook(refuse)
import prep
result = prep.convert(sys.argv[1], sys.argv[2], beam_arguments=["--runner", "DirectRunner"])
assert result.cases == 2 and not {"tensorflow", "keras", "train"} & sys.modules.keys()
"""
    subprocess.run(
        [
            sys.executable,
            "-c",
            script,
            write_csv(tmp_path / "cases.csv", cohort(tmp_path, 2)),
            data,
        ],
        check=True,
    )
    assert sorted(records(data)) == ["c00", "c01"]


@pytest.mark.parametrize("words", [["prep"], ["prep", "check"], ["train"], ["train", "predict"]])
def test_help_loads_nothing_heavy(words):
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *command(*words, "--help")[1:]],
        capture_output=True,
        text=True,
        check=True,
    )
    assert "usage:" in done.stdout
    assert not any(name in done.stderr for name in ("numpy", "apache_beam", "tensorflow"))


def test_a_local_conversion_loads_no_cloud_library(tmp_path):
    source = write_csv(tmp_path / "cases.csv", cohort(tmp_path, 2))
    words = command("prep", "--input", source, "--output", tmp_path / "data")[1:]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *words], capture_output=True, text=True, check=True
    )
    assert "apache_beam.transforms" in done.stderr and "2 cases in" in done.stdout
    for name in ("botocore", "google.cloud.storage", "google.cloud.bigquery", "pyarrow.lib"):
        assert name not in done.stderr


def test_sarcoma_masks_stay_where_their_sources_are(real_data, data):
    source = real_data / "soft-tissue-sarcoma"
    result = prep.convert(source, data, image_patterns=["CT_image*"], label_pattern="CT_mask*")
    assert (result.cases, result.rejected, result.plan.channels[0].normalisation) == (8, 0, "ct")
    for id, record in records(data).items():
        mask = nibabel.load(source / id / "CT_mask.nii.gz")
        gap = world_centre(record.label, record.grid.affine) - world_centre(
            mask.dataobj, mask.affine
        )
        assert np.abs(gap / record.grid.spacing_mm).max() < 0.5


def test_hippocampus_converts_with_the_published_folds(real_data, data):
    splits = real_data / "Task04_Hippocampus_splits.json"
    result = prep.convert(real_data / "Task04_Hippocampus", data, splits=splits)
    assert (result.cases, result.findings, result.plan.suggested.patch) == (260, (), (40, 56, 40))
    assert folds(data) == {
        id: fold for fold, split in enumerate(read_json(splits)) for id in split["val"]
    }


def test_a_negative_case_leaves_the_ct_window_alone(tmp_path):
    image, mask = volumes()
    rows = [
        add_case(tmp_path, "positive", image, mask),
        add_case(tmp_path, "negative", image - np.int16(1000), 0 * mask),
    ]
    assert convert(rows, tmp_path / "data", "--modality", "CT") == 0
    window = read_json(tmp_path / "data/plan.json")["channels"][0]["window"]
    assert window["mean"] == pytest.approx(image[mask > 0].mean(), abs=0.01)


def test_a_fold_column_that_marks_only_the_held_out_cases(tmp_path):
    first, *others = cohort(tmp_path, 3)
    assert convert([first | {"fold": 0}, *others], tmp_path / "data") == 0
    assert folds(tmp_path / "data") == {"c00": 0, "c01": -1, "c02": -1}
    assert [entry["code"] for entry in findings(tmp_path / "data")] == ["not-in-splits"]
