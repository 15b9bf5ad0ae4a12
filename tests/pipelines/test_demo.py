import re
from types import SimpleNamespace

import pytest
from PIL import Image

from pipelines.command import main


@pytest.mark.slow
def test_the_demo_learns_and_leaves_a_picture(tmp_path, monkeypatch, capsys):
    """In this process and with a smaller network. `.ci/jax` runs it as a user would."""

    def run(words, check):
        _, _, module, *rest = words
        smaller = ["--filters", "8", "--patch", "24,24,16"] if "--steps" in rest else []
        return SimpleNamespace(returncode=main([module, *rest, *smaller]))

    monkeypatch.setattr("pipelines.demo.subprocess", SimpleNamespace(run=run))
    monkeypatch.chdir(tmp_path)
    assert main(["demo", "--steps", "110"]) == 0
    assert float(re.search(r"Mean Dice on 4 new scans: (\S+)", capsys.readouterr().out)[1]) > 0.4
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
