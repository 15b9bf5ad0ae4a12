import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
from hypothesis import given
from hypothesis import strategies as st

from prep.planning.plan import Label
from tests.helpers import (
    AFFINE,
    ORIENTATIONS,
    add_case,
    convert,
    read_json,
    save,
    volumes,
    write_csv,
)
from tests.train.runs import TINY, predict, run_train
from train import load_model
from train.predict.windows import gaussian, slide
from train.score.dice import confusion_matrix, score_case, summarise
from train.targets import UNLABELLED, Targets

sizes = st.tuples(*[st.integers(1, 14)] * 3)


def voxels(path):
    return np.asarray(nibabel.load(path).dataobj)


@given(sizes, sizes)
def test_windows_cover_every_voxel_in_its_place(shape, patch):
    image = np.random.default_rng(0).normal(size=(*shape, 2)).astype(np.float32)

    def identity(window):
        assert window.shape == (*patch, 2)
        return window

    np.testing.assert_allclose(slide(image, patch, 2, identity), image, atol=1e-5)


def test_window_weights_have_a_sigma_of_an_eighth():
    weights = gaussian((17, 17, 17))[:, 8, 8, 0]
    assert weights[8] == 1 and weights[10] == pytest.approx(np.exp(-0.5 * (2 / (17 / 8)) ** 2))


