import os
import platform
import subprocess
import sys

import pytest

PROGRAM = """
from train.startup import load_tensorflow
load_tensorflow()
from tensorflow.python.util import _pywrap_util_port
print(_pywrap_util_port.IsMklEnabled())
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other processors keep the default")
@pytest.mark.parametrize(("given", "on"), [({}, True), ({"TF_ENABLE_ONEDNN_OPTS": "0"}, False)])
def test_onednn_is_on_unless_the_user_turns_it_off(given, on):
    environment = {key: value for key, value in os.environ.items() if not key.startswith("TF_")}
    printed = subprocess.check_output([sys.executable, "-c", PROGRAM], env=environment | given)
    assert printed.decode().strip() == str(on)
