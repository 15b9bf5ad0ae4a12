import re
import subprocess

import pytest
from PIL import Image

from pipelines.command import main
from tests.helpers import command


def test_the_demo_learns_and_leaves_a_picture(tmp_path):
    done = subprocess.run(
        command("pipelines.demo", "--steps", 110), cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert float(re.search(r"Mean Dice on 4 new scans: (\S+)", done.stdout)[1]) > 0.4
    assert Image.open(tmp_path / "demo/result.png").width > 1000


@pytest.mark.parametrize(
    "words", [["prep"], ["verify"], ["train"], ["predict"], ["train", "predict"]]
)
def test_the_console_command_has_the_same_subcommands(words, capsys):
    with pytest.raises(SystemExit) as stop:
        main([*words, "--help"])
    assert stop.value.code == 0 and capsys.readouterr().out.startswith(
        f"usage: voxshard {' '.join(words)} "
    )
    assert main([]) == 2
