"""Runs the graph on this machine, and watches it: progress, errors and workers that die."""

import logging
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import apache_beam as beam
import msgspec
import psutil
from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions, StandardOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from threadpoolctl import threadpool_limits

from prep import machine
from prep.console import progress_bar
from prep.findings import JobError, UsageError
from prep.job.events import EventReader, Events, explain
from prep.job.finish import Result
from prep.job.graph import build_graph, counters_of
from prep.job.options import checked_options
from prep.job.settings import Job

_LOCAL_RUNNERS = ("direct", "directrunner", "fnapirunner", "bundlebaseddirectrunner")
# What a worker needs before it meets a large scan. Large scans wait their turn at the memory gate.
_WORKER_BYTES = 512 << 20
_WORKER_COMMAND = "apache_beam.runners.worker.sdk_worker_main"
_POLL_SECONDS = 0.05
_WIND_DOWN_SECONDS = 20


def local_options(beam_arguments: Sequence[str], workers: int | None) -> PipelineOptions:
    options = checked_options(beam_arguments)
    runner = options.view_as(StandardOptions).runner
    if runner is not None and runner.lower() not in _LOCAL_RUNNERS:
        raise UsageError(
            f"--runner {runner} is not supported. Use DataflowRunner, or leave it out to run on "
            "this machine."
        )
    direct = options.view_as(DirectOptions)
    if workers or not any(
        argument.startswith("--direct_num_workers") for argument in beam_arguments
    ):
        direct.direct_num_workers = workers or max(
            1, min(machine.cores(), machine.available_bytes() // _WORKER_BYTES)
        )
    return options


def run_locally(job: Job, options: PipelineOptions) -> Result:
    # Not DirectRunner, which first tries to download Prism.
    pipeline = beam.Pipeline(FnApiRunner(), options)
    failures: list[Exception] = []
    counters: dict[str, int] = {}

    def run() -> None:
        try:
            outcome = pipeline.run()
            outcome.wait_until_finish()
            counters.update(counters_of(outcome))
        except Exception as error:
            failures.append(error)

    # In memory where possible, so that the message of a full disk still gets through.
    scratch = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    runner = threading.Thread(target=run, daemon=True)
    workers = _ProcessWatch(
        options.view_as(DirectOptions).direct_running_mode == "multi_processing"
    )
    with threadpool_limits(1, "blas"), _beam_quiet():
        try:
            with tempfile.NamedTemporaryFile(prefix="voxshard-", dir=scratch) as file:
                build_graph(pipeline, job, Events(file.name))
                runner.start()
                result = _follow(EventReader(file.name), runner, workers)
        finally:
            # With the file gone, threads stop after their current case. DATA stays locked until
            # then.
            if runner.is_alive():
                # Without its processes Beam never ends, but its threads need a moment to fall
                # silent.
                runner.join(1 if workers.stop() else _WIND_DOWN_SECONDS)
    if result is not None:
        return msgspec.structs.replace(result, counters=counters)
    if isinstance(failures[0], OSError):
        raise JobError(explain(failures[0]))
    raise failures[0]


@contextmanager
def _beam_quiet() -> Iterator[None]:
    """Beam prints each failure from several threads; the launcher tells it once.

    Beam also warns that its in-memory mode is not parallel. It is, with a thread for each worker,
    and unlike the other modes it listens on no port.
    """
    logger = logging.getLogger("apache_beam")
    level, hook = logger.level, threading.excepthook
    logger.setLevel(logging.CRITICAL)
    threading.excepthook = lambda _: None
    try:
        yield
    finally:
        logger.setLevel(level)
        threading.excepthook = hook


class _ProcessWatch:
    """Beam waits for ever for a worker process that was killed."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._seen: set[psutil.Process] = set()

    def any_died(self) -> bool:
        for child in psutil.Process().children(recursive=True) if self._enabled else ():
            with suppress(psutil.Error):
                if _WORKER_COMMAND in " ".join(child.cmdline()):
                    self._seen.add(child)
        return not all(worker.is_running() for worker in self._seen)

    def stop(self) -> bool:
        """Kills the worker processes that still run, and says whether there were any."""
        running = [worker for worker in self._seen if worker.is_running()]
        for worker in running:
            with suppress(psutil.Error):
                worker.kill()
        return bool(self._seen)


def _follow(reader: EventReader, runner: threading.Thread, workers: _ProcessWatch) -> Result | None:
    bar: Any = None
    try:
        while True:
            runner.join(_POLL_SECONDS)
            # Looked at before reading, so that the last words of a job are never missed.
            ended, died = not runner.is_alive(), workers.any_died()
            for kind, value in reader.read():
                if kind == "result":
                    runner.join(_WIND_DOWN_SECONDS)
                    return msgspec.convert(value, Result)
                if kind.endswith("error"):
                    raise UsageError(value) if kind == "usage-error" else JobError(value)
                if kind == "stage":
                    if bar is not None:
                        bar.close()
                    bar = progress_bar(*value)
                elif kind == "done":
                    bar.update(value)
                elif kind == "skipped":  # Took no time, so it must not count towards the pace.
                    bar.total -= value
            if ended:
                return None
            if died:
                raise JobError(
                    "a worker process was killed, perhaps for lack of memory. Run the same "
                    "command, with fewer --workers if so: finished shards are kept."
                )
    finally:
        if bar is not None:
            bar.close()
