"""Chooses the runner of a graph, and runs it on this machine or hands it to Dask."""

import ctypes
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from multiprocessing import forkserver
from typing import Any, Self, TypeVar

from threadpoolctl import threadpool_limits

from prep.core import machine
from prep.core.findings import JobError, UsageError
from prep.core.limits import MAX_LOCAL_WORKERS
from prep.job.events import RUN_AGAIN, Build, Events, JobMonitor, JobOutput, Kind
from prep.job.options import checked_options, has_dask, quiet_loggers

T = TypeVar("T")

DATAFLOW, DASK, LOCAL = "dataflow", "dask", "direct"
_NAMES = {DATAFLOW: DATAFLOW, DASK: DASK, LOCAL: LOCAL, "fnapi": LOCAL, "bundlebaseddirect": LOCAL}
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Runner:
    """Where a graph runs. `name` is LOCAL, DASK or DATAFLOW."""

    name: str
    beam_arguments: tuple[str, ...]
    workers: int | None
    _processes: ProcessPoolExecutor | None = None

    @classmethod
    def of(cls, beam_arguments: Sequence[str], workers: int | None) -> Self:
        """Reads `--runner`, and refuses what can be refused without loading Beam."""
        requested = _value_of("--runner", beam_arguments, default=LOCAL)
        name = _NAMES.get(requested.lower().removesuffix("runner"))
        if name is None:
            raise UsageError(
                f"--runner {requested} is not supported. Use DaskRunner or DataflowRunner, or "
                "leave it out to run on this machine."
            )
        if name != DASK and any(word.startswith("--dask_") for word in beam_arguments):
            raise UsageError("Dask's options need --runner DaskRunner.")
        if name == DASK and not has_dask():
            raise UsageError("--runner DaskRunner needs the dask extra: pip install '.[dask]'.")
        if workers is not None and workers > MAX_LOCAL_WORKERS and name != DATAFLOW:
            raise UsageError(
                f"--workers is {workers:,}, over the limit of {MAX_LOCAL_WORKERS:,} on one machine."
            )
        return cls(name, tuple(beam_arguments), workers)

    @contextmanager
    def started(self, *, for_tiny_scans: bool = False) -> Iterator[Self]:
        """Starts any processes that the runner needs, then loads Beam and checks its options.

        Tiny scans are mostly Python's own work, which threads cannot share, so the local runner's
        threads hand them to forked processes. Beam's own worker processes would each load Beam
        again, and listen on every network interface.
        """
        forks = self.name == LOCAL and (for_tiny_scans or self._asks_for_processes)
        if self.name == DASK and not self._joins_a_cluster and os.name == "posix":
            # Dask's workers are forked from a server, which loads their code while we load Beam.
            multiprocessing.set_forkserver_preload(["prep.job.graph", "prep.job.on_dask"])
            is_set = "PYTHONSAFEPATH" in os.environ
            # Or the server would run a prep.py of the user's, in the current folder.
            os.environ.setdefault("PYTHONSAFEPATH", "1")
            forkserver.ensure_running()
            if not is_set:
                del os.environ["PYTHONSAFEPATH"]
        with _forked(self._local_workers(0)) if forks else nullcontext() as processes:
            checked_options(self.beam_arguments)
            yield replace(self, _processes=processes)

    def run(self, build: Build, output: str, items: int, held_bytes: int = 0) -> JobOutput:
        """Runs a graph here or on Dask, and waits for it. The caller holds the lock of `output`.

        `items` is about the number of cases, and `held_bytes` is the memory that each worker
        holds besides its scans.
        """
        options = checked_options(self.beam_arguments)
        with quiet_loggers("apache_beam"):
            if self.name == DASK:
                from prep.job.on_dask import run_on_dask

                return run_on_dask(build, options, self.workers, output, items, held_bytes)
            return self._run_locally(build, options, held_bytes)

    def _run_locally(self, build: Build, options: Any, held_bytes: int) -> JobOutput:
        import apache_beam as beam
        from apache_beam.options.pipeline_options import DirectOptions
        from apache_beam.utils.shared import Shared

        direct = options.view_as(DirectOptions)
        direct.direct_num_workers = self._local_workers(held_bytes)
        # This mode has a thread for each worker too, and is the only one that listens on no port.
        direct.direct_running_mode = "in_memory"
        run = _LocalRun(self._processes, self._asks_for_processes)
        handle = Shared()
        handle.acquire(lambda: run)
        # Not DirectRunner, which first tries to download Prism.
        pipeline = beam.Pipeline("FnApiRunner", options)
        build(pipeline, _LocalEvents(handle=handle))
        # The workers are the parallelism, and BLAS's own threads would only fight them.
        with threadpool_limits(1, "blas"):
            return run.monitor.follow(lambda: pipeline.run().wait_until_finish())

    def _local_workers(self, held_bytes: int) -> int:
        requested = _value_of("--direct_num_workers", self.beam_arguments, default="")
        count = int(requested) if requested.isdecimal() else 0
        return self.workers or count or machine.default_workers(held_bytes)

    @property
    def _asks_for_processes(self) -> bool:
        mode = _value_of("--direct_running_mode", self.beam_arguments, default="")
        return mode == "multi_processing"

    @property
    def _joins_a_cluster(self) -> bool:
        flags = ("--dask_client_address", "--dask_scheduler_file")
        return any(word.startswith(flags) for word in self.beam_arguments)


