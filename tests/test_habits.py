"""`import voxshard`, a user's files that have our packages' names, and the form of advice."""

import os
import subprocess
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path

import pytest

import prep.cli
import train.cli
import voxshard
from pipelines.command import COMMANDS, main
from prep.core.advice import MODULE_FORMS, as_typed
from prep.core.version import release

ROOT = Path(__file__).parents[1]
THEIRS = "raise SystemExit('their file was run')"
PROGRAM = """
import sys, voxshard
assert not {"prep", "train", "numpy"} & sys.modules.keys()
print(voxshard.Segmenter.__module__, voxshard.UsageError.__module__, voxshard.__version__)
assert not {"tensorflow", "keras", "apache_beam"} & sys.modules.keys()
"""


def python(folder, *words, **files):
    """Runs Python in a folder with those files, which come before the checkout on its path."""
    for name, text in files.items():
        (folder / f"{name}.py").write_text(text)
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    words = [sys.executable, *words]
    return subprocess.run(words, cwd=folder, env=variables, capture_output=True, text=True)


def test_voxshard_has_the_public_names_of_both_packages_and_the_version(capsys):
    assert set(dir(voxshard)) == {*prep.__all__, *train.__all__, "__version__"}
    assert voxshard.Segmenter is train.Segmenter and voxshard.convert is prep.convert
    assert not hasattr(voxshard, "cli")
    assert main(["--version"]) == 0
    assert capsys.readouterr().out == f"voxshard {voxshard.__version__}\n"


def test_a_users_train_py_can_import_voxshard_and_is_told_of_its_hidden_prep_py(tmp_path):
    done = python(tmp_path, "train.py", train=PROGRAM, prep=THEIRS)
    assert done.stdout == f"train.predict.segmenter prep.core.findings {release()}\n", done.stderr
    assert done.stderr.count("Rename yours") == 1 and f"not {tmp_path}/prep.py" in done.stderr


def test_a_users_module_that_is_imported_already_is_not_replaced(tmp_path):
    done = python(tmp_path, "-c", "import train, voxshard; voxshard.Segmenter", train="")
    assert done.returncode and f"has imported {tmp_path}/train.py under that name" in done.stderr


def test_the_command_works_among_the_users_files_and_folders(tmp_path):
    (tmp_path / "prep").mkdir()
    (tmp_path / "pipelines").mkdir()
    (tmp_path / "pipelines/__init__.py").write_text(THEIRS)
    done = python(tmp_path, "-m", "voxshard", "verify", "--data", "none", train=THEIRS)
    assert done.returncode == 2 and "with: python -m voxshard prep --input" in done.stderr


@pytest.mark.parametrize(
    ("module", "theirs"), [("train", "prep"), ("pipelines.run", "prep"), ("pipelines.run", "train")]
)
def test_a_package_that_needs_a_hidden_one_says_so_and_does_not_run_it(tmp_path, module, theirs):
    done = python(tmp_path, "-m", module, "--help", **{theirs: THEIRS})
    assert f"{tmp_path}/{theirs}.py hides voxshard's package" in done.stderr


@pytest.mark.parametrize(
    ("started", "expected"),
    [
        (None, "voxshard predict, voxshard train --init, `voxshard list` or voxshard run."),
        (
            "train.__main__",
            "python -m train predict, python -m train --init, `python -m prep list` or "
            "python -m pipelines.run.",
        ),
    ],
)
def test_advice_takes_the_form_that_was_typed_and_leaves_paths(monkeypatch, started, expected):
    spec = started and ModuleSpec(started, None)
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", spec)
    advice = (
        "python -m train predict, voxshard train --init, `python -m prep list` or voxshard run."
    )
    assert as_typed(advice) == expected
    others = "/a/voxshard test, voxshard run/a, voxshard list.csv, python -m pipelines.dataflow"
    assert as_typed(others) == others


def test_every_command_has_its_module_form():
    assert MODULE_FORMS.keys() >= COMMANDS.keys()
    for side, commands in (("prep", prep.cli.COMMANDS), ("train", train.cli.COMMANDS)):
        assert all(MODULE_FORMS[name] == f"{side} {name}" for name in commands)
