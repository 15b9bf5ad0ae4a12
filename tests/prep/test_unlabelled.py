"""Scans with no mask: their shards, which folds may train on them, and how they get a mask."""

import itertools
import shutil

import nibabel
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import prep
import prep.cli
from prep.cohort.cache import SurveyedCase
from prep.cohort.patients import patient_groups, related_groups
from prep.cohort.sketch import near_copies, sketch_of
from prep.core.grid import ALL_ORIENTATIONS, bounding_box, whole
from prep.core.manifest import NO_MASK, TEST, read_manifest
from prep.core.storage import Storage
from prep.sources.case import Case, ListingOptions
from prep.sources.listing import list_source
from prep.sources.unlabelled import original_cases
from tests.dicom_files import Series, ct, planned_case
from tests.helpers import AFFINE, cohort, contents, convert, records, save, volumes, write_csv
from tests.prep.summaries import surveyed
from tests.prep.test_identity import assert_nowhere


def manifest_of(data):
    return read_manifest(Storage(), str(data))


def archive(folder, seeds):
    for seed in seeds:
        save(folder / f"u{seed}.nii.gz", volumes(seed)[0])
    return folder


def run(tmp_path, rows, unlabelled="archive", **options):
    source = write_csv(tmp_path / "cases.csv", rows) if isinstance(rows, list) else rows
    scans = unlabelled and tmp_path / unlabelled
    return prep.convert(source, tmp_path / "data", unlabelled=scans, workers=1, **options)


def test_they_get_shards_of_their_own_and_change_nothing_else(tmp_path):
    rows, data = cohort(tmp_path, 3), tmp_path / "data"
    rows = [row | {"patient": row["case"], "split": ""} for row in rows]
    run(tmp_path, rows, None)
    alone = manifest_of(data)
    archive(tmp_path / "archive", [20, 21])
    save(tmp_path / "archive/coarse.nii.gz", volumes(22, (10, 9, 8))[0], AFFINE * [1.5, 1.5, 1, 1])
    save(tmp_path / "a.nii.gz", volumes(23)[0])
    rows.append({"case": "a", "image": "a.nii.gz", "split": "Unlabeled", "patient": "c01"})
    rows.append({"case": "lost", "image": save(tmp_path / "lost.nii.gz", volumes(24)[0])})
    result = run(tmp_path, rows, replan=True)
    manifest = manifest_of(data)
    assert (manifest.shards, manifest.plan) == (alone.shards, alone.plan)
    assert [(r.case, r.code) for r in manifest.rejected] == [("lost", "missing-file")]
    assert (result.cases, result.unlabelled) == (3, 4)
    assert result.changes.added == ("a", "coarse", "u20", "u21")
    assert manifest.withheld == {"a": (manifest.folds_by_case["c01"],)}
    record = records(data)["coarse"]
    assert record.image.shape == (15, 14, 8, 1) and record.fold == NO_MASK
    assert (record.label == 255).all() and (record.source_label() == 255).all()
    assert record.locations.shape == (0, 4) and abs(record.image.mean()) < 0.1
    (shard,) = manifest.unlabelled
    assert len(list(tf.data.TFRecordDataset(str(data / shard.path), "GZIP"))) == 4
    found = original_cases(Storage(), manifest)
    assert found["a"].images == (str(tmp_path / "a.nii.gz"),) and len(found) == 4
    (tmp_path / "archive").rename(tmp_path / "moved")
    assert len(original_cases(Storage(), manifest, str(tmp_path / "moved"))) == 3
    with pytest.raises(prep.UsageError, match="has labelled cases"):
        run(tmp_path, None, "moved")
    assert manifest_of(data) == manifest


