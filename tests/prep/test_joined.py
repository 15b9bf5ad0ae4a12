"""`--table` joins a spreadsheet to any layout, and a pattern's names become columns."""

import pydicom
import pytest

from prep import UsageError
from prep.sources.case import TEST
from tests.dicom_files import planned_case
from tests.helpers import contents, convert, findings, records
from tests.prep.listing import listed, touch


def paired(root, *ids):
    return touch(root, *(f"{kind}/{id}.nii.gz" for id in ids for kind in ("images", "labels")))


def joined(source, text, **options):
    (path := source.parent / "sheet.csv").write_bytes(text.encode())
    return listed(source, table=str(path), **options)


def column(source, name):
    return {case.id: case.covariates[name] for case in source.cases}


def warned(source):
    return " ".join(warning.cause for warning in source.description.warnings)


@pytest.mark.parametrize(
    "text",
    [
        "case,site,age\n001,A,63.5\n002,B,70\n",
        "\ufeffOur cohort;;\r\n;;\r\nCase ID;Site;Age\r\n2;B;70\r\n1;A;63,5\r\n;;\r\n",
        'Age\tPatient No.\tSite\n63.5\t1.0\t"A"\n70\t2.0\t B \n',
        "site,age,File name\nA,63.5,001.nii.gz\nB,70,002.nii.gz",
        "ID,site,age,\n001,A,63.5,\n002,B,70,\n",
    ],
)
def test_a_spreadsheet_joins_however_it_was_saved(tmp_path, text):
    source = joined(paired(tmp_path / "scans", "001", "002"), text)
    assert [case.covariates for case in source.cases] == [
        {"site": "A", "age": "63.5"},
        {"site": "B", "age": "70"},
    ]
    assert not source.description.warnings


def test_rows_and_cases_that_do_not_pair_off_are_named(tmp_path):
    scans = paired(tmp_path / "scans", "1", "01", "c2", "c3")
    source = joined(scans, "case,site\n001,A\n1,B\nc2,C\nC02,C\nJane Doe,D\n")
    assert column(source, "site") == {"01": "", "1": "B", "c2": "C", "c3": ""}
    said = warned(source)
    assert "2 rows of the table: line 2 (001), line 6 (*)" in said
    assert "agree: line 4 (c2), line 5 (C02)" in said
    assert "no row for 2 cases: 01, c3" in said
    for text, message in (
        ("case,site\nc2,A\nc2,B\n", "lines 2, 3: these rows name one case .* differ in site"),
        ("case,fold\nc2,test\nc2,0\n", "differ in fold"),
        ("case,site\nx9,A\n", "no row of .* has x9, and the cases are"),
        ("site,age\nA,3\n", "no header row with a column case, patient or id"),
    ):
        with pytest.raises(UsageError, match=message):
            joined(scans, text)


def test_only_rows_that_neither_source_has_are_named(tmp_path):
    archive = str(touch(tmp_path / "archive", "u1.nii.gz", "u2.nii.gz"))
    text = "case,site\nc1,A\nu1,B\nu2,B\nx1,C\n"
    source = joined(paired(tmp_path / "scans", "c1"), text, unlabelled=archive)
    assert column(source, "site") == {"c1": "A", "u1": "B", "u2": "B"}
    assert warned(source) == "no case belongs to 1 row of the table: line 5 (x1)"


def test_a_table_gives_patients_and_folds_and_parts_no_patient(tmp_path):
    names = [f"{p}/{c}{end}.nii" for p in "123" for c in ("ed", "es") for end in ("", "_gt")]
    scans = touch(tmp_path / "scans", *names)
    patterns = {"image_patterns": ("{patient}/{case}",), "label_pattern": "{patient}/{case}_gt"}
    by_patient = joined(scans, "patient,split,site\n1,test,A\n2,train,B\n", **patterns)
    assert list(column(by_patient, "site").values()) == ["A", "A", "B", "B", "", ""]
    assert [case.fold for case in by_patient.cases] == [TEST, TEST, None, None, None, None]
    by_both = joined(scans, "patient,case,fold\n1,ed,3\n1,es,4\n", **patterns)
    assert [case.fold for case in by_both.cases[:3]] == [3, 4, None]
    merged = joined(scans, "case,patient\n1_ed,x\n2_es,x\n", **patterns)
    assert [case.patient for case in merged.cases] == ["1_ed"] * 4 + ["3_ed"] * 2


