"""Predicts a fold's whole scans and scores them on their original grids, from DATA alone."""

import itertools
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from prep.ahead import ahead, read_ahead
from prep.console import progress_bar
from prep.findings import counted
from prep.records.record import Record
from prep.scans.grid import Box, Shape
from prep.scans.write import nifti_bytes, nifti_image
from prep.storage import Storage, read_json
from prep.voxels.preprocess import row_major
from prep.voxels.restore import Restored
from train.backend.blend import Blender
from train.backend.interface import Backend
from train.config.run_folder import METRICS_FILE, RunConfig
from train.config.targets import UNLABELLED
from train.fit.diagnosis import near_zero, ruled_out
from train.inputs.supply import Supply
from train.predict.clean_up import cleaned, rules_of
from train.predict.predictor import Predictor
from train.predict.region import usual_view
from train.predict.windows import window_count
from train.score.dice import (
    CaseScores,
    Scores,
    confusion_matrix,
    dice_text,
    score_case,
    summarise,
    truth_of,
)
from train.sizing.timing import seconds_of

# Reading a record, blending, resampling and counting, for each voxel of each channel and class.
_SECONDS_PER_VALUE = 2e-8
_SLIVER = 0.01
# Takes a case's id, and its predicted mask as a NIfTI file in RAS order.
KeepMask = Callable[[str, bytes], None]


def validate(
    supply: Supply,
    config: RunConfig,
    predictor: Predictor,
    keep_mask: KeepMask | None,
    is_late: Callable[[], bool],
) -> Scores:
    """No case after the first is begun once `is_late`."""
    targets, held_out, rules = config.targets, len(supply.held_out_shapes), rules_of([config])
    most = config.settings.validate_cases
    count = held_out if most is None else min(most, held_out)

    def predictions() -> Iterator[tuple[Record, Restored]]:
        for record in read_ahead(itertools.islice(supply.held_out(), count)):
            yield (
                record,
                predictor.predict(record.image, record.source_grid, record.crop, record.covariates),
            )
            if is_late():
                return

    def compared(prediction: tuple[Record, Restored]) -> tuple[CaseScores, np.ndarray, bool]:
        record, found = prediction
        classes = cleaned(found.classes, targets.values, rules, record.source_grid.voxel_ml)
        if keep_mask:
            image = nifti_image(targets.values_of(classes), record.source_grid.affine)
            keep_mask(record.case_id, nifti_bytes(image))
        truth = truth_of(record, targets)
        confusion = confusion_matrix(truth, row_major(classes), len(targets.labels))
        is_cut = found.box != record.crop and _lies_outside(truth, record.crop, found.box)
        unknown = targets.unknown_in(record.unlabelled_classes)
        return score_case(record.case_id, confusion, targets, unknown), confusion, is_cut

    cases, outside, total = [], 0, np.zeros((len(targets.labels),) * 2, np.int64)
    if count:
        # While the network has one scan, a thread reads the next and another scores the last.
        with progress_bar("Validating", count) as bar:
            for case, confusion, is_cut in ahead(compared, predictions()):
                cases.append(case)
                total, outside = total + confusion, outside + is_cut
                bar.update()
    if len(cases) < count:
        print("The time ran out while scoring. --validate-cases sets the number of cases.")
    scores = summarise(cases, targets, held_out)
    warnings = near_zero(config, [one.mean_dice for one in scores.structures], total)
    warnings += [ruled_out(outside, len(cases))] if outside else []
    return replace(scores, warnings=tuple(warnings))


def _lies_outside(truth: np.ndarray, crop: Box, box: Box) -> bool:
    """Whether more than a sliver of the case's structures does."""
    whole, inside = (
        np.count_nonzero(part) - np.count_nonzero(part == UNLABELLED)
        for part in (truth[crop], truth[box])
    )
    return bool(inside < (1 - _SLIVER) * whole)


def expected_seconds(
    shapes: Sequence[Shape], predictor: Predictor, backend: Backend
) -> list[float]:
    """For each case in the order of validation, from the time of one batch of windows."""
    if not shapes:
        return []
    ((_, patch, size, (network,)),) = predictor.groups
    config = network.config
    windows = np.zeros((size, *patch, len(config.plan.channels)), np.float16)

    def answer() -> float:
        return float(network(windows, {})[0, 0, 0, 0, 0])  # On a GPU, the rest would stay there.

    batch_seconds = seconds_of(answer)
    channels, classes = len(config.plan.channels), len(config.plan.labels)

    def seconds(stored: Shape) -> float:
        shown, voxels = usual_view(config, stored), math.prod(stored)
        views = [shown, *(group.scale.shape(stored) for group in predictor.coarse_groups)]
        batches = sum(math.ceil(window_count(view, patch) / size) for view in views)
        share = math.prod(shown) / math.prod(config.scale.shape(stored))
        blended = backend.device.is_gpu and Blender(backend).has_room(
            math.prod(shown), predictor.channels
        )
        values = voxels * (channels + (1 if blended else max(1, share * classes)))
        return batch_seconds * batches + _SECONDS_PER_VALUE * values

    return list(map(seconds, shapes))


def read_scores(storage: Storage, run: str) -> Scores:
    return read_json(storage, os.path.join(run, METRICS_FILE), Scores)


def print_scores(scores: Scores, run: str) -> None:
    if not scores.cases:
        why = "--validate-cases is 0" if scores.held_out else "no case is held out"
        print(f"Nothing was scored: {why}. The model is in {run}.")
        return
    for mean in scores.structures:
        print(f"  {mean.name}: {dice_text(mean.mean_dice)} over {counted(mean.count, 'case')}")
    print(
        f"Mean Dice {dice_text(scores.mean_dice)} on {len(scores.cases):,} of "
        f"{counted(scores.held_out, 'held-out case')}. See {os.path.join(run, METRICS_FILE)}",
        flush=True,
    )
    for warning in scores.warnings:
        print(f"warning: {warning}", file=sys.stderr)
