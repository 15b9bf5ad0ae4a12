"""`voxshard predict`: takes each scan of a source to its results, and writes the tables."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import NamedTuple

import msgspec

from prep.core.findings import BadCase, Finding, UsageError, counted, first_few
from prep.core.logs import log_findings, progress_bar
from prep.core.plan import Plan
from prep.core.secret import own_secret
from prep.core.storage import Storage, absolute, require_local
from prep.core.threads import map_in_background
from prep.io import files
from prep.io.dicom.codes import codings_of
from prep.io.files import unreadable
from prep.io.formats import open_scan
from prep.io.nifti import nifti_bytes
from prep.io.segments import segment_names
from prep.masks.assemble import is_dicom_annotation, open_mask
from prep.outputs import Outputs, locked
from prep.sources.case import (
    UNUSED_FILES,
    Case,
    Choice,
    ListingOptions,
    Pick,
    Source,
    without_parts,
)
from prep.sources.discover import unread_headers
from prep.sources.headers import HeaderBatch
from prep.sources.listing import list_scans
from prep.sources.spec import folded
from prep.sources.tree import case_files
from prep.voxels.load import faults_as_bad_case
from train.backend.memory import LOWER_FOR_PREDICTION, explained_if_out_of_memory
from train.config.covariates import columns_of, require_columns
from train.config.lineage import trained_on_by
from train.config.targets import Targets
from train.predict.code_table import TABLE_FILE
from train.predict.ensemble import Ensemble, open_ensemble
from train.predict.folder import (
    PROBABILITIES_FOLDER,
    MaskFolder,
    Outcome,
    table_paths,
    write_tables,
)
from train.predict.inputs import NetworkInput, load_input
from train.predict.review import CORRECTED, batch_warning
from train.predict.runtime import RunOptions, start_predictor
from train.predict.segmentation import DICOM_FORMATS, ENDINGS, NIFTI, Segmentation, volumes_ml
from train.predict.segmenter import Segmenter
from train.predict.sidecars import (
    add_predictions,
    labels_path,
    read_labels,
    trained_on_path,
    write_labels,
)

_KEPT = Finding(
    "corrected-mask",
    "the mask was changed after it was predicted, so it is kept, and gives the volumes",
    "Pass --overwrite to predict every mask anew.",
)

logger = logging.getLogger(__name__)

_MOST_WARNINGS = 200
_ReadHeaders = Callable[[Sequence[HeaderBatch], str], None]


class _ToPredict(NamedTuple):
    case: Case
    stamp: str
    source: NetworkInput


class _ToWrite(NamedTuple):
    case: Case
    stamp: str
    result: Segmentation


@dataclass(frozen=True)
class Steps:
    """Loads, predicts and writes each case. A step passes a finished case's `Outcome` on.

    `corrected` is what `MaskFolder.claim` returned.
    """

    segmenter: Segmenter
    output: MaskFolder
    corrected: Mapping[str, str]
    align: bool

    def run(self, cases: Sequence[Case]) -> Iterator[Outcome]:
        """Predicts each case, while a thread loads the next and another writes the last."""
        loaded = map_in_background(self._load, cases)
        return map_in_background(self._write, map(self._predict, loaded))

    def run_one(self, case: Case) -> Outcome:
        """Predicts a case on a worker, whose threads hold as many scans as its memory allows."""
        with ExitStack() as held:
            return self._write(self._predict(self._load(case, held)))

    def _load(self, case: Case, held: ExitStack | None = None) -> _ToPredict | Outcome:
        if case.fault:
            return _rejected(case, case.fault)
        contents: dict[str, bytes] = {}
        try:
            if path := self.corrected.get(case.id):
                volumes = self._volumes_in(path, case)
                return Outcome(case.id, _of_case(case, [_KEPT]), volumes, CORRECTED)
            stamp = self.output.stamp(case, contents)
            if earlier := self.output.finished(case, stamp):
                # Its warnings were told when it was predicted, and the review list has them.
                return msgspec.structs.replace(earlier, findings=(), is_new=False)
            source = load_input(
                case.images,
                self.segmenter.ensemble.plan,
                align=self.align,
                held=held,
                registrations=case.registrations,
                contents=contents,
            )
            contents.clear()  # The scan refers to it, and lives until its results are written.
        except PermissionError as error:
            return _rejected(case, unreadable(error).finding)
        except BadCase as error:
            return _rejected(case, error.finding)
        return _ToPredict(case, stamp, source)

    def _predict(self, item: _ToPredict | Outcome) -> _ToWrite | Outcome:
        if isinstance(item, Outcome):
            return item
        case, stamp, source = item
        try:
            result = self.segmenter.segment(
                source, case.covariates, probabilities=self.output.probabilities
            )
        except BadCase as error:
            return _rejected(case, *source.warnings, error.finding)
        return _ToWrite(case, stamp, result)

    def _write(self, item: _ToWrite | Outcome) -> Outcome:
        if isinstance(item, Outcome):
            return item
        case, stamp, result = item
        contents: list[bytes | None] = []
        failures = []
        for name in self.output.formats:
            try:
                contents.append(result.encode(name))
            except BadCase as error:
                contents.append(None)
                failures.append(error.finding)
        if len(failures) == len(contents):
            return _rejected(case, *result.findings, failures[0])
        if self.output.probabilities:
            contents.append(nifti_bytes(result.probabilities_nifti()))
        warnings = _of_case(case, result.findings)
        review = result.review_with(warnings)
        outcome = Outcome(
            case.id,
            (*warnings, *_of_case(case, dict.fromkeys(failures))),
            result.volumes,
            review,
            is_new=True,
            fingerprints=result.source.fingerprints,
            stored_shape=result.source.image.shape[:3],
        )
        self.output.write(case, stamp, outcome, result.picture(review.weakest), contents)
        return outcome

    def _volumes_in(self, path: str, case: Case) -> dict[int, float]:
        """Measures a mask that the user has corrected."""
        labels = self.segmenter.ensemble.targets.labels
        choice = None
        # An editor may number a file's segments anew, so they are matched by name.
        if not path.endswith(ENDINGS[NIFTI]):
            spellings = segment_names(labels), segment_names(labels, str.isascii)
            picks = (
                Pick(label.value, name, tuple(map(folded, (name, in_ascii, label.name))))
                for label, name, in_ascii in zip(labels[1:], *spellings, strict=True)
            )
            choice = Choice(tuple(picks), by_name=True)
        with faults_as_bad_case(path):
            scan = open_scan(case.images[0] if is_dicom_annotation(path) else path)
            opened = open_mask([("", path)], choice, [scan], align=False)
            mask = opened.load(None, [], is_drawn=False)
        return volumes_ml(mask.classes, mask.values, scan.grid.voxel_ml)


def _of_case(case: Case, findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Gives each finding the case's id, and masks the parts of paths that may hold PHI."""
    return tuple(without_parts(finding, case.hidden).of_case(case.id) for finding in findings)


