"""`load_model` and `load_dataset`, for a user's own loop."""

import numpy as np
import pytest

import train
from prep.core.findings import UsageError
from tests.helpers import add_case, convert, volumes


def test_load_model_takes_an_export(run, export):
    image = np.ones((1, 9, 7, 5, 2), "f4")
    np.testing.assert_array_equal(train.load_model(export)(image), train.load_model(run)(image))


@pytest.mark.slow
def test_load_dataset_augments_image_and_label_alike_and_anew_in_each_epoch(data):
    dataset = train.load_dataset(data, patch=(10, 8, 6), augment="light", batch_size=None)
    first, second = (list(dataset.as_numpy_iterator()) for _ in range(2))
    image, label, weight = map(np.stack, zip(*first, strict=True))
    assert image.shape == (8, 10, 8, 6, 1) and label.dtype == np.int32
    assert not np.isin(image, image.astype("f2")).all()  # Records hold float16.
    assert image[label == 1].mean() > image[(label == 0) & (weight > 0)].mean() + 1
    assert not any(np.array_equal(image[0], other) for other, _, _ in second)


def test_load_dataset_gives_the_test_cases(data, tmp_path):
    folds = [0, 1, "test", "test", "test"]
    rows = [add_case(tmp_path, f"c{n}", *volumes(n)) | {"fold": f} for n, f in enumerate(folds)]
    assert convert(rows, tmp_path / "data") == 0
    assert len(list(train.load_dataset(tmp_path / "data", split="test", batch_size=None))) == 3
    with pytest.raises(UsageError, match="has no test cases"):
        train.load_dataset(data, split="test")
