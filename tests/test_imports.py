"""The import rules of docs/architecture.md."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def names_in(node):
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def imports(path):
    return [name for node in ast.walk(ast.parse(path.read_text())) for name in names_in(node)]


@pytest.mark.parametrize(
    ("folder", "exempt", "forbidden"),
    [
        ("prep", None, ("tensorflow", "keras", "train", "pipelines")),
        ("prep", "job", ("apache_beam",)),
        ("train", None, ("apache_beam", "prep.job", "pipelines")),
        (
            "train/model",
            None,
            (
                "tensorflow",
                "train.fit",
                "train.inputs",
                "train.backend.fusion",
                "train.backend.device",
            ),
        ),
        ("train/evaluate", None, ("tensorflow", "keras")),
    ],
)
def test_import_rules(folder, exempt, forbidden):
    paths = [path for path in (ROOT / folder).rglob("*.py") if path.parent.name != exempt]
    assert paths
    assert not [
        (path.name, name) for path in paths for name in imports(path) if name.startswith(forbidden)
    ]


@pytest.mark.parametrize(
    ("packages", "forbidden"),
    [
        (
            "prep.sources prep.scans prep.planning prep.records prep.report",
            "apache_beam tensorflow",
        ),
        ("train.model", "tensorflow apache_beam"),
    ],
)
def test_nothing_forbidden_is_reached_indirectly(packages, forbidden):
    """Follows the imports that run when a module loads, through all of our modules."""

    def reached(path, seen):
        for node in ast.parse(path.read_text()).body:
            for name in names_in(node):
                parts = name.split(".")
                for module in ("/".join(parts[:n]) for n in range(1, len(parts) + 1)):
                    if module not in seen:
                        seen.add(module)
                        for file in (ROOT / f"{module}.py", ROOT / module / "__init__.py"):
                            if file.is_file():
                                reached(file, seen)

    seen = set()
    for package in packages.split():
        for path in (ROOT / package.replace(".", "/")).glob("*.py"):
            reached(path, seen)
    assert "numpy" in seen and not seen & set(forbidden.split())
