"""Runs `evaluate`, and writes and logs the results of every command that scores masks."""

import logging
import os
from collections.abc import Sequence

from prep.core.findings import UsageError, counted, first_few
from prep.core.logs import log_findings
from prep.core.storage import Storage, json_text, require_local
from prep.core.text import FINDINGS_FILE, csv_text, findings_csv
from prep.outputs import Outputs, locked, page_path
from prep.sources.case import without_parts
from train.config.trained_on import left_out
from train.evaluate.cases import Scored, score_pairs, structures_of
from train.evaluate.page import render_page, score_text, verdict
from train.evaluate.pairs import Pairs, Request, find_pairs
from train.evaluate.summary import Evaluation, FolderScores, evaluation_of
from train.evaluate.tables import case_rows, change_rows, group_rows, mean_rows, metrics_of
from train.score.dice import interval_text

logger = logging.getLogger(__name__)

_FORMAT_VERSION = 1
_GROUPS_FILE = "groups.csv"
_CHANGES_FILE = "changes.csv"


def evaluate(request: Request, *, overwrite: bool) -> int:
    """Scores the predictions, writes the results, and returns the number of rejected cases."""
    for path in (*request.predictions, request.truth, request.images or "", request.output):
        require_local(path)
    outputs = Outputs(Storage(), "evaluate", overwrite)
    specs = request.listing.structures, request.listing.table, request.predicted_structures
    inputs = request.truth, request.labels, *specs, *request.predictions
    is_paired = len(request.predictions) == 2
    claim_report(outputs, request.output, *inputs, by=request.by, is_paired=is_paired)
    request, pairs = find_pairs(outputs.storage, request)
    with locked(outputs.storage, request.output):
        request, results, warnings = score_pairs(request, pairs)
        pairs = pairs._replace(warnings=pairs.warnings + warnings)
        return write_report(outputs, request, pairs, results)


def claim_report(
    outputs: Outputs, folder: str, *inputs: str | None, by: Sequence[str], is_paired: bool = False
) -> None:
    """Refuses a folder in which the results would replace a foreign file or one of `inputs`."""
    paths = _result_paths(outputs, folder)
    if by:
        paths.append(os.path.join(folder, _GROUPS_FILE))
    if is_paired:
        paths.append(os.path.join(folder, _CHANGES_FILE))
    outputs.claim(paths, inputs)


def write_report(
    outputs: Outputs, request: Request, pairs: Pairs, results: Sequence[Scored]
) -> int:
    """Writes and logs the results, and returns the number of rejected cases."""
    findings = list(pairs.warnings)
    for result in results:
        case = result.pair.case
        findings += [without_parts(f, case.hidden).of_case(case.id) for f in result.findings]
    findings.sort(key=lambda finding: not finding.rejects)
    # The page has a list of its own for the cases that were trained on.
    all_findings = [*findings, left_out(pairs.trained_on)] if pairs.trained_on else findings
    log_findings(all_findings)
    scored = [result for result in results if result.sides]
    if not scored and not pairs.trained_on:
        raise UsageError(f"no true mask of {request.truth} can be used, so nothing was scored.")

    keys = (key for case in scored for side in case.sides for key in side.measures)
    structures = structures_of(pairs.labels, (key for key in keys if isinstance(key, int)))
    evaluation = evaluation_of(scored, structures, request)
    rejected = len({finding.case for finding in findings if finding.rejects})
    facts = {
        "truth": request.truth,
        "tolerance_mm": request.tolerance_mm,
        "patients": len({case.patient for case in scored}),
        "rejected": rejected,
        "left_out": pairs.left_out,
        "trained_on": pairs.trained_on,
    }
    if request.models:
        facts["models"] = [digest for _, digest in request.models]
    contents = (
        csv_text(case_rows(evaluation)),
        csv_text(mean_rows(evaluation)),
        findings_csv(all_findings),
        render_page(request, evaluation, pairs.labels, findings, facts),
        json_text({"format_version": _FORMAT_VERSION} | facts | metrics_of(evaluation)),
    )

    for name, is_wanted, rows in (
        (_GROUPS_FILE, evaluation.groups, group_rows),
        (_CHANGES_FILE, evaluation.changes, change_rows),
    ):
        path = os.path.join(request.output, name)
        if is_wanted:
            outputs.write(path, csv_text(rows(evaluation)))
        elif outputs.owns(path):  # It holds an earlier command's scores.
            outputs.delete(path)
    for path, content in zip(_result_paths(outputs, request.output), contents, strict=True):
        outputs.write(path, content)

    _log_means(evaluation)
    reasons = {"with no prediction": pairs.left_out, "trained on and": len(pairs.trained_on)}
    others = "".join(f", {count:,} {why} left out" for why, count in reasons.items() if count)
    page = page_path(outputs, request.output)
    logger.info(f"{counted(len(scored), 'case')} scored, {rejected:,} rejected{others}. See {page}")
    return rejected


def _result_paths(outputs: Outputs, folder: str) -> list[str]:
    tables = (os.path.join(folder, name) for name in ("cases.csv", "means.csv", FINDINGS_FILE))
    return [*tables, page_path(outputs, folder), os.path.join(folder, "metrics.json")]


def _log_means(evaluation: Evaluation) -> None:
    if not evaluation.scored:
        whom = "both models" if len(evaluation.folders) > 1 else "the model"
        logger.info(f"Nothing was scored: no usable case is new to {whom}.")
        return
    for summary in evaluation.folders:
        logger.info(f"{summary.predictions}:")
        for row in summary.rows:
            dice = row.dice
            text = score_text(dice.mean)
            if limits := interval_text(dice):
                text += f" ({limits})"
            distance = score_text(row.means["hd95_mm"].mean, "hd95_mm")
            cases = counted(dice.count, "case")
            logger.info(f"  {row.name}: Dice {text}, HD95 {distance} mm, over {cases}")
    for column, groups in evaluation.groups.items():
        for value, summaries in groups.items():
            logger.info(f"  {column} {value}: {_group_text(summaries, evaluation.folders[0])}")
    if len(evaluation.folders) > 1:
        headline, *details = verdict(evaluation)
        logger.info("\n".join([f"\n{headline}.", *details]))


def _group_text(summaries: Sequence[FolderScores], whole: FolderScores) -> str:
    dice = [score_text(summary.mean_dice) for summary in summaries]
    text = f"mean Dice {dice[-1]}"
    if len(dice) > 1:
        text += f" ({dice[0]} minus {dice[1]})"
    text += f", over {counted(len(summaries[0].cases), 'case')}"
    if lacking := summaries[0].lacking(whole):
        text += f"; it has no {first_few(lacking)}, for which the mean of all cases counts"
    return text
