import os
import platform
import subprocess
import sys

import pytest

from train.backend.startup import prefer_onednn

PROGRAM = """
from train.backend.startup import load_tensorflow
load_tensorflow()
from tensorflow.python.util import _pywrap_util_port
print(_pywrap_util_port.IsMklEnabled())
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other processors keep the default")
def test_onednn_is_on_unless_the_user_turns_it_off(monkeypatch):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("TF_")}
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment)
    assert printed.decode().strip() == "True"
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    prefer_onednn()
    assert os.environ["TF_ENABLE_ONEDNN_OPTS"] == "0"
