"""Writes CSV and HTML in which a user's text stays text, and splits lists at commas."""

import csv
import io
from collections.abc import Iterable, Mapping, Sequence

from prep.core.advice import as_typed
from prep.core.findings import Finding, counted

FINDINGS_FILE = "findings.csv"
PAGE_FILE = "report.html"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def comma_list(text: str) -> tuple[str, ...]:
    """Splits a text at commas, and drops spaces and empty parts."""
    return tuple(part.strip() for part in text.split(",") if part.strip())


def csv_text(rows: Iterable[Sequence[object]]) -> bytes:
    """Encodes rows for a spreadsheet: with a BOM for UTF-8, and no text that runs as a formula."""
    text = io.StringIO()
    plain, quoting = csv.writer(text), csv.writer(text, quoting=csv.QUOTE_ALL)
    for row in rows:
        cells = [f"'{cell}" if _is_formula(cell) else cell for cell in row]
        # Many spreadsheets split on semicolons or tabs, where a formula could start a new cell.
        may_split = any(isinstance(cell, str) and (";" in cell or "\t" in cell) for cell in cells)
        (quoting if may_split else plain).writerow(cells)
    return text.getvalue().encode("utf-8-sig")


def findings_csv(findings: Iterable[Finding]) -> bytes:
    """Encodes findings as the rows of findings.csv."""
    rows = [
        ("rejected" if f.rejects else "warning", f.case, f.code, f.cause, f.advice, f.file)
        for f in findings
    ]
    return csv_text([("severity", "case", "code", "cause", "remedy", "file"), *rows])


def html_text(package: str, template: str, context: Mapping[str, object]) -> bytes:
    """Renders a template of `package`, which may extend base.html.jinja."""
    import jinja2

    loaders = [jinja2.PackageLoader(name, "") for name in (package, "prep.templates")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    page = environment.get_template(template).render(context, counted=counted, as_typed=as_typed)
    return page.encode()


def _is_formula(cell: object) -> bool:
    return isinstance(cell, str) and cell.startswith(_FORMULA_STARTS)
