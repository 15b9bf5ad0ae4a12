import os
from pathlib import Path

import pytest
from hypothesis import settings

from train.startup import prefer_onednn

prefer_onednn()
os.environ["NO_GCE_CHECK"] = "true"
os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("VOXSHARD_TEST_DATA"):
        pytest.skip("VOXSHARD_TEST_DATA does not name the folder of public scans")
    return Path(os.environ["VOXSHARD_TEST_DATA"]).resolve()
