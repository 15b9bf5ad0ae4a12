from unittest import mock

import pytest

from tests.helpers import AFFINE, add_case, cohort, convert, save, volumes
from tests.train.runs import TINY, run_train
from train.export.run import export_model


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Ten converted cases of 14 × 12 × 10, two in each fold. Tests must not change it."""
    folder = tmp_path_factory.mktemp("cohort")
    assert convert(cohort(folder, 10), folder / "data") == 0
    return folder / "data"


@pytest.fixture(scope="session")
def run(tmp_path_factory):
    """Two named channels, the second of them noise, on spacings that need resampling.

    Tests must not change it.
    """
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


@pytest.fixture(scope="session")
def export(run):
    """Of `run`, without the SavedModel, which is slow to write. Tests must not change it."""
    with mock.patch("train.export.run.is_installed", return_value=False):
        export_model(run, run.parent / "slim-export")
    return run.parent / "slim-export"
