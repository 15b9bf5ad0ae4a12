import pytest

from prep.sources.case import Case
from tests.helpers import contents, read_csv, read_json, save, write_csv
from tests.train.test_evaluate import box, evaluate
from train.evaluate.groups import checked_columns, groups_of


def sizes(values, by):
    cases = [Case(str(n), (), covariates={"age": str(value)}) for n, value in enumerate(values)]
    groups = sorted(groups_of(cases, *checked_columns([by], ["age"], "")), key=lambda g: g.rank)
    return [(group.value, len(group.members)) for group in groups]


def test_measurements_are_binned_and_grades_are_not():
    ages = [*range(40, 0, -2), "", "N/A", "n/a"]
    quarters = ["under 12", "12 to under 22", "22 to under 32", "32 and over"]
    assert sizes(ages, "Age") == [*((name, 5) for name in quarters), ("(empty)", 1), ("N/A", 2)]
    assert sizes(ages[:20], "age: 30, 4.5") == [
        ("under 4.5", 2),
        ("4.5 to under 30", 12),
        ("30 and over", 6),
    ]
    assert len(sizes(ages[:20], "age:each")) == 20
    assert sizes([1, 2, 3, 4, 5] * 2, "age") == [(str(grade), 2) for grade in range(1, 6)]


@pytest.mark.parametrize("is_joined", [False, True])
def test_cases_carry_their_patient_and_columns_but_no_identity(tmp_path, is_joined):
    rows = []
    for n in range(8):
        save(tmp_path / f"ours/c{n}.nii", box(slice(0, 10 - n)))
        who = {"patient": f"MRN{4471920 + n // 2}", "surname": f"Doe{'abcd'[n // 2]}"}
        label = save(tmp_path / f"truth/c{n}.nii", box(slice(0, 10)))
        rows.append({"case": f"c{n}", "label": label, **who, "age": 30 + 5 * n, "dice": "low"})
    write_csv(tmp_path / "t.csv", rows)
    flags = ["--by=age", "--by=patient", *([f"--table={tmp_path}/t.csv"] if is_joined else [])]
    assert evaluate(tmp_path, *flags, truth="truth" if is_joined else "t.csv") == 0
    cases = read_csv(tmp_path / "scores/cases.csv")
    assert [row["patient"] for row in cases] == [f"c{n // 2 * 2}" for n in range(8)]
    assert (cases[1]["age"], cases[1]["column_dice"]) == ("35", "low")
    assert not any(b"MRN" in f or b"Doe" in f for f in contents(tmp_path / "scores").values())
    groups = read_json(tmp_path / "scores/metrics.json")["by"]["age"]
    assert list(groups) == ["under 40", "40 to under 50", "50 to under 60", "60 and over"]
    assert groups["under 40"]["mean_dice"] == pytest.approx((1 + 18 / 19) / 2)
    assert float(read_csv(tmp_path / "scores/means.csv")[0]["median"]) == pytest.approx(
        (14 / 17 + 12 / 16) / 2
    )
