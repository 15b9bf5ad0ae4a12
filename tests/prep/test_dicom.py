"""Series and enhanced files become the volume that a plain file of the same voxels gives."""

import io
import logging
import shutil
import sys
import threading
import warnings

import jpeg_ls
import numpy as np
import pydicom
import pytest
import SimpleITK as sitk
from hypothesis import given, settings
from hypothesis import strategies as st
from pydicom import uid
from pydicom.data import get_testdata_file
from pydicom.encaps import encapsulate

from prep.core.findings import BadCase
from prep.core.plan import Label
from prep.io import reader_process
from prep.io.dicom.file import DicomFile, dicom_errors
from prep.io.dicom.pixels import frame_readers
from prep.io.dicom.write_rtstruct import rtstruct
from prep.io.dicom.write_seg import dicom_seg
from prep.io.formats import open_scan
from prep.io.segments import Segments
from tests.dicom_files import LPS, SHAPE, Series, ct, item, planned_case, ras, two_organs
from tests.helpers import assert_same_record, record_of, save, survey
from tests.prep.listing import listed

ALL = list(range(SHAPE[2]))


def frames(places):
    return [ct()[:, :, z] for z in places]


def refusal(path):
    with pytest.raises(BadCase) as caught:
        open_scan(str(path)).read()
    return caught.value.finding


@settings(max_examples=12)
@given(st.permutations(ALL), st.floats(0, 0.6), st.floats(2.001, 2.009))
def test_an_enhanced_file_in_any_order_with_a_slope_for_each_frame(
    tmp_path_factory, order, tilt, step
):
    affine = LPS.copy()
    affine[1:3, 2] = tilt, step
    scalings = [
        {"PixelValueTransformationSequence": [item(RescaleSlope=1 + z, RescaleIntercept=-z)]}
        for z in order
    ]
    path = tmp_path_factory.mktemp("enhanced") / "scan.dcm"
    scan = open_scan(
        Series(affine=affine).multiframe(path, frames(order), order, scalings, digits=2)
    )
    np.testing.assert_array_equal(scan.read()[..., 0], ct() * (1 + np.array(ALL)) - ALL)
    np.testing.assert_allclose(scan.grid.affine, ras(affine), atol=0.006)


@pytest.mark.parametrize(
    ("places", "cause"),
    [(ALL * 2, "12 slices have 6 positions"), ([0, 1, 2, 4, 5], "a slice is missing")],
)
def test_frames_that_make_no_volume_are_rejected(tmp_path, places, cause):
    finding = refusal(Series().multiframe(tmp_path / "a.dcm", frames(places), places))
    assert finding.code == "dicom-series" and cause in finding.cause


@pytest.mark.parametrize(("modality", "cause"), [("US", "cine"), ("CT", "no position")])
def test_frames_with_no_position_are_rejected(tmp_path, modality, cause):
    data = pydicom.dcmread(
        Series(modality=modality).multiframe(tmp_path / "a.dcm", frames(ALL), ALL)
    )
    del data.PerFrameFunctionalGroupsSequence
    data.save_as(tmp_path / "a.dcm")
    assert cause in refusal(tmp_path / "a.dcm").cause


def test_real_time_points_are_never_stacked(real_data):
    finding = refusal(real_data / "formats/enhanced-dicom/philips_fmri.dcm")
    assert "32 slices have 8 positions" in finding.cause


def test_what_lies_beside_the_slices_is_passed_over_and_named(tmp_path):
    series, mask = Series(), save(tmp_path / "mask.nii", two_organs(), ras())
    folder = series.slices(tmp_path / "ct", ct())
    series.rtstruct(f"{folder}/RS.dcm", {"a": two_organs() == 1})
    series.seg(f"{folder}/seg.dcm", {"a": two_organs() == 1})
    series.dose(f"{folder}/RD.dcm")
    series.localiser(f"{folder}/scout.dcm")
    series.write(f"{folder}/SR.dcm", uid.BasicTextSRStorage, Modality="SR")
    series.write(f"{folder}/DICOMDIR", uid.BasicTextSRStorage)
    shutil.copy(f"{folder}/000.dcm", f"{folder}/000 (1).dcm")
    assert_same_record(
        record_of(folder, mask), record_of(save(tmp_path / "a.nii", ct(), ras()), mask)
    )
    named = {one.file.split("/")[-1]: one.code for one in survey(folder, mask).findings}
    expected = ["RS.dcm", "seg.dcm", "RD.dcm", "scout.dcm", "SR.dcm", "DICOMDIR", "000 (1).dcm"]
    assert named == dict.fromkeys(expected, "passed-over")


