"""Predicts a fold's whole scans and scores them on their original grids, from DATA alone."""

import itertools
import math
import os
from collections.abc import Sequence

import numpy as np

from prep.console import progress_bar
from prep.findings import counted
from prep.records.dataset import read_shard
from prep.records.manifest import Shard
from prep.storage import Storage, read_json, write_json
from prep.voxels.preprocess import row_major
from train.fit.timing import seconds_of
from train.inputs.data import Data, case_count
from train.predict.predictor import Predictor
from train.predict.windows import window_starts
from train.run_folder import METRICS_FILE, RunConfig
from train.score.dice import Scores, confusion_matrix, score_case, summarise

# Reading a record, blending, resampling and counting, for each voxel of each channel and class.
_SECONDS_PER_VALUE = 2e-8


def validate(data: Data, run: str, config: RunConfig, predictor: Predictor) -> Scores:
    shards, targets = data.held_out(config.settings.fold), config.targets
    held_out, most = case_count(shards), config.settings.validate_cases
    count = held_out if most is None else min(most, held_out)
    records = (record for shard in shards for record in read_shard(data.storage, data.path, shard))
    cases = []
    if count:
        with progress_bar("Validating", count) as bar:
            for record in itertools.islice(records, count):
                predicted = row_major(
                    predictor.classes(record.image, record.source_grid, record.crop)
                )
                confusion = confusion_matrix(
                    targets.class_table[record.source_label()], predicted, len(targets.labels)
                )
                cases.append(score_case(record.case_id, confusion, targets))
                bar.update()
    scores = summarise(cases, targets, held_out)
    write_json(data.storage, os.path.join(run, METRICS_FILE), scores)
    return scores


def expected_seconds(shards: Sequence[Shard], predictor: Predictor) -> list[float]:
    """For each case in the order of validation, from the time of one window."""
    if not shards:
        return []
    config = predictor.config
    window = np.zeros((*config.patch, len(config.plan.channels)), np.float16)
    window_seconds = seconds_of(lambda: predictor.window_logits(window))
    values = len(config.plan.channels) + len(config.plan.labels)
    return [
        window_seconds * len(window_starts(shape, config.patch))
        + _SECONDS_PER_VALUE * values * math.prod(shape)
        for shard in shards
        for shape in shard.shapes
    ]


def read_scores(storage: Storage, run: str) -> Scores:
    return read_json(storage, os.path.join(run, METRICS_FILE), Scores)


def print_scores(scores: Scores, run: str) -> None:
    if not scores.cases:
        why = "--validate-cases is 0" if scores.held_out else "this fold holds out no case"
        print(f"Nothing was scored: {why}. The model is in {run}.")
        return
    for mean in (*scores.labels.values(), *scores.regions.values()):
        print(f"  {mean.name}: {_text(mean.mean_dice)} over {counted(mean.count, 'case')}")
    print(
        f"Mean Dice {_text(scores.mean_dice)} on {len(scores.cases):,} of "
        f"{counted(scores.held_out, 'held-out case')}. See {os.path.join(run, METRICS_FILE)}"
    )


def _text(dice: float | None) -> str:
    return "undefined" if dice is None else f"{dice:.4f}"
