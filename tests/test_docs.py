"""Runs the commands and the Python that the manual shows, on six tiny scans."""

import importlib
import json
import re
import shlex
from pathlib import Path

import pytest

from tests.dicom_files import Series, ct, planned_case
from tests.helpers import convert, save, volumes, write_csv
from tests.train.runs import take_no_steps

ROOT = Path(__file__).parents[1]
# In the order in which a user meets them. The benchmarks and the examples have tests of their own.
PAGES = [
    "README.md",
    *(f"docs/{n}.md" for n in ("data", "clinical", "training", "predicting", "dataflow")),
]
STAND_INS = {"SOURCE": "cases.csv", "ID": "c0", "RAW": "cases.csv"}


def commands(page):
    text = (ROOT / page).read_text().replace("\\\n", "")
    for line in re.findall(r"^ *python -m ((?:prep|train|pipelines\.dataflow) .*)", text, re.M):
        words = [STAND_INS.get(word, word) for word in shlex.split(line, comments=True)]
        if "--minutes" in words:
            del words[words.index("--minutes") : words.index("--minutes") + 2]
        if words[0] == "train" and words[1] in ("--data", "cross-validate"):
            words += ["--steps", "1", "--filters", "2"]
        # Without these flags it would reach Google. tests/prep/test_buckets.py has an emulator.
        if "gs://" not in line or "--dry_run" in words or "--print" in words:
            yield words


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    take_no_steps(monkeypatch)
    monkeypatch.setattr("apache_beam.internal.gcp.auth.get_service_credentials", lambda _: None)
    rows = []
    for n in range(6):
        image, mask = volumes(n)
        for name in (f"new-scans/c{n}", f"sarcoma/c{n}/CT_image", f"scans/img/p_{n}", "scan"):
            save(f"{name}.nii.gz", image)
        for name in (f"new-labels/c{n}", f"sarcoma/c{n}/CT_mask", f"scans/seg/p_{n}"):
            save(f"{name}.nii.gz", mask)
        files = {"image": f"new-scans/c{n}.nii.gz", "label": f"new-labels/c{n}.nii.gz"}
        rows.append({"case": f"c{n}", **files, "fold": n % 2, "age": n, "site": "a", "sex": "f"})
    write_csv("cases.csv", rows)
    tested = write_csv("tested.csv", [*rows, rows[0] | {"case": "t", "fold": "test"}])
    assert convert(tested, tmp_path / "tested") == 0
    planned_case(tmp_path / "pacs/a", 0)
    Series(number=2, modality="PT").slices(tmp_path / "pacs/a/S3", ct(1))
    return tmp_path


@pytest.mark.slow
def test_the_manuals_commands_and_python_run(folder):
    ran = []
    for words in (words for page in PAGES for words in commands(page)):
        if words in ran:
            continue
        # Each of these is another start, and must not disturb the folders that later pages use.
        apart = "list" not in words and {"sarcoma", "scans", "pacs", "pacs.csv", "--covariates"} & {
            *words
        }
        if apart:
            words[words.index("--output") + 1] = f"apart-{len(ran)}"
        module = f"{words[0]}.{'__main__' if '.' in words[0] else 'cli'}"
        assert importlib.import_module(module).main(words[1:]) == 0, words
        ran.append(words)
    assert len(ran) >= 16 and json.loads(Path("scores/metrics.json").read_text())["cases"]
    predicting, fitting = re.findall(
        r"```python\n(.*?)```", (ROOT / "docs/api.md").read_text(), re.S
    )
    exec(predicting, {})
    exec(fitting.replace("filters=16", "filters=2").replace("epochs=2", "epochs=1"), {})
    assert Path("mask.nii.gz").exists()


def test_every_link_leads_to_a_page_and_a_heading():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md")):
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            if anchor:
                headings = re.findall(r"^#+ (.+)", path.read_text(), re.M)
                slugs = [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings]
                assert anchor in slugs, (page.name, target, anchor)
