"""Describes a conversion job, and joins its request with SOURCE and with the last conversion."""

import os
import shlex
from contextlib import nullcontext, suppress
from typing import Literal

import msgspec

from prep.cohort.choices import (
    CaseSelection,
    manifest_with_current_ids,
    selection_with_current_ids,
    splits_with_current_ids,
)
from prep.cohort.decide import EarlierChoices
from prep.cohort.planning import is_ct
from prep.cohort.report import REPORT_FILE
from prep.cohort.survey import SurveySettings
from prep.cohort.unlike import REPLAN, check_declared, labels_unlike
from prep.core.findings import Finding, UsageError, first_few
from prep.core.manifest import MANIFEST_FILE, NO_MASK, Manifest, read_manifest
from prep.core.plan import PLAN_FILE, Plan, read_plan
from prep.core.receipts import digest_of
from prep.core.storage import Storage
from prep.core.text import FINDINGS_FILE
from prep.outputs import Outputs
from prep.sources.arrays import SPOOL_TABLE
from prep.sources.case import Description, ListingOptions, Source
from prep.sources.dataset_json import read_labels_file, read_splits
from prep.sources.discover import unread_headers
from prep.sources.headers import HeaderBatch
from prep.sources.listing import list_source
from prep.sources.tree import case_files

# `check` does not write plan.json, which a later conversion into that folder would keep.
PROPOSED_PLAN_FILE = "proposed-plan.json"
RECORDS_WOULD_CHANGE = "the cases to train on are no longer those of the last conversion."


class JobStart(msgspec.Struct, frozen=True):
    """What is settled before any case is read: the claimed outputs, and the list of cases."""

    outputs: Outputs
    # None if the headers in `unread` must be read first.
    source: Source | None
    unread: list[HeaderBatch]


