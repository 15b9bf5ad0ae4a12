"""Calibrates a network for 8-bit convolutions, and checks that its masks are no worse for them."""

import itertools
import logging
from typing import Any

import numpy as np

from prep.core.findings import UsageError, counted
from prep.core.grid import Shape
from prep.core.logs import progress_bar
from train.backend.on_openvino import Compiled, find_runtime, import_openvino
from train.backend.openvino_graph import Ranges, with_extremes
from train.config.run_folder import RunConfig
from train.data.dataset import Data
from train.data.shards import Shards
from train.predict.clean_up import rules_of
from train.predict.ensemble import Ensemble
from train.predict.inputs import record_input
from train.predict.predictor import Predictor
from train.predict.segmenter import Segmenter
from train.predict.task import head_comes_last
from train.score.dice import mean_of_known, score_record

logger = logging.getLogger(__name__)

_MOST_LOSS = 0.002
_CALIBRATED_CASES, _MOST_CHECKED_CASES = 8, 40
# Other scanners' scans reach further than the training scans do.
_HEADROOM = 1.5


def checked_ranges(ensemble: Ensemble, data: Data) -> dict[str, Ranges]:
    """Returns the ranges of each run that loses too little Dice in 8 bits to matter."""
    digests = [data.training_digest(unlabelled=unlabelled) for unlabelled in (True, False)]
    runs = list(zip(ensemble.runs, ensemble.configs, ensemble.weights, strict=True))
    for run, config, _ in runs:
        if config.data_digest not in digests:
            raise UsageError(
                f"{run} was not trained on {data.path} as it is today, so its held-out cases are "
                "unknown. Give the data set that it was trained on, or leave out --data."
            )
    if not find_runtime().has_eight_bits or any(c.settings.own for c in ensemble.configs):
        logger.warning(
            "8 bits need a built-in network and a processor with bfloat16, so --data is not used."
        )
        return {}
    ranges = {run: _checked(run, config, weights, data) for run, config, weights in runs}
    return {run: kept for run, kept in ranges.items() if kept}


def _checked(run: str, config: RunConfig, weights: dict[str, np.ndarray], data: Data) -> Ranges:
    """Calibrates on training cases, and compares on held-out ones, or else on training cases."""
    supply = Shards(data, config.settings.fold)
    ranges = _calibrated(config, weights, supply)
    ensemble = Ensemble((), (config,), (), rules_of([config]))

    def segmenter(ranges: Ranges | None) -> Segmenter:
        variant = {"mirror": True, "before_head": head_comes_last([config])}
        network = Compiled(config, weights, find_runtime(), "auto", None, ranges, **variant)
        return Segmenter.of(ensemble, lambda: Predictor([network]))

    both, pairs = [segmenter(None), segmenter(ranges)], []
    count = min(_MOST_CHECKED_CASES, len(supply.held_out_shapes) or supply.training_cases)
    with progress_bar("Checking 8 bits", count) as bar:
        for record in itertools.islice(supply.monitored(), count):
            masks = (one.segment(record_input(record), record.covariates).cleaned for one in both)
            pairs.append([score_record(record, m.classes, config.targets).mean_dice for m in masks])
            bar.update()
    before, after = (mean_of_known(scores) or 0.0 for scores in zip(*pairs, strict=True))
    # Two masks that find nothing say nothing of each other.
    is_kept = after > 0 and before - after < _MOST_LOSS
    cases = counted(count, "held-out case" if supply.held_out_shapes else "training case")
    logger.info(
        f"{run}: Dice on {cases} is {after:.4f} in 8 bits and {before:.4f} in 16, so the export "
        f"uses {8 if is_kept else 16}."
    )
    return ranges if is_kept else {}


def _calibrated(config: RunConfig, weights: dict[str, np.ndarray], supply: Shards) -> Ranges:
    """Finds each convolution's range over the windows that predicting some training cases shows."""
    network = _Measuring(
        config, weights, find_runtime(), "auto", mirror=False, before_head=head_comes_last([config])
    )
    network.extremes = []
    predictor = Predictor([network])
    for record in supply.surveyed(_CALIBRATED_CASES):
        predictor.predict(record.image, record.source_grid, record.crop, record.covariates)
    ranges = {}
    for name in network.extremes[0] if network.extremes else ():
        values = np.array([window[name] for window in network.extremes]) * _HEADROOM
        ranges[name] = float(values.min(initial=0)), float(values.max(initial=1))
    return ranges


class _Measuring(Compiled):
    """Notes, for each window that it answers, the least and the most that each layer reads."""

    extremes: list[dict[str, np.ndarray]]

    def _model(self, window: Shape) -> Any:
        return with_extremes(import_openvino(), super()._model(window), self.config)

    def _output(self, request: Any) -> np.ndarray:
        outputs = request.model_outputs[1:]
        self.extremes.append({o.any_name: request.get_tensor(o).data.copy() for o in outputs})
        return super()._output(request)
