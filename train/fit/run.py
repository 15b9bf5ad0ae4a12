"""Takes a run from its cases to its weights and held-out scores, or goes on where it stopped."""

import logging
import math
import os
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from prep.core.storage import json_text
from prep.outputs import Outputs, locked, page_path
from train.backend.cards import warn_of_unusable_card
from train.backend.interface import Backend
from train.backend.memory import FREE_FOR_SAVED_RUN, LOWER_FOR_TRAINING, explained_if_out_of_memory
from train.backend.startup import find_backend
from train.config.run_folder import (
    METRICS_FILE,
    WEIGHTS_FILE,
    RunConfig,
    read_config,
    read_weights,
    write_config,
    write_weights,
)
from train.config.settings import Requested, Settled
from train.data.batches import made_up_batch, sampler_of
from train.data.source import CaseSource
from train.export.own_graph import warn_unless_exportable, write_own_graph
from train.fit.checkpoints import Checkpoints, Position
from train.fit.configure import held_apart, new_config, with_left_out, with_unknown_parent
from train.fit.loop import Budget, Loop, Schedule
from train.fit.monitor import Board, Curves, Monitor
from train.fit.report import (
    log_scores,
    mirror_note,
    near_zero,
    render_page,
    self_training_note,
    shifts_note,
)
from train.fit.resume import claim_run, earlier_config, is_finished
from train.fit.self_training import Batches, TeacherState, teacher_in
from train.fit.step import Trainer
from train.fit.timing import (
    overrun_note,
    reserve_validation,
    size_monitor,
    step_seconds,
)
from train.fit.validation import KeepMask, expected_seconds, read_scores, validate
from train.model.weights import transferred
from train.score.dice import Scores

logger = logging.getLogger(__name__)


def train(
    supply: CaseSource,
    run: str,
    requested: Requested,
    *,
    started: float,
    overwrite: bool = False,
    config_file: str | None = None,
    keep_mask: KeepMask | None = None,
) -> Scores:
    """Trains into the folder `run`, skipping what is done there, and returns the held-out scores.

    `started` is the `time.monotonic()` from which `--minutes` counts. `keep_mask` is handed each
    held-out prediction.
    """
    storage = supply.storage
    outputs = Outputs(storage, "train", overwrite)
    weights, metrics = os.path.join(run, WEIGHTS_FILE), os.path.join(run, METRICS_FILE)
    claim_run(outputs, run, config_file)
    with locked(storage, run, os.path.dirname(METRICS_FILE)):
        config = earlier_config(storage, run, requested, supply.digest)
        if config and is_finished(storage, run):
            logger.info(f"{run} is finished already, and is left as it is.")
            scores = with_unknown_parent(read_scores(storage, run), config)
        else:
            # Stale results would let this run pass for finished.
            outputs.delete(metrics)
            if config is None:
                outputs.delete(weights)
            backend = find_backend()
            warn_of_unusable_card(backend)
            logger.info(f"Device: {backend.device.description}, with {backend.name}")
            session = _Session(supply, outputs, run, started, backend, Checkpoints(storage, run))
            with explained_if_out_of_memory(FREE_FOR_SAVED_RUN if config else LOWER_FOR_TRAINING):
                config = config or new_config(supply, requested, backend, session.spent)
                if not storage.is_file(weights):
                    config = session.fit(config)
            with explained_if_out_of_memory(FREE_FOR_SAVED_RUN):
                scores = session.score(config, keep_mask)
    page = page_path(outputs, run)
    log_scores(scores, run, page if outputs.owns(page) else metrics)
    return scores


