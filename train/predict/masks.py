"""`python -m train predict`: a mask for each scan of a source."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

import msgspec

from prep.ahead import ahead
from prep.console import print_findings, progress_bar
from prep.findings import BadCase, Finding, UsageError, counted, first_few
from prep.outputs.rule import Outputs, locked
from prep.plan import Plan
from prep.remote import require_local
from prep.scans.files import unreadable
from prep.scans.write import mask_image
from prep.sources.case import UNUSED_FILES, Case, ListingOptions, Source, paths_of, without_parts
from prep.sources.listing import list_source
from prep.storage import Storage
from prep.voxels.restore import Restored
from train.backend.cards import warn_of_unusable_card
from train.backend.memory import LOWER_FOR_PREDICTION, explained_if_out_of_memory
from train.backend.startup import start_backend
from train.backend.storage import model_storage
from train.config.covariates import columns_of, require_columns
from train.predict.ensemble import Ensemble, open_ensemble
from train.predict.output import (
    PROBABILITIES_FOLDER,
    REJECTED_FILE,
    VOLUMES_FILE,
    MaskFolder,
    Volumes,
    volumes_ml,
)
from train.predict.predictor import Predictor
from train.predict.segmenter import Input, finished_classes, load_input, mask_of

_CORRECTED = Finding(
    "corrected-mask",
    "the mask was changed after it was predicted, so it is kept, and gives the volumes",
    "Pass --overwrite to predict every mask anew.",
)


@dataclass(frozen=True)
class Options:
    align: bool = False
    mirror: bool = True
    clean_up: bool = True
    precision: str = "auto"
    probabilities: bool = False
    overwrite: bool = False
    whole_scan: bool = False


@dataclass
class _Item:
    """One case on its way. It has `volumes` once its mask is on disk."""

    case: Case
    findings: list[Finding] = field(default_factory=list)
    stamp: str = ""
    given: Input | None = None
    answer: Restored | None = None
    volumes: Volumes | None = None


def predict_source(
    models: Sequence[str], source: str, folder: str, listing: ListingOptions, options: Options
) -> int:
    """Writes `folder/<id>.nii.gz` for each usable scan, and returns the number rejected."""
    storage = Storage()
    require_local(folder)
    ensemble = open_ensemble(model_storage(), models, clean_up=options.clean_up)
    names = tuple(channel.name.lower() for channel in ensemble.plan.channels)
    listing = msgspec.structs.replace(
        listing, output=os.path.abspath(folder), predict_channels=len(names), predict_names=names
    )
    listed = list_source(storage, source, listing)
    print_findings([one for one in listed.description.warnings if one.code in UNUSED_FILES])
    encoding, columns = ensemble.configs[0].encoding, listed.description.columns
    require_columns(encoding, columns, "Give a CSV with such a column as --input.")
    cases = [
        msgspec.structs.replace(
            case, covariates={n: case.covariates[n] for n in columns_of(encoding) if not case.fault}
        )
        for case in _in_model_order(listed, ensemble.plan)
    ]
    recipe = repr(
        (ensemble.digest, options.align, options.mirror, options.precision, options.whole_scan)
    )
    outputs = Outputs(storage, "predict", options.overwrite)
    output = MaskFolder(outputs, folder, recipe, options.probabilities)
    corrected = output.claim(cases, chain([source], paths_of(cases)), VOLUMES_FILE, REJECTED_FILE)
    print(f"Found {counted(len(cases), 'scan')}.", flush=True)

    steps = _Steps(ensemble, output, options, corrected)
    findings: list[Finding] = []
    volumes, kept = {}, 0
    with (
        locked(storage, folder, PROBABILITIES_FOLDER),
        explained_if_out_of_memory(LOWER_FOR_PREDICTION),
    ):
        for item in steps.run(cases):
            findings += [
                without_parts(one, item.case.hidden).of_case(item.case.id) for one in item.findings
            ]
            if item.volumes is not None:
                volumes[item.case.id] = item.volumes
                kept += item.answer is None
        output.write_tables(volumes, ensemble.targets, findings)
    print_findings(findings, most_warnings=len(findings))
    rejected = len(cases) - len(volumes)
    already = f" {kept:,} finished already;" if kept else ""
    print(
        f"Wrote {counted(len(volumes) - kept, 'mask')} to {folder};{already} {rejected:,} "
        f"rejected. The volumes are in {VOLUMES_FILE}."
    )
    return rejected


@dataclass
class _Steps:
    """While the network has one scan, a thread loads the next and another writes the last."""

    ensemble: Ensemble
    output: MaskFolder
    options: Options
    corrected: set[str]

    def run(self, cases: Sequence[Case]) -> Iterator[_Item]:
        with progress_bar("Predicting", len(cases)) as bar:
            for item in ahead(self._write, map(self._predict, ahead(self._load, cases))):
                yield item
                bar.update()

    def _load(self, case: Case) -> _Item:
        if case.fault:
            return _Item(case, [case.fault])
        try:
            if case.id in self.corrected:
                return _Item(case, [_CORRECTED], volumes=self.output.volumes(case))
            stamp = self.output.stamp(case)
            if not self.options.overwrite and self.output.is_finished(case, stamp):
                return _Item(case, volumes=self.output.volumes(case))
            warnings = self.ensemble.covariate_warnings(case.covariates)
            given = load_input(case.inputs, self.ensemble.plan, align=self.options.align)
        except PermissionError as error:
            return _Item(case, [unreadable(error).finding])
        except BadCase as error:
            return _Item(case, [error.finding])
        return _Item(case, [*given.warnings, *warnings], stamp, given)

    def _predict(self, item: _Item) -> _Item:
        if given := item.given:
            try:
                item.answer = self._predictor.predict(
                    given.image,
                    given.grid,
                    given.box,
                    item.case.covariates,
                    probabilities=self.options.probabilities,
                )
            except BadCase as error:
                item.findings.append(error.finding)
        return item

    def _write(self, item: _Item) -> _Item:
        if item.given and item.answer:
            grid, scan = item.given.grid, item.given.scan
            classes = finished_classes(item.answer.classes, grid, self.ensemble)
            images = [mask_of(classes, scan, self.ensemble)]
            if item.answer.probabilities is not None:
                images.append(mask_image(item.answer.probabilities, scan))
            self.output.write(item.case, item.stamp, images)
            item.volumes = volumes_ml(classes, self.ensemble.targets.values, grid.voxel_ml)
        return item

    @cached_property
    def _predictor(self) -> Predictor:
        # Only now, so that neither a mistake nor a finished folder waits for the back end.
        backend, options, ensemble = start_backend(), self.options, self.ensemble
        from train.predict.on_device import predictor_on

        warn_of_unusable_card(backend)
        print(
            f"{counted(len(ensemble.configs), 'network')}. Device: {backend.device.description}, "
            f"with {backend.name}; precision: {backend.device.precision(options.precision)}.",
            flush=True,
        )
        return predictor_on(
            backend,
            ensemble.configs,
            ensemble.weights,
            mirror=options.mirror,
            precision=options.precision,
            whole_scan=options.whole_scan,
            clean_up=options.clean_up,
        )


def _in_model_order(source: Source, plan: Plan) -> list[Case]:
    """Named channels are matched by name: swapped ones would give a plausible, wrong mask."""
    given = [name.lower() for name in source.description.channel_names]
    wanted = [channel.name.lower() for channel in plan.channels]
    if len(given) > len(wanted):
        raise UsageError(
            f"the cases have the images {first_few(given, 12)}, but the model takes "
            f"{first_few(wanted, 12)}. Choose the files with --image-pattern, or the columns of a "
            "CSV."
        )
    if len(given) != len(wanted) or given == wanted or len(wanted) == 1:
        return list(source.cases)
    if sorted(given) != sorted(wanted) or any(len(case.images) == 1 for case in source.cases):
        cause = (
            f"the channels {first_few(given, 12)} are taken in that order for the model's "
            f"{first_few(wanted, 12)}"
        )
        print_findings([Finding("channel-names", cause, "Check that they match.")])
        return list(source.cases)
    order = [given.index(name) for name in wanted]
    return [
        case
        if case.fault
        else msgspec.structs.replace(case, images=tuple(case.images[i] for i in order))
        for case in source.cases
    ]
