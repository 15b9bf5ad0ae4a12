"""The training loop and its schedule: steps, progress, checks and checkpoints."""

import logging
import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from prep.core.findings import JobError, counted
from prep.core.logs import progress_bar
from prep.core.threads import BackgroundTasks
from train.backend.interface import Tensor
from train.config.settings import SCHEDULE_PARTS, Settled
from train.fit.checkpoints import Checkpoints, Position
from train.fit.monitor import Curves, Monitor, StepResult
from train.fit.step import Trainer
from train.model.optimiser import State

logger = logging.getLogger(__name__)

# With this many queued, the device never waits for the host, and the clock still follows it.
_STEPS_IN_FLIGHT = 2
# Steps that slow by more are waiting for input, which validation will not.
_MOST_SLOWING = 1.5
# The time of a step is the mean of so many recent ones.
_FEWEST_TIMED, _MOST_TIMED = 3, 200
# A run ends once so many of so many steps in a row were not finite.
_MOST_DROPPED, _STEPS_WATCHED = 30, 40
_WARM_UP = 0.04
_STEPS_TO_RECOVER = 5


@dataclass
class Schedule:
    """How far a run has come, and the learning rate there. With `steps` it is even.

    Under `--minutes` it is cut into equal parts, and the number of steps in each is chosen from the
    clock as it begins. That list, the `pace`, is saved: the run ends on time on a machine whose
    speed varies, and can still be repeated exactly.
    """

    steps: int | None = None
    pace: list[int] = field(default_factory=list)

    @property
    def total_steps(self) -> int | None:
        """Returns the number of steps, or None while the clock still has a say."""
        return self.steps or (sum(self.pace) if len(self.pace) >= SCHEDULE_PARTS else None)

    def extend(self, step: int, seconds_left: float, step_seconds: float) -> None:
        """Chooses the next parts, if `step` lies beyond those chosen."""
        while self.total_steps is None and step >= sum(self.pace):
            parts_left = SCHEDULE_PARTS - len(self.pace)
            steps = round(max(0.0, seconds_left) / step_seconds / parts_left)
            # One step that waited long for its case must not use up the parts after it.
            has_time = step > 0 and seconds_left > _STEPS_TO_RECOVER * step_seconds
            is_last_chance = parts_left == 1 and step == 0  # Every run takes at least one step.
            self.pace.append(max(steps, 1) if has_time or is_last_chance else steps)

    def progress(self, step: float) -> float:
        """Rises from 0 at the start to 1 after the last step."""
        if self.steps:
            return step / self.steps
        for part, steps in enumerate(self.pace):
            if step < steps:
                return (part + step / steps) / max(SCHEDULE_PARTS, len(self.pace))
            step -= steps
        return min(1.0, len(self.pace) / SCHEDULE_PARTS)

    def rate_factor(self, step: int) -> float:
        """Scales the learning rate: a linear warm-up, and then a linear decay to zero."""
        progress = self.progress(step + 0.5)
        return min(progress / _WARM_UP, (1 - progress) / (1 - _WARM_UP))

    def final_pace(self) -> tuple[int, ...]:
        """Returns the pace, with no steps in the parts that an early stop never reached."""
        return (*self.pace, *[0] * (SCHEDULE_PARTS - len(self.pace)))


@dataclass(frozen=True)
class Budget:
    """The time that a run has for its steps."""

    # Gives the run's seconds so far, those before a resume included.
    clock: Callable[[], float]
    # When the last step must end; infinite under `--steps`.
    deadline: float
    step_seconds: float
    # What the deadline leaves for validation, at the speed at which the step was timed.
    reserve: float = 0.0

    @property
    def averaging_seconds(self) -> float:
        """Bounds how far back steps are averaged, so that slow ones at the start are soon past."""
        return self.deadline / SCHEDULE_PARTS

    def seconds_left(self, step_seconds: float) -> float:
        """Returns the time left for steps. A machine that has slowed will be slow to validate."""
        slower = min(max(step_seconds / self.step_seconds, 1), _MOST_SLOWING)
        return self.deadline - self.clock() - self.reserve * (slower - 1)


class _NotFinite(Exception):
    """Training has diverged. The argument says how."""


