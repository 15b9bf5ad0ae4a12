"""Runs the commands and the Python that the manual shows, on six tiny scans."""

import ast
import importlib
import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from pipelines.command import main as voxshard
from tests.dicom_files import Series, ct, planned_case
from tests.helpers import convert, read_csv, read_json, save, volumes, write_csv
from tests.train.runs import take_no_steps

ROOT = Path(__file__).parents[1]
# In the order in which a user meets them. The benchmarks and the examples have tests of their own.
PAGES = "data", "audit", "clinical", "training", "predicting", "evaluating", "cluster"
STAND_INS = {"SOURCE": "cases.csv", "ID": "c0", "RAW": "cases.csv"}


def commands(page):
    text = re.sub(r"```bash.*?```", "", (ROOT / f"docs/{page}.md").read_text(), flags=re.S)
    starts = r"^ *((?:voxshard|python -m pipelines)[ .].*)"
    for line in re.findall(starts, text.replace("\\\n", ""), re.M):
        words = [STAND_INS.get(word, word) for word in shlex.split(line, comments=True)]
        if "--minutes" in words:
            del words[words.index("--minutes") : words.index("--minutes") + 2]
        if words[1] in ("train", "cross-validate"):
            words += ["--steps", "1", "--filters", "2"]
        # Without these flags it would reach Google. tests/prep/test_buckets.py has an emulator.
        if "gs://" not in line or "--dry_run" in words or "--print" in words:
            yield words


def run(words):
    if words[0] == "voxshard":
        return voxshard(words[1:])
    return importlib.import_module(f"{words[2]}.__main__").main(words[3:])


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
    write_csv("cohort.csv", [{"MRN": "MRN77000", "site": "a"}])
    tested = write_csv("tested.csv", [*rows, rows[0] | {"case": "t", "fold": "test"}])
    assert convert(tested, tmp_path / "tested") == 0
    planned_case(tmp_path / "pacs/a", 0)
    Series(number=2, modality="PT").slices(tmp_path / "pacs/a/S3", ct(1))
    Series().slices(tmp_path / "dicom-scans/a", ct())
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
        assert run(words) == 0, words
        ran.append(words)
    assert len(ran) >= 24 and json.loads(Path("scores/metrics.json").read_text())["cases"]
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


@pytest.mark.slow
def test_the_tutorial_leads_from_an_export_to_contours(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "small.json").write_text('{"steps": 150, "filters": 8, "patch": [24, 24, 16]}')
    making, *others = commands("tutorial")
    subprocess.run([sys.executable, *making[1:]], check=True, cwd=tmp_path)
    statuses = [run(words + ["--config=small.json"] * (words[1] == "run")) for words in others]
    assert statuses == [0, 3, 0, 0]
    said = capsys.readouterr()
    assert "a slice is missing" in said.err and "Open liver/model/report.html" in said.out
    assert "liver/model is finished already" in said.out
    assert read_json("liver/test/metrics.json")["labels"]["1"]["mean_dice"] > 0.6
    cases = [row["case"] for row in read_csv("contours/review.csv")]
    assert sorted(cases) == [f"case{number}" for number in range(35, 41)]
    assert all(Path(f"contours/{one}.rtstruct.dcm").exists() for one in cases)
    assert voxshard(["run", "pacs", "pacs/out"]) == 2 and not Path("pacs/out").exists()


def test_every_finding_has_its_row_and_every_row_its_finding():
    from prep.cohort.audit import _REMEDIES

    constants, codes, names = {}, {code for code, _ in _REMEDIES.values()}, set()
    for top in ("prep", "train", "pipelines"):
        for path in (ROOT / top).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant):
                    constants[ast.unparse(node.targets[0])] = node.value.value
                if isinstance(node, ast.Call) and ast.unparse(node.func) in ("Finding", "BadCase"):
                    if isinstance(code := node.args[0], ast.Constant):
                        codes.add(code.value)
                    else:
                        names.add(ast.unparse(code))
    codes.update(constants[name] for name in names - {"code"})
    page = (ROOT / "docs/findings.md").read_text()
    assert sorted(re.findall(r"^\| `([\w-]+)` \| [^|]+ \|$", page, re.M)) == sorted(codes)