def test_no_fold_trains_on_its_own_or_a_test_patient_even_one_set_aside(tmp_path):
    rows = [row | {"fold": n} for n, row in enumerate(cohort(tmp_path, 5))]
    rows[4]["fold"] = "test"
    scans, data = archive(tmp_path / "archive", [20]), tmp_path / "data"
    save(scans / "c0_followup.nii.gz", volumes(21)[0])
    save(scans / "twin.nii.gz", volumes(21)[0][::-1])
    save(scans / "c01.nii.gz", volumes(22)[0])
    save(scans / "rescaled.nii.gz", volumes(2)[0].transpose(1, 0, 2) * np.float32(0.37) + 5)
    save(scans / "copy.nii.gz", volumes(3)[0].astype(np.float32))
    save(scans / "tested.nii.gz", volumes(4)[0] * 2)
    tied = {"c0_followup": (0,), "unlabelled_c01": (1,), "rescaled": (2,), "tested": (TEST,)}

    (tmp_path / "c04_mask.nii.gz").rename(tmp_path / "kept.nii.gz")
    result = run(tmp_path, rows, exclude="c02")
    assert {f.case for f in result.findings if f.code == "duplicate"} == {"twin", "copy"}
    manifest = manifest_of(data)
    assert manifest.withheld == tied and not manifest.test
    assert set(manifest.unlabelled_shapes(0)) == {"u20", "unlabelled_c01", "rescaled"}
    assert set(manifest.unlabelled_shapes("all")) == {"u20", *tied} - {"tested"}

    (tmp_path / "c03.nii.gz").write_bytes(b"damaged")
    for _ in range(2):
        run(tmp_path, rows)
        assert manifest_of(data).withheld == tied | {"copy": (3,)}


def test_an_archive_converts_alone_and_its_scans_are_labelled_one_by_one(tmp_path, capsys):
    source, data = tmp_path / "source", tmp_path / "data"
    scans = archive(source / "images", range(20, 56))
    assert prep.cli.main(["--unlabelled", str(scans), "--output", str(data)]) == 0
    first = manifest_of(data)
    assert not first.shards and len(first.case_ids) == 36 and first.plan.label_values == (0,)
    assert "36 unlabelled scans" in (data / "report.html").read_text()

    save(source / "labels/u20.nii.gz", volumes(20, value=3)[1])
    assert convert(source, data, "--unlabelled", scans) == 0
    assert "Since the last conversion: 1 newly labelled (u20)." in capsys.readouterr().out
    second = manifest_of(data)
    assert second.plan.label_values == (0, 3) and second.plan.cohort.cases == 1

    # Under another name, and from another file.
    shutil.copy(scans / "u21.nii.gz", scans / "new.nii.gz")
    save(source / "labels/new.nii.gz", volumes(21, value=3)[1])
    save(source / "labels/u20.nii.gz", np.roll(volumes(20, value=3)[1], 1))
    result = run(tmp_path, source, "source/images")
    assert str(result.changes) == "1 corrected (u20); 1 newly labelled (new)"
    assert (result.shards_written, result.unlabelled, result.rejected) == (3, 34, 0)

    assert prep.cli.main(["prune", "--data", str(data)]) == 0
    stored = {f"shards/{path.name}" for path in data.glob("shards/*.gz")}
    assert stored == {shard.path for shard in manifest_of(data).all_shards}
    (source / "labels/u20.nii.gz").unlink()
    result = run(tmp_path, source, "source/images")
    assert (result.changes.removed, result.rejected, result.unlabelled) == (("u20",), 1, 34)


def test_another_kind_of_scan_is_named_and_left_out_unless_accepted(tmp_path):
    rows, scans = cohort(tmp_path, 3), archive(tmp_path / "archive", [20])
    save(scans / "hospital.nii.gz", 9000 - 9 * volumes(21, (42, 36, 8))[0], AFFINE / [3, 3, 1, 1])
    save(scans / "localiser.nii.gz", volumes(22, (14, 12, 3))[0], AFFINE * [1, 1, 3, 1])
    save(scans / "large.nii.gz", volumes(23)[0], AFFINE * [2, 2, 2, 1])
    save(scans / "ct.nii.gz", volumes(24)[0] * 5 - 1100)
    save(scans / "mask.nii.gz", volumes(25)[1] + 1)
    (scans / "cut.nii.gz").write_bytes((scans / "u20.nii.gz").read_bytes()[:-60])
    unlike = dict.fromkeys(["localiser", "large", "ct", "mask"], "unlike-cohort")
    run(tmp_path, rows)
    manifest = manifest_of(tmp_path / "data")
    assert {r.case: r.code for r in manifest.rejected} == unlike | {"cut": "damaged-file"}
    assert set(manifest.unlabelled_shapes(0)) == {"u20", "hospital"}
    assert run(tmp_path, rows, accept="large").changes.added == ("large",)


