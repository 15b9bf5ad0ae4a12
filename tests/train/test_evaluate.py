import base64
import io
import json
import subprocess
import sys

import nibabel
import numpy as np
import pytest
import surface_distance
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image
from scipy import ndimage

import train.cli
from prep.core.grid import Grid
from prep.core.pictures import colour
from prep.masks.annotation import Mask
from prep.voxels.components import runs_of
from tests.helpers import AFFINE, ORIENTATIONS, read_csv, read_json, save, volumes, write_csv
from train.score.measures import AVERAGED, MaskGeometry, measure

SPACING = (1.0, 1.25, 2.0)
classes = st.integers(0, 2)
mask_pairs = array_shapes(min_dims=3, max_dims=3, max_side=7).flatmap(
    lambda shape: st.tuples(*[arrays(np.uint8, shape, elements=classes, fill=classes)] * 2)
)


def measured(truth, predicted, values=(1,), tolerance_mm=1.0):
    shapes = [MaskGeometry(Mask(mask, (0, 1, 2))) for mask in (truth, predicted)]
    return measure(*shapes, values, Grid(truth.shape, AFFINE), tolerance_mm)


def box(*sides, shape=(20, 16, 12)):
    mask = np.zeros(shape, np.uint8)
    mask[sides] = 1
    return mask


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@given(mask_pairs, st.sampled_from([(1,), (2,), (1, 2)]))
def test_scores_match_surface_distance_and_scipy(pair, values):
    truth, predicted = (np.isin(mask, values) for mask in pair)
    found = measured(*pair, values, 1.3)
    if not truth.any() and not predicted.any():
        assert found is None
        return
    (lesions, count), (marks, marked) = (
        ndimage.label(m, np.ones((3, 3, 3))) for m in (truth, predicted)
    )
    hit, right = (len(np.unique(ids[truth & predicted])) for ids in (lesions, marks))
    assert (found.lesions_found, found.lesions_missed) == (hit, count - hit)
    assert found.lesions_invented == marked - right
    assert found.dice == pytest.approx(surface_distance.compute_dice_coefficient(truth, predicted))
    if truth.any() and predicted.any():
        theirs = surface_distance.compute_surface_distances(truth, predicted, SPACING)
        areas = [theirs[f"surfel_areas_{side}"].sum() for side in ("gt", "pred")]
        expected = (
            surface_distance.compute_robust_hausdorff(theirs, 95),
            np.average(surface_distance.compute_average_surface_distance(theirs), weights=areas),
            surface_distance.compute_surface_dice_at_tolerance(theirs, 1.3),
        )
        assert (found.hd95_mm, found.assd_mm, found.surface_dice) == pytest.approx(expected)


@given(mask_pairs)
def test_runs_hold_exactly_the_foreground(pair):
    runs, rebuilt = runs_of(pair[0]), np.zeros_like(pair[0])
    rebuilt[runs.voxels()] = np.repeat(runs.classes, runs.lengths)
    np.testing.assert_array_equal(rebuilt, pair[0])
    for number in (1, 2):
        inside = np.pad(pair[0] == number, 1)
        faces = [np.diff(inside, axis=axis).sum() for axis in range(3)]
        assert runs.faces(3)[:, number].tolist() == faces


def test_boxes_solved_by_hand():
    """The prediction is the truth with two more slices of 2 mm: 400 voxels against 600."""
    truth, predicted = (box(slice(2, 12), slice(3, 13), slice(2, stop)) for stop in (6, 8))
    found = measured(truth, predicted, tolerance_mm=4)
    assert (found.dice, found.iou, found.precision, found.recall) == (0.8, 2 / 3, 2 / 3, 1)
    assert (found.hd95_mm, found.surface_dice, found.volume_error) == (4, 1, 1 / 3)
    assert (found.truth_ml, found.volume_difference_ml) == pytest.approx((1, 0.5))
    # Two single voxels 5 apart along x: half of each one's corners are 4 mm away, and half 5 mm.
    apart = measured(box(2, 2, 2), box(7, 2, 2))
    assert (apart.assd_mm, apart.hd95_mm, apart.surface_dice) == pytest.approx((4.5, 5, 0))
    assert (apart.lesions_found, apart.lesions_missed, apart.lesions_invented) == (0, 1, 1)