def test_a_table_joins_a_csv_and_either_ones_columns_can_be_chosen(tmp_path):
    (cases := tmp_path / "cases.csv").write_text("case,image,label,age\na,a.nii,b.nii,3\n")
    options = {"keep_columns": ("Born",), "drop_columns": ("age",)}
    assert joined(cases, "case,born\na,1953\n", **options).cases[0].covariates == {"born": "1953"}
    with pytest.raises(UsageError, match=r"both SOURCE and .* have the column age"):
        joined(cases, "case,age\na,4\n")


def test_coded_ids_join_by_hospital_number_and_nothing_personal_is_stored(tmp_path):
    numbers = []
    for patient, name in enumerate(("Doe_Jane", "Roe_Rick")):
        planned_case(folder := tmp_path / "pacs" / name, patient)
        numbers.append(pydicom.dcmread(next(folder.glob("S1/*"))).PatientID)
    rows = f"{numbers[0]},Jane Doe,A\n{numbers[1]},Rick Roe,B\n88001234,Ed Poe,C\n"
    (sheet := tmp_path / "sheet.csv").write_text("MRN,Name,Site\n" + rows)
    assert convert(tmp_path / "pacs", tmp_path / "data", "--table", sheet) == 0
    sites = {id: record.covariates for id, record in records(tmp_path / "data").items()}
    assert sorted(row["site"] for row in sites.values()) == ["A", "B"]
    assert {"table", "personal-column"} <= {row["code"] for row in findings(tmp_path / "data")}
    stored = b"".join(contents(tmp_path / "data").values())
    assert not any(word.encode() in stored for word in (*numbers, "88001234", "Jane", "Ed Poe"))

    assert convert(tmp_path / "pacs", tmp_path / "data") == 2  # The table was forgotten.
    assert convert(tmp_path / "pacs", tmp_path / "data", "--table", "") == 0

    by_code = "".join(f"{id},{row['site']}\n" for id, row in sites.items())
    for rows in ("Doe_Jane,A\nRoe_Rick,B\n", by_code):
        source = joined(tmp_path / "pacs", "case,site\n" + rows)
        assert {case.id: case.covariates for case in source.cases} == sites


def test_any_name_in_a_pattern_becomes_a_column(tmp_path):
    names = [f"{site}/{kind}/{site[0]}1.nii" for site in ("north", "south") for kind in "im"]
    scans = touch(tmp_path / "scans", *names)
    source = listed(scans, image_patterns=("{Site}/i/{case}",), label_pattern="*/m/{case}")
    assert column(source, "site") == {"n1": "north", "s1": "south"}
    patterns = {"image_patterns": ("{name}/i/{case}",), "label_pattern": "{name}/m/{case}"}
    assert "the column name may identify someone" in warned(listed(scans, **patterns))
    assert listed(scans, keep_columns=("name",), **patterns).description.columns == ("name",)
    with pytest.raises(UsageError, match="every pattern must"):
        listed(scans, image_patterns=("{site}.nii",))


def test_cases_that_only_a_column_tells_apart_keep_their_own_masks(tmp_path):
    scans = touch(tmp_path, *(f"{kind}/7_{phase}.nii" for kind in "im" for phase in ("ed", "es")))
    images = ("i/{case}_{phase}",)
    source = listed(scans, image_patterns=images, label_pattern="m/{case}_{phase}")
    assert [(case.id, case.patient, case.label[-10:]) for case in source.cases] == [
        ("7_ed", "7_ed", "m/7_ed.nii"),
        ("7_es", "7_ed", "m/7_es.nii"),
    ]
    (case,) = listed(scans, image_patterns=images, label_pattern="m/{case}_ed").cases
    assert case.fault.code == "ambiguous-files"
