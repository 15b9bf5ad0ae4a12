"""The study of docs/study.md is played through, with the commands of that page."""

import json
from pathlib import Path

import pytest

from pipelines.command import main
from tests.helpers import contents, read_csv, read_json, records, save, volumes, write_csv
from tests.test_docs import commands

SMALL = {"steps": 200, "filters": 4, "patch": [14, 12, 10], "learning_rate": 0.01}


def patient_of(case):
    return case.split("_")[0]


def draw(case, *, posterior=False, flipped=False):
    """Every scan shows a bright and a dark box. The dark one is drawn only later."""
    image, mask = volumes(int(case[1:].replace("_", "")))
    image[-3:, -4:, -3:] -= 200
    mask[-3:, -4:, -3:] = 2 * posterior
    save(f"scans/images/{case}.nii.gz", image)
    save(f"scans/labels/{case}.nii.gz", mask[::-1].copy() if flipped else mask)


def fill_in_the_spreadsheet():
    cases = sorted(path.name.split(".")[0] for path in Path("scans/images").iterdir())
    rows = [{"Case": c, "Patient": patient_of(c), "Site": "AB"[int(c[2]) % 2]} for c in cases]
    write_csv("cohort.csv", rows)
    return cases


def patients_in(*folds):
    """By fold, read from the records themselves."""
    return {patient_of(id) for id, one in records("study/data").items() if one.fold in folds}


def scored(folder):
    return {patient_of(case["case"]) for case in read_json(f"{folder}/metrics.json")["cases"]}


@pytest.mark.slow
def test_a_study_grows_and_no_score_counts_a_patient_that_was_trained_on(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("train.export.run.is_installed", lambda _: False)
    Path("small.json").write_text(json.dumps(SMALL))
    first, growing, with_structure, compare, test_older = (w[1:] for w in commands("study"))
    trained = set()

    def run(words):
        cases = fill_in_the_spreadsheet()
        assert main([*words, "--config", "small.json"]) == 0
        assert sorted(records("study/data")) == cases
        trained.update(patients_in(1, 2, 3, 4))
        assert scored("study/test") == patients_in(-2) and scored("study/model/validation")
        assert trained.isdisjoint(scored("study/test") | scored("study/model/validation"))
        return capsys.readouterr().out

    Path("labels.json").write_text('{"1": "anterior"}')
    for patient in range(15):
        draw(f"p{patient:02}_1", flipped=patient == 3)
    run(first)
    tested, first_model = scored("study/test"), contents(Path("study/model"))
    assert len(tested) == 3

    # Every patient returns for a second scan, and five more join.
    for case in (*(f"p{n:02}_2" for n in range(15)), *(f"p{n}_1" for n in range(15, 20)), "p03_1"):
        draw(case)
    said = run(growing)
    assert "p03_1" in said and "Labels that carry over: anterior\n" in said
    assert scored("study/test") > tested
    assert contents(Path("study/earlier/1/model")) == first_model
    assert "finished already" in run(growing) and not Path("study/earlier/2").exists()

    Path("labels.json").write_text('{"1": "anterior", "2": "posterior"}')
    for case in fill_in_the_spreadsheet()[::2]:
        draw(case, posterior=True)
    said = run(with_structure)
    assert "carry over: anterior; new, and learned afresh: posterior" in said
    assert "Done. Predict with" in said and "--model study/earlier/2/model" in said
    assert read_json("study/test/metrics.json")["labels"]["2"]["mean_dice"] > 0.5

    for words in (compare, test_older):
        assert main(words) == 0
        assert scored(words[-1]) == scored("study/test") and trained.isdisjoint(scored(words[-1]))
        rows = read_csv(f"{words[-1]}/cases.csv")
        assert {row["name"] for row in rows if row["dice"]} == {"anterior"}
        assert read_json(f"{words[-1]}/metrics.json")["labels"]["1"]["mean_dice"] > 0.7

    # A patient whom only the earlier models were trained on is moved into the test set.
    moved = min(trained)
    rows = read_csv("cohort.csv")
    write_csv("cohort.csv", [row | {"Split": "test" * (row["Patient"] == moved)} for row in rows])
    assert main([*with_structure, "--config", "small.json"]) == main(compare) == 0
    assert moved in patients_in(-2)
    for folder in ("study/test", "study/comparison"):
        assert scored(folder) and trained.isdisjoint(scored(folder))
        assert set(map(patient_of, read_json(f"{folder}/metrics.json")["trained_on"])) == {moved}