@pytest.mark.parametrize("is_signed", [0, 1])
def test_bits_beyond_those_stored_are_dropped_as_pydicom_drops_them(tmp_path, is_signed):
    voxels = np.random.default_rng(0).integers(-(2**15), 2**15, SHAPE)
    tags = {"BitsStored": 12, "HighBit": 11, "PixelRepresentation": is_signed}
    folder = Series().slices(tmp_path, voxels, **tags)
    expected = pydicom.dcmread(tmp_path / "000.dcm").pixel_array.T
    np.testing.assert_array_equal(open_scan(folder).read()[:, :, 0, 0], expected)
    (tmp_path / "000.dcm").write_bytes((tmp_path / "000.dcm").read_bytes()[:-10])
    assert refusal(folder).code == "damaged-file"


@pytest.mark.parametrize("method", ["JPEG", "JPEG2000", "RLE"])
def test_compressed_pixels_need_no_further_package(tmp_path, method):
    folder = Series().slices(tmp_path / "ct", ct(), RescaleSlope=2, RescaleIntercept=-5)
    for path in (tmp_path / "ct").iterdir():
        data = pydicom.dcmread(path)
        if method == "RLE":
            data.compress(uid.RLELossless, encoding_plugin="pydicom")
        else:
            plain = sitk.GetImageFromArray(data.pixel_array[None])
            sitk.WriteImage(plain, str(tmp_path / "packed.dcm"), True, compressor=method)
            packed = pydicom.dcmread(tmp_path / "packed.dcm")
            data["PixelData"] = packed["PixelData"]
            data.file_meta.TransferSyntaxUID = packed.file_meta.TransferSyntaxUID
        assert data.file_meta.TransferSyntaxUID.is_compressed
        data.save_as(path)
    np.testing.assert_array_equal(open_scan(folder).read()[..., 0], 2 * ct() - 5)


def jpeg_ls_file(path, pictures, cut=None, **layout):
    """Signed values of 12 bits, which JPEG-LS itself takes for unsigned."""
    Series().multiframe(path, pictures, range(len(pictures)))
    data = pydicom.dcmread(path)
    data.BitsStored, data.HighBit = 12, 11
    packed = [
        bytes(jpeg_ls.encode_buffer((one & 0xFFF).tobytes(), *one.shape, 1, 12))[:cut]
        for one in data.pixel_array
    ]
    data.add_new("PixelData", "OB", encapsulate(packed, **layout))
    data.file_meta.TransferSyntaxUID = uid.JPEGLSLossless
    data.save_as(path)
    return str(path)


@pytest.mark.parametrize("fragments", [1, 3])
@pytest.mark.parametrize("has_bot", [False, True])
def test_compressed_frames_keep_their_order_and_sign(tmp_path, fragments, has_bot):
    assert ct().min() < 0
    path = jpeg_ls_file(
        tmp_path / "a.dcm", frames(ALL), fragments_per_frame=fragments, has_bot=has_bot
    )
    np.testing.assert_array_equal(open_scan(path).read()[..., 0], ct())


def test_a_compressed_frame_that_is_cut_short_is_refused(tmp_path):
    assert refusal(jpeg_ls_file(tmp_path / "a.dcm", frames(ALL), cut=60)).code == "undecodable"


@pytest.mark.parametrize("name", ["J2K_pixelrep_mismatch", "MR_small_jp2klossless", "693_J2KI"])
def test_jpeg_2000_is_decoded_as_pillow_decodes_it(name):
    path = get_testdata_file(f"{name}.dcm", download=False)
    (decoded,) = frame_readers([DicomFile(path)])
    expected = pydicom.pixels.pixel_array(path, decoding_plugin="pillow")
    np.testing.assert_array_equal(decoded(0), expected)