class _Cancelled(Exception):
    """The launcher has given up, so a step need not go on."""


@dataclass
class _LocalRun:
    """What the threads of one local run share."""

    processes: ProcessPoolExecutor | None
    always_uses_processes: bool
    monitor: JobMonitor = field(default_factory=JobMonitor)


@dataclass(frozen=True)
class _LocalEvents(Events):
    # Beam pickles its steps even within a process, and its `Shared` leads a copy to the original.
    handle: Any = None

    def check_worker(self) -> None:
        self._run()

    def send(self, kind: Kind, value: object) -> None:
        self._run().monitor.put(kind, value)

    def uses_processes(self, *, is_tiny: bool) -> bool:
        run = self._run()
        return run.processes is not None and (is_tiny or run.always_uses_processes)

    def compute(self, work: Callable[..., T], *arguments: object, is_tiny: bool) -> T:
        processes = self._run().processes
        if processes is None or not self.uses_processes(is_tiny=is_tiny):
            return work(*arguments)
        try:
            return processes.submit(work, *arguments).result()
        except BrokenProcessPool:
            raise JobError(
                "a worker process was killed, perhaps for lack of memory. Lower --workers, "
                f"{RUN_AGAIN}"
            ) from None

    def _run(self) -> _LocalRun:
        run = self.handle.acquire(lambda: None)
        if run is None or run.monitor.has_given_up:
            raise _Cancelled
        return run


@contextmanager
def _forked(count: int) -> Iterator[ProcessPoolExecutor | None]:
    """Forks `count` processes if that is safe and of any use, and otherwise gives None."""
    # A fork copies no other thread, so a lock that one of those holds would never be freed.
    may_have_threads = {"apache_beam", "jax", "tensorflow"} & sys.modules.keys()
    if count < 2 or sys.platform != "linux" or threading.active_count() > 1 or may_have_threads:
        yield None
        return
    context = multiprocessing.get_context("fork")
    processes = ProcessPoolExecutor(count, context, initializer=_set_up_process)
    try:
        processes.submit(int)  # The first task forks them all.
        yield processes
    finally:
        processes.shutdown(cancel_futures=True)


def _set_up_process() -> None:
    """Leaves Ctrl-C to the launcher, ends with it, and keeps BLAS to one thread."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    threadpool_limits(1, "blas")


def _value_of(flag: str, arguments: Sequence[str], default: str) -> str:
    """Finds a flag's last value, given as `flag=value` or as two words."""
    value = default
    for word, following in zip(arguments, [*arguments[1:], ""], strict=False):
        if word == flag:
            value = following
        elif word.startswith(f"{flag}="):
            value = word.partition("=")[2]
    return value