def _rejected(case: Case, *findings: Finding) -> Outcome:
    return Outcome(case.id, _of_case(case, findings))


@dataclass(frozen=True)
class Options:
    """Holds the flags of `predict`, other than those that list its input."""

    running: RunOptions
    formats: Sequence[str] = (NIFTI,)
    align: bool = False
    probabilities: bool = False
    overwrite: bool = False


def on_this_machine(steps: Steps, cases: Sequence[Case]) -> Iterator[Outcome]:
    """Works through the cases in this process, with a progress bar."""
    with progress_bar("Predicting", len(cases)) as bar:
        for outcome in steps.run(cases):
            yield outcome
            bar.update()


def predict_source(
    models: Sequence[str],
    source: str,
    folder: str,
    listing: ListingOptions,
    options: Options,
    run: Callable[[Steps, Sequence[Case]], Iterable[Outcome]] = on_this_machine,
    read_headers: _ReadHeaders | None = None,
) -> int:
    """Writes a mask into `folder` for each usable scan, and returns the number rejected.

    `run` does the work on the scans. `read_headers` fills the cache of DICOM headers, if many are
    missing from it.
    """
    storage = Storage()
    running = options.running
    require_local(source)
    require_local(folder)
    ensemble = open_ensemble(storage, models, clean_up=running.clean_up)
    listing = msgspec.structs.replace(listing, output=os.path.abspath(folder))
    cases = _list_cases(storage, source, listing, ensemble, read_headers)
    formats = tuple(name for name in ENDINGS if name in options.formats)
    _require_dicom_scans(storage, formats, cases)
    recipe = repr(
        (ensemble.digest, options.align, running.mirror, running.precision, running.whole_scan)
    )
    if ensemble.code_table:
        recipe += repr(ensemble.code_table)
    outputs = Outputs(storage, "predict", options.overwrite)
    output = MaskFolder(
        outputs, folder, recipe, options.probabilities, formats, absolute(source), own_secret()
    )
    tables = labels_path(folder), trained_on_path(folder), *table_paths(output)
    corrected = output.claim(cases, chain([source], case_files(storage, cases)), *tables)
    _require_same_labels(output, cases, ensemble.targets)
    logger.info(f"Found {counted(len(cases), 'scan')}.")
    if set(formats) & set(DICOM_FORMATS):
        _tell_of_uncoded(ensemble, models[0])

    # The networks load on first use, so that a finished folder does not wait for a back end.
    segmenter = Segmenter.of(ensemble, partial(start_predictor, ensemble, running))
    with (
        locked(storage, folder, PROBABILITIES_FOLDER),
        explained_if_out_of_memory(LOWER_FOR_PREDICTION),
    ):
        steps = Steps(segmenter, output, corrected, options.align)
        outcomes = sorted(run(steps, cases), key=lambda outcome: outcome.case)
        by_id = {case.id: case for case in cases}
        for outcome in outcomes:
            output.remove_outdated(by_id[outcome.case], is_rejected=not outcome.review)
        write_labels(outputs, folder, ensemble.targets)
        trained_on = trained_on_by(storage, ensemble.runs, ensemble.configs)
        add_predictions(outputs, folder, trained_on, cases, outcomes)
        reviews = [outcome.review for outcome in outcomes if outcome.review]
        warning = batch_warning(reviews, ensemble.configs)
        flagged = write_tables(output, outcomes, ensemble.targets, warning)
    findings = [finding for outcome in outcomes for finding in outcome.findings]
    log_findings(findings, most_warnings=_MOST_WARNINGS)
    if warning:
        logger.warning(warning)
    new = sum(outcome.is_new for outcome in outcomes)
    earlier = sum(outcome.review is not None for outcome in outcomes) - new
    rejected = len({finding.case for finding in findings if finding.rejects})
    already = f" {earlier:,} finished already;" if earlier else ""
    logger.info(
        f"Wrote {counted(new, 'mask')} to {folder};{already} {rejected:,} rejected; "
        f"{flagged:,} to check first. See {table_paths(output)[-1]}"
    )
    return rejected


