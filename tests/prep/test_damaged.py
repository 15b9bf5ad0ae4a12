"""Files that lie about themselves, and readers that crash or hang."""

import io
import json
import os
import re
from pathlib import Path

import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from PIL import Image
from pydicom import uid

import prep.cli
from prep.core.storage import Storage
from prep.io import reader_process
from prep.io.dicom.header import HeaderReader
from prep.io.dicom.pixels import has_size
from tests.dicom_files import Series, ct, ras, two_organs
from tests.helpers import (
    assert_same_record,
    cohort,
    convert,
    findings,
    read_json,
    record_of,
    records,
    rejection,
    save,
    survey,
    volumes,
)


def itk_file(path, packed=False):
    image = sitk.ReadImage(save(path.parent / "seed.nii", ct(), ras()))
    sitk.WriteImage(image, path, packed)
    return str(path), save(path.parent / "mask.nii", two_organs(), ras())


def edit(path, old, new):
    path.write_bytes(re.sub(old, new, path.read_bytes(), count=1))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("suffix", ["mha", "mhd", "nrrd", "nhdr"])
def test_voxels_must_be_as_many_as_the_header_says(tmp_path, suffix, packed):
    for slices, words in ((6, ""), (5, "more than"), (7, "only 3,420 of"), (8000, "only 3,420 of")):
        image, _ = itk_file(path := tmp_path / f"a.{suffix}", packed)
        edit(path, rb"19 15 6\n", b"19 15 %d\n" % slices)
        mask = save(tmp_path / "mask.nii", np.ones((19, 15, slices), np.uint8), ras())
        assert words in rejection(image, mask).cause if words else survey(image, mask).summary


@pytest.mark.parametrize("syntax", [None, uid.RLELossless])
@pytest.mark.parametrize("rows", [14, 16, 8000])
def test_dicom_pixels_must_be_as_many_as_the_header_says(tmp_path, syntax, rows):
    for path in os.scandir(Series().slices(tmp_path / "series", ct())):
        data = pydicom.dcmread(path)
        if syntax:
            data.compress(syntax)
        data.Rows = rows
        data.save_as(path.path)
    mask = save(tmp_path / "mask.nii", np.ones((19, rows, 6), np.uint8), ras())
    assert "header" in rejection(str(tmp_path / "series"), mask).cause


@pytest.mark.parametrize("kind", ["JPEG", "JPEG2000"])
def test_a_compressed_frame_tells_its_size(kind):
    content = io.BytesIO()
    Image.new("L", (19, 15)).save(content, kind)
    assert [has_size(content.getvalue(), False, *size) for size in ((15, 19), (19, 15))] == [
        True,
        False,
    ]


def test_a_deflated_dicom_file_is_measured_before_it_is_inflated(tmp_path, monkeypatch):
    path = Series().multiframe(tmp_path / "a.dcm", list(ct().transpose(2, 0, 1)), range(6))
    data, mask = pydicom.dcmread(path), save(tmp_path / "mask.nii", two_organs(), ras())
    data.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    data.save_as(path)
    assert survey(path, mask).summary
    monkeypatch.setattr("prep.io.dicom.file.MAX_INFLATED_BYTES", 3000)
    assert rejection(path, mask).code == "too-large"
    assert HeaderReader(Storage(), ())(path)[0].what == "a DICOM file that is too large"


def test_impossible_files_cost_only_their_cases(tmp_path):
    source = tmp_path / "source"
    for name in ("fine", "axes", "loop", "pipe", "outside", "attached", "shared"):
        itk_file(source / name / ("image.mha" if name in ("axes", "attached") else "image.mhd"))
        (source / name / "seed.nii").unlink()
    edit(source / "axes/image.mha", b"NDims = 3", b"NDims = 5000")
    (source / "loop/image.mhd").unlink()
    (source / "loop/image.mhd").symlink_to("image.mhd")
    (source / "pipe/image.raw").rename(tmp_path / "secret.raw")
    os.mkfifo(source / "pipe/image.raw")
    edit(source / "outside/image.mhd", b"image.raw", b"../../secret.raw")
    edit(source / "attached/image.mha", b"LOCAL", bytes(tmp_path / "secret.raw"))
    edit(source / "shared/image.mhd", b"image.raw", b"../fine/image.raw")
    assert convert(source, tmp_path / "data") == 3
    rejected = {
        row["case"]: row["cause"]
        for row in findings(tmp_path / "data")
        if row["severity"] == "rejected"
    }
    assert set(records(tmp_path / "data")) == {"fine", "shared"}
    assert "'5000' as its number of axes" in rejected["axes"]
    assert all("no regular file" in rejected[name] for name in ("loop", "pipe"))
    assert all("outside its folder" in rejected[name] for name in ("outside", "attached"))