def test_a_users_module_called_dl_does_not_stop_the_decoder(tmp_path, monkeypatch):
    (tmp_path / "dl.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    reader_process._end_all()
    path = jpeg_ls_file(tmp_path / "a.dcm", frames(ALL))
    np.testing.assert_array_equal(open_scan(path).read()[..., 0], ct())


def test_metaimage_without_simpleitk_says_what_to_install(tmp_path, monkeypatch):
    sitk.WriteImage(sitk.GetImageFromArray(ct()), tmp_path / "a.mha")
    monkeypatch.setitem(sys.modules, "SimpleITK", None)
    finding = refusal(str(tmp_path / "a.mha"))
    assert (finding.code, finding.remedy) == ("reader-failed", "Run: pip install SimpleITK")


@pytest.mark.parametrize(
    ("space", "signs"),
    [("right-anterior-superior-time", (1, 1, 1)), ("left-posterior-superior-time", (-1, -1, 1))],
)
def test_nrrd_spaces_with_time(tmp_path, space, signs):
    header = (
        f"NRRD0004\ntype: uchar\ndimension: 4\nspace: {space}\nsizes: 3 4 5 1\nencoding: raw\n"
        "space directions: (2,0,0,0) (0,3,0,0) (0,0,4,0) (0,0,0,1)\nspace origin: (5,6,7,0)\n\n"
    )
    (tmp_path / "a.nrrd").write_bytes(header.encode() + bytes(60))
    expected = np.diag(signs) @ [[2, 0, 0, 5], [0, 3, 0, 6], [0, 0, 4, 7]]
    np.testing.assert_allclose(open_scan(str(tmp_path / "a.nrrd")).grid.affine[:3], expected)


def test_a_space_with_no_anatomy_is_warned_of_and_metaimage_units_are_read(tmp_path):
    header = (
        "NRRD0004\ntype: uchar\ndimension: 3\nspace: 3D-right-handed\nsizes: 3 4 5\n"
        "encoding: raw\nspace directions: (2,0,0) (0,3,0) (0,0,4)\n\n"
    )
    (tmp_path / "a.nrrd").write_bytes(header.encode() + bytes(60))
    assert [one.code for one in open_scan(str(tmp_path / "a.nrrd")).warnings] == ["no-orientation"]
    header = (
        "NDims = 3\nDimSize = 3 4 5\nDistanceUnits = cm\nElementSpacing = 0.1 0.2 0.3\n"
        "ElementType = MET_UCHAR\nElementDataFile = LOCAL\n"
    )
    (tmp_path / "a.mha").write_bytes(header.encode() + bytes(60))
    assert open_scan(str(tmp_path / "a.mha")).grid.spacing_mm == (1, 2, 3)


def test_a_format_that_is_not_read_is_named(tmp_path):
    (tmp_path / "a.tif").write_bytes(b"II*\0")
    assert "TIFF" in refusal(tmp_path / "a.tif").cause


def test_an_index_in_lower_case_is_no_slice_and_names_its_export(tmp_path):
    planned_case(tmp_path / "p0", 0)
    for folder in (tmp_path, tmp_path / "p0/S1"):
        (folder / "dicomdir").write_bytes(bytes(128) + b"DICM")
    (case,) = listed(tmp_path / "dicomdir").cases
    assert [found.cause for found in open_scan(case.images[0]).warnings] == [
        "an index of files is passed over"
    ]


def test_a_series_whose_bytes_are_at_hand_is_not_opened_again(tmp_path):
    folder = Series().slices(tmp_path, ct(), "IM{z}")
    contents = {str(path): path.read_bytes() for path in tmp_path.iterdir()}
    for path in tmp_path.iterdir():
        path.write_bytes(b"")
    scan = open_scan(folder, contents)
    np.testing.assert_array_equal(scan.read()[..., 0], ct())
    contents.clear()
    labels = [Label(0, "background"), Label(1, "liver"), Label(2, "GTV")]
    for write in (rtstruct, dicom_seg):
        result = pydicom.dcmread(io.BytesIO(write(Segments(two_organs(), labels, scan, "model"))))
        assert result.FrameOfReferenceUID == Series().frame


def test_pydicom_is_muted_only_in_the_thread_that_parses_and_only_meanwhile(caplog, recwarn):
    def bend_the_standard():
        uid.UID("Doe^Jane")

    before = list(warnings.filters), list(logging.getLogger("pydicom").filters)
    with dicom_errors("a.dcm"):
        bend_the_standard()
        assert not recwarn.list and not caplog.records
        thread = threading.Thread(target=bend_the_standard)
        thread.start()
        thread.join()
    assert len(recwarn) == len(caplog.records) == 1
    assert (warnings.filters, logging.getLogger("pydicom").filters) == before