def _list_cases(
    storage: Storage,
    source: str,
    listing: ListingOptions,
    ensemble: Ensemble,
    read_headers: _ReadHeaders | None,
) -> list[Case]:
    """Lists the source's scans, with the model's channels and only its covariates."""
    if read_headers and (batches := unread_headers(storage, source, listing)):
        read_headers(batches, listing.cache)
    names = [channel.name for channel in ensemble.plan.channels]
    listed = list_scans(storage, source, listing, names)
    for case in listed.cases:
        for scan in (*case.images, *case.registrations):
            require_local(str(scan))
    description = listed.description
    log_findings([warning for warning in description.warnings if warning.code in UNUSED_FILES])
    encoding = ensemble.configs[0].encoding
    require_columns(encoding, description.columns, "Give a CSV with such a column as --input.")
    return [
        msgspec.structs.replace(
            case, covariates={n: case.covariates[n] for n in columns_of(encoding) if not case.fault}
        )
        for case in _in_model_order(listed, ensemble.plan)
    ]


def _require_dicom_scans(storage: Storage, formats: Sequence[str], cases: Sequence[Case]) -> None:
    """Refuses a DICOM format for a scan in another one. A case that is rejected has no say."""
    wanted = [name for name in formats if name in DICOM_FORMATS]
    if not wanted:
        return
    others = [
        case.id
        for case in cases
        if not case.fault
        and isinstance(scan := case.images[0], str)
        and storage.is_file(scan)
        and not files.is_dicom_file(storage, scan)
    ]
    if others:
        raise UsageError(
            f"--format {wanted[0]} refers to a DICOM series, and the input has "
            f"{counted(len(others), 'scan')} in another format: {first_few(others)}. Give the "
            "original series, or use --format nifti or seg.nrrd."
        )


def _tell_of_uncoded(ensemble: Ensemble, model: str) -> None:
    """Names the labels that DICOM results can give no code."""
    labels = ensemble.targets.labels
    coded = zip(labels[1:], codings_of(labels, ensemble.code_table), strict=True)
    if uncoded := [label.name for label, coding in coded if not coding.term]:
        table = ensemble.table_path or os.path.join(model, TABLE_FILE)
        logger.info(f"No DICOM code is known for {first_few(uncoded)}. {table} can give one.")


def _require_same_labels(output: MaskFolder, cases: Sequence[Case], targets: Targets) -> None:
    """Refuses if the new labels.json would be wrong for masks of other scans, which stay."""
    storage, folder = output.outputs.storage, output.folder
    earlier = read_labels(storage, folder) if output.outputs.owns(labels_path(folder)) else None
    if earlier is None or earlier.labels == {label.value: label.name for label in targets.labels}:
        return
    replaced = {path for case in cases for path in output.results(case)}
    paths = (os.path.join(folder, name) for name in files.scan_names(storage.list(folder).files))
    if staying := [p for p in paths if p not in replaced and output.outputs.receipt(p)]:
        raise UsageError(
            f"{folder} holds masks of other scans, from a model with other labels: "
            f"{first_few(staying)}. Use another --output, or move them."
        )


def _in_model_order(source: Source, plan: Plan) -> list[Case]:
    """Orders named channels as the model's: swapped ones would give a plausible, wrong mask."""
    named = [name.lower() for name in source.description.channel_names]
    wanted = [channel.name.lower() for channel in plan.channels]
    if len(named) > len(wanted):
        raise UsageError(
            f"the cases have the images {first_few(named, 12)}, but the model takes "
            f"{first_few(wanted, 12)}. Choose the files with --image-pattern, or the columns of a "
            "CSV."
        )
    if len(named) != len(wanted) or named == wanted or len(wanted) == 1:
        return list(source.cases)
    if sorted(named) != sorted(wanted) or any(len(case.images) == 1 for case in source.cases):
        cause = (
            f"the channels {first_few(named, 12)} are taken in that order for the model's "
            f"{first_few(wanted, 12)}"
        )
        log_findings([Finding("channel-names", cause, "Check that they match.")])
        return list(source.cases)
    order = [named.index(name) for name in wanted]
    return [
        case
        if case.fault
        else msgspec.structs.replace(case, images=tuple(case.images[i] for i in order))
        for case in source.cases
    ]
