"""The training loop: steps, progress, checks and checkpoints, until the schedule ends."""

import math
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from prep.console import progress_bar
from prep.findings import JobError
from train.backend.step import Trainer
from train.config.settings import Requested
from train.fit.checkpoints import Checkpoints, Position
from train.fit.monitor import Board, Monitor
from train.fit.schedule import Schedule

_LOG_STEPS = 10


@dataclass(frozen=True)
class Budget:
    """`clock` gives the run's seconds so far, those before a resume included."""

    clock: Callable[[], float]
    # When the last step must end; infinite under `--steps`.
    deadline: float
    step_seconds: float


@dataclass
class Loop:
    settings: Requested
    trainer: Trainer
    batches: Iterator[Any]
    schedule: Schedule
    position: Position
    checkpoints: Checkpoints
    monitor: Monitor
    board: Board
    budget: Budget
    # The cases taken, by the time of so many patches.
    consumed: Callable[[int], int]

    def run(self) -> None:
        position, schedule, clock = self.position, self.schedule, self.budget.clock
        durations = deque([self.budget.step_seconds] * 3, maxlen=200)
        losses: list[Any] = []
        waited, saved_at, logged_at = 0.0, clock(), clock()
        with (
            _stop_requests() as stop,
            progress_bar("Training", 1.0, "", initial=schedule.progress(position.step)) as bar,
        ):
            while True:
                started = clock()
                schedule.extend(
                    position.step, self.budget.deadline - started, float(np.mean(durations))
                )
                if position.step == schedule.total_steps or self._out_of_patience():
                    break
                batches = [next(self.batches) for _ in range(self.settings.accumulate)]
                waited += clock() - started
                rate = (self.settings.learning_rate or 0) * schedule.rate_factor(position.step)
                losses.append(self.trainer.step(batches, rate))
                position.step += 1
                # Losses are read only now and then: waiting for each would leave a GPU idle.
                if position.step % _LOG_STEPS == 0 or position.step == schedule.total_steps:
                    loss = self._log(losses, rate, waited, clock() - logged_at)
                    losses, waited, logged_at = [], 0.0, clock()
                    dice = "".join(
                        f", patch Dice {one:.3f}" for one in position.monitored_dice[-1:]
                    )
                    bar.set_postfix_str(
                        f"step {position.step}, loss {loss:.3f}{dice}", refresh=False
                    )
                durations.append(clock() - started)
                progress = schedule.progress(position.step)
                bar.update(progress - bar.n)
                if (
                    progress * (self.settings.monitor_checks or 1)
                    >= len(position.monitored_dice) + 1
                ):
                    position.monitored_dice.append(self.monitor.check(self.board, position.step))
                if stop.is_set() or clock() - saved_at >= self.settings.checkpoint_seconds:
                    self._save(losses)
                    saved_at = clock()
                if stop.is_set():
                    raise JobError(
                        f"stopped and saved at step {position.step}. The same command goes on "
                        "from there."
                    )
        self._save(losses)
        if position.step != schedule.total_steps:
            print(
                f"Stopped early at step {position.step}: Dice has not risen in "
                f"{self.settings.patience} checks."
            )

    def _out_of_patience(self) -> bool:
        history, patience = self.position.monitored_dice, self.settings.patience
        return bool(patience and history and len(history) - 1 - int(np.argmax(history)) >= patience)

    def _log(self, losses: list[Any], rate: float, waited: float, seconds: float) -> float:
        self._require_finite(losses)
        loss = float(np.mean([float(one) for one in losses]))
        per_step = (self.settings.batch_size or 0) * self.settings.accumulate
        values = {
            "loss": loss,
            "learning_rate": rate,
            "patches_per_second": len(losses) * per_step / seconds,
            "cases_consumed": self.consumed(self.position.step * per_step),
            "input_wait_share": waited / seconds,
        }
        if self.settings.precision == "mixed_float16":
            values["loss_scale"] = float(self.trainer.loss_scale)
        self.board.scalars(
            self.position.step, {f"train/{name}": value for name, value in values.items()}
        )
        return loss

    def _save(self, losses: list[Any]) -> None:
        state = self.trainer.state()
        self._require_finite([*losses, *(np.abs(array).max() for array in state.values())])
        self.position.seconds, self.position.pace = self.budget.clock(), self.schedule.pace
        self.checkpoints.save(state, self.position)

    def _require_finite(self, numbers: list[Any]) -> None:
        if all(math.isfinite(float(number)) for number in numbers):
            return
        kept = self.checkpoints.paths()
        last = (
            f"The last good checkpoint, {kept[0]}, is kept."
            if kept
            else "No checkpoint had been written yet."
        )
        raise JobError(
            f"the loss stopped being finite by step {self.position.step}. {last} "
            "Train into a new folder with a lower --learning-rate, or with --precision float32."
        )


@contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """SIGTERM and Ctrl-C wait for the step in hand. A second one acts at once."""
    stop = threading.Event()
    numbers = (
        (signal.SIGINT, signal.SIGTERM)
        if threading.current_thread() is threading.main_thread()
        else ()
    )

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def request(*_: object) -> None:
        stop.set()
        restore()

    before = {number: signal.signal(number, request) for number in numbers}
    try:
        yield stop
    finally:
        restore()
