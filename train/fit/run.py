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

from prep.findings import JobError
from prep.storage import exclusive
from train.augment.augmenter import augmenter_of
from train.backend.device import Device, find_device, warn_of_unusable_card
from train.backend.step import Trainer
from train.config.covariates import Encoding, describe, settle_encoding
from train.config.run_folder import (
    FORMAT_VERSION,
    METRICS_FILE,
    WEIGHTS_FILE,
    RunConfig,
    read_config,
    read_weights,
    write_arrays,
    write_config,
)
from train.config.settings import Requested
from train.fit.checkpoints import Checkpoints, Position
from train.fit.loop import Budget, Loop
from train.fit.monitor import Board, Monitor
from train.fit.resume import earlier_config
from train.fit.schedule import Schedule
from train.fit.validation import expected_seconds, print_scores, read_scores, validate
from train.inputs.supply import Supply
from train.model.shapes import check_model
from train.model.weights import get_weights, set_weights, transferred
from train.predict.predictor import Predictor
from train.score.dice import Scores
from train.sizing.choices import settle
from train.sizing.sizes import LOWER_MEMORY
from train.sizing.timing import overrun_note, reserve_validation, seconds_of, size_monitor


def train(
    supply: Supply,
    run: str,
    requested: Requested,
    *,
    started: float | None = None,
    device: Device | None = None,
    masks: str | None = None,
) -> Scores:
    """Trains, or goes on from where this run stopped.

    `started` is when the command's clock began, and `masks` a folder for the held-out predictions.
    """
    started = time.monotonic() if started is None else started
    storage, device = supply.storage, device or find_device()
    warn_of_unusable_card(device)
    with exclusive(run), _explained_failures(supply):
        config = earlier_config(storage, run, requested, supply.digest)
        if config is not None and storage.is_file(os.path.join(run, METRICS_FILE)):
            print(f"{run} is finished already, and is left as it is.")
            scores = read_scores(storage, run)
        else:
            print(f"Device: {device.description}", flush=True)
            config = config or new_config(supply, requested, device, time.monotonic() - started)
            predictor = Predictor([config], device)
            if not storage.is_file(os.path.join(run, WEIGHTS_FILE)):
                config = _fit(supply, run, config, device, predictor, started)
            predictor.load([read_weights(storage, run)])
            scores = validate(supply, run, config, predictor, masks)
            if note := overrun_note(config.settings, time.monotonic() - started):
                print(note)
    print_scores(scores, run)
    return scores


def new_config(
    supply: Supply, requested: Requested, device: Device, spent: float = 0.0
) -> RunConfig:
    init = read_config(supply.storage, requested.init) if requested.init else None
    encoding: Encoding = ()
    if requested.covariates:
        encoding = settle_encoding(requested.covariates, *supply.covariates())
        print(f"Covariates: {describe(encoding)}")
    cases = supply.training_cases
    settings, notes = settle(requested, supply.plan, device, init, cases=cases, spent=spent)
    print(*notes, sep="\n", flush=True)
    return RunConfig(FORMAT_VERSION, settings, requested, supply.plan, supply.digest, encoding)


def _fit(
    supply: Supply,
    run: str,
    config: RunConfig,
    device: Device,
    predictor: Predictor,
    started: float,
) -> RunConfig:
    storage, settings = supply.storage, config.settings
    trainer, checkpoints = Trainer(config, device), Checkpoints(storage, run)
    _describe(supply, config, trainer)
    position = _restore(trainer, checkpoints, supply, config)
    spent_before = position.seconds

    def clock() -> float:
        return spent_before + time.monotonic() - started

    batches: Iterator[Any] = iter(trainer.distribute(supply.batches(config, position.step)))
    first = next(batches)
    batches = itertools.chain([first], batches)
    _check_shapes(trainer, trainer.one_devices_part(first), config)
    schedule = Schedule(settings.steps, position.pace or list(settings.pace or ()))
    budget, expected_steps = Budget(clock, math.inf, 1.0), schedule.total_steps
    if expected_steps is None:
        step_seconds = settings.accumulate * seconds_of(
            lambda: float(trainer.gradients(first, trainer.loss_scale)[0])
        )
        shapes = supply.held_out_shapes if settings.validate_cases != 0 else []
        case_seconds = expected_seconds(shapes, predictor)
        settings, reserve, notes = reserve_validation(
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

    monitor = Monitor(supply, config, trainer.model, device)
    with closing(Board(run)) as board:
        Loop(
            settings,
            trainer,
            batches,
            schedule,
            position,
            checkpoints,
            monitor,
            board,
            budget,
            supply.consumed,
        ).run()
    if not settings.steps:
        config = msgspec.structs.replace(
            config, settings=msgspec.structs.replace(settings, pace=schedule.final_pace())
        )
        write_config(storage, run, config)
    write_arrays(storage, os.path.join(run, WEIGHTS_FILE), get_weights(trainer.model))
    return config


def _describe(supply: Supply, config: RunConfig, trainer: Trainer) -> None:
    print(
        f"Precision: {config.settings.precision}",
        f"Parameters: {trainer.model.count_params():,}",
        supply.describe(),
        sep="\n",
        flush=True,
    )


def _restore(
    trainer: Trainer, checkpoints: Checkpoints, supply: Supply, config: RunConfig
) -> Position:
    if saved := checkpoints.newest():
        state, position = saved
        trainer.restore(state)
        print(
            f"Resuming from step {position.step}, after {position.seconds / 60:.1f} minutes.",
            flush=True,
        )
        return position
    if init := config.settings.init:
        old, old_config = read_weights(supply.storage, init), read_config(supply.storage, init)
        set_weights(trainer.model, transferred(get_weights(trainer.model), config, old, old_config))
        print(f"Starting from the weights of {init}.")
    return Position()


def _check_shapes(trainer: Trainer, batch: Any, config: RunConfig) -> None:
    window, random, *covariates = batch
    augment = tf.function(augmenter_of(config).__call__, autograph=False)
    image, label, weight = map(tuple, augment.get_concrete_function(*window, random).output_shapes)
    outputs, others = len(config.targets.output_names), [tuple(one.shape) for one in covariates]
    check_model(trainer.model, image, label, weight, outputs, None, others)


@contextmanager
def _explained_failures(supply: Supply) -> Iterator[None]:
    try:
        yield
    except tf.errors.ResourceExhaustedError:
        raise JobError(f"the device ran out of memory. {LOWER_MEMORY}") from None
    except tf.errors.OpError:
        supply.explain_failure()
        raise
