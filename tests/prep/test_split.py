"""The drawn test set, and the balance of it and of the folds."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

import prep
from prep.cohort.split import draw_test_set
from prep.core.manifest import TEST
from tests.helpers import add_case, cohort, convert, volumes, write_csv
from tests.prep.test_unlabelled import manifest_of, run


@given(st.lists(st.integers(1, 30), min_size=1, max_size=6), st.floats(0.05, 0.6))
def test_nobody_changes_sides_and_the_share_holds_as_patients_come(batches, fraction):
    patients, folds = [], {}
    for count in batches:
        patients += [[f"p{n}a", f"p{n}b"] for n in range(len(patients), len(patients) + count)]
        tests, _ = draw_test_set(patients, fraction, folds, {}, {})
        assert all((id in tests) == (fold == {TEST}) for id, fold in folds.items())
        assert all((first in tests) == (second in tests) for first, second in patients)
        assert abs(len(tests) / 2 - fraction * len(patients)) <= 1
        assert len(tests) < 2 * len(patients)
        folds = {id: {TEST if id in tests else 0} for group in patients for id in group}


@pytest.mark.slow
def test_a_column_of_numbers_balances_the_test_set_and_the_folds(tmp_path, capsys):
    rows = [row | {"age": 30 + n} for n, row in enumerate(cohort(tmp_path, 24))]
    assert convert(rows, tmp_path / "data", "--stratify", "site") == 2
    assert "the stored columns are age" in capsys.readouterr().err
    assert convert(rows, tmp_path / "data", "--test-fraction", 1 / 6, "--stratify", "Age") == 0
    manifest = manifest_of(tmp_path / "data")
    cells = Counter((int(id[1:]) // 6, fold) for id, fold in manifest.folds_by_case.items())
    assert cells == {(quarter, fold): 1 for quarter in range(4) for fold in (TEST, *range(5))}


def test_drawn_cases_have_no_say_in_the_plan_and_keep_their_side(tmp_path):
    def case(seed, name=None, **columns):
        image, mask = volumes(seed)
        return add_case(tmp_path, name or f"c{seed}", image * 5 - 1000 + seed, mask, **columns)

    rows = [case(seed, patient=f"p{seed}") for seed in range(6)]
    scan = case(9) | {"split": "unlabelled"}
    run(tmp_path, [*rows, scan], None, test_fraction=0.5)
    first = manifest_of(tmp_path / "data")
    training = [row for row in rows if row["case"] not in first.test]
    away, stays, _ = (row for row in rows if row["case"] in first.test)
    alone = prep.convert(write_csv(tmp_path / "alone.csv", training), tmp_path / "alone", workers=1)
    assert alone.plan == first.plan and alone.plan.channels[0].normalisation == "ct"

    # The set is short of one, but neither a scan that has trained nor its patient may fill it.
    later = case(7, patient=stays["patient"])
    result = run(tmp_path, [*(r for r in rows if r is not away), later, scan | {"split": ""}], None)
    assert set(manifest_of(tmp_path / "data").test) == {*first.test, "c7"} - {away["case"]}
    assert str(result.changes) == f"1 added (c7); 1 newly labelled (c9); 1 removed ({away['case']})"

    run(tmp_path, [*training, away | {"case": "renamed"}], None, test_fraction=0)
    assert manifest_of(tmp_path / "data").test == ("renamed",)


def test_a_data_set_that_may_have_trained_a_model_gives_no_test_case(tmp_path):
    rows = cohort(tmp_path, 4)
    run(tmp_path, rows, None)
    result = run(tmp_path, rows, None, test_fraction=0.5)
    assert result.test_cases == 0 and "test-set" in [finding.code for finding in result.findings]


@pytest.mark.parametrize("fraction", [1, 20, -0.1, float("nan")])
def test_a_fraction_that_is_no_share_is_refused(tmp_path, fraction):
    with pytest.raises(prep.UsageError, match="Give a share"):
        prep.convert(tmp_path, tmp_path / "data", test_fraction=fraction)