@pytest.mark.slow
def test_dicom_patients_are_known_in_both_sources_and_named_nowhere(tmp_path):
    for patient in range(2):
        planned_case(tmp_path / f"pacs/Secretname{patient}", patient)
    for patient, name in ((1, "Doe_Jo"), (2, "Poe_Al")):
        Series(patient, study=5).slices(tmp_path / "archive" / name, ct(50 + patient))
    shutil.copytree(tmp_path / "pacs/Secretname0", tmp_path / "archive/Roe_Ann")
    result = run(tmp_path, tmp_path / "pacs", structures="liver=Liver")
    assert (result.cases, result.unlabelled, result.rejected) == (2, 2, 0)
    manifest = manifest_of(tmp_path / "data")
    ((id, (fold,)),) = manifest.withheld.items()
    assert original_cases(Storage(), manifest)[id].place == str(tmp_path / "archive/Doe_Jo")
    (held_out,) = (shard for shard in manifest.shards if shard.fold == fold)
    code = held_out.fingerprints[held_out.cases[0]][-1]
    assert code.startswith("patient-") and code in manifest.unlabelled[0].fingerprints[id]
    assert_nowhere(("Secretname", "Doe_Jo", "Poe_Al", "Roe_Ann", "MRN7700"), tmp_path / "data")


def test_a_second_table_keeps_the_channels_order_and_its_personal_columns_out(tmp_path):
    rows = [
        {"case": row["case"], "image_t2": row["image"], "label": row["label"], "age": 60}
        | {"image_t1": save(tmp_path / f"t1-{n}.nii.gz", volumes(30 + n)[0]), "notes": "a"}
        for n, row in enumerate(cohort(tmp_path, 2))
    ]
    t1, t2 = (save(tmp_path / f"{seed}.nii.gz", volumes(seed)[0]) for seed in (40, 41))
    row = {"case": "u", "image_t1": t1, "image_t2": t2, "age": 50, "name": "Roe Ann"}
    write_csv(tmp_path / "archive.csv", [row])
    run(tmp_path, rows, "archive.csv", drop_columns=["notes"])
    record = records(tmp_path / "data")["u"]
    assert record.covariates == {"age": "50"}
    assert np.corrcoef(record.image[..., 0].ravel(), volumes(41)[0].ravel())[0, 1] > 0.999


@pytest.mark.parametrize(
    ("names", "channels"),
    [
        (["site{n}/a{n}", "site{n}/b{n}{n}"], 1),
        (["sub-0{n}/anat/sub-0{n}_T1w", "sub-1{n}/anat/sub-1{n}_T1w"], 1),
        ([f"patient{{n}}/patient{{n}}_{part}" for part in ("4d", "frame01", "frame1{n}")], 1),
        (["a{n}_0000", "a{n}_0001", "b{n}_0000", "b{n}_0001"], 2),
        (["scan_000{n}", "scan_001{n}"], 1),
    ],
)
def test_archives_are_listed_as_they_lie(tmp_path, names, channels):
    for number, name in itertools.product(range(3), names):
        save(tmp_path / f"{name.format(n=number)}.nii.gz", volumes()[0])
    source = list_source(Storage(), "", ListingOptions(unlabelled=str(tmp_path)))
    assert [(len(case.images), case.fault) for case in source.cases] == [(channels, None)] * 6