@dataclass
class Loop:
    """Runs the steps. None waits for the host: other threads read losses and write checkpoints."""

    settings: Settled
    trainer: Trainer
    schedule: Schedule
    position: Position
    budget: Budget
    monitor: Monitor
    curves: Curves
    # Gives what a checkpoint must hold at present, besides the trainer's state.
    other_arrays: Callable[[], Mapping[str, Tensor]]
    # Stores a checkpoint.
    save: Callable[[dict[str, np.ndarray], Position], None]
    # The numbers of the steps that were not finite.
    _dropped: list[int] = field(default_factory=list, init=False)
    # The last whole step with the state after it, as one value that no interrupt can tear apart.
    _latest: tuple[int, State] | None = field(default=None, init=False)

    def run(self, batches: Iterator[Any], checkpoints: Checkpoints) -> None:
        """Trains to the end. A `KeyboardInterrupt` is passed on once the last step is saved."""
        try:
            self._run_and_save(batches)
        except _NotFinite as error:
            kept = "No checkpoint had been written yet."
            if paths := checkpoints.paths():
                kept = f"The last good checkpoint, {paths[0]}, is kept."
            exact = "" if self.settings.precision == "float32" else ", or with --precision float32"
            raise JobError(
                f"{error}. {kept} Train into a new folder with a lower --learning-rate{exact}."
            ) from None
        if self._dropped:
            logger.warning(
                f"{counted(len(self._dropped), 'step')} had a loss or a gradient that was not "
                f"finite, first step {self._dropped[0]}. The weights were left as they were."
            )
        if self.position.step != self.schedule.total_steps:
            logger.info(
                f"Stopped early at step {self.position.step}: Dice has not risen in "
                f"{self.settings.patience} checks."
            )

    def _run_and_save(self, batches: Iterator[Any]) -> None:
        try:
            self._take_steps(batches)
        except KeyboardInterrupt:
            if self._latest:
                step, state = self._latest
                self._save(state, *self._progress_at(step))
                logger.warning(f"stopped and saved at step {step}.")
            raise
        if len(self._dropped) > self.position.step / 2:
            raise self._too_many_dropped(self.position.step)
        self._save(self.trainer.state, *self._progress_at(self.position.step))

    def _take_steps(self, batches: Iterator[Any]) -> None:
        position, schedule, clock = self.position, self.schedule, self.budget.clock
        durations = deque([self.budget.step_seconds] * _FEWEST_TIMED, maxlen=_MOST_TIMED)
        saved_at = clock()
        with (
            BackgroundTasks(_STEPS_IN_FLIGHT) as reading,
            BackgroundTasks(1) as saving,
            progress_bar("Training", 1.0, "", initial=schedule.progress(position.step)) as bar,
        ):
            while True:
                started = clock()
                seconds = sum(durations) / len(durations)
                seconds_left = self.budget.seconds_left(seconds) - reading.pending * seconds
                schedule.extend(position.step, seconds_left, seconds)
                if position.step == schedule.total_steps or self._is_out_of_patience():
                    break
                step = self._step(batches)
                reading.do(self._read_loss, step)
                durations.append(clock() - started)
                while (
                    len(durations) > _FEWEST_TIMED
                    and sum(durations) > self.budget.averaging_seconds
                ):
                    durations.popleft()
                self._show(bar)
                if self._is_check_due():
                    reading.wait()
                    dice = self.monitor.check(self.trainer.weights(), position.step)
                    position.monitored_dice.append(dice)
                if clock() - saved_at >= self.settings.checkpoint_seconds:
                    saving.do(
                        self._save, self.trainer.state, *self._progress_at(step.number), step.loss
                    )
                    saved_at = clock()
                saving.wait(1)
            reading.wait()
            saving.wait()
            self._show(bar)

    def _step(self, batches: Iterator[Any]) -> StepResult:
        asked = time.monotonic()
        accumulated = [next(batches) for _ in range(self.settings.accumulate)]
        waited = time.monotonic() - asked
        rate = self.settings.learning_rate * self.schedule.rate_factor(self.position.step)
        loss = self.trainer.step(accumulated, rate)
        number = self.position.step = self.position.step + 1
        self._latest = number, self.trainer.state
        is_last = number == self.schedule.total_steps
        return StepResult(number, is_last, rate, waited, loss, self.trainer.state.loss_scale)

    def _show(self, bar: Any) -> None:
        checks = [f"patch Dice {dice:.3f}" for dice in self.position.monitored_dice[-1:]]
        bar.set_postfix_str(", ".join(filter(None, [self.curves.latest, *checks])), refresh=False)
        bar.update(self.schedule.progress(self.position.step) - bar.n)

    def _is_check_due(self) -> bool:
        due = self.schedule.progress(self.position.step) * (self.settings.monitor_checks or 1)
        return due >= len(self.position.monitored_dice) + 1

    def _is_out_of_patience(self) -> bool:
        history, patience = self.position.monitored_dice, self.settings.patience
        return bool(patience and history and len(history) - 1 - int(np.argmax(history)) >= patience)

    def _progress_at(self, step: int) -> tuple[Position, Mapping[str, Tensor]]:
        """Copies the rest of a checkpoint, which is written while the lists go on growing."""
        position = Position(
            step,
            self.budget.clock(),
            list(self.schedule.pace),
            list(self.position.monitored_dice),
            list(self.position.losses),
            list(self.position.rounds),
        )
        return position, self.other_arrays()

    def _read_loss(self, step: StepResult) -> None:
        if not math.isfinite(self.curves.add(step)):
            self._dropped.append(step.number)
            latest = self._dropped[-_MOST_DROPPED:]
            if len(latest) == _MOST_DROPPED and step.number - latest[0] < _STEPS_WATCHED:
                raise self._too_many_dropped(step.number)

    def _too_many_dropped(self, step: int) -> _NotFinite:
        return _NotFinite(
            f"the loss stopped being finite: in {counted(len(self._dropped), 'step')} up to step "
            f"{step}, it or its gradient was NaN or infinite"
        )

    def _save(
        self, state: State, position: Position, others: Mapping[str, Tensor], loss: Tensor = 0.0
    ) -> None:
        if not math.isfinite(float(loss)):  # A run that has diverged keeps its older checkpoints.
            return
        stored = self.trainer.stored(state)
        if not all(np.isfinite(array).all() for array in stored.values()):
            raise _NotFinite(f"the weights stopped being finite by step {position.step}")
        self.save(stored | {name: np.asarray(array) for name, array in others.items()}, position)
