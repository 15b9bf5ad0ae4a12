"""Lays out the scores for `metrics.json` and the CSV files."""

from collections.abc import Iterator, Sequence

import msgspec

from train.evaluate.ranking import count_changes
from train.evaluate.summary import Evaluation, FolderScores
from train.score.intervals import Estimate
from train.score.measures import Measures

_MEAN_COLUMNS = ("name", "metric", *Estimate.__struct_fields__, "predictions")
_Rows = Iterator[Sequence[object]]


def metrics_of(evaluation: Evaluation) -> dict[str, object]:
    """Returns the scores as `metrics.json` has them."""

    def as_json(summaries: Sequence[FolderScores]) -> dict[str, object]:
        others = dict(zip(("baseline", "difference"), summaries[1:], strict=False))
        return msgspec.structs.asdict(summaries[0]) | others

    by = {
        column: {
            value: as_json([msgspec.structs.replace(summary, cases=()) for summary in summaries])
            for value, summaries in groups.items()
        }
        for column, groups in evaluation.groups.items()
    }
    metrics = as_json(evaluation.folders)
    if "difference" in metrics:
        metrics["changes"] = count_changes(evaluation.changes)
    return metrics | ({"by": by} if by else {})


def case_rows(evaluation: Evaluation) -> _Rows:
    """Yields a header, and a row for each case, folder and structure with the case's columns."""
    fields = Measures.__struct_fields__
    own = "case", "label", "name", *fields, "predicted", "predictions", "patient"
    columns = [*{name: None for case in evaluation.scored for name in case.pair.case.covariates}]
    yield *own, *(f"column_{name}" if name in own else name for name in columns)
    for case, named in zip(evaluation.scored, evaluation.folders[0].cases, strict=True):
        about = named.patient, *map(case.pair.case.covariates.get, columns)
        for summary, side in zip(evaluation.folders, case.sides, strict=False):
            origin = not side.absent, summary.predictions
            for structure in evaluation.structures:
                measures = side.of(structure)
                cells = [getattr(measures, field, None) for field in fields]
                label = None if structure.is_region else structure.key
                yield named.case, label, structure.name, *cells, *origin, *about


def change_rows(evaluation: Evaluation) -> _Rows:
    """Yields a header, and each case's mean Dice in both folders, the largest loss first."""
    patients = {case.case: case.patient for case in evaluation.folders[0].cases}
    yield "case", "patient", "dice", "baseline_dice", "difference", "changed_most"
    for case in evaluation.changes:
        id = case.scored.pair.case.id
        yield id, patients[id], *case.dice, case.change, case.structure.name if case.change else ""


def mean_rows(evaluation: Evaluation) -> _Rows:
    """Yields a header, and a row for each folder, structure and metric."""
    yield _MEAN_COLUMNS
    yield from _mean_rows(evaluation.folders)


def group_rows(evaluation: Evaluation) -> _Rows:
    """Yields a header, and the rows of `mean_rows` for each group."""
    yield "column", "value", *_MEAN_COLUMNS
    for column, groups in evaluation.groups.items():
        for value, summaries in groups.items():
            yield from ((column, value, *row) for row in _mean_rows(summaries))


def _mean_rows(summaries: Sequence[FolderScores]) -> _Rows:
    for summary in summaries:
        for row in summary.rows:
            for metric, estimate in row.means.items():
                yield row.name, metric, *msgspec.structs.astuple(estimate), summary.predictions
