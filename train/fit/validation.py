"""Predicts a fold's whole scans and scores them on their original grids, from DATA alone."""

import itertools
import math
import os
from collections.abc import Sequence

import numpy as np

from prep.ahead import ahead, read_ahead
from prep.console import progress_bar
from prep.findings import counted
from prep.records.record import Record
from prep.scans.grid import Shape
from prep.scans.write import mask_file_name, nifti_image, save
from prep.storage import Storage, read_json, write_json
from train.backend.blend import Blender
from train.backend.interface import Backend
from train.config.run_folder import METRICS_FILE, RunConfig
from train.inputs.supply import Supply
from train.predict.predictor import Predictor
from train.predict.windows import window_count
from train.score.dice import CaseScores, Scores, dice_text, score_record, summarise
from train.sizing.timing import seconds_of

# Reading a record, blending, resampling and counting, for each voxel of each channel and class.
_SECONDS_PER_VALUE = 2e-8


def validate(
    supply: Supply, run: str, config: RunConfig, predictor: Predictor, masks: str | None = None
) -> Scores:
    """With `masks`, each prediction is also written into that folder, in RAS order."""
    targets, held_out = config.targets, len(supply.held_out_shapes)
    most = config.settings.validate_cases
    count = held_out if most is None else min(most, held_out)

    def predicted(record: Record) -> tuple[Record, np.ndarray]:
        found = predictor.predict(record.image, record.source_grid, record.crop, record.covariates)
        return record, found.classes

    def scored(prediction: tuple[Record, np.ndarray]) -> CaseScores:
        record, classes = prediction
        if masks:
            image = nifti_image(targets.values_of(classes), record.source_grid.affine)
            save(supply.storage, os.path.join(masks, mask_file_name(record.case_id)), image)
        return score_record(record, classes, targets)

    cases = []
    if count:
        # While the network has one scan, a thread reads the next and another scores the last.
        records = read_ahead(itertools.islice(supply.held_out(), count))
        with progress_bar("Validating", count) as bar:
            for case in ahead(scored, map(predicted, records)):
                cases.append(case)
                bar.update()
    scores = summarise(cases, targets, held_out)
    write_json(supply.storage, os.path.join(run, METRICS_FILE), scores)
    return scores


def expected_seconds(
    shapes: Sequence[Shape], predictor: Predictor, backend: Backend
) -> list[float]:
    """For each case in the order of validation, from the time of one batch of windows."""
    if not shapes:
        return []
    ((patch, size, (network,)),) = predictor.groups
    config = network.config
    windows = np.zeros((size, *patch, len(config.plan.channels)), np.float16)

    def answer() -> float:
        return float(network(windows, {})[0, 0, 0, 0, 0])  # On a GPU, the rest would stay there.

    batch_seconds = seconds_of(answer)
    channels, classes = len(config.plan.channels), len(config.plan.labels)

    def values_on_host(voxels: int) -> int:
        blended = backend.device.is_gpu and Blender(backend).has_room(voxels, predictor.channels)
        return voxels * (channels + (1 if blended else classes))

    return [
        batch_seconds * math.ceil(window_count(shape, patch) / size)
        + _SECONDS_PER_VALUE * values_on_host(math.prod(shape))
        for shape in shapes
    ]


def read_scores(storage: Storage, run: str) -> Scores:
    return read_json(storage, os.path.join(run, METRICS_FILE), Scores)


def print_scores(scores: Scores, run: str) -> None:
    if not scores.cases:
        why = "--validate-cases is 0" if scores.held_out else "no case is held out"
        print(f"Nothing was scored: {why}. The model is in {run}.")
        return
    for mean in (*scores.labels.values(), *scores.regions.values()):
        print(f"  {mean.name}: {dice_text(mean.mean_dice)} over {counted(mean.count, 'case')}")
    print(
        f"Mean Dice {dice_text(scores.mean_dice)} on {len(scores.cases):,} of "
        f"{counted(scores.held_out, 'held-out case')}. See {os.path.join(run, METRICS_FILE)}"
    )
