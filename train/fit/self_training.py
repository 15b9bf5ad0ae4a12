"""Self-training: in each round the network labels a few more scans, and then trains on those too.

A moving average of the weights, the mean teacher, labels a scan as it is, and the network learns it
augmented. Which scans a round takes, and which gives each patch, depend only on the seed and the
round's number. A checkpoint holds the teacher, so a resumed run makes the same masks again.
"""

import itertools
import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from train.augment.batch import Batch
from train.backend.interface import Backend, Tensor
from train.config.run_folder import RunConfig
from train.config.settings import SelfTraining
from train.data.batches import samples_of, sent_batches
from train.data.pool import Pool
from train.data.sampler import Sampler, Volume
from train.data.source import CaseSource
from train.fit.checkpoints import Position, Round
from train.fit.step import Trainer
from train.fit.teacher import ModelLabelled, Teacher

# A mask must be so certain, and reach this share of its round's upper quartile.
_LEAST_CERTAINTY, _OF_THE_BEST = 0.5, 0.85
# The teacher averages about so many steps, of which it takes every fourth.
_STEPS_AVERAGED, _STEPS_APART = 120, 4
# Begins the names of a `TeacherState`'s arrays in a checkpoint.
_PREFIX = "teacher:"


class TeacherState(NamedTuple):
    """Holds two vectors of weights. At a high learning rate, a mean makes far better masks."""

    # The moving average, and the last step that it includes.
    average: Tensor
    step: int
    # What that average was when the present round began.
    of_round: Tensor

    def stored(self) -> dict[str, Tensor]:
        """Names the arrays for a checkpoint."""
        return {_PREFIX + name: array for name, array in self._asdict().items()}


def teacher_in(checkpoint: dict[str, np.ndarray]) -> TeacherState | None:
    """Takes the teacher's arrays out of a checkpoint's, if it has them."""
    if _PREFIX + "step" not in checkpoint:
        return None
    average, step, of_round = (checkpoint.pop(_PREFIX + name) for name in TeacherState._fields)
    return TeacherState(average, int(step), of_round)


@dataclass
class Batches:
    """Gives a run's batches from `position.step` on. It reads that as the loop advances it."""

    supply: CaseSource
    config: RunConfig
    backend: Backend
    trainer: Trainer
    sampler: Sampler
    pool: Pool
    position: Position
    teacher: TeacherState | None = None

    def until(self, last_step: int | None) -> Generator[Any, None, None]:
        """Yields the batches. With `last_step`, no case is read that those steps do not need."""
        settings = self.config.settings
        rounds = settings.self_training
        end = last_step or math.inf
        first_patch = self.position.step * settings.patches_per_step
        samples = samples_of(self.pool, self.sampler, first_patch)
        yield from self._sent(samples, min(end, rounds.first_step) if rounds else end)
        if rounds is None:
            return
        teacher = Teacher(self.config, self.backend, self.sampler.window)
        first = (self.position.step - rounds.first_step) // rounds.round_steps
        scans = self.supply.to_label(self.config, self.backend, first * rounds.scans_per_round)
        for number in itertools.count(first):
            start = rounds.first_step + number * rounds.round_steps
            state = self._averaged()
            if self.position.step == start:
                self.teacher = state = state._replace(of_round=state.average)
            teacher.load(self.trainer.weights(state.of_round))
            turns = range(number, number + rounds.scans_per_round)
            labelled = list(map(teacher.label, itertools.islice(scans, len(turns)), turns))
            volumes = _trusted(labelled)
            certainty = round(float(np.mean([case.certainty for case in labelled])), 4)
            self.position.rounds[number:] = [Round(start, len(volumes), certainty)]
            del labelled
            end_of_round = min(end, start + rounds.round_steps)
            yield from self._sent(self._mixed(rounds, volumes), end_of_round)
            del volumes

    def other_arrays(self) -> dict[str, Tensor]:
        """Returns what a checkpoint must hold besides the trainer's state."""
        return self.teacher.stored() if self.teacher else {}

    def _averaged(self) -> TeacherState:
        """Brings the moving average up to the present step. Early on, it forgets faster."""
        step, weights = self.position.step, self.trainer.state.weights
        state = self.teacher or TeacherState(weights, step, weights)
        if step >= state.step + _STEPS_APART:
            share = min(1.0, _STEPS_APART / min(_STEPS_AVERAGED, step / 4))
            average = (1 - share) * self.backend.put(state.average) + share * weights
            state = state._replace(average=average, step=step)
        self.teacher = state
        return state

    def _sent(self, samples: Iterator[Batch], end_step: float) -> Iterator[Any]:
        settings = self.config.settings
        if end_step < math.inf:
            steps = max(0, int(end_step) - self.position.step)
            samples = itertools.islice(samples, steps * settings.patches_per_step)
        with closing(sent_batches(samples, settings.batch_size, self.backend)) as batches:
            for batch in batches:
                if settings.self_training:
                    self._averaged()
                yield batch

    def _mixed(self, rounds: SelfTraining, volumes: Sequence[Volume]) -> Iterator[Batch]:
        """Yields the samples from the present step on, with `rounds.share` from `volumes`."""
        per_step = self.config.settings.patches_per_step
        first = rounds.first_step * per_step
        for number in itertools.count(self.position.step * per_step):
            before, after = (math.ceil((number + n - first) * rounds.share) for n in (0, 1))
            if after > before and volumes:
                yield self.sampler.draw(number, volumes[before % len(volumes)])
            else:
                yield self.sampler.draw(number, self.pool.volume(number - before))


def _trusted(labelled: Sequence[ModelLabelled]) -> list[Volume]:
    least = _OF_THE_BEST * np.percentile([case.certainty for case in labelled], 75)
    return [case.volume for case in labelled if case.certainty >= max(least, _LEAST_CERTAINTY)]
