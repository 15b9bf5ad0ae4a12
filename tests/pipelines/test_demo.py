import re
from types import SimpleNamespace

import pytest
from PIL import Image

from pipelines.command import main
from tests.helpers import contents


@pytest.mark.slow
def test_the_demo_learns_and_leaves_a_picture(tmp_path, monkeypatch, capsys):
    """In this process and with a smaller network. `.ci/jax` runs it as a user would."""

    def run(words, check, env):
        _, _, _, module, *rest = words
        smaller = ["--filters", "8", "--patch", "24,24,16"] if "--steps" in rest else []
        return SimpleNamespace(returncode=main([module, *rest, *smaller]))

    monkeypatch.setattr("pipelines.demo.subprocess", SimpleNamespace(run=run))
    monkeypatch.chdir(tmp_path)
    assert main(["demo", "--steps", "110"]) == 0
    assert float(re.search(r"Mean Dice on 4 new scans: (\S+)", capsys.readouterr().out)[1]) > 0.4
    assert Image.open(tmp_path / "demo/result.png").width > 1000


@pytest.mark.parametrize("name", ["scans/cases.csv", "labels.json", "result.png"])
def test_the_demo_stops_at_a_users_file(tmp_path, capsys, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    assert main(["demo", "--output", str(tmp_path)]) == 2
    assert "would be lost" in capsys.readouterr().err and contents(tmp_path) == {name: b"mine"}
