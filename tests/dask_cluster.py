"""A Dask scheduler and workers on loopback, each a process that can be killed."""

import json
import os
import subprocess
import sys
import time


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Cluster:
    def __init__(self, folder):
        self.file, self._log = folder / "scheduler.json", folder / "cluster.log"
        self.flags = ["--runner", "DaskRunner", "--dask_scheduler_file", str(self.file)]
        self.workers, self.scheduler = [], None

    def __enter__(self):
        self.file.unlink(missing_ok=True)
        self._log.write_text("")
        self.scheduler = self._start("scheduler", "--port=0")
        wait_for(lambda: self.file.exists() and self.file.read_text().endswith("}"))
        self.address = json.loads(self.file.read_text())["address"]
        return self

    def __exit__(self, *_):
        for process in (self.scheduler, *self.workers):
            process.kill()
            process.wait()
        self.workers = []

    def add_worker(self, name, *flags, cwd=None):
        options = "--no-nanny", "--nthreads=1", "--memory-limit=6GB", f"--name={name}"
        self.workers.append(self._start("worker", *options, *flags, cwd=cwd))

    def wait_for_workers(self):
        wait_for(lambda: self._log.read_text().count("Registered to") >= len(self.workers))

    def _start(self, kind, *flags, cwd=None):
        local = "--host=127.0.0.1", "--no-dashboard", "--dashboard-address=127.0.0.1:0"
        command = [sys.executable, "-m", "dask", kind, *local, f"--scheduler-file={self.file}"]
        with open(self._log, "a") as log:
            environment = os.environ | {"PYTHONPATH": str(cwd)} if cwd else None
            return subprocess.Popen(
                [*command, *flags], stdout=log, stderr=log, cwd=cwd, env=environment
            )
