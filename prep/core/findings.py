"""How problems are told: a finding concerns one case, a `UsageError` stops the command."""

from collections.abc import Iterable

import msgspec

from prep.core.advice import as_typed


class UsageError(ValueError):
    """Wrong usage or unusable input. Commands print it and exit with status 2.

    Example:
        >>> import prep
        >>> try:
        ...     prep.convert("no-such-folder", "unused")
        ... except prep.UsageError as error:
        ...     print("no-such-folder" in str(error))
        True
    """


class JobError(RuntimeError):
    """A failure that is not the input's fault. Commands print it and exit with status 1.

    The same call may succeed once the machine is mended, and goes on from where it stopped.

    Example:
        >>> import prep
        >>> try:
        ...     raise prep.JobError("a worker ran out of memory.")
        ... except prep.JobError as error:
        ...     print(f"Try again: {error}")
        Try again: a worker ran out of memory.
    """


class Finding(msgspec.Struct, frozen=True, order=True):
    """One problem, with its remedy.

    Args:
        code: The kind of problem. docs/findings.md lists them all.
        cause: What was found, as a clause with no full stop.
        remedy: What to do about it, in whole sentences.
        file: The file at fault, if there is one.
        case: The case's id. It is empty if the problem concerns the whole data set.
        rejects: Whether the case is set aside. Otherwise this is a warning.

    Example:
        >>> import prep
        >>> print(prep.Finding("missing-file", "the case has no mask", "Add it.", case="c7"))
        case c7: the case has no mask. Add it.
    """

    code: str
    cause: str
    remedy: str
    file: str = ""
    case: str = ""
    rejects: bool = False

    def __str__(self) -> str:
        subject = f"case {self.case}: " if self.case else ""
        where = f" ({self.file})" if self.file else ""
        return f"{subject}{self.cause}{where}. {self.advice}"

    @property
    def advice(self) -> str:
        """Returns the remedy, with its commands spelt as this process was started."""
        return as_typed(self.remedy)

    def of_case(self, case: str) -> "Finding":
        """Returns the same finding about that case."""
        return msgspec.structs.replace(self, case=case)


class BadCase(ValueError):
    """The data of one case is unusable. Other cases go on."""

    def __init__(self, code: str, cause: str, remedy: str, file: str = "") -> None:
        super().__init__(code, cause, remedy, file)
        self.finding = Finding(code, cause, remedy, file, rejects=True)

    def __str__(self) -> str:
        return str(self.finding)


def sizes_text(sizes: Iterable[float]) -> str:
    """Writes sizes as people do: 240 × 240 × 155."""
    return " × ".join(f"{size:.4g}" if isinstance(size, float) else str(size) for size in sizes)


def first_few(names: Iterable[object], most: int = 6) -> str:
    """Joins the first few of many names, and says how many more there are."""
    texts = [str(name) for name in names]
    more = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + more


def counted(count: int, noun: str) -> str:
    """Writes a count with its noun: "1 case", "1,200 cases"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
