import pytest

from tests.helpers import cohort, convert


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """Ten converted cases of 14 × 12 × 10, two in each fold. Tests must not change it."""
    folder = tmp_path_factory.mktemp("cohort")
    assert convert(cohort(folder, 10), folder / "data") == 0
    return folder / "data"
