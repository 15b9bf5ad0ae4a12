"""What the commands of `prep` and `train` share: progress bars, and errors without tracebacks."""

import argparse
import sys
from collections.abc import Callable, Sequence
from typing import Any

from prep.findings import BadCase, Finding, JobError, UsageError

_SHOWN_WARNINGS_PER_KIND = 5


def run_command(command: Callable[[], int]) -> int:
    """The exit status: 2 for the user's mistakes, 1 for the machine's. Bugs keep their traceback."""
    try:
        return command()
    except (UsageError, BadCase) as error:
        message, status = str(error), 2
    except (FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        message, status = f"{error}. Check the path.", 2
    except (JobError, OSError) as error:
        message, status = str(error), 1
    except KeyboardInterrupt:
        message, status = "interrupted. The same command goes on from here.", 1
    print(f"error: {message}", file=sys.stderr)
    return status


def progress_bar(title: str, total: float, counts: str = "{n_fmt}/{total_fmt}") -> Any:
    """Shows the time left. In a log file it writes a line every ten seconds."""
    from tqdm import tqdm

    live = sys.stderr.isatty()
    shape = "{desc} {percentage:3.0f}% " + ("|{bar:20}| " if live else "") + counts
    shape += " {elapsed} spent, {remaining} left{postfix}" + ("" if live else "\n")
    return tqdm(
        desc=title,
        total=total,
        bar_format=shape,
        mininterval=0.2 if live else 10,
        miniters=0,
        smoothing=0.05,
    )


def print_findings(findings: Sequence[Finding]) -> None:
    """Every rejection, and the first few warnings of each kind."""
    shown: dict[str, int] = {}
    for finding in sorted(findings, key=lambda finding: finding.rejects):
        shown[finding.code] = shown.get(finding.code, 0) + (not finding.rejects)
        if finding.rejects or shown[finding.code] <= _SHOWN_WARNINGS_PER_KIND:
            print(f"{'rejected' if finding.rejects else 'warning'}: {finding}", file=sys.stderr)
    for code, count in shown.items():
        if count > _SHOWN_WARNINGS_PER_KIND:
            print(
                f"warning: {count - _SHOWN_WARNINGS_PER_KIND:,} more of the kind {code}",
                file=sys.stderr,
            )


def at_least(lowest: int) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < lowest:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {lowest} or more")
        return int(text)

    return whole_number


def comma_list(text: str) -> tuple[str, ...]:
    return tuple(part.strip() for part in text.split(",") if part.strip())


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("reading SOURCE")
    group.add_argument(
        "--layout",
        choices=("paired", "folders", "scans"),
        help="only needed when the layout is ambiguous",
    )
    group.add_argument(
        "--image-pattern",
        action="append",
        default=[],
        metavar="PATTERN",
        help="in a folder per case, the file of a channel, such as '*_t1.nii.gz'; once for each channel",
    )
    group.add_argument(
        "--label-pattern", metavar="PATTERN", help="in a folder per case, the mask's file"
    )
    group.add_argument(
        "--align",
        action="store_true",
        help="resample a mask or channel that lies on another grid, by world position",
    )
