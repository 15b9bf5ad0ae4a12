import sys
from importlib.machinery import ModuleSpec

import numpy as np
import pytest

from prep.cohort.choices import CaseSelection
from prep.cohort.decide import EarlierChoices, decide
from prep.cohort.report import render_report
from prep.cohort.survey import LabelSummary
from prep.core.findings import Finding
from prep.core.grid import grid_along
from prep.core.pictures import case_thumbnail
from prep.sources.case import Description
from tests.helpers import add_case, cohort, convert, findings, volumes
from tests.prep.summaries import surveyed


def test_the_report_works_offline_and_keeps_ids_as_text(tmp_path, page):
    image, mask = volumes(50)
    mask[:] = 1
    rows = [
        *cohort(tmp_path, 8),
        add_case(tmp_path, "huge", image, mask) | {"case": "../<b>huge</b>"},
    ]
    rows.append({"case": "=<script>alert(1)</script>", "image": "gone.nii", "label": "gone.nii"})
    assert convert(rows, tmp_path / "data") == 3
    assert findings(tmp_path / "data")[0]["case"] == "'=<script>alert(1)</script>"

    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto((tmp_path / "data/report.html").as_uri())
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    assert page.inner_text("h1") == "9 cases converted, 1 rejected, 1 warning"
    assert page.locator("h2").first.inner_text() == "Needs attention"
    assert page.locator(".findings td").first.inner_text() == "=<script>alert(1)</script>"
    assert page.locator("script").count() == 0
    odd = page.locator(".findings tr", has_text="../<b>huge</b>")
    assert "label 1 has 4.2 ml, against 0.12" in odd.inner_text() and odd.locator("img").count()
    assert page.locator(".gallery figcaption").first.inner_text().startswith("../<b>huge</b>")
    assert page.evaluate("[...document.images].map(image => image.naturalWidth)") == [384] * 11


def test_advice_is_respelt_and_a_users_own_text_is_not(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", ModuleSpec("prep.__main__", None))
    lost = {"case": "voxshard run", "image": "gone.nii", "label": "gone.nii"}
    assert convert([*cohort(tmp_path, 2), lost], tmp_path / "data") == 3
    for text in (capsys.readouterr().err, (tmp_path / "data/report.html").read_text()):
        assert "voxshard run" in text and "pipelines.run" not in text
    assert convert(tmp_path / "my voxshard run", tmp_path / "other") == 2
    assert "my voxshard run" in capsys.readouterr().err
    finding = Finding("code", "voxshard list", "Run voxshard list.")
    assert str(finding) == "voxshard list. Run python -m prep list."


@pytest.mark.slow
def test_the_page_stays_small_at_50000_cases(tmp_path, page):
    warning = (Finding("no-orientation", "left and right are unknown", "Check."),)
    cases = [
        surveyed(f"c{n}", labels=(LabelSummary(1, 100 + n, (0.5, 0.5, 0.5)),), findings=warning)
        for n in range(50_000)
    ]
    decision = decide(cases, {}, Description("CSV"), EarlierChoices())
    thumbnail = case_thumbnail(*volumes(), (0, 1), grid_along(np.eye(3), volumes()[0].shape))
    content = render_report(
        decision,
        decision.findings,
        Description("CSV"),
        lambda _: thumbnail,
        CaseSelection(),
        converted=True,
    )
    (tmp_path / "report.html").write_bytes(content)
    page.goto((tmp_path / "report.html").as_uri())
    assert len(content) < 3e6 and page.locator("*").count() < 4000
    page.click("summary")
    assert "49,800 more are in findings.csv" in page.inner_text("details")
