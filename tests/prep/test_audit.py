"""Cohorts that convert, and would train a bad model."""

import json

import nibabel
import numpy as np
import pytest

import prep.cli
from prep.cohort.audit import audit
from prep.cohort.survey import LabelSummary
from prep.sources.case import Description
from tests.helpers import (
    add_case,
    contents,
    convert,
    findings,
    folds,
    read_json,
    records,
    save,
    survey,
    volumes,
    write_csv,
)
from tests.prep.summaries import surveyed

SHAPE, THICK = (24, 24, 8), np.diag([0.8, 0.8, 5, 1])
_X, _Y, _ = np.indices(SHAPE)
BODY = (_X - 11.5) ** 2 + (_Y - 11.5) ** 2 < 10**2
MASK = np.zeros(SHAPE, np.uint8)
MASK[5:10, 8:15, 2:6], MASK[15:19, 9:15, 2:6] = 1, 2


def ct(seed):
    noise = np.random.default_rng(seed).normal(0, 12, SHAPE)
    return (np.where(BODY, 20, -1000) + 60.0 * MASK + noise).astype(np.int16)


def mri(seed, gain=300):
    noise = np.abs(np.random.default_rng(seed).normal(0, 20, SHAPE))
    return (np.where(BODY, 700, 5) + float(gain) * MASK + noise).astype(np.int16)


def cases(folder, count, image=ct, mask=MASK):
    return [add_case(folder, f"c{n:02}", image(n), mask, THICK) for n in range(count)]


def found(data):
    return [(row["case"], row["code"]) for row in findings(data)]


