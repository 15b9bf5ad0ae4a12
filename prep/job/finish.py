"""Ends a conversion: writes the findings, the report, the plan and, last of all, the manifest."""

import os
from collections.abc import Sequence

import msgspec

from prep.cohort.audit import worst_first
from prep.cohort.cache import delete_unused, mark_in_use, read_cached
from prep.cohort.changes import ChangedCases, changes_between, former_folds
from prep.cohort.choices import CaseSelection, may_identify
from prep.cohort.decide import Decision, EarlierChoices
from prep.cohort.report import REPORT_FILE, render_report
from prep.core.findings import Finding, UsageError, first_few
from prep.core.formats import manifest_version
from prep.core.manifest import (
    MANIFEST_FILE,
    NO_MASK,
    Manifest,
    Rejected,
    Shard,
)
from prep.core.plan import Plan
from prep.core.storage import json_text
from prep.core.text import FINDINGS_FILE, findings_csv
from prep.dataset.shard import delete_unused_files
from prep.dataset.tfrecord import COMPRESSION
from prep.job.settings import Job, labels_digest
from prep.outputs import Outputs
from prep.sources.case import TEST, Description
from prep.sources.spec import spec_text


class Result(msgspec.Struct, frozen=True):
    """What a conversion did. `findings` has every rejection and warning."""

    cases: int
    rejected: int
    shards: int
    shards_written: int
    findings: tuple[Finding, ...]
    plan: Plan | None
    plan_is_new: bool
    report: str
    counters: dict[str, int] = {}
    # How many of `cases` are in the test set.
    test_cases: int = 0
    excluded: tuple[str, ...] = ()
    # The unlabelled scans, which are not among `cases`, and how many of them a fold must not use.
    unlabelled: int = 0
    withheld: int = 0
    # None unless an earlier conversion was replaced.
    changes: ChangedCases | None = None


def finish(
    job: Job,
    outputs: Outputs,
    decision: Decision,
    done: Sequence[tuple[Shard, bool]],
    description: Description,
    earlier: EarlierChoices,
) -> Result:
    """Writes a conversion's results. `done` pairs each shard with whether this job wrote it."""
    storage = job.storage
    shards = sorted((shard for shard, _ in done), key=lambda shard: shard.path)
    findings = sorted([*decision.findings, *_erased(shards)], key=worst_first)
    rejections = [finding for finding in findings if finding.rejects]
    rejections.sort(key=lambda finding: finding.case)
    selection = CaseSelection(
        earlier.selection.accepted.intersection(decision.keys), earlier.selection.excluded
    )
    report_path = os.path.join(job.output, REPORT_FILE)
    manifest_path = os.path.join(job.output, MANIFEST_FILE)

    def thumbnail(case: str) -> bytes:
        key = decision.keys.get(case)
        survey = read_cached(storage, job.output, key) if key else None
        return survey.thumbnail if survey else b""

    outputs.write(os.path.join(job.output, FINDINGS_FILE), findings_csv(findings))
    report = render_report(
        decision, findings, description, thumbnail, selection, converted=not job.check_only
    )
    outputs.write(report_path, report)
    members, changes = decision.members, None
    # A plan.json would stand, and one from unlabelled scans must give way to the first masks'.
    if decision.plan is not None and members and (plan_path := job.plan_output):
        outputs.write(plan_path, json_text(decision.plan))
    if not job.check_only:
        last = earlier.manifest
        if last and ((last.shards and not members) or (last.unlabelled and not shards)):
            raise UsageError(
                "every case is rejected, so the last conversion is left as it was. See "
                f"{report_path}.{f' The first: {rejections[0]}' if rejections else ''}"
            )
        manifest = _manifest(decision, shards, rejections, selection, description, earlier)
        changes = changes_between(last, manifest, description) if last else None
        mark_in_use(storage, job.output, decision.keys.values())
        manifest = msgspec.structs.replace(
            manifest, has_table=bool(job.listing.table), has_new_masks=any(job.listing.masks)
        )
        outputs.write(manifest_path, json_text(manifest))
        if may_identify(last, description):
            findings += _delete_superseded(job)
    elif not storage.is_file(manifest_path):
        mark_in_use(storage, job.output, decision.keys.values())
        delete_unused(storage, job.output)
    return Result(
        cases=len(members),
        rejected=len(rejections),
        shards=len(shards),
        shards_written=sum(written for _, written in done),
        findings=tuple(findings),
        plan=decision.plan,
        plan_is_new=earlier.plan is None,
        report=report_path,
        test_cases=sum(member.fold == TEST for member in members),
        excluded=tuple(sorted(selection.excluded)),
        unlabelled=len(decision.unlabelled),
        withheld=len(decision.withheld),
        changes=changes,
    )


def _manifest(
    decision: Decision,
    shards: Sequence[Shard],
    rejections: Sequence[Finding],
    selection: CaseSelection,
    description: Description,
    earlier: EarlierChoices,
) -> Manifest:
    last = earlier.manifest
    # A case that is left out keeps its fold, so that it returns to the same one.
    folds = last.folds_by_case if last else {}
    rejected = tuple(
        Rejected(
            finding.case,
            finding.cause,
            finding.code,
            finding.file,
            finding.remedy,
            folds.get(finding.case),
        )
        for finding in rejections
    )
    test_shards = tuple(shard for shard in shards if shard.fold == TEST)
    summaries = (member.surveyed.summary for member in decision.members)
    grids = (summary.grid for summary in summaries if summary)
    remembered = {*selection.excluded, *(finding.case for finding in rejections)} & folds.keys()
    if last and last.shards and earlier.test_fraction is not None:
        remembered = set(last.case_ids)
    return Manifest(
        manifest_version(grids, partly_labelled=any(shard.unlabelled for shard in shards)),
        COMPRESSION,
        decision.fold_count,
        description.columns,
        tuple(shard for shard in shards if shard.fold not in (TEST, NO_MASK)),
        rejected,
        decision.plan,
        tuple(sorted(id for shard in test_shards for id in shard.cases)),
        test_shards,
        spec_text(description.spec),
        tuple(sorted(selection.accepted)),
        {id: folds.get(id) for id in sorted(selection.excluded)},
        labels_digest(description),
        unlabelled=tuple(shard for shard in shards if shard.fold == NO_MASK),
        withheld=decision.withheld,
        origin=description.origin,
        test_fraction=earlier.test_fraction,
        stratify=earlier.stratify,
        former_folds=former_folds(last, shards, remembered),
    )


def _delete_superseded(job: Job) -> list[Finding]:
    """Deletes earlier shards that may identify patients, or warns that it cannot."""
    try:
        delete_unused_files(job.storage, job.output)
    except UsageError:  # A training reads them.
        cause = "the earlier shards may identify patients, and are kept while a training reads them"
        return [Finding("old-shards", cause, "Run `python -m prep prune` once it has ended.")]
    return []


def _erased(shards: Sequence[Shard]) -> list[Finding]:
    remedy = "Set a finer spacing_mm in plan.json if such small structures matter."
    return [
        Finding(
            "label-erased", f"resampling erased the label {first_few(values)}", remedy, case=case
        )
        for shard in shards
        for case, values in shard.erased_labels.items()
    ]
