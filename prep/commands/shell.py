"""How a command is declared, parsed and run.

A command's options are a dataclass, and each `flag` in it is a field, a flag and a line of help at
once. `--help` loads this module, so it imports nothing heavy.
"""

import argparse
import dataclasses
import io
import logging
import signal
import sys
import textwrap
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Generic, TypeVar

from prep.core.findings import BadCase, JobError, UsageError
from prep.core.machine import limit_library_threads
from prep.core.scratch import clear_abandoned

# Exit statuses, besides 0.
FAILED, MISUSED, REJECTED = 1, 2, 3
# The help starts with the first group of flags, and ends with the other two.
COMMON, SOURCE, RUNNING = "common options", "if SOURCE is not understood as it is", "running"

_Options = TypeVar("_Options")


def flag(
    help: str,
    metavar: str | None = None,
    default: object = None,
    *,
    name: str | None = None,
    group: str = COMMON,
    exclusive: str | None = None,
    **settings: Any,
) -> Any:
    """Declares a field of an options dataclass as a flag.

    A `default` of False makes a switch. `name` is how it is typed, if not as the field is called;
    without dashes it is positional. `group` is its heading in `--help`. Flags with the same word in
    `exclusive` rule each other out. `settings` go to argparse, whose lists are stored as tuples.
    """
    settings |= {"action": "store_true"} if default is False else {"metavar": metavar}
    metadata: dict[str, Any] = {"name": name, "group": group, "exclusive": exclusive}
    metadata["settings"] = settings | {"help": help}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True)
class Command(Generic[_Options]):
    """A function from options to an exit status, with the texts of its `--help`.

    If the options have a field `beam_arguments`, it gets the words that no flag takes.
    """

    run: Callable[[_Options], int]
    options: type[_Options]
    summary: str
    example: str
    epilog: str = ""

    def main(self, argv: Sequence[str] | None, program: str, epilog: str = "") -> int:
        """Parses the arguments, runs the command and returns its exit status."""
        fields = dataclasses.fields(self.options)  # type: ignore[arg-type]
        flags = sorted((field for field in fields if field.metadata), key=_place_in_help)
        usage = " ".join([*(_usage_of(field) for field in flags if _is_needed(field)), "[options]"])
        epilog = "\n\n".join(filter(None, (self.epilog, epilog)))
        parser = command_parser(program, usage, self.summary, self.example, epilog)
        _add_flags(parser, flags)
        if any(field.name == "beam_arguments" for field in fields):
            parsed, other_words = parser.parse_known_args(argv)
            parsed.beam_arguments = other_words
        else:
            parsed = parser.parse_args(argv)
        values: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in vars(parsed).items()
        }
        return run_command(lambda: self.run(self.options(**values)))


def dispatch(
    argv: Sequence[str] | None,
    program: str,
    default: Command[Any],
    others: Mapping[str, Command[Any]],
) -> int:
    """Runs the one of `others` that the first word names, or else the default command."""
    words = list(sys.argv[1:] if argv is None else argv)
    if words and words[0] in others:
        return others[words[0]].main(words[1:], f"{program} {words[0]}")
    return default.main(words, program, command_list("other commands", others))


def command_list(title: str, commands: Mapping[str, Command[Any]]) -> str:
    """Returns a section of help with the first sentence about each command."""
    lines = (f"  {name:17}{command.summary.split('. ')[0]}" for name, command in commands.items())
    return "\n".join([f"{title}:", *lines])