class Job(msgspec.Struct, frozen=True):
    """What a conversion is asked to do. Every worker gets a copy."""

    storage: Storage
    # Empty if there are only the scans of `listing.unlabelled`.
    source: str
    output: str
    listing: ListingOptions
    modalities: tuple[str, ...]
    labels_file: str | None
    splits_file: str | None
    plan_file: str | None
    replan: bool
    align: bool
    check_only: bool
    overwrite: bool = False
    selection: CaseSelection = CaseSelection()
    # As the user gave it, if it is a file. `listing` has what it says.
    structures_file: str | None = None
    # Whether a model depends on the training shards, so that they must stay as they are.
    keeps_records: bool | Literal["labelled"] = False
    test_fraction: float | None = None
    stratify: str = ""

    @property
    def sources(self) -> list[str]:
        """Returns SOURCE and the unlabelled source, as far as they are given."""
        return list(dict.fromkeys(filter(None, (self.source, self.listing.unlabelled))))

    @property
    def plan_output(self) -> str | None:
        """Names the plan's file, or None if that is applied, and so is the user's to edit."""
        path = os.path.join(self.output, PROPOSED_PLAN_FILE if self.check_only else PLAN_FILE)
        return None if path == self._standing_plan_file() else path

    def claim_outputs(self) -> Outputs:
        """Refuses the job if its outputs would replace an input, or a file that is not its own."""
        outputs = Outputs(self.storage, "prep", self.overwrite)
        plan = self.plan_output
        files = self.labels_file, self.splits_file, self.plan_file, self.structures_file
        outputs.claim(
            self._output_paths(),
            [*self.sources, self.listing.table, *files],
            accept=lambda path: path == plan and self._may_replace_plan(path),
        )
        return outputs

    def start(self, outputs: Outputs) -> JobStart:
        """Lists the cases, unless so many DICOM headers are unread that workers should help."""
        storage = self.storage.with_cached_listings()
        options = self._listing_options()
        if unread := [b for path in self.sources for b in unread_headers(storage, path, options)]:
            return JobStart(outputs, None, unread)
        return JobStart(outputs, self.list_cases(outputs, storage), [])

    def _output_paths(self) -> list[str]:
        names = [FINDINGS_FILE, REPORT_FILE]
        if not self.check_only:
            names.append(MANIFEST_FILE)
        paths = [os.path.join(self.output, name) for name in names]
        plan = self.plan_output
        return [*paths, plan] if plan else paths

    def _may_replace_plan(self, path: str) -> bool:
        # An equal plan loses nothing, and --replan asks to replace even an edited one.
        try:
            return read_plan(self.storage, path) == self._standing_plan() or self.replan
        except UsageError:
            return False

    def list_cases(self, outputs: Outputs, storage: Storage | None = None) -> Source:
        """Lists SOURCE without the excluded cases, and with the flags over what it declares."""
        last = self._last_manifest()
        source = list_source(
            storage or self.storage,
            self.source,
            self._listing_options(),
            labelled_before=last.folds_by_case if last else (),
        )
        if last and last.shards and all(case.fold == NO_MASK for case in source.cases):
            raise UsageError(
                f"{self.output} has labelled cases, and these sources have none. Give them again "
                "with --input or --masks, or convert into another folder."
            )
        if self.overwrite:  # Without it, only the last conversion's own files are replaced.
            taken = [path for path in self._output_paths() if self.storage.is_file(path)]
            outputs.spare(taken, case_files(self.storage, source.cases))
        ids = [case.id for case in source.cases]
        selection = selection_with_current_ids(self.selection, source.description)
        selection.require_among(ids)
        excluded = selection.after(
            last and manifest_with_current_ids(last, source.description)
        ).excluded
        set_aside = tuple(c for c in source.cases if c.id in excluded and c.fold != NO_MASK)
        source = source.with_cases([case for case in source.cases if case.id not in excluded])
        if not source.cases:
            raise UsageError("every case is excluded. --accept takes one back.")
        return source.described(
            excluded=tuple(id for id in ids if id in excluded),
            set_aside=set_aside,
            modalities=self.modalities or source.description.modalities,
        )

    def _listing_options(self) -> ListingOptions:
        plan = self._standing_plan()
        labels = read_labels_file(self.storage, self.labels_file) if self.labels_file else None
        last = self._last_manifest()
        if last and last.structures and not (self.listing.structures or self.replan):
            raise UsageError(
                f"{self.output} was converted with --structures {shlex.quote(last.structures)}. "
                "Give that again, or pass --replan to convert without it."
            )
        if last and last.has_table and self.listing.table is None:
            raise UsageError(
                f"{self.output} was converted with --table, which may group its patients. Give "
                "that again, or pass --table '' to convert without it."
            )
        if last and last.has_new_masks and not self.listing.masks:
            raise UsageError(
                f"{self.output} was converted with --masks. Give that again, or pass --masks '' "
                "to convert without those masks."
            )
        return msgspec.structs.replace(
            self.listing,
            labels=labels,
            planned={label.value: label.name for label in plan.labels} if plan else {},
            replanned=self._replanned_labels(),
        )

    def _replanned_labels(self) -> dict[int, str]:
        path = os.path.join(self.output, PLAN_FILE)
        if self.replan and self.storage.is_file(path):
            with suppress(UsageError):  # Replacing a damaged plan is what --replan is for.
                return {label.value: label.name for label in read_plan(self.storage, path).labels}
        return {}

    def _standing_plan_file(self) -> str | None:
        path = os.path.join(self.output, PLAN_FILE)
        return self.plan_file or (path if self.storage.is_file(path) and not self.replan else None)

    def _standing_plan(self) -> Plan | None:
        path = self._standing_plan_file()
        return read_plan(self.storage, path) if path else None

    def _last_manifest(self) -> Manifest | None:
        if self.storage.is_file(os.path.join(self.output, MANIFEST_FILE)):
            with suppress(UsageError) if self.overwrite else nullcontext():
                return read_manifest(self.storage, self.output)
        return None

    def read_earlier_choices(self, description: Description) -> EarlierChoices:
        """Reads the plan, folds and selection that stand, and refuses a SOURCE unlike them."""
        plan = self._standing_plan()
        last = self._last_manifest()
        last = last and manifest_with_current_ids(last, description)
        splits = read_splits(self.storage, self.splits_file) if self.splits_file else None
        accepted = selection_with_current_ids(self.selection, description).after(last).accepted
        if plan is not None:
            check_declared(description, plan)
        if self.stratify and self.stratify not in description.columns:
            raise UsageError(
                f"--stratify names {self.stratify}, but the stored columns are "
                f"{first_few(description.columns, 20) or 'none'}. Add it with a CSV or --table, "
                "and name it in --keep-columns if it may be personal."
            )
        was_unlabelled = last and last.unlabelled and not (last.shards or self.replan)
        return EarlierChoices(
            plan,
            last,
            splits and splits_with_current_ids(splits, description),
            CaseSelection(accepted, frozenset(description.excluded)),
            self._unapplied_labels(description, plan, last) if plan else (),
            last.plan if last and was_unlabelled else None,
            last.test_fraction if last and self.test_fraction is None else self.test_fraction,
            self.stratify or (last.stratify if last else ""),
        )

    def _unapplied_labels(
        self, description: Description, plan: Plan, last: Manifest | None
    ) -> tuple[Finding, ...]:
        """Warns of, or refuses, declared labels that differ from the standing plan's."""
        labels = description.labels
        before = last.labels_digest if last else None
        is_inferred = description.names and not (description.spec or self.labels_file)
        # If the declaration is as it was last time, the plan was edited, and the plan wins.
        if not labels or is_inferred or before == labels_digest(description):
            return ()
        if not (changes := labels_unlike(labels, plan)):
            return ()
        if before is not None and not self.plan_file:
            raise UsageError(
                f"the labels have changed: {changes}. Edit plan.json to match. Otherwise: {REPLAN}"
            )
        return (Finding("plan-fit", f"the plan's labels are used, though {changes}", REPLAN),)

    def survey_settings(self, description: Description) -> SurveySettings:
        """Gathers all that a survey depends on besides its case."""
        labels = tuple(description.labels.names) if description.labels else None
        # An array has no header of its own, so a smaller label is a mistake and not a crop.
        pads = not self.source.endswith(SPOOL_TABLE)
        ignore = description.labels.ignore if description.labels else None
        declares_ct = any(map(is_ct, description.modalities))
        return SurveySettings(self.align, labels, declares_ct, pads, ignore)


def labels_digest(description: Description) -> str:
    """Hashes the declared labels, so that the next conversion can tell if they changed."""
    return digest_of(msgspec.json.encode(description.labels))