@pytest.mark.slow
def test_dask_gives_the_same_data_set(tmp_path):
    rows, flags = cohort(tmp_path, 3), ("--unlabelled", archive(tmp_path / "archive", [20, 21]))
    assert convert(rows, tmp_path / "here", *flags) == 0
    assert convert(rows, tmp_path / "dask", *flags, "--runner=DaskRunner", "--workers=1") == 0
    assert manifest_of(tmp_path / "here") == manifest_of(tmp_path / "dask")
    assert contents(tmp_path / "here/shards") == contents(tmp_path / "dask/shards")


@pytest.mark.slow
def test_three_hippocampi_admit_the_others_and_no_head_or_thigh(tmp_path, real_data):
    task = real_data / "Task04_Hippocampus"
    images = sorted(task.glob("imagesTr/h*"))
    rows = [{"case": p.name, "image": p, "label": task / "labelsTr" / p.name} for p in images[:3]]
    others = [min(real_data.glob("head-and-neck/imagesTr/*"))]
    others += real_data.glob("soft-tissue-sarcoma/STS_019/*_image.nii.gz")
    scans = [{"case": f"scan{n}", "image": path} for n, path in enumerate(others + images[3::4])]
    save(tmp_path / "z.nii", nibabel.load(images[0]).get_fdata()[::-1] / 7 - 3, np.eye(4))
    write_csv(tmp_path / "archive.csv", [*scans, {"case": "z", "image": "z.nii"}])
    run(tmp_path, rows, "archive.csv")
    manifest = manifest_of(tmp_path / "data")
    assert [rejected.case for rejected in manifest.rejected] == ["scan0", "scan1", "scan2"]
    assert manifest.withheld == {"z": (manifest.folds_by_case[images[0].name],)}


@pytest.mark.parametrize(
    ("labelled", "unlabelled", "are_related"),
    [
        ("patient001_frame01", "Patient1_frame12", True),
        ("acdc_patient001", "patient001_ES", True),
        ("P007", "p7-followup", True),
        ("patient001_frame01", "patient010_frame01", False),
        ("site1_003", "site1_004", False),
        ("liver_003", "liver_004", False),
    ],
)
def test_ids_show_a_patient_in_two_sources(labelled, unlabelled, are_related):
    first, second, third = (
        SurveyedCase(Case(id, ()), "", None, ()) for id in (labelled, unlabelled, "other")
    )
    assert len(related_groups([first, third], [second])) == 3 - are_related


def test_only_a_patients_number_in_their_ids_groups_labelled_cases():
    ids = [f"patient{n}_frame{frame}" for n in range(3) for frame in range(2)]
    assert patient_groups(list(map(surveyed, ids)))[0] == [ids[:2], ids[2:4], ids[4:]]
    for ids in ([f"sub_2024_{n}" for n in range(6)], ["case1_a", "case1_b"]):
        assert len(patient_groups(list(map(surveyed, ids)))[0]) == len(ids)


@given(st.integers(0, 99), st.sampled_from(ALL_ORIENTATIONS), st.floats(0.01, 1e6), st.booleans())
def test_a_turned_rescaled_or_resampled_copy_is_known_and_no_other(seed, turn, scale, resamples):
    def scan(seed):
        noise = np.random.default_rng(seed).normal(size=(30, 26, 20))
        return np.pad(ndimage.gaussian_filter(noise, 2), 3).astype(np.float32)

    def sketch(voxels):
        box = bounding_box(voxels) or whole(voxels.shape)
        return sketch_of(voxels[box], box, voxels.shape)

    copy = turn.apply(scan(seed) + 1) * np.float32(scale)
    if resamples:
        copy = ndimage.zoom(copy, 1.5, grid_mode=True, mode="nearest")
    scans = {"copy": sketch(copy), "a": sketch(scan(100)), "b": sketch(scan(101))}
    assert list(near_copies(scans, {"original": sketch(scan(seed))})) == [("copy", "original")]