@given(mask_pairs)
def test_no_prediction_scores_worse_than_a_miss(pair):
    if (pair[0] == 1).any():
        found, missed = measured(*pair), measured(pair[0], np.zeros_like(pair[0]))
        for name in AVERAGED:
            sign = -1 if name.endswith(("_mm", "_error")) else 1
            assert sign * getattr(found, name) >= sign * getattr(missed, name)


def evaluate(folder, *flags, truth="truth", predictions="ours"):
    paths = {"--truth": truth, "--predictions": predictions, "--output": "scores"}
    words = [word for flag, name in paths.items() for word in (flag, folder / name)]
    return train.cli.main(["evaluate", *map(str, [*words, *flags])])


@pytest.fixture
def masks(tmp_path):
    """A perfect case in another axis order, a half-right one, an invention and an empty one."""
    full, half, none = (
        box(slice(2, 10), slice(3, 9), slice(2, 8)),
        box(slice(2, 6), slice(3, 9), slice(2, 8)),
        box(slice(0)),
    )
    for name, truth, predicted in (
        ("perfect", full, full),
        ("<b>half", full, half),
        ("invented", none, half),
        ("empty", none, none),
    ):
        save(tmp_path / f"truth/{name}.nii", 17 * truth)
        image = nibabel.Nifti1Image(17.0 * predicted, AFFINE).as_reoriented(ORIENTATIONS[13])
        save(tmp_path / f"ours/{name}.nii.gz", image)
    return tmp_path


def test_means_carry_their_counts_and_tensorflow_is_never_imported(masks):
    script = "import sys; sys.modules.update(tensorflow=None, keras=None); import train.cli as c; "
    script += "sys.exit(c.main())"
    flags = ("--truth", "truth", "--predictions", "ours", "--output", "scores")
    subprocess.run([sys.executable, "-c", script, "evaluate", *flags], cwd=masks, check=True)
    metrics = read_json(masks / "scores/metrics.json")
    label = metrics["labels"]["17"]
    assert metrics["mean_dice"] == label["mean_dice"] == pytest.approx((1 + 2 / 3 + 0) / 3)
    assert (label["count"], label["means"]["recall"]["count"]) == (3, 2)
    assert label["lesions"] == {"found": 2, "missed": 0, "invented": 1}
    assert {case["case"]: case["dice"]["17"] for case in metrics["cases"]}["empty"] is None
    rows = {row["case"]: row for row in read_csv(masks / "scores/cases.csv")}
    assert float(rows["invented"]["hd95_mm"]) == pytest.approx(np.linalg.norm([20, 20, 24]))
    assert rows["empty"]["dice"] == "" and len(read_csv(masks / "scores/means.csv")) == 16


@pytest.mark.parametrize("lost", ["perfect", "<b>half", "invented", "empty"])
@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_text("x")])
def test_a_lost_prediction_is_named_and_improves_no_mean(masks, capsys, lost, damage):
    assert evaluate(masks) == 0
    before = read_json(masks / "scores/metrics.json")["overall"]["means"]
    damage(masks / f"ours/{lost}.nii.gz")
    assert evaluate(masks) == 3 and f"rejected: case {lost}: " in capsys.readouterr().err
    after = read_json(masks / "scores/metrics.json")["overall"]["means"]
    for name in AVERAGED:
        sign = -1 if name.endswith(("_mm", "_error")) else 1
        assert sign * after[name]["mean"] <= sign * before[name]["mean"]


def test_cases_are_left_out_only_by_request_or_by_name(masks, capsys):
    (masks / "ours/invented.nii.gz").rename(masks / "ours/stray.nii.gz")
    (masks / "truth/empty.nii").write_text("<html>")
    assert evaluate(masks, "--only-predicted", "--max-rejected", 1) == 0
    output, errors = capsys.readouterr()
    assert "2 cases scored, 1 rejected, 1 with no prediction left out" in output
    assert "not scored: stray" in errors and "case empty: the file is an HTML page" in errors


