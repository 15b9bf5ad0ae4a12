"""The columns that `--by` may name, and each case's value in one."""

from collections.abc import Sequence

from prep.findings import UsageError, first_few
from prep.sources.case import TEST, Case, Source
from prep.sources.table import column_name

_MOST_GROUPS = 200


def columns_in(source: Source) -> list[str]:
    own = [n for n in ("patient", "fold") if any(getattr(c, n) is not None for c in source.cases)]
    return [*source.description.columns, *own]


def checked_columns(given: Sequence[str], known: Sequence[str], source: str) -> tuple[str, ...]:
    columns = tuple(dict.fromkeys(map(column_name, given)))
    if unknown := [name for name in columns if name not in known]:
        has = f"It has {first_few(known, 20)}." if known else "Give a CSV with that column."
        raise UsageError(f"--by names {first_few(unknown)}, which is no column of {source}. {has}")
    return columns


def value_of(case: Case, column: str) -> str:
    own = {"patient": case.patient, "fold": "test" if case.fold == TEST else case.fold}
    value = case.covariates.get(column, own.get(column))
    return " ".join(str("" if value is None else value).split()) or "(empty)"


def require_few_groups(columns: Sequence[str], cases: Sequence[Case]) -> None:
    for column in columns:
        if (count := len({value_of(case, column) for case in cases})) > _MOST_GROUPS:
            raise UsageError(
                f"--by {column} would make {count:,} groups, over the limit of {_MOST_GROUPS}. "
                "Add a column that groups its values."
            )
