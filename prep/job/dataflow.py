"""Submits the graph to Dataflow. The launcher opens no scan: workers list and check the cases.

An image must have the launcher's Python, Beam and voxshard. That is checked before submitting if
the image was built on this machine, and otherwise by its workers.
"""

import importlib.metadata
import logging
import os
import sys
import uuid
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

import apache_beam as beam
import msgspec
import xxhash
from apache_beam.options import pipeline_options as groups

from prep.core.buckets import google_credentials, require_extra
from prep.core.findings import JobError, UsageError
from prep.core.machine import cache_folder
from prep.core.storage import Storage, json_text, read_json, scheme_of
from prep.core.version import exact_version
from prep.job.events import ClusterEvents, JobOutput
from prep.job.finish import Result
from prep.job.graph import build_graph
from prep.job.options import checked_options, quiet_loggers
from prep.job.settings import Job

logger = logging.getLogger(__name__)

# By default a worker has a process for each core, and each would judge the machine's memory alone.
_ONE_PROCESS = "no_use_multiple_sdk_containers"


@quiet_loggers()
def run_on_dataflow(job: Job, beam_arguments: Sequence[str], workers: int | None) -> Result | None:
    """Submits a conversion, and returns its result, or None if it is not waited for."""
    options = checked_options(beam_arguments)
    _check(job, options)
    _configure(options, workers)
    cloud = options.view_as(groups.GoogleCloudOptions)
    dry_run = options.view_as(groups.TestOptions).dry_run
    leaves = options.view_as(groups.StandardOptions).no_wait_until_finish
    waits = not (dry_run or leaves or cloud.template_location)
    temporary = f"{cloud.temp_location.rstrip('/')}/voxshard"
    result_file = f"{temporary}-{uuid.uuid4().hex}.json"
    # All workers must reach the cache of DICOM headers.
    job = msgspec.structs.replace(
        job, listing=msgspec.structs.replace(job.listing, cache=temporary)
    )
    try:
        pipeline = beam.Pipeline(options=options)
    except ValueError as error:
        raise UsageError(str(error)) from None
    build_graph(pipeline, job, _DataflowEvents(exact_version(), result_file if waits else None))
    try:
        running = pipeline.run()
    except Exception as error:  # Google's libraries have many errors of their own.
        raise JobError(f"the job was not submitted: {error}") from None
    if dry_run or cloud.template_location:
        logger.info("The job is built, and was not submitted." if dry_run else "The job is built.")
        return None
    logger.info(
        f"Submitted: https://console.cloud.google.com/dataflow/jobs/{cloud.region}/"
        f"{running.job_id()}?project={cloud.project}\n"
        f"It goes on if this command is stopped. See {job.output}/report.html when it has ended."
    )
    if not waits:
        return None
    try:
        running.wait_until_finish()
    except Exception as error:
        raise JobError(f"{error}\nThe same command goes on: finished shards are kept.") from None
    result, counters = read_json(job.storage, result_file, tuple[Result, dict[str, int]])
    job.storage.delete(result_file)
    return msgspec.structs.replace(result, counters=counters)


def own_versions() -> dict[str, str]:
    """Returns the versions that an image must share with whatever submits to it."""
    return {
        "Python": "{}.{}".format(*sys.version_info),
        "voxshard": exact_version(),
        "Beam": importlib.metadata.version("apache-beam"),
    }


def note_image(image: str) -> None:
    """Records that `image` has just been built with this process's versions."""
    if cache_folder():
        with suppress(OSError):
            Storage().write(_note_path(image), json_text(own_versions()))


def _mismatches(image: str) -> list[str]:
    """Describes each version in which `image` is known to differ from this process."""
    if not cache_folder():
        return []
    path = _note_path(image)
    try:
        built = read_json(Storage(), path, dict[str, str])
    except (UsageError, OSError):
        return []
    return [
        f"{image} was built with {name} {built[name]}, and this command has {version}. Build it "
        f"again with python -m pipelines.dataflow. If that was done elsewhere, delete {path}."
        for name, version in own_versions().items()
        if built.get(name, version) != version
    ]


def _note_path(image: str) -> str:
    return os.path.join(cache_folder(), "images", f"{xxhash.xxh64_hexdigest(image.encode())}.json")


@dataclass(frozen=True)
class _DataflowEvents(ClusterEvents):
    # Where the job leaves its result, for a launcher that waits.
    result_file: str | None

    def deliver(self, output: JobOutput) -> list[bytes]:
        if self.result_file:
            Storage().write(self.result_file, json_text(list(output)))
        return []


def _configure(options: groups.PipelineOptions, workers: int | None) -> None:
    """Makes workers run the image's code as it is, in one process each."""
    setup = options.view_as(groups.SetupOptions)
    if setup.sdk_location == "default":
        setup.sdk_location = "container"
    setup.save_main_session = False
    options.view_as(groups.DebugOptions).add_experiment(_ONE_PROCESS)
    if workers:
        options.view_as(groups.WorkerOptions).max_num_workers = workers


def _check(job: Job, options: groups.PipelineOptions) -> None:
    """Refuses, all at once, what would fail only after machines have started."""
    flags = options.get_all_options()
    paths = {
        "input": job.source,
        "unlabelled": job.listing.unlabelled,
        "masks": min(job.listing.masks, key=scheme_of, default=None),
        "output": job.output,
        "splits": job.splits_file,
        "labels": job.labels_file,
        "plan": job.plan_file,
    }
    faults = [
        f"--{flag} {path} is a local path, which workers cannot reach. Put it in a bucket."
        for flag, path in paths.items()
        if path and not scheme_of(path)
    ]
    needed = ("project", "region", "temp_location", "sdk_container_image")
    if missing := [f"--{name}" for name in needed if not flags[name]]:
        faults.append(f"Dataflow needs {', '.join(missing)}. See docs/cluster.md.")
    # Given no usable location, Beam would create a bucket unasked.
    faults += [
        f"--{name} must be a folder in Cloud Storage, such as gs://bucket/temp."
        for name in ("temp_location", "staging_location")
        if flags[name] and not (scheme_of(flags[name]) == "gs" and "/" in flags[name][5:])
    ]
    faults += [
        f"Leave out --{name}: the code is in the image, and workers would install TensorFlow."
        for name in ("setup_file", "extra_packages")
        if flags[name]
    ]
    if image := flags["sdk_container_image"]:
        faults += _mismatches(image)
    if faults:
        raise UsageError("the job was not submitted.\n  " + "\n  ".join(faults))
    for scheme in {"gs", *(scheme_of(path) for path in paths.values() if path)}:
        require_extra(scheme)
    if not (flags["dry_run"] or flags["no_auth"] or _has_credentials()):
        raise UsageError(
            "the job was not submitted, as no Google credentials were found. Run gcloud auth "
            "application-default login, or set GOOGLE_APPLICATION_CREDENTIALS to a key's file."
        )


def _has_credentials() -> bool:
    from google.auth.exceptions import DefaultCredentialsError

    try:
        return google_credentials() is not None
    except DefaultCredentialsError:
        return False
