"""`python -m train`: from DATA to a RUN with weights and held-out scores."""

import itertools
import math
import os
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import msgspec
import tensorflow as tf

from prep.findings import JobError, counted
from prep.storage import exclusive
from train.device import Device, find_device, warn_of_unusable_card
from train.fit.checkpoints import Checkpoints, Position
from train.fit.choices import settle
from train.fit.loop import Budget, Loop
from train.fit.monitor import Board, Monitor
from train.fit.resume import earlier_config
from train.fit.schedule import Schedule
from train.fit.sizes import LOWER_MEMORY
from train.fit.step import Trainer, augmenter_of
from train.fit.timing import fit_validation, overrun_note, seconds_of, size_monitor
from train.inputs.batches import training_batches, window_shape
from train.inputs.data import Data, case_count
from train.inputs.volumes import Pool
from train.model.shapes import check_model
from train.model.weights import get_weights, set_weights, transferred
from train.predict.predictor import Predictor
from train.run_folder import (
    FORMAT_VERSION,
    METRICS_FILE,
    WEIGHTS_FILE,
    RunConfig,
    read_config,
    read_weights,
    write_arrays,
    write_config,
)
from train.score.dice import Scores
from train.score.validation import expected_seconds, print_scores, read_scores, validate
from train.settings import Settings


def train(
    data: Data,
    run: str,
    requested: Settings,
    *,
    started: float | None = None,
    device: Device | None = None,
    masks: str | None = None,
) -> Scores:
    """Trains, or goes on from where this run stopped.

    `started` is when the command's clock began, and `masks` a folder for the held-out predictions.
    """
    started = time.monotonic() if started is None else started
    storage, device = data.storage, device or find_device()
    warn_of_unusable_card(device)
    with exclusive(run), _explained_failures(data):
        config = earlier_config(storage, run, requested, data)
        if config is not None and storage.is_file(os.path.join(run, METRICS_FILE)):
            print(f"{run} is finished already, and is left as it is.")
            scores = read_scores(storage, run)
        else:
            print(f"Device: {device.description}", flush=True)
            config = config or new_config(data, requested, device, time.monotonic() - started)
            predictor = Predictor([config], device)
            if not storage.is_file(os.path.join(run, WEIGHTS_FILE)):
                config = _fit(data, run, config, device, predictor, started)
            predictor.load([read_weights(storage, run)])
            scores = validate(data, run, config, predictor, masks)
            if note := overrun_note(config.settings, time.monotonic() - started):
                print(note)
    print_scores(scores, run)
    return scores


def new_config(data: Data, requested: Settings, device: Device, spent: float = 0.0) -> RunConfig:
    init = read_config(data.storage, requested.init) if requested.init else None
    cases = case_count(data.training(requested.fold))
    settings, notes = settle(requested, data.plan, device, init, cases=cases, spent=spent)
    print(*notes, sep="\n", flush=True)
    return RunConfig(FORMAT_VERSION, settings, requested, data.plan, data.digest)


def batches_of(data: Data, config: RunConfig, step: int = 0) -> tf.data.Dataset:
    settings, augmenter, shards = (
        config.settings,
        augmenter_of(config),
        data.training(config.settings.fold),
    )
    pool = Pool(
        data,
        shards,
        config.targets,
        window_shape(augmenter, shards),
        (settings.pool_mb or 0) * 1_000_000,
    )
    drawn = step * config.batch_size * settings.accumulate
    return training_batches(
        pool, augmenter, config.batch_size, settings.foreground_share or 0, settings.seed, drawn
    )


def _fit(
    data: Data, run: str, config: RunConfig, device: Device, predictor: Predictor, started: float
) -> RunConfig:
    storage, settings = data.storage, config.settings
    trainer, checkpoints = Trainer(config, device), Checkpoints(storage, run)
    _describe(data, config, trainer)
    position = _restore(trainer, checkpoints, data, config)
    spent_before = position.seconds

    def clock() -> float:
        return spent_before + time.monotonic() - started

    dataset = batches_of(data, config, position.step)
    _check_shapes(trainer, dataset, config)
    batches: Iterator[Any] = iter(trainer.distribute(dataset))
    schedule = Schedule(settings.steps, position.pace or list(settings.pace or ()))
    held_out = data.held_out(settings.fold)
    budget, expected_steps = Budget(clock, math.inf, 1.0), schedule.total_steps
    if expected_steps is None:
        first = next(batches)
        batches = itertools.chain([first], batches)
        step_seconds = settings.accumulate * seconds_of(
            lambda: float(trainer.gradients(first, trainer.loss_scale)[0])
        )
        case_seconds = expected_seconds(held_out, predictor) if settings.validate_cases != 0 else []
        settings, reserve, notes = fit_validation(
            settings, case_seconds, clock() + step_seconds, resumed=position.step > 0
        )
        budget = Budget(clock, 60 * (settings.minutes or 0) - reserve, step_seconds)
        expected_steps = position.step + max(1, int((budget.deadline - clock()) / step_seconds))
        print(
            *notes,
            f"A step takes {step_seconds:.2f} s, so about {expected_steps:,} fit.",
            sep="\n",
            flush=True,
        )
    settings = size_monitor(settings, expected_steps)
    config = msgspec.structs.replace(config, settings=settings)
    write_config(storage, run, config)

    name, watched = (
        ("validation", held_out) if held_out else ("training_cases", data.training(settings.fold))
    )
    monitor = Monitor(data, watched, name, config, trainer.model, device)
    with closing(Board(run)) as board:
        Loop(
            settings, trainer, batches, schedule, position, checkpoints, monitor, board, budget
        ).run()
    if not settings.steps:
        config = msgspec.structs.replace(
            config, settings=msgspec.structs.replace(settings, pace=schedule.final_pace())
        )
        write_config(storage, run, config)
    write_arrays(storage, os.path.join(run, WEIGHTS_FILE), get_weights(trainer.model))
    return config


def _describe(data: Data, config: RunConfig, trainer: Trainer) -> None:
    fold = config.settings.fold
    print(
        f"Precision: {config.settings.precision}",
        f"Parameters: {trainer.model.count_params():,}",
        f"Fold {fold}: {counted(case_count(data.training(fold)), 'case')} to train on, "
        f"{case_count(data.held_out(fold)):,} held out",
        sep="\n",
        flush=True,
    )


def _restore(trainer: Trainer, checkpoints: Checkpoints, data: Data, config: RunConfig) -> Position:
    if saved := checkpoints.newest():
        state, position = saved
        trainer.restore(state)
        print(
            f"Resuming from step {position.step}, after {position.seconds / 60:.1f} minutes.",
            flush=True,
        )
        return position
    if init := config.settings.init:
        old, old_config = read_weights(data.storage, init), read_config(data.storage, init)
        set_weights(trainer.model, transferred(get_weights(trainer.model), config, old, old_config))
        print(f"Starting from the weights of {init}.")
    return Position()


def _check_shapes(trainer: Trainer, dataset: tf.data.Dataset, config: RunConfig) -> None:
    window, random = dataset.element_spec
    augmented = tf.function(augmenter_of(config).__call__, autograph=False).get_concrete_function(
        *window, random
    )
    image, label, weight = (tuple(shape) for shape in augmented.output_shapes)
    check_model(trainer.model, image, label, weight, len(config.targets.output_names), None)


@contextmanager
def _explained_failures(data: Data) -> Iterator[None]:
    try:
        yield
    except tf.errors.ResourceExhaustedError:
        raise JobError(f"the device ran out of memory. {LOWER_MEMORY}") from None
    except tf.errors.OpError:
        data.check_digests(data.manifest.shards)
        raise
