"""`test` and `compare`: predict the test cases from their records, and score as `evaluate` does."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from prep.core.findings import BadCase, Finding, UsageError, first_few
from prep.core.logs import progress_bar
from prep.core.plan import Plan
from prep.core.storage import Storage, require_local
from prep.core.threads import map_in_background, prefetch
from prep.dataset.record import Record
from prep.dataset.shard import find_record
from prep.io.nifti import mask_file_name
from prep.io.scan import Scan
from prep.outputs import Outputs, locked, named_results
from prep.sources.case import Case, Choice, Labels, ListingOptions, Pick, whole_mask
from train.backend.memory import LOWER_FOR_PREDICTION, explained_if_out_of_memory
from train.config.covariates import require_columns
from train.config.lineage import CaseSplit, overlap, trained_on_by
from train.config.targets import Targets
from train.config.trained_on import TrainedOn
from train.data.dataset import Data, open_data
from train.evaluate.cases import Scored, score_pair
from train.evaluate.groups import checked_columns
from train.evaluate.masks import Truth
from train.evaluate.matching import LabelMapping, foreground, label_mapping, lacking_labels
from train.evaluate.other_plan import check_plans, input_for
from train.evaluate.pairs import Pair, Pairs, Request
from train.evaluate.run import claim_report, write_report
from train.predict.ensemble import Ensemble, open_ensemble
from train.predict.runtime import RunOptions, start_predictor
from train.predict.segmentation import NIFTI, Segmentation
from train.predict.segmenter import Segmenter
from train.predict.sidecars import (
    labels_path,
    scored_in,
    trained_on_path,
    write_labels,
    write_trained_on,
)

_MASKS_FOLDER = "masks"
_Prediction = tuple[Record, list[Segmentation | Finding]]


class _Side(NamedTuple):
    """A model to score, with the folder for its masks and the true labels that it is `lacking`."""

    name: str
    folder: str
    ensemble: Ensemble
    trained_on: TrainedOn
    mapping: LabelMapping
    lacking: list[int]
    warnings: list[Finding]


def score_test_set(
    models: Sequence[str],
    path: str,
    output: str,
    running: RunOptions,
    tolerance_mm: float,
    by: Sequence[str],
    *,
    overwrite: bool,
) -> None:
    """Writes masks and scores into `output`, for the test cases that no model trained on."""
    data = open_data(path)
    outputs = Outputs(Storage(), "test", overwrite, named_results(data.storage, data.path))
    by_folder = {os.path.join(output, _MASKS_FOLDER): models}
    _score(outputs, data, by_folder, output, running, tolerance_mm, by)


def compare_models(
    models: Sequence[str],
    path: str,
    output: str,
    running: RunOptions,
    tolerance_mm: float,
    by: Sequence[str],
    *,
    overwrite: bool,
) -> None:
    """Writes two models' masks and scores, and the first's scores minus the second's."""
    if len(models) != 2:
        raise UsageError(
            f"compare takes two models, and was given {len(models)}. Give --model twice, as in "
            "--model new --model old."
        )
    data = open_data(path)
    outputs = Outputs(Storage(), "compare", overwrite, named_results(data.storage, data.path))
    by_folder = {
        os.path.join(output, f"{_MASKS_FOLDER}-{number}"): [model]
        for number, model in enumerate(models, 1)
    }
    _score(outputs, data, by_folder, output, running, tolerance_mm, by)


def _score(
    outputs: Outputs,
    data: Data,
    models: Mapping[str, Sequence[str]],
    output: str,
    running: RunOptions,
    tolerance_mm: float,
    by: Sequence[str],
) -> None:
    """Scores models on the test cases that none has seen, and on the labels that all of them have.

    `models` has each model's paths, by the folder in `output` that gets its masks.
    """
    require_local(output)
    if not data.manifest.test:
        raise UsageError(
            f"{data.path} has no test set. Convert again with --test-fraction 0.2, with cases "
            "under a folder called test, or with test in a CSV's fold column."
        )
    ensembles = [open_ensemble(Storage(), paths) for paths in models.values()]
    labels = _true_labels(data.plan, ensembles[0].targets)
    cohort = CaseSplit(data.fingerprints, (), data.manifest.test, data.manifest)
    sides = [
        _side(folder, paths[0], ensemble, data, labels)
        for (folder, paths), ensemble in zip(models.items(), ensembles, strict=True)
    ]
    request = Request(
        tuple(models),
        f"the test set of {data.path}",
        output,
        ListingOptions(),
        tolerance_mm=tolerance_mm,
        by=checked_columns(by, data.manifest.columns, data.path),
        models=tuple((side.name, side.ensemble.digest) for side in sides),
        mappings=tuple(side.mapping for side in sides),
    )
    overlaps = [overlap(side.trained_on, cohort) for side in sides]
    seen = {id for shared in overlaps for id in shared.left_out}
    new = [id for id in data.manifest.test if id not in seen]
    lacking = {value for side in sides for value in side.lacking}
    if lacking and lacking == foreground(labels).keys():
        raise UsageError(f"the models and {data.path} have no label in common.")
    claim_report(outputs, output, by=request.by, is_paired=len(models) == 2)
    for folder in models:
        masks = (os.path.join(folder, mask_file_name(id)) for id in new)
        outputs.claim([*masks, labels_path(folder), trained_on_path(folder)])

    def scored(prediction: _Prediction) -> Scored:
        record, masks = prediction
        id = record.case_id
        paths = [os.path.join(folder, mask_file_name(id)) for folder in models]
        failures = []
        for side, path, mask in zip(sides, paths, masks, strict=True):
            if isinstance(mask, Finding):
                cause = f"{mask.cause}, so it gets the worst scores"
                failures.append(replace(mask, cause=cause, file=mask.file or side.name))
            else:
                outputs.write(path, mask.encode(NIFTI))
        written = tuple(
            () if isinstance(mask, Finding) else whole_mask(path)
            for path, mask in zip(paths, masks, strict=True)
        )
        case = Case(id, (), whole_mask(data.path), record.patient, covariates=record.covariates)
        pair = Pair(case, written, partial(_truth, record, data.plan, lacking))
        result = score_pair(pair, labels, request)
        others = [finding for finding in result.findings if finding.code != "no-prediction"]
        # No record stays in memory: the few that the report draws are read again.
        stored = pair._replace(stored=partial(_truth_in_shard, data, id, lacking))
        return result._replace(pair=stored, findings=failures + others)

    with locked(outputs.storage, output, *map(os.path.basename, models)):
        for folder in (output, *models):
            outputs.discard(outputs.own_files(folder))
        for side in sides:
            write_labels(outputs, side.folder, side.ensemble.targets)
            write_trained_on(outputs, side.folder, [scored_in(cohort, side.trained_on)])
        with explained_if_out_of_memory(LOWER_FOR_PREDICTION):
            results = list(map_in_background(scored, _predictions(data, new, ensembles, running)))
        results.sort(key=lambda result: result.pair.case.id)
        warnings = [*dict.fromkeys(doubt for shared in overlaps for doubt in shared.doubts)]
        warnings += [warning for side in sides for warning in side.warnings]
        write_report(outputs, request, Pairs([], labels, warnings, 0, tuple(sorted(seen))), results)


