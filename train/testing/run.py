"""Predicts the test cases from their records, and hands the masks to `evaluate`."""

import os
import sys
import tempfile
from collections.abc import Iterator, Sequence

import numpy as np

from prep.ahead import ahead, read_ahead
from prep.console import progress_bar
from prep.findings import UsageError
from prep.outputs.rule import Outputs, locked
from prep.records.record import Record
from prep.remote import require_local
from prep.scans.write import mask_file_name, nifti_bytes, nifti_image
from prep.sources.case import Case, Choice, Labels, ListingOptions, Pick
from prep.storage import Storage
from train.backend.memory import LOWER_FOR_PREDICTION, explained_if_out_of_memory
from train.backend.storage import model_storage
from train.config.covariates import require_columns
from train.evaluate.columns import checked_columns
from train.evaluate.pairs import Pair, Pairs, Request
from train.evaluate.run import claim_report, score_and_report
from train.inputs.data import Data, open_data
from train.predict.ensemble import Ensemble, open_ensemble
from train.predict.output import MaskFolder
from train.predict.runtime import Running, start_predictor
from train.predict.segmenter import finished_classes

_MASKS_FOLDER = "masks"


def score_test_set(
    models: Sequence[str],
    path: str,
    output: str,
    running: Running,
    tolerance_mm: float,
    by: Sequence[str],
    *,
    overwrite: bool,
) -> None:
    require_local(output)
    data, ensemble, local = open_data(path), open_ensemble(model_storage(), models), Storage()
    _check(data, ensemble)
    outputs, targets = Outputs(local, "test", overwrite), ensemble.targets
    masks = MaskFolder(outputs, os.path.join(output, _MASKS_FOLDER), ensemble.digest)
    columns = checked_columns(by, data.manifest.columns, path)
    claim_report(outputs, output, by=columns)
    masks.claim([Case(id, ()) for id in data.manifest.test], ())
    values = np.array(data.plan.label_values, np.min_scalar_type(max(data.plan.label_values)))
    picks = tuple(Pick(one.value, one.name, (str(one.value),)) for one in targets.stored[1:])

    def written(prediction: tuple[Record, np.ndarray]) -> Pair:
        record, classes = prediction
        grid, name = record.source_grid, mask_file_name(record.case_id)
        image, truth = (os.path.join(scratch, part, name) for part in ("images", "truth"))
        shown = nifti_image(record.image[..., 0].astype(np.float32), record.grid.affine)
        local.write(image, nifti_bytes(shown), durable=False)
        true = nifti_image(values[record.source_label()], grid.affine)
        local.write(truth, nifti_bytes(true), durable=False)
        choice = Choice(picks, tuple(values[list(record.unlabelled_classes)].tolist()))
        case = Case(
            record.case_id,
            (image,),
            truth,
            record.patient,
            covariates=record.covariates,
            choice=choice,
        )
        mask = targets.values_of(finished_classes(classes, grid, ensemble))
        masks.write(case, masks.stamp(case), [nifti_image(mask, grid.affine)])
        return Pair(case, (masks.paths(case)[0],))

    with (
        locked(local, output, _MASKS_FOLDER),
        tempfile.TemporaryDirectory(prefix="voxshard-") as scratch,
    ):
        with explained_if_out_of_memory(LOWER_FOR_PREDICTION):
            pairs = list(ahead(written, _predictions(data, ensemble, running)))
        names = {one.value: one.name for one in targets.stored}
        regions = {name: tuple(own) for name, own in targets.regions.items()}
        labels = Labels(names, regions, targets.ignore_label)
        truth = f"the test set of {path}"
        request = Request(
            (masks.folder,), truth, output, ListingOptions(), tolerance_mm=tolerance_mm, by=columns
        )
        score_and_report(
            outputs, request, Pairs(sorted(pairs, key=lambda one: one.case.id), labels, [], 0)
        )


def _check(data: Data, ensemble: Ensemble) -> None:
    if not data.manifest.test:
        raise UsageError(
            f"{data.path} has no test set. Put cases under a folder called test, or write test in "
            "a CSV's fold column, and convert again."
        )
    if data.plan.voxel_settings != ensemble.plan.voxel_settings:
        raise UsageError(
            f"{data.path} has another spacing, normalisation or labels than the model was trained "
            "on. Use python -m train predict on the scans, then evaluate."
        )
    require_columns(ensemble.configs[0].encoding, data.manifest.columns, "Convert with them.")
    if any(config.data_digest != data.digest for config in ensemble.configs):
        print(
            f"warning: the model was not trained on {data.path} as it is now. Check that it has "
            "seen none of these test cases.",
            file=sys.stderr,
        )


def _predictions(
    data: Data, ensemble: Ensemble, running: Running
) -> Iterator[tuple[Record, np.ndarray]]:
    predictor = start_predictor(ensemble, running, for_command=True)
    with progress_bar("Predicting", len(data.manifest.test)) as bar:
        for record in read_ahead(data.records(data.manifest.test_shards)):
            found = predictor.predict(
                record.image, record.source_grid, record.crop, record.covariates
            )
            yield record, found.classes
            bar.update()
