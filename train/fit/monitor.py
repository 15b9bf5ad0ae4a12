"""Shows a run in TensorBoard while it trains: the loss, the speed, and Dice on fixed patches."""

import io
import itertools
import math
import os
import threading
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from PIL.Image import Image
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.image import metadata as image_metadata
from tensorboard.plugins.scalar import metadata as scalar_metadata
from tensorboard.util.tensor_util import make_tensor_proto

from prep.core.grid import Grid
from prep.core.pictures import busiest_point, stacked, three_views
from prep.core.storage import Storage, scheme_of, writing
from prep.dataset.tfrecord import framed
from train.backend.forward import Forward
from train.backend.interface import Backend, Tensor
from train.config.run_folder import RunConfig
from train.config.settings import Settled
from train.config.targets import UNLABELLED
from train.data.pool import RefillSchedule
from train.data.sampler import Sampler, volume_of
from train.data.source import CaseSource
from train.score.dice import confusion_matrix, dice_of, mean_of_known

_VERSION_EVENT = framed(Event(file_version="brain.Event:2").SerializeToString())
_STEPS_PER_POINT = 10
_PICTURES = 3
_PIXELS = 192


class Board:
    """Writes TensorBoard's event files, with no TensorFlow.

    On a local disk each event is appended at once. A bucket cannot append, and takes about one
    write a second to an object, so there each `flush` writes a new file.
    """

    def __init__(self, storage: Storage, run: str) -> None:
        self._storage = storage
        self._folder = os.path.join(run, "tensorboard")
        self._lock = threading.Lock()
        self._waiting: list[bytes] = []
        self._local_file = None if scheme_of(run) else self._new_file(b"")

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        about = scalar_metadata.create_summary_metadata(None, None)
        self._add(step, {name: float(value) for name, value in values.items()}, about)

    def picture(self, step: int, name: str, picture: Image, description: str) -> None:
        content = io.BytesIO()
        picture.save(content, "PNG")
        parts = [*(str(size).encode() for size in picture.size), content.getvalue()]
        self._add(step, {name: parts}, image_metadata.create_summary_metadata(None, description))

    def flush(self) -> None:
        """Writes the events that wait for a bucket."""
        with self._lock:
            events, self._waiting = self._waiting, []
        if events:
            self._new_file(b"".join(events))

    def _new_file(self, events: bytes) -> str:
        path = os.path.join(self._folder, f"events.out.tfevents.{time.time():.6f}.voxshard")
        self._storage.write(path, _VERSION_EVENT + events, durable=False)
        return path

    def _add(self, step: int, contents: Mapping[str, Any], about: Any) -> None:
        values = [
            Summary.Value(tag=name, tensor=make_tensor_proto(content), metadata=about)
            for name, content in contents.items()
        ]
        event = Event(wall_time=time.time(), step=step, summary=Summary(value=values))
        with self._lock:
            if self._local_file is None:
                self._waiting.append(framed(event.SerializeToString()))
                return
            # Its folder may have been cleared meanwhile, which must not end the run.
            with writing(self._local_file):
                os.makedirs(self._folder, exist_ok=True)
                with open(self._local_file, "ab") as file:
                    file.write(framed(event.SerializeToString()))


class StepResult(NamedTuple):
    """What the loop knows of a step that it has begun."""

    number: int
    is_last: bool
    rate: float
    seconds_waited: float
    # These two are on the device, and may not have been computed yet.
    loss: Tensor
    loss_scale: Tensor