def _side(folder: str, model: str, ensemble: Ensemble, data: Data, labels: Labels) -> _Side:
    """Settles how a model is scored, and refuses one that cannot take the records."""
    warnings = check_plans(data.path, data.plan, model, ensemble.plan)
    require_columns(ensemble.configs[0].encoding, data.manifest.columns, "Convert with them.")
    targets = ensemble.targets
    predicted = Labels({label.value: label.name for label in targets.labels}, _regions(targets))
    lacking = lacking_labels(model, labels, predicted)
    if lacking:
        cause = (
            f"the model has {first_few(foreground(predicted).values(), 12)}, and was not trained "
            f"on {first_few((labels.names[value] for value in lacking), 12)}, which is not scored"
        )
        remedy = "If only a name has changed, give the label its old name in plan.json."
        warnings.append(Finding("mask-values", cause, remedy, model))
    shared = {value: name for value, name in labels.names.items() if value not in lacking}
    mapping = label_mapping(model, replace(labels, names=shared), predicted)
    trained_on = trained_on_by(Storage(), ensemble.runs, ensemble.configs, data.manifest)
    return _Side(
        model, folder, ensemble, trained_on, mapping, lacking, [*warnings, *mapping.warnings]
    )


def _true_labels(plan: Plan, targets: Targets) -> Labels:
    """Returns the data set's labels, with the model's regions if it has the same labels."""
    names = {label.value: label.name for label in plan.labels}
    if plan.labels == targets.stored:
        return Labels(names, _regions(targets), targets.ignore_label)
    ignored = {label.name for label in targets.stored if label.value == targets.ignore_label}
    ignore = next((v for v, name in names.items() if name in ignored), plan.suggested.ignore_label)
    return Labels(names, plan.suggested.regions, ignore)


def _regions(targets: Targets) -> dict[str, tuple[int, ...]]:
    return {name: tuple(values) for name, values in targets.regions.items()}


def _truth(record: Record, plan: Plan, unscored: Collection[int]) -> Truth:
    """Wraps a record as scans in memory, so that no voxel is written to a temporary folder."""
    mask = Scan(record.case_id, record.source_grid, 1, lambda: record.source_label()[..., None])
    image = Scan(record.case_id, record.grid, 1, lambda: record.image[..., :1].astype(np.float32))
    picks = (Pick(label.value, label.name, (str(n),)) for n, label in enumerate(plan.labels) if n)
    unlabelled = {*unscored, *(plan.label_values[n] for n in record.unlabelled_classes)}
    return Truth([mask], [("", mask)], Choice(tuple(picks), tuple(sorted(unlabelled))), image)


def _truth_in_shard(data: Data, id: str, unscored: Collection[int]) -> Truth:
    return _truth(find_record(data.storage, data.path, data.manifest, id), data.plan, unscored)


def _predictions(
    data: Data, ids: Sequence[str], ensembles: Sequence[Ensemble], running: RunOptions
) -> Iterator[_Prediction]:
    """Yields each record with each model's mask, or with the reason that it has none."""
    if not ids:
        return

    def started(ensemble: Ensemble) -> Segmenter:
        predictor = start_predictor(ensemble, running)
        return Segmenter.of(ensemble, lambda: predictor)

    def predicted(segmenter: Segmenter, record: Record) -> Segmentation | Finding:
        try:
            source = input_for(record, data.plan, segmenter.ensemble.plan)
            return segmenter.segment(source, record.covariates)
        except BadCase as error:
            return error.finding

    segmenters = list(map(started, ensembles))
    with progress_bar("Predicting", len(ids)) as bar:
        for record in prefetch(data.records_of(ids)):
            yield record, [predicted(segmenter, record) for segmenter in segmenters]
            bar.update()