def test_a_miss_scores_zero_and_an_absent_label_is_left_out():
    targets = Targets(
        (Label(0, "bg"), Label(1, "a"), Label(4, "b"), Label(5, "c")), None, {"both": (1, 4)}
    )
    pairs = {
        "half": ([1, 1, 0, UNLABELLED], [1, 0, 1, 1]),
        "missed": ([1, 2], [1, 0]),
        "invented": ([0, 0], [2, 0]),
        "empty": ([0], [0]),
    }
    cases = [
        score_case(name, confusion_matrix(*map(np.array, pair), 4), targets)
        for name, pair in pairs.items()
    ]
    scores = summarise(cases, targets, 4)
    assert [(mean.mean_dice, mean.count) for mean in scores.labels.values()] == [
        (0.75, 2),
        (0, 2),
        (None, 0),
    ]
    assert scores.mean_dice == 0.375
    assert scores.regions["both"].mean_dice == pytest.approx((0.5 + 2 / 3 + 0) / 3)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Two named channels, the second of them noise, on spacings that need resampling."""
    folder, rows = tmp_path_factory.mktemp("model"), []
    for seed in range(10):
        affine = AFFINE * [1 + seed / 30, 1, 1, 1]
        row = add_case(folder, f"c{seed}", *volumes(seed, value=255), affine)
        noise = save(folder / f"n{seed}.nii", volumes(seed + 100)[0], affine)
        rows.append(
            {
                "case": row["case"],
                "image_t1": row["image"],
                "image_noise": noise,
                "label": row["label"],
            }
        )
    assert convert(rows, folder / "data") == 0
    assert (
        run_train(folder / "data", folder / "run", *TINY, "--steps", 200, "--learning-rate", 0.01)
        == 0
    )
    return folder / "run"


def test_predict_gives_the_scores_of_validation_and_matches_channels_by_name(run, tmp_path):
    scored = read_json(run / "validation/metrics.json")["cases"]
    rows = [
        {
            "case": one["case"],
            "image_noise": run.parent / f"n{one['case'][1:]}.nii",
            "image_T1": run.parent / f"{one['case']}.nii.gz",
        }
        for one in scored
    ]
    assert predict(run, write_csv(tmp_path / "swapped.csv", rows), tmp_path) == 0
    for one in scored:
        truth, mask = (
            voxels(run.parent / f"{one['case']}_mask.nii.gz") == 255,
            voxels(tmp_path / f"{one['case']}.nii.gz") == 255,
        )
        assert (
            2 * (truth & mask).sum() / (truth.sum() + mask.sum())
            == pytest.approx(one["dice"]["255"])
            and one["dice"]["255"] > 0.8
        )


def test_a_scan_in_all_48_orientations_gives_one_mask_in_the_world(run, tmp_path):
    image = nibabel.Nifti1Image(
        np.pad(np.stack([volumes(30)[0], volumes(31)[0]], -1), [(3, 0), (0, 2), (1, 0), (0, 0)]),
        AFFINE,
    )
    for number, orientation in enumerate(ORIENTATIONS):
        save(tmp_path / f"scans/{number}.nii.gz", image.as_reoriented(orientation))
    sitk.WriteImage(sitk.ReadImage(tmp_path / "scans/29.nii.gz"), tmp_path / "scans/itk.mha")
    assert predict(run, tmp_path / "scans", tmp_path / "masks") == 0
    first = nibabel.load(tmp_path / "masks/0.nii.gz")
    assert set(np.unique(first.dataobj)) == {0, 255} and first.shape == image.shape[:3]
    for name, orientation in [*enumerate(ORIENTATIONS), ("itk", ORIENTATIONS[29])]:
        mask, expected = (
            nibabel.load(tmp_path / f"masks/{name}.nii.gz"),
            first.as_reoriented(orientation),
        )
        np.testing.assert_array_equal(mask.dataobj, expected.dataobj)
        np.testing.assert_allclose(mask.affine, image.as_reoriented(orientation).affine, atol=1e-4)


def test_bad_scans_are_named_and_no_id_leaves_the_folder(run, tmp_path, capsys):
    save(tmp_path / "good.nii", np.stack([volumes(1)[0]] * 2, -1))
    save(tmp_path / "one.nii", volumes(1)[0])
    rows = [
        {"case": case, "image": f"{name}.nii"}
        for case, name in (("../up", "good"), ("single", "one"), ("gone", "gone"))
    ]
    assert predict(run, write_csv(tmp_path / "cases.csv", rows), tmp_path / "masks") == 3
    errors = capsys.readouterr().err
    assert (
        "case single: the case has 1 channel but" in errors
        and "case gone: a file is missing" in errors
    )
    assert [path.name for path in tmp_path.rglob("*.gz")] == ["%2E.%2Fup.nii.gz"]


def test_a_mask_never_overwrites_an_input(run, tmp_path, capsys):
    save(tmp_path / "scan.nii.gz", volumes()[0])
    assert (
        predict(run, tmp_path, tmp_path) == 2
        and "would overwrite the input" in capsys.readouterr().err
    )
    assert (
        predict(tmp_path, tmp_path, tmp_path / "masks") == 2
        and "no config.json" in capsys.readouterr().err
    )


def test_the_trained_network_loads_as_a_keras_model(run):
    assert load_model(run)(np.zeros((3, 5, 7, 9, 2))).shape == (3, 5, 7, 9, 2)


@pytest.mark.parametrize("patch", ["32,32,32", "240,240,155"])
def test_brain_sized_cases_train_in_patches_and_whole(brain_data, tmp_path, patch):
    (tmp_path / "small.json").write_text('{"mirror_axes": []}')
    flags = (
        "--patch",
        patch,
        "--filters",
        1,
        "--batch-size",
        1,
        "--steps",
        1,
        "--fold",
        "all",
        "--config",
        tmp_path / "small.json",
    )
    assert run_train(brain_data, tmp_path / "run", *flags) == 0
    assert predict(tmp_path / "run", brain_data.parent / "brain.nii", tmp_path) == 0
    assert voxels(tmp_path / "brain.nii.gz").shape == (240, 240, 155)


@pytest.fixture(scope="module")
def brain_data(tmp_path_factory):
    from tests.benchmarks.measure import make_brain

    folder, (channels, mask) = tmp_path_factory.mktemp("brain"), make_brain(0)
    image, label = (
        save(folder / "brain.nii", np.stack(channels, -1), np.eye(4)),
        save(folder / "mask.nii", mask, np.eye(4)),
    )
    assert convert([{"case": "brain", "image": image, "label": label}], folder / "data") == 0
    return folder / "data"
