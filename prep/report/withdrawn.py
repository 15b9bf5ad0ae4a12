"""Takes the ids of withdrawn cases out of the last conversion's report."""

import csv
import io
import os

from markupsafe import escape

from prep.assign.decide import WITHDRAWN
from prep.outputs.rule import Outputs
from prep.report.page import REPORT_FILE
from prep.report.text import FINDINGS_FILE, csv_text


def forget_withdrawn(outputs: Outputs, data: str) -> None:
    """A file that the user has edited is left as it is."""
    table, page = (os.path.join(data, name) for name in (FINDINGS_FILE, REPORT_FILE))
    if not outputs.owns(table):
        return
    rows = list(
        csv.reader(io.StringIO(outputs.storage.read(table).decode("utf-8-sig"), newline=""))
    )
    column = rows[0].index("cause")
    for row in rows:
        start, mark, ids = row[column].partition(f" of {WITHDRAWN}: ")
        if ids and row[column - 1] == "absent":
            old, row[column] = row[column], start + mark.rstrip(": ")
            if outputs.owns(page):
                text = outputs.storage.read(page).decode()
                outputs.write(page, text.replace(escape(old), escape(row[column])).encode())
            outputs.write(table, csv_text(rows))