def test_unequal_grids_are_an_error(masks, capsys):
    save(masks / "ours/empty.nii.gz", box(0), AFFINE * [1.1, 1, 1, 1])
    assert evaluate(masks) == 2 and not (masks / "scores").exists()
    assert "differ in 1 case: empty" in capsys.readouterr().err


def test_regions_an_ignore_label_and_patients_from_a_csv_without_images(tmp_path):
    truth = box(slice(0, 4)) + 2 * box(slice(4, 8)) + 9 * box(slice(8, 12))
    for case in "ab":
        save(tmp_path / f"{case}.nii", truth)
        save(tmp_path / f"ours/{case}.nii", box(slice(0, 12)))
    write_csv(tmp_path / "t.csv", [{"case": c, "label": f"{c}.nii", "patient": "p"} for c in "ab"])
    labels = tmp_path / "labels.json"
    labels.write_text(json.dumps({"whole": [1, 2], "core": 2, "ignore": 9}))
    assert evaluate(tmp_path, "--labels", labels, truth="t.csv") == 0
    metrics = read_json(tmp_path / "scores/metrics.json")
    assert metrics["cases"][0]["dice"] == {"1": 2 / 3, "2": 0}
    assert metrics["cases"][0]["region_dice"] == {"whole": 1, "core": 0}
    assert metrics["patients"] == 1 and metrics["overall"]["means"]["dice"]["low"] is None
    assert (metrics["mean_dice"], metrics["overall"]["name"]) == (0.5, "mean of regions")
    names = [
        row["name"] for row in read_csv(tmp_path / "scores/means.csv") if row["metric"] == "dice"
    ]
    assert names == ["label 1", "whole", "core", "mean of regions"]


def test_empty_masks_give_no_score_and_no_error(tmp_path):
    for folder in ("truth", "ours"):
        save(tmp_path / folder / "a.nii", box(slice(0)))
    assert evaluate(tmp_path) == 0
    assert read_json(tmp_path / "scores/metrics.json")["mean_dice"] is None


def test_the_report_compares_two_folders_and_draws_the_largest_changes_or_worst_cases(masks, page):
    for path in (masks / "truth").iterdir():
        save(masks / f"scans/{path.stem}_0000.nii", volumes(0, (20, 16, 12))[0])
    assert evaluate(masks, "--predictions", masks / "truth", "--images", masks / "scans") == 0
    difference = read_json(masks / "scores/metrics.json")["difference"]
    assert difference["mean_dice"] == pytest.approx(5 / 9 - 1)
    # Three cases, of which one is a tie, cannot show that either folder is better.
    dice = difference["overall"]["means"]["dice"]
    assert dice["low"] == -1 and dice["high"] > 0 and dice["median"] == pytest.approx(-1 / 6)
    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((masks / "scores/report.html").as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    assert page.inner_text("h1").startswith(
        f"{masks}/ours minus {masks}/truth: -0.444 mean Dice (95%"
    )
    assert "do not show which is better" in page.inner_text(".verdict")
    assert "better in 0 cases, worse in 2 and the same in 1" in page.inner_text(".verdict")
    assert page.locator("figcaption > b").all_inner_texts() == ["invented", "<b>half"]
    changes = read_csv(masks / "scores/changes.csv")
    assert [float(row["difference"]) for row in changes] == pytest.approx([-1, -1 / 3, 0])

    assert evaluate(masks, "--images", masks / "scans") == 0
    assert not (masks / "scores/changes.csv").exists()
    page.reload()
    assert page.inner_text("h1") == "Mean Dice 0.556 over 4 cases"
    assert page.locator("figcaption > b").all_inner_texts() == ["invented", "<b>half", "perfect"]
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [768] * 3
    source = page.locator("img").nth(1).get_attribute("src").split(",")[1]
    pixels = np.asarray(Image.open(io.BytesIO(base64.b64decode(source))), int)
    for value in (4, 1):
        assert (np.abs(pixels - colour(value)).max(axis=-1) < 60).sum() > 50
    assert (np.abs(pixels - 100).max(axis=-1) < 50).sum() > 1000