def command_parser(
    program: str, usage: str, description: str, example: str, epilog: str = ""
) -> argparse.ArgumentParser:
    """Makes a parser whose help shows its groups of flags, then `epilog`, then the example."""
    parser = argparse.ArgumentParser(
        program,
        usage=f"%(prog)s {usage}",
        description=textwrap.fill(description[0].upper() + description[1:].rstrip(".") + ".", 79),
        epilog=f"{epilog}\n\nexample:\n  {program} {example}".lstrip(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        add_help=False,
    )
    parser.add_argument("-h", "--help", action="help", help=argparse.SUPPRESS)
    return parser


def run_command(command: Callable[[], int]) -> int:
    """Runs a command with the library's log shown, and turns errors into an exit status.

    The user's mistakes give 2 and the machine's faults 1. A bug keeps its traceback.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        # As on stderr: a name that the terminal cannot show must not end the job.
        sys.stdout.reconfigure(errors="backslashreplace")
    limit_library_threads()
    try:
        with _printing_logs(), _leaving_no_scratch():
            return command()
    except (UsageError, BadCase) as error:
        message, status = str(error), MISUSED
    except (FileExistsError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
        message, status = f"{error}. Check the path.", MISUSED
    except (JobError, OSError) as error:
        message, status = str(error), FAILED
    except KeyboardInterrupt:
        message, status = "interrupted. The same command goes on from here.", FAILED
    print(f"error: {message}", file=sys.stderr)
    return status


def at_least(lowest: int) -> Callable[[str], int]:
    """Makes an argparse type for whole numbers from `lowest` up."""

    def whole_number(text: str) -> int:
        if not text.strip().isdecimal() or int(text) < lowest:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of {lowest} or more")
        return int(text)

    return whole_number


def _name_of(field: dataclasses.Field[Any]) -> str:
    return field.metadata["name"] or f"--{field.name.replace('_', '-')}"


def _is_positional(field: dataclasses.Field[Any]) -> bool:
    return not _name_of(field).startswith("-")


def _is_needed(field: dataclasses.Field[Any]) -> bool:
    return _is_positional(field) or field.metadata["settings"].get("required", False)


def _usage_of(field: dataclasses.Field[Any]) -> str:
    metavar = field.metadata["settings"]["metavar"]
    return metavar if _is_positional(field) else f"{_name_of(field)} {metavar}"


def _place_in_help(field: dataclasses.Field[Any]) -> tuple[int, bool, bool]:
    """Sorts by group, with the needed flags first, and the output last among those."""
    group = {COMMON: 0, SOURCE: 2, RUNNING: 3}.get(field.metadata["group"], 1)
    return group, not _is_needed(field), field.name == "output"


def _add_flags(parser: argparse.ArgumentParser, flags: Sequence[dataclasses.Field[Any]]) -> None:
    """Adds flags that are left out of the result unless given, so the fields' defaults apply."""
    groups: dict[str, Any] = {}
    for field in flags:
        title, exclusive = field.metadata["group"], field.metadata["exclusive"]
        if title not in groups:
            groups[title] = parser.add_argument_group(title)
        if exclusive and exclusive not in groups:
            groups[exclusive] = groups[title].add_mutually_exclusive_group()
        add = groups[exclusive or title].add_argument
        settings = field.metadata["settings"]
        if _is_positional(field):
            add(field.name, **settings)
        else:
            add(_name_of(field), dest=field.name, default=argparse.SUPPRESS, **settings)


class _Printer(logging.Handler):
    """Prints notes to standard output, and warnings and rejections to standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if record.levelno < logging.WARNING:
            print(message, flush=True)
        else:
            kind = getattr(record, "kind", record.levelname.lower())
            print(f"{kind}: {message}", file=sys.stderr)


@contextmanager
def _printing_logs() -> Iterator[None]:
    """Shows what the library logs, for as long as a command runs."""
    with ExitStack() as undo:
        for logger in map(logging.getLogger, ("prep", "train", "pipelines")):
            undo.callback(logger.setLevel, logger.level)
            undo.callback(setattr, logger, "handlers", logger.handlers)
            undo.callback(setattr, logger, "propagate", logger.propagate)
            logger.setLevel(logging.INFO)
            logger.handlers = [_Printer()]
            logger.propagate = False
        yield


@contextmanager
def _leaving_no_scratch() -> Iterator[None]:
    """Takes SIGTERM for Ctrl-C, so that scratch folders are deleted, and clears abandoned ones."""
    clear_abandoned()
    handles_signal = (
        threading.current_thread() is threading.main_thread()
        and signal.getsignal(signal.SIGTERM) is signal.SIG_DFL
    )
    if handles_signal:
        signal.signal(signal.SIGTERM, _interrupt)
    try:
        yield
    finally:
        if handles_signal:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        clear_abandoned()  # The signal may have killed our worker processes outright.


def _interrupt(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A second one acts at once.
    raise KeyboardInterrupt