def test_a_data_file_named_by_an_attached_header_counts_in_the_cache(tmp_path):
    _, mask = itk_file(tmp_path / "a.nhdr")
    rows = [
        {"case": "a", "image": (tmp_path / "a.nhdr").rename(tmp_path / "a.nrrd"), "label": mask}
    ]
    images = []
    for seed in (0, 1):
        (tmp_path / "a.raw").write_bytes(ct(seed).tobytes("F"))
        assert convert(rows, tmp_path / "data") == 0
        images.append(records(tmp_path / "data")["a"].image)
    assert (images[0] != images[1]).any()


@pytest.mark.parametrize(
    ("fault", "words"),
    [("os.abort()", "crashed"), ("ctypes.PyDLL(None).pause()", "gave no answer")],
)
def test_a_reader_that_crashes_or_hangs_costs_one_case(tmp_path, monkeypatch, fault, words):
    script = Path(reader_process._SCRIPT).read_text()
    line = "    reader = sitk.ImageFileReader()\n"
    faulty = script.replace(line, f"    import ctypes\n    if 'bad' in path: {fault}\n{line}")
    (tmp_path / "child.py").write_text(faulty)
    rows = [
        dict(zip(("image", "label"), itk_file(tmp_path / f"{n}.mha"), strict=True), case=n)
        for n in ("bad", "good")
    ]
    reader_process._end_all()
    with monkeypatch.context() as patch:
        patch.setattr(reader_process, "_SCRIPT", str(tmp_path / "child.py"))
        patch.setattr(reader_process, "_SECONDS", 2)
        assert convert(rows, tmp_path / "data") == 3
        reader_process._end_all()
    (finding,) = findings(tmp_path / "data")
    assert finding["case"] == "bad" and words in finding["cause"]
    assert convert(rows, tmp_path / "data") == 0, "the failure must not be cached"


@pytest.mark.parametrize(
    ("labels", "flags", "words"),
    [
        ('{"a":' * 5000 + "1" + "}" * 5000, (), "nested too deeply"),
        ('{"4294967296": "liver"}', (), "4,294,967,295"),
        ('{"1": "liver"}', ("--workers", 10**9), "over the limit of 1,024"),
    ],
    ids=["nested", "label", "workers"],
)
def test_absurd_options_get_a_message(tmp_path, capsys, labels, flags, words):
    (tmp_path / "labels.json").write_text(labels)
    assert (
        convert(
            cohort(tmp_path, 1), tmp_path / "data", "--labels", tmp_path / "labels.json", *flags
        )
        == 2
    )
    assert words in capsys.readouterr().err


def test_verify_fails_on_a_manifest_that_contradicts_itself(tmp_path, capsys):
    data, rows = tmp_path / "data", cohort(tmp_path, 2)
    assert convert(rows, data) == 0
    whole = read_json(data / "manifest.json")
    first, second = whole["shards"]
    for shards, words in (
        ([first, second, first], "more than once"),
        ([first | {"fold": 5}, second], "fold 5, which does not exist"),
        ([first | {"path": "../" + first["path"]}], "does not lie in shards/"),
    ):
        (data / "manifest.json").write_text(json.dumps(whole | {"shards": shards}))
        assert prep.cli.main(["verify", "--data", str(data)]) == 2
        assert words in capsys.readouterr().err
    assert convert(rows, data, "--overwrite") == 0 and read_json(data / "manifest.json") == whole


def test_our_own_folders_inside_the_source_are_no_cases(tmp_path):
    for n in range(2):
        for name, voxels in zip(("image", "mask"), volumes(n), strict=True):
            save(tmp_path / f"p{n}/{name}.nii.gz", voxels)
    for output in ("data", "data", "more/data", "again", "data"):
        assert convert(tmp_path, tmp_path / output) == 0
        assert findings(tmp_path / output) == [] and set(records(tmp_path / output)) == {"p0", "p1"}
    look = ["extract", "--data", str(tmp_path / "data"), "--case", "p0", "--output"]
    assert prep.cli.main([*look, str(tmp_path / "look")]) == 0
    for name in (".lock", "volumes.csv", "rejected.csv"):  # As predict leaves in a case's folder.
        (tmp_path / "p1" / name).touch()
    assert convert(tmp_path, tmp_path / "data") == 0 and set(records(tmp_path / "data")) == {
        "p0",
        "p1",
    }


@pytest.mark.parametrize(
    ("suffix", "key"), [("mhd", b"Dimension = 3D"), ("nhdr", b"Dimension:=3D")]
)
def test_a_range_of_numbered_files_and_a_users_own_keys_are_no_faults(tmp_path, suffix, key):
    image, mask = itk_file(path := tmp_path / f"a.{suffix}")
    for z in range(9):
        (tmp_path / f"s{z}.raw").write_bytes(ct()[:, :, (z - 2) % 6].tobytes("F"))
    edit(path, rb"(ElementDataFile = |data file: )a.raw", key + rb"\n\1s%d.raw 2 7 1")
    assert_same_record(record_of(image, mask), record_of(str(tmp_path / "seed.nii"), mask))