class Curves:
    """Plots the loss and the speed every few steps, and appends each mean loss to `points`."""

    def __init__(
        self,
        board: Board,
        settings: Settled,
        refill: RefillSchedule,
        points: list[tuple[int, float]],
    ) -> None:
        self._points = points
        self._board = board
        self._settings = settings
        self._refill = refill
        self._losses: list[float] = []
        self._waited = 0.0
        self._since = time.monotonic()
        # The newest point, as text for the progress bar.
        self.latest = ""

    def add(self, step: StepResult) -> float:
        """Waits for the step to end, and returns its loss."""
        loss = float(step.loss)
        self._losses.append(loss)
        self._waited += step.seconds_waited
        if step.is_last or step.number % _STEPS_PER_POINT == 0:
            self._point(step)
        return loss

    def _point(self, step: StepResult) -> None:
        now = time.monotonic()
        seconds = max(now - self._since, 1e-9)
        per_step = self._settings.patches_per_step
        finite = list(filter(math.isfinite, self._losses))
        loss = float(np.mean(finite)) if finite else math.nan
        if finite:
            self._points.append((step.number, round(loss, 4)))
        values = {
            "loss": loss,
            "learning_rate": step.rate,
            "patches_per_second": len(self._losses) * per_step / seconds,
            "cases_consumed": self._refill.joined(step.number * per_step),
            "input_wait_share": self._waited / seconds,
        }
        if self._settings.precision == "mixed_float16":
            values["loss_scale"] = float(step.loss_scale)
        self._board.scalars(step.number, {f"train/{name}": value for name, value in values.items()})
        self._losses = []
        self._waited = 0.0
        self._since = now
        self.latest = f"step {step.number}, loss {loss:.3f}"


class Monitor:
    """Scores and draws the same held-out patches at each check.

    With no held-out case it watches training cases, and says so in its curves' names.
    """

    def __init__(
        self, supply: CaseSource, config: RunConfig, backend: Backend, board: Board
    ) -> None:
        settings = config.settings
        self._config = config
        self._board = board
        self._name = "validation" if supply.held_out_shapes else "training_cases"
        self._forward = Forward(config, backend.first_devices(1), settings.precision)
        classes = len(config.targets.labels)
        # Of the latest check.
        self.confusion = np.zeros((classes, classes), np.int64)
        self._patches = []
        self._grids: list[Grid] = []
        sampler = Sampler(settings.patch, settings.patch, foreground_share=1, seed=0)
        records = itertools.islice(supply.monitored(), settings.monitor_patches)
        for number, record in enumerate(records):
            cut = sampler.draw(number, volume_of(record, np.zeros(0), config, settings.patch))
            unknown = config.targets.unknown_in(record.unlabelled_classes)
            self._patches.append((cut.image.copy(), cut.label.copy(), record.covariates, unknown))
            self._grids.append(record.grid.resized(config.scale.shape(record.image.shape)))

    def check(self, weights: Mapping[str, np.ndarray], step: int) -> float:
        """Returns Dice, pooled over the patches and averaged over the structures that occur."""
        targets = self._config.targets
        self.confusion = np.zeros_like(self.confusion)
        self._forward.load(weights)
        for index, (image, label, covariates, unknown) in enumerate(self._patches):
            (logits,) = np.asarray(self._forward(image[None], covariates))
            predicted = targets.class_scores(logits).argmax(axis=-1)
            labelled = label != UNLABELLED
            counts = confusion_matrix(label[labelled], predicted[labelled], len(targets.labels))
            # What is found of a structure that nobody annotated here is neither right nor wrong.
            counts[:, 0] += counts[:, unknown].sum(axis=1)
            counts[:, unknown] = counts[unknown] = 0
            self.confusion += counts
            if index < _PICTURES:
                self._draw(step, index, image[..., 0], label * labelled, predicted * labelled)
        dice = {name: dice_of(self.confusion, classes) for name, classes in targets.structures}
        mean = mean_of_known(dice.values()) or 0.0
        curves = {f"{self._name}/dice/{name}": d for name, d in dice.items() if d is not None}
        self._board.scalars(step, {f"{self._name}/dice": mean} | curves)
        return mean

    def dice_of_present(self) -> list[float | None]:
        """Returns each structure's Dice in the latest check, or None if no patch holds it."""
        return [
            dice_of(self.confusion, classes) if self.confusion[classes].any() else None
            for _, classes in self._config.targets.structures
        ]

    def _draw(
        self, step: int, index: int, image: np.ndarray, truth: np.ndarray, predicted: np.ndarray
    ) -> None:
        values, grid = self._config.targets.values, self._grids[index]
        point = busiest_point(truth)
        rows = [
            three_views(image, mask, values, grid, _PIXELS, point) for mask in (truth, predicted)
        ]
        name = f"{self._name}/patch_{index}"
        self._board.picture(step, name, stacked(rows), "Truth above, prediction below")
