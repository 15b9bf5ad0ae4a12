"""What a job is asked to do. Every worker gets a copy."""

import os

import msgspec

from prep.assign.decide import SettledEarlier
from prep.audit.unlike_plan import check_declared
from prep.manifest import MANIFEST_FILE, read_manifest
from prep.plan import PLAN_FILE, read_plan
from prep.planning.derive import is_ct
from prep.sources.case import Description, ListingOptions, Source
from prep.sources.dataset_json import read_labels_file
from prep.sources.listing import list_source
from prep.sources.splits import read_splits
from prep.storage import Storage
from prep.survey.measure import SurveySettings


class Job(msgspec.Struct, frozen=True):
    storage: Storage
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
    # Where a job on a cluster leaves its result for a launcher that waits.
    result_file: str | None = None

    def list_cases(self) -> Source:
        """SOURCE, with the flags in place of what it declares."""
        source = list_source(self.storage, self.source, self.listing)
        description = msgspec.structs.replace(
            source.description,
            modalities=self.modalities or source.description.modalities,
            labels=read_labels_file(self.storage, self.labels_file)
            if self.labels_file
            else source.description.labels,
        )
        return Source(description, source.cases)

    def read_earlier_choices(self, description: Description) -> SettledEarlier:
        storage, own_plan = self.storage, os.path.join(self.output, PLAN_FILE)
        converted = storage.is_file(os.path.join(self.output, MANIFEST_FILE))
        plan_file = self.plan_file or (
            own_plan if storage.is_file(own_plan) and not self.replan else None
        )
        plan = read_plan(storage, plan_file) if plan_file else None
        if plan is not None:
            check_declared(description, plan)
        return SettledEarlier(
            plan,
            read_manifest(storage, self.output) if converted else None,
            read_splits(storage, self.splits_file) if self.splits_file else None,
        )

    def survey_settings(self, description: Description) -> SurveySettings:
        labels = tuple(description.labels.names) if description.labels else None
        return SurveySettings(self.align, labels, any(map(is_ct, description.modalities)))
