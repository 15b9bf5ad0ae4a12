"""The import rules of docs/architecture.md."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module


@pytest.mark.parametrize(
    ("folder", "exempt", "forbidden"),
    [
        ("prep", None, ("tensorflow", "keras", "train", "pipelines")),
        ("prep", "job", ("apache_beam",)),
        ("train", None, ("apache_beam", "prep.job", "pipelines")),
        (
            "train/model",
            None,
            ("tensorflow", "train.fit", "train.inputs", "train.fusion", "train.device"),
        ),
    ],
)
def test_import_rules(folder, exempt, forbidden):
    paths = [path for path in (ROOT / folder).rglob("*.py") if path.parent.name != exempt]
    assert paths
    assert not [
        (path.name, name) for path in paths for name in imports(path) if name.startswith(forbidden)
    ]
