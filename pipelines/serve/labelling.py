"""The labelling loop: it runs `prep`, `suggest`, `train` and `export` on the studies.

Each is a process of its own, so that the server needs no TensorFlow and outlasts their faults.
"""

import csv
import logging
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from pipelines.serve.masks import dice_on
from pipelines.serve.model_process import ModelProcess, without_identity
from pipelines.serve.studies import Studies
from prep.commands.shell import REJECTED
from prep.core.findings import JobError, UsageError, counted
from prep.core.manifest import read_manifest
from prep.core.storage import Storage, json_text, read_json
from prep.core.text import csv_text
from prep.io.drafts import SUGGESTED_FILE
from train.backend.startup import BACKENDS, is_installed
from train.config.run_folder import METRICS_FILE
from train.predict.code_table import TABLE_FILE
from train.predict.ensemble import Ensemble, open_ensemble
from train.score.dice import Scores, mean_of_known

logger = logging.getLogger(__name__)

WORK_FOLDER = "voxshard"
# It names the newest accepted model, by the id of the one that it descends from.
_SERVED_FILE = "served.json"
_SUGGESTED_AT_ONCE = 20
_MOST_WAIT_SECONDS, _STOP_SECONDS = 120, 5
_PROGRAM = Path(__file__).parents[2] / "voxshard.py"


def can_train() -> bool:
    """Tells whether conversion and training are installed, as they are not in the slim install."""
    return is_installed("apache_beam") and any(map(is_installed, BACKENDS))


def newest_model(studies: str, given: Ensemble) -> Ensemble:
    """Returns the last model that was accepted in place of the given one, or else that one."""
    work = Path(studies, WORK_FOLDER)
    if not (name := _served(work).get(given.id)):
        return given
    logger.info(f"Serving {work / name}, as {work / _SERVED_FILE} says, in place of --model.")
    return open_ensemble(Storage(), [str(work / name)])


