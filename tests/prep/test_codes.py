"""The codes, types and colours that results give their structures, and the user's table of them."""

import io
import shutil
import subprocess

import highdicom
import pydicom
import pytest
from pydicom.sr.codedict import codes

from prep.core.findings import UsageError
from prep.core.pictures import colour
from prep.core.plan import Label
from prep.core.storage import Storage
from prep.io.dicom.codes import codings_of
from prep.io.dicom.write_rtstruct import rtstruct
from prep.io.dicom.write_seg import dicom_seg
from prep.io.formats import open_scan
from prep.io.segments import Segments
from tests.dicom_files import Series, ct, two_organs
from train.predict.code_table import read_code_table

SCT = codes.SCT


def labels_of(*names):
    return [Label(value, name) for value, name in enumerate(["background", *names])]


def table_of(folder, text):
    (folder / "structures.csv").write_text(text)
    return read_code_table(Storage(), str(folder / "structures.csv"))


def terms(*names, table=None):
    """Gives each name's code and side."""
    codings = codings_of(labels_of(*names), table or {})
    return [(one.term and one.term.code, one.side and one.side.meaning) for one in codings]


@pytest.mark.parametrize(
    ("names", "code", "side"),
    [
        ("liver,LIVER, Liver ", SCT.Liver, None),
        ("kidney_left,Kidney_L,Lt Kidney,LeftKidney,Kidney (Left),KidneyL", SCT.Kidney, "Left"),
        ("Parotid_R,right parotid gland", SCT.ParotidGland, "Right"),
        ("Brainstem,BrainStem,brain_stem", SCT.BrainStem, None),
        ("vertebrae_L1,L1 vertebra", SCT.L1Vertebra, None),
        ("iliac_artery_left", SCT.IliacArtery, "Left"),
        ("tumour,liver_tumor,Left kidney tumour", SCT.Neoplasm, None),
        ("GTV,GTVp,gtv-1", SCT.GTV, None),
    ],
)
def test_the_usual_spellings_get_the_standards_code(names, code, side):
    assert set(terms(*names.split(","))) == {(code.value, side)}


def test_a_name_that_is_not_surely_known_gets_no_code():
    names = (
        "label 1,Anterior,head,media,L_spine,SpinalCord_PRV,tumor_bed,no tumour,PTV_ring,Lung-GTV,"
        "liver+5mm,~liver,kidney_L+R,liver vessels,left ventricle,LV,肝,kidney 2"
    )
    assert set(terms(*names.split(","))) == {(None, None)}


def test_ventricles_are_the_hearts_beside_a_myocardium():
    right, _, left = terms("RV", "Myocardium", "left ventricle")
    assert (right, left) == ((SCT.RightVentricle.value, None), (SCT.LeftVentricle.value, None))


def test_no_two_structures_share_a_built_in_colour():
    left, right, other = codings_of(labels_of("kidney_left", "kidney_right", "x"), {})
    assert (left.colour, right.colour, other.colour) == ((210, 105, 30), colour(2), colour(3))


def test_the_users_rows_add_and_override_only_what_they_fill(tmp_path):
    table = table_of(
        tmp_path,
        "Name;Code;Scheme;Meaning;Side;Type;Color;Remarks\n"
        "Niere;;;kidney;;;;for both sides\n"
        "kidney_left;;;;;;#ff8000\n"
        "ventricle;;;Left ventricle\n"
        "liver;L-1;99OURS;Liver graft;;avoidance;0 10 255\n"
        "Niere links;;;kidney;L\n"
        "Body;;;;;External\n",
    )
    names = "Niere_R", "Left Kidney", "ventricle L", "liver", "Niere links", "BODY"
    assert terms(*names, table=table) == [
        (SCT.Kidney.value, "Right"),
        (SCT.Kidney.value, "Left"),
        (SCT.LeftVentricle.value, None),
        ("L-1", None),
        (SCT.Kidney.value, "Left"),
        (None, None),
    ]
    _, kidney, _, liver, _, body = codings_of(labels_of(*names), table)
    assert (kidney.colour, liver.colour) == ((255, 128, 0), (0, 10, 255))
    assert (kidney.roi_type, liver.roi_type, body.roi_type) == ("ORGAN", "AVOIDANCE", "EXTERNAL")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,code,meaning\na,1.02E+07,Liver", "line 2: the code is '1.02E"),
        ("name,code\na,10200004", "line 2: the meaning is ''"),
        ("name,meaning\na,Leber", "no code is known for 'Leber'"),
        ("name,colour\na,300 0 0", "the colour is '300 0 0'"),
        ("name,side\na,up", "Use one of Bilateral, Left"),
        ("name,type\nKidney_L,GTV\nleft kidney,CTV", "line 3: an earlier row describes"),
        ("name,colur\na,red", "has the column colur. Call it colour"),
        ("name,SNOMED code\na,1", "Call it code"),
    ],
)
def test_a_faulty_table_is_refused_with_its_line(tmp_path, text, message):
    with pytest.raises(UsageError, match=message):
        table_of(tmp_path, text)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_results_hold_the_models_name_and_the_codes_and_are_valid(tmp_path):
    scan = open_scan(str(Series().slices(tmp_path / "ct", ct())))
    table = table_of(tmp_path, "name,code,scheme,meaning,colour\nours,X1,99OURS,Our thing,blue")
    labels = labels_of("Kidney_L", "other", "ours", "PTV")
    segments = Segments(two_organs(), labels, scan, "abc123", "Übung\\肝 " + "x" * 40, table)
    contents = dicom_seg(segments), rtstruct(segments)
    seg, structures = (
        highdicom.seg.segread(io.BytesIO(contents[0])),
        pydicom.dcmread(io.BytesIO(contents[1])),
    )
    maker = "voxshard Ubung " + "x" * 24
    for result in (seg, structures):
        assert result.SeriesDescription == f"{maker}: automatic, not approved"

    found = [
        (s.segmented_property_category, s.segmented_property_type)
        for s in map(seg.get_segment_description, (1, 2))
    ]
    assert found == [(SCT.AnatomicalStructure, SCT.Kidney), (SCT.Tissue, SCT.Tissue)]
    assert seg.SegmentSequence[0].SegmentAlgorithmName == maker
    kidney, other, ours, _ = structures.RTROIObservationsSequence
    for (code,) in (
        seg.SegmentSequence[0].SegmentedPropertyTypeCodeSequence,
        kidney.RTROIIdentificationCodeSequence,
    ):
        (side,) = code.SegmentedPropertyTypeModifierCodeSequence
        assert (code.CodeValue, side.CodeValue) == (SCT.Kidney.value, SCT.Left.value)
    assert "RTROIIdentificationCodeSequence" not in other
    assert ours.RTROIIdentificationCodeSequence[0].CodingSchemeDesignator == "99OURS"
    assert structures.ROIContourSequence[2].ROIDisplayColor == [0, 0, 255]
    assert structures.StructureSetROISequence[0].ROIGenerationDescription == f"{maker}, id abc123"

    for content in contents if shutil.which("dciodvfy") else ():
        (path := tmp_path / "result.dcm").write_bytes(content)
        said = subprocess.run(["dciodvfy", path], capture_output=True, errors="replace").stderr
        assert [line for line in said.splitlines() if line.startswith("Error")] == []
