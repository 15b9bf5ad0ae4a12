"""Where a command's page goes, in a folder that it shares with another."""

import os

from prep.outputs.rule import Outputs

PAGE_FILE = "report.html"
# These wrote no page in the first release, so a script may give them another command's folder.
_NEWCOMERS = ("train", "predict")
_OTHERS = ("prep", "evaluate", "test")


def page_path(outputs: Outputs, folder: str) -> str:
    """`report.html`, or `report-<command>.html` if that one is a neighbour's."""
    path, command = os.path.join(folder, PAGE_FILE), outputs.command
    neighbours = {*_NEWCOMERS, *(_OTHERS if command in _NEWCOMERS else ())} - {command}
    is_taken = not outputs.owns(path) and any(
        Outputs(outputs.storage, other).owns(path) for other in neighbours
    )
    return os.path.join(folder, f"report-{command}.html") if is_taken else path