ODD = {
    "an MRI": (mri(99), MASK, THICK, "unlike-intensity"),
    "no intercept": (ct(99) + 1024, MASK, THICK, "unlike-intensity"),
    "centimetres": (ct(99), MASK, THICK * [0.1, 0.1, 0.1, 1], "unlike-spacing"),
    "no geometry": (ct(99), MASK, np.eye(4), "unlike-spacing"),
    "a mirrored header": (ct(99), MASK, THICK * [-1, 1, 1, 1], "sides-swapped"),
    "half the slices": (ct(99)[..., :4], MASK[..., :4], THICK, "unlike-extent"),
    "255 for 1": (ct(99), np.where(MASK == 1, 255, MASK).astype("u1"), THICK, "odd-value"),
    "a label missing": (ct(99), MASK % 2, THICK, "label-missing"),
    "a mask elsewhere": (ct(99), np.roll(MASK, 8, 1), THICK, "unlike-labels"),
    "a mask as image": (MASK, MASK, THICK, "mask-as-channel"),
    "files swapped": (MASK, (mri(99) // 6).astype("u1"), THICK, "mask-values"),
    "too large to resample": (ct(99), MASK, THICK * [900, 900, 900, 1], "too-large"),
}


def test_each_odd_case_is_named_once_and_leaves_the_plan_as_it_is_without_it(tmp_path):
    rows = cases(tmp_path, 16)

    def checked(rows):
        table = write_csv(tmp_path / "cases.csv", rows)
        return prep.convert(table, tmp_path / "check", check_only=True)

    clean = checked(rows)
    assert clean.findings == () and clean.plan.channels[0].window.high < 200
    for name, (image, mask, affine, code) in ODD.items():
        result = checked([*rows, add_case(tmp_path, name, image, mask, affine)])
        assert [f.code for f in result.findings if f.code != "label-outside"] == [code], name
        assert {f.case for f in result.findings} == {name} and result.plan == clean.plan


def test_four_cases_are_enough_for_the_plainest_faults(tmp_path):
    rows = cases(tmp_path, 4, mri, MASK % 2)
    for n, row in enumerate(rows):
        other = save(tmp_path / f"other{n}.nii", mri(n + 9, -250) // 4, THICK)
        pair = [row.pop("image"), other][:: -1 if n == 0 else 1]
        row |= {"image_a": pair[0], "image_b": pair[1]}
    save(tmp_path / rows[1]["image_a"], np.where(_X == 0, -32767, mri(1)).astype("i2"), THICK)
    save(tmp_path / rows[2]["label"], MASK % 2 * np.uint8(255), THICK)
    assert convert(rows, tmp_path / "data") == 0
    assert found(tmp_path / "data") == [
        ("c02", "odd-value"),
        ("c00", "channels-swapped"),
        ("c01", "overflow"),
    ]


def test_a_second_mask_among_the_channels_is_named_in_every_case(tmp_path, capsys):
    for n in range(3):
        for name, voxels in (("image", mri(n)), ("mask", MASK), ("tumor", MASK // 2)):
            save(tmp_path / f"source/p{n}/{name}.nii.gz", voxels)
    assert convert(tmp_path / "source", tmp_path / "data") == 0
    assert found(tmp_path / "data") == [(f"p{n}", "mask-as-channel") for n in range(3)]
    assert "3 mask-as-channel" in capsys.readouterr().out.splitlines()[-2]


def test_two_common_values_that_never_meet_get_one_warning(tmp_path):
    rows = [add_case(tmp_path, f"c{n}", mri(n), MASK % 2 * np.uint8(1 + n % 2)) for n in range(6)]
    assert convert(rows, tmp_path / "data") == 0 and found(tmp_path / "data") == [("", "odd-value")]
    assert read_json(tmp_path / "data/plan.json")["cohort"]["cases"] == 6


def test_a_second_protocol_and_natural_spread_are_no_findings():
    random = np.random.default_rng(0)
    cohort = [
        surveyed(
            f"c{n}",
            spacing=(1, 1, 5 if n % 4 else 1),
            labels=tuple(
                LabelSummary(
                    value,
                    1 + int(random.lognormal(8, 0.3 * (1 + value % 5))),
                    tuple(random.normal(0.5, 0.08, 3)),
                )
                for value in range(1, 60)
                if random.random() < 0.95
            ),
        )
        for n in range(400)
    ]
    assert len(audit(cohort, Description("CSV")).findings) <= 12


def test_test_cases_are_judged_and_do_not_say_what_is_usual(tmp_path):
    rows = cases(tmp_path, 5)
    rows += [add_case(tmp_path, f"t{n}", mri(n), MASK, THICK, fold="test") for n in range(6)]
    assert convert(rows, tmp_path / "data") == 0
    assert found(tmp_path / "data") == [(f"t{n}", "unlike-intensity") for n in range(6)]


def test_accepting_and_excluding_are_remembered_and_can_be_undone(tmp_path, capsys):
    data, rows = tmp_path / "data", cases(tmp_path, 12)
    rows += [
        add_case(tmp_path, "wide", ct(50), MASK, THICK * [3, 3, 1, 1]),
        {"case": "gone", "image": "x.nii", "label": "y.nii"},
    ]
    assert convert(rows, data) == 3
    before = folds(data)
    assert convert(rows, data, "--accept", "wide", "--exclude", "gone", "c03") == 0
    assert convert(rows, data, "--replan") == 0 and found(data) == []
    assert read_json(data / "plan.json")["cohort"]["coarsest_spacing_mm"][0] == pytest.approx(2.4)
    assert before.keys() - folds(data).keys() == {"c03"}
    assert convert(rows, data, "--accept", "c03") == 0 and folds(data) == before
    assert convert(rows, data, "--exclude", "c3") == 2
    assert "names c3, but the cases are" in capsys.readouterr().err


@pytest.mark.parametrize(("padding", "where"), [(-8192, _X < 2), (-32768, _X < 2), (-32768, ~BODY)])
def test_padded_ct_gives_the_records_of_plain_ct(tmp_path, padding, where):
    for name, image in (
        ("plain", ct),
        ("padded", lambda n: np.where(where, padding, ct(n)).astype("i2")),
    ):
        assert convert(cases(tmp_path, 3, image), tmp_path / name) == 0
        assert found(tmp_path / name) == []
    np.testing.assert_array_equal(
        *(records(tmp_path / n)["c00"].image for n in ("plain", "padded"))
    )


def test_the_window_has_true_percentiles_past_float16_and_leaves_out_what_is_ignored(tmp_path):
    mask = np.where(np.arange(8) % 4 != 3, 9, MASK).astype(np.uint8)
    (tmp_path / "labels.json").write_text('{"a": 1, "b": 2, "ignore": 9}')
    rows = cases(tmp_path, 2, lambda n: mri(n) * np.float32(100), mask)
    assert (
        convert(rows, tmp_path / "data", "--modality", "CT", "--labels", tmp_path / "labels.json")
        == 0
    )
    window = read_json(tmp_path / "data/plan.json")["channels"][0]["window"]
    values = np.concatenate([100.0 * mri(n)[(mask == 1) | (mask == 2)] for n in range(2)])
    wanted = np.quantile(values, (0.005, 0.995), method="inverted_cdf")
    assert [window["low"], window["high"]] == pytest.approx(wanted, rel=1e-3)


def test_an_sform_that_contradicts_pixdim_is_warned_of(tmp_path):
    image = save(tmp_path / "a.nii", ct(0), np.eye(4), pixdim=[1, 0.8, 0.8, 5, 1, 1, 1, 1])
    assert nibabel.load(image).header["qform_code"] == 0
    (finding,) = survey(image, save(tmp_path / "m.nii", MASK, np.eye(4))).findings
    assert "1 × 1 × 1 mm, and pixdim 0.8 × 0.8 × 5 mm" in finding.cause and not finding.rejects


def test_changed_labels_are_refused_until_applied_and_an_edited_plan_stands(tmp_path, capsys):
    data, rows, labels = tmp_path / "data", cases(tmp_path, 2), tmp_path / "labels.json"
    labels.write_text('{"1": "liver", "2": "spleen"}')
    assert convert(rows, data, "--labels", labels) == 0
    (data / "plan.json").write_text((data / "plan.json").read_text().replace("spleen", "Milz"))
    assert convert(rows, data, "--labels", labels) == 0 and found(data) == []
    labels.write_text(json.dumps({"both": [1, 2]}))
    assert convert(rows, data, "--labels", labels) == 2
    assert "planned as liver" in capsys.readouterr().err
    assert convert(rows, data, "--labels", labels, "--replan") == 0
    (finding,) = findings(data)
    assert finding["cause"].startswith("the regions cannot tell label 2 from label 1")


def test_nothing_of_a_withdrawn_case_is_left_after_prune(tmp_path):
    data, rows = tmp_path / "data", cases(tmp_path, 3)
    more = [add_case(tmp_path, name, ct(9), MASK, THICK) for name in ("with<drawn>", "drawn")]
    assert convert(rows + more, data, "--accept", "with<drawn>", "--exclude", "drawn") == 0
    assert convert(rows, data) == 0 and "with<drawn>" in findings(data)[0]["cause"]
    assert prep.cli.main(["prune", "--data", str(data)]) == 0
    assert [name for name, content in contents(data).items() if b"drawn" in content] == []
    assert len(list(data.glob("surveys/????????*"))) == len(list(data.glob("shards/*"))) == 3
    assert convert(rows, data) == 0


@pytest.mark.parametrize(("value", "codes"), [(1, ["label-outside"]), (2, [])])
def test_the_ignore_label_may_lie_in_a_blank_rim(tmp_path, value, codes):
    image, mask = volumes()
    image[-2:], mask[-2:] = 0, value
    row = add_case(tmp_path, "c", image, mask)
    result = survey(str(tmp_path / row["image"]), str(tmp_path / row["label"]), ignore=2)
    assert [finding.code for finding in result.findings] == codes