class LabellingLoop:
    """Runs one task at a time in the background: ranking the unlabelled scans, or training."""

    def __init__(self, studies: Studies, model: ModelProcess, given_id: str) -> None:
        self.studies = studies
        # The last training, in the protocol's terms.
        self.training: dict[str, Any] = {}
        self._model, self._given_id = model, given_id
        self._work = studies.folder / WORK_FOLDER
        self._data = str(self._work / "data")
        self._lock = threading.RLock()
        self._task: threading.Thread | None = None
        self._stopping = threading.Event()
        self._ranked: dict[str, str] = {}
        self._ranked_for: object = None
        self._offered: dict[str, float] = {}
        self._rank_if_stale()

    @property
    def is_training(self) -> bool:
        return self.training.get("status") == "RUNNING"

    def next_case(self) -> tuple[str, str] | None:
        """Picks a scan with no mask, and says why. A skipped one comes again after the others."""
        masks = self.studies.masks()
        if not self._ranked.keys() - masks.keys():
            self._rank_if_stale()
            if self._task and not self.is_training:
                self._task.join(_MOST_WAIT_SECONDS)
        scans = self.studies.scans()
        with self._lock:
            ids = [id for id in (*self._ranked, *scans) if id in scans and id not in masks]
            if not ids:
                return None
            id = min(ids, key=lambda id: self._offered.get(id, 0))
            self._offered[id] = time.monotonic()
            return id, self._ranked.get(id, "it is the next by name")

    def train(self, budget: Sequence[str]) -> None:
        """Starts to train the served model on the saved masks, for `--minutes` or `--steps`."""
        with self._lock:
            if not can_train():
                raise UsageError("training needs the full install of voxshard.")
            if self.is_training:
                raise UsageError("a training is running. Wait for it, or stop it.")
            if len(self.studies.masks()) < 2:
                raise UsageError("training needs two masks, as one must judge it. Save more.")
            self.stop()
            name = f"{datetime.now():%Y%m%d-%H%M%S}"
            self.training = {"id": name, "status": "RUNNING", "start_ts": time.ctime()}
            self._start(partial(self._train, self._work / "models" / name, budget))

    def stop(self) -> None:
        """Ends the task that is running, if any."""
        with self._lock:
            self._stopping.set()
            if self._task:
                self._task.join()

    def _rank_if_stale(self) -> None:
        state = (self._model.ensemble.id, set(self.studies.scans()) - set(self.studies.masks()))
        with self._lock:
            is_busy = self._task and self._task.is_alive()
            if can_train() and state[1] and state != self._ranked_for and not is_busy:
                self._ranked_for = state
                self._start(self._rank)

    def _start(self, task: Callable[[], None]) -> None:
        self._stopping.clear()
        self._task = threading.Thread(target=task, daemon=True)
        self._task.start()

    def _rank(self) -> None:
        folder, model = self._work / "suggested", self._model
        models = [f"--model={run}" for run in model.ensemble.runs]
        models += ["--backend=openvino"] if model.running.uses_openvino(model.ensemble) else []
        try:
            self._convert()
            places = f"--data={self._data}", f"--output={folder}"
            self._run("suggest", *places, *models, *self._trust, f"--count={_SUGGESTED_AT_ONCE}")
            with open(folder / SUGGESTED_FILE, encoding="utf-8-sig", newline="") as file:
                self._ranked = {row["case"]: row["reason"] for row in csv.DictReader(file)}
        except Exception as error:
            if self._stopping.is_set():
                self._ranked_for = None
            else:
                logger.warning(f"Scans are offered in the order of their names: {_told(error)}")

    def _train(self, export: Path, budget: Sequence[str]) -> None:
        run, served = f"{export}-run", self._model.ensemble
        try:
            self._convert()
            places = f"--data={self._data}", f"--output={run}", f"--init={served.runs[0]}"
            # A scan that self-training has used could never judge a later model.
            self._run("train", *places, "--fold=0", "--no-unlabelled", *budget)
            if served.table_path:
                shutil.copy(served.table_path, Path(run, TABLE_FILE))
            self._run("export", f"--model={run}", f"--output={export}", "--no-onnx", *self._trust)
            ending = {"status": "DONE", "result": self._judge(run, export)}
        except Exception as error:
            ending = {"status": "ERROR", "result": _told(error)}
            if self._stopping.is_set():
                ending = {"status": "STOPPED", "result": "The model stays as it was."}
        logger.info(f"Training {export.name}: {ending['status']}. {ending['result']}")
        self.training = self.training | ending | {"end_ts": time.ctime()}

    def _judge(self, run: str, export: Path) -> str:
        """Serves the new model if it is no worse, on the held-out cases that neither has seen."""
        scores = read_json(Storage(), f"{run}/{METRICS_FILE}", Scores)
        ids = [case.case for case in scores.cases]
        candidate = open_ensemble(Storage(), [str(export)])
        with closing(ModelProcess(candidate, self._model.running)) as trial:
            new, old = (self._mean_dice(model, ids) for model in (trial, self._model))
        if new is None or old is None:
            return "The model stays, as no case that it has not seen is held out. Save more masks."
        verdict = f"Dice {new:.4f} against {old:.4f}, on {counted(len(ids), 'held-out case')}."
        if rejected := len(read_manifest(Storage(), self._data).rejected):
            verdict += f" {counted(rejected, 'case')} rejected: see {self._data}/report.html."
        self.training = self.training | {"best_metric": max(new, old)}
        if new < old:
            return f"The model stays, as the new one is worse: {verdict}"
        served = _served(self._work) | {self._given_id: f"models/{export.name}"}
        Storage().write(str(self._work / _SERVED_FILE), json_text(served))
        self._model.switch_to(candidate)
        self._ranked = {}
        return f"The new model is served: {verdict}"

    def _mean_dice(self, model: ModelProcess, ids: Sequence[str]) -> float | None:
        scores = []
        for id in ids:
            if self._stopping.is_set():
                raise JobError("it was stopped.")
            scores.append(model.call(dice_on, self._data, id))
        return mean_of_known(scores)

    def _convert(self) -> None:
        """Converts the studies under the model's plan, which gives them its labels and spacing."""
        masks, plan = self.studies.masks(), self._model.ensemble.plan
        targets = self._model.ensemble.targets
        regions = {name: tuple(values) for name, values in targets.regions.items()}
        suggested = msgspec.structs.replace(
            plan.suggested, regions=regions, ignore_label=targets.ignore_label
        )
        rows = [
            (id, path, masks.get(id, ""), "" if id in masks else "unlabelled")
            for id, path in self.studies.scans().items()
        ]
        table, plan_file = str(self._work / "cases.csv"), str(self._work / "plan.json")
        Storage().write(table, csv_text([("case", "image", "label", "split"), *rows]))
        Storage().write(plan_file, json_text(msgspec.structs.replace(plan, suggested=suggested)))
        self._run("prep", f"--input={table}", f"--plan={plan_file}", f"--output={self._data}")

    @property
    def _trust(self) -> list[str]:
        return ["--trust-code"] if self._model.running.trust_code else []

    def _run(self, *words: str) -> None:
        """Runs a command. Its output names cases, so that stays with the studies."""
        log = self._work / "log.txt"
        with open(log, "ab") as file:
            child = subprocess.Popen([sys.executable, _PROGRAM, *words], stdout=file, stderr=file)
        while child.poll() is None:
            if self._stopping.wait(0.1):
                child.terminate()
                with suppress(subprocess.TimeoutExpired):
                    child.wait(_STOP_SECONDS)
                child.kill()
                child.wait()
        if child.returncode not in (0, REJECTED) or self._stopping.is_set():
            raise JobError(f"voxshard {words[0]} has failed. The end of {log} says why.")


def _served(work: Path) -> dict[str, str]:
    path = work / _SERVED_FILE
    return read_json(Storage(), str(path), dict[str, str]) if path.exists() else {}


def _told(error: Exception) -> str:
    return str(error) if isinstance(error, JobError) else f"{without_identity(error)}."