@dataclass
class _Session:
    """One process's share of a run, which may have been begun by another."""

    supply: CaseSource
    outputs: Outputs
    run: str
    started: float
    backend: Backend
    checkpoints: Checkpoints
    _saved_config: RunConfig | None = None

    def spent(self) -> float:
        return time.monotonic() - self.started

    def fit(self, config: RunConfig) -> RunConfig:
        """Trains to the schedule's end, writes the weights, and returns the config as it ended."""
        supply, config, _ = held_apart(self.supply, config)
        backend = _dividing(self.backend, config.settings)
        trainer = Trainer(config, backend)
        logger.info(f"Precision: {config.settings.precision}")
        logger.info(f"Parameters: {trainer.parameters:,}")
        logger.info(supply.describe())
        position, teacher = self._restore(trainer, config)
        if not position.step:
            warn_unless_exportable(config, trainer.weights())
        pace = position.pace or list(config.settings.pace or ())
        schedule = Schedule(config.settings.steps, pace)
        sampler = sampler_of(config, supply.training_shapes)

        # The step is compiled before any case is read. TensorFlow numbers its programs and its
        # tensors in one series, so with readers at work no program would have its cached name.
        made_up = [made_up_batch(config, sampler, backend)] * config.settings.accumulate
        settings, budget = self._budget(
            supply, config, backend, trainer, made_up, position, schedule
        )
        del made_up
        config = replace(config, settings=settings)
        self._save_config(config)

        pool = supply.pool(config, sampler.window, backend)
        feed = Batches(supply, config, backend, trainer, sampler, pool, position, teacher)
        board = Board(supply.storage, self.run)
        monitor = Monitor(supply, config, backend, board)
        curves = Curves(board, settings, pool.refill, position.losses)

        def save(state: dict[str, Any], reached: Position) -> None:
            # No stored weights may have seen a case that config.json does not record.
            self._save_config(held_apart(supply, config)[1])
            self.checkpoints.save(state, reached)
            board.flush()

        loop = Loop(
            settings,
            trainer,
            schedule,
            position,
            budget,
            monitor,
            curves,
            feed.other_arrays,
            save,
        )
        with closing(feed.until(schedule.total_steps)) as batches:
            loop.run(batches, self.checkpoints)

        _, config, _ = held_apart(supply, config)
        if not settings.steps:
            config = replace(config, settings=replace(settings, pace=schedule.final_pace()))
        self._save_config(config)
        weights = trainer.weights()
        write_own_graph(self.outputs, self.run, config, weights)
        write_weights(self.outputs, self.run, weights)
        if not supply.held_out_shapes or settings.validate_cases == 0:
            # No scan will be scored, so the last check's few patches must tell.
            for warning in near_zero(config, monitor.dice_of_present(), monitor.confusion):
                logger.warning(f"on the patches of the last check, {warning}")
        return config

    def score(self, config: RunConfig, keep_mask: KeepMask | None) -> Scores:
        """Validates the written weights, and writes the page and, last of all, the scores."""
        supply, config, overlap = held_apart(self.supply, config)
        weights = read_weights(supply.storage, self.run)
        validation = validate(supply, config, self.backend, weights, keep_mask, self.spent)
        scores = with_left_out(validation.scores, overlap)
        config = replace(config, validated=validation.validated)
        self._save_config(config)
        position = self.checkpoints.last_position()
        page = render_page(config, scores, validation.pictures, validation.shifted, position)
        self.outputs.write(page_path(self.outputs, self.run), page)
        self.outputs.write(os.path.join(self.run, METRICS_FILE), json_text(scores))
        notes = (
            self_training_note(config, position, watches_held_out=bool(scores.held_out)),
            mirror_note(config),
            shifts_note(config),
            overrun_note(config.settings, self.spent()),
        )
        for note in filter(None, notes):
            logger.info(note)
        return scores

    def _restore(self, trainer: Trainer, config: RunConfig) -> tuple[Position, TeacherState | None]:
        """Loads the newest checkpoint, or else `--init`. It also returns the teacher, if any."""
        if saved := self.checkpoints.newest():
            state, position = saved
            teacher = teacher_in(state)
            trainer.restore(state)
            minutes = position.seconds / 60
            logger.info(f"Resuming from step {position.step}, after {minutes:.1f} minutes.")
            return position, teacher
        if parent := config.settings.init:
            storage = self.supply.storage
            weights, parent_config = read_weights(storage, parent), read_config(storage, parent)
            trainer.start_from(transferred(trainer.weights(), config, weights, parent_config))
            logger.info(f"Starting from the weights of {parent}.")
        return Position(), None

    def _budget(
        self,
        supply: CaseSource,
        config: RunConfig,
        backend: Backend,
        trainer: Trainer,
        batches: Sequence[Any],
        position: Position,
        schedule: Schedule,
    ) -> tuple[Settled, Budget]:
        """Compiles the step and, if the clock has a say, times it and keeps time for validation."""

        def clock() -> float:
            return position.seconds + self.spent()

        if schedule.total_steps is not None:
            trainer.rehearse(batches)
            return size_monitor(config.settings, schedule.total_steps), Budget(clock, math.inf, 1.0)
        seconds = step_seconds(trainer, batches, backend.device)
        scoring = expected_seconds(supply, config, backend, trainer.weights())
        settings, reserve, notes = reserve_validation(
            config.settings, scoring, clock() + seconds, resumed=position.step > 0
        )
        budget = Budget(clock, 60 * (settings.minutes or 0) - reserve, seconds, reserve)
        steps = position.step + max(1, int((budget.deadline - clock()) / seconds))
        for note in (*notes, f"A step takes {seconds:.3g} s, so about {steps:,} fit."):
            logger.info(note)
        return size_monitor(settings, steps), budget

    def _save_config(self, config: RunConfig) -> None:
        """Writes config.json if it has changed: by the pace, validation or an iterable's cases."""
        if config != self._saved_config:
            write_config(self.outputs, self.run, config)
            self._saved_config = config


def _dividing(backend: Backend, settings: Settled) -> Backend:
    """Keeps as many devices as divide the batch, which may have been chosen on another machine."""
    batch, present = settings.batch_size, backend.device.count
    count = max(n for n in range(1, present + 1) if batch % n == 0)
    if count < present:
        logger.info(
            f"This run's batch of {batch} divides among only {count} of the {present} devices."
        )
    return backend.first_devices(count)
