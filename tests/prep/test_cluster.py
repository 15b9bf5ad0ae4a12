"""What a cluster asks of the job: its launch, its shuffles, repeated tasks and faults."""

import errno
import json
import os
import pickle
import re
import shlex
import socket
import threading
import tomllib
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

# Before any test runs a local command, which would load Beam without Dataflow.
from apache_beam.runners.dataflow.internal import apiclient

import prep
from pipelines.dataflow import __main__ as launcher
from pipelines.dataflow import template
from prep.cohort.packing import Member, _balanced
from prep.core import machine
from prep.dataset import tfrecord
from prep.io import files as streams
from prep.job import dataflow as images
from prep.job import graph
from prep.job.step import GraphStep
from tests.helpers import add_case, cohort, convert, read_json, volumes, write_csv
from tests.prep.summaries import surveyed

ROOT = Path(__file__).parents[2]
IMAGE = "europe-docker.pkg.dev/my-project/images/voxshard:1"
CLOUD = {
    "runner": "DataflowRunner",
    "project": "my-project",
    "region": "europe-west4",
    "temp_location": "gs://scans/temp",
    "sdk_container_image": IMAGE,
}


def flags(options):
    return [f"--{name}={value}" for name, value in options.items() if value]


@pytest.fixture
def built(monkeypatch):
    """The jobs that Beam builds for Dataflow, with no network to submit them over."""
    jobs, start = [], apiclient.Job.__init__
    monkeypatch.setattr(apiclient.Job, "__init__", lambda *a: jobs.append(a[0]) or start(*a))
    monkeypatch.setattr("apache_beam.internal.gcp.auth.get_service_credentials", lambda _: None)
    for name in ("connect", "connect_ex"):
        monkeypatch.setattr(socket.socket, name, lambda *_: pytest.fail("a connection was made"))
    return jobs


def test_a_dry_run_builds_the_job_with_our_image_and_opens_no_bucket(built):
    extra = ("--dry_run", "true", "--no_auth", "--workers", 7)
    assert convert("gs://scans/raw", "s3://data/set", *flags(CLOUD), *extra) == 0
    (job,) = built
    options = job.options.get_all_options()
    assert (options["sdk_location"], options["max_num_workers"]) == ("container", 7)
    assert "no_use_multiple_sdk_containers" in options["experiments"]
    components = job.proto_pipeline.components
    for environment in components.environments.values():
        assert IMAGE.encode() in environment.payload
        assert not [entry for entry in environment.dependencies if b".whl" in entry.type_payload]
    # Fusion is broken between each step that fans out and the step that takes its elements.
    makers = {
        out: step
        for step in components.transforms.values()
        if not step.subtransforms
        for out in step.outputs.values()
    }
    for name in ("Survey", "Write"):
        step = next(entry for entry in makers.values() if entry.unique_name == name)
        (given,) = step.inputs.values()
        assert "group_by_key" in makers[given].spec.urn


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": "scans"}, "is a local path"),
        ({"splits": "splits.json"}, "--splits"),
        ({"sdk_container_image": None, "region": None}, "needs --region, --sdk_container_image"),
        ({"temp_location": "/tmp"}, "--temp_location must be a folder in Cloud Storage"),
        ({"setup_file": "setup.py"}, "Leave out --setup_file"),
        ({"project": "12"}, "project"),
    ],
)
def test_mistakes_are_refused_before_submission(built, capsys, change, message):
    given = CLOUD | {"input": "gs://scans/raw", "output": "gs://scans/data", "dry_run": "true"}
    assert prep.cli.main(flags(given | change)) == 2 and message in capsys.readouterr().err
    assert not built


def test_missing_credentials_are_refused_before_submission(built, capsys, monkeypatch):
    monkeypatch.setattr("prep.job.dataflow.google_credentials", lambda: None)
    assert convert("gs://scans/raw", "gs://scans/data", *flags(CLOUD)) == 2 and not built
    assert "no Google credentials were found" in capsys.readouterr().err


def test_the_launch_command_feeds_the_template_which_builds_the_job(built, tmp_path, monkeypatch):
    (tmp_path / "gcloud").write_text(
        f'#!/bin/sh\nprintf "%s\\n" "$@" >> {shlex.quote(str(tmp_path / "words"))}\n'
        f'[ "$1" != builds ] || cp -r "$3" {shlex.quote(str(tmp_path / "context"))}\n'
    )
    (tmp_path / "gcloud").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    given = {
        "project": "my-project",
        "region": "europe-west4",
        "image": IMAGE,
        "work": "gs://scans/work",
    }
    given |= {
        "input": "gs://scans/a b~;$x",
        "output": "gs://scans/data",
        "modality": "CT,MRI",
        "align": "true",
    }
    monkeypatch.setenv("VOXSHARD_CACHE", str(tmp_path / "cache"))
    own = {"Python": "3.13", "Beam": "2.99.0", "voxshard": "1"}
    for module in (launcher, images):
        monkeypatch.setattr(module, "own_versions", lambda: own)
    assert launcher.main(flags(given | {"output": "data"})) == 2
    assert launcher.main(flags(given)) == 0
    _, delimiter, entries = (tmp_path / "words").read_text().splitlines()[-1].split("^")
    parameters = dict(entry.split("=", 1) for entry in entries.split(delimiter))
    declared = {
        entry["name"]: entry for entry in json.loads(template.METADATA.read_bytes())["parameters"]
    }
    assert all(
        re.fullmatch(regex, value)
        for name, value in parameters.items()
        for regex in declared[name].get("regexes", ())
    )
    assert {
        name for name, entry in declared.items() if not entry.get("isOptional")
    } <= parameters.keys()

    dockerfile = (tmp_path / "context/Dockerfile").read_text()
    assert "ARG PYTHON_VERSION=3.13\nARG BEAM_VERSION=2.99.0\n" in dockerfile
    for line in re.findall(r"^COPY (?!--)(.+) \S+$", dockerfile, re.MULTILINE):
        assert all((tmp_path / "context" / name).exists() for name in line.split())
    assert (tmp_path / "context" / re.search(r"PY_FILE=/voxshard/(\S+)", dockerfile)[1]).is_file()

    jobs, build = [], graph.build_graph
    monkeypatch.setattr("prep.job.dataflow.build_graph", lambda *a: jobs.append(a[1]) or build(*a))
    service = {
        "labels": '{"goog-dataflow-flex-template-name":"x"}',
        "new_flag": 1,
        "dry_run": "true",
    }
    assert template.main(flags(CLOUD | parameters | service)) == 0 and len(built) == 1
    (job,) = jobs
    assert (job.source, job.modalities, job.align, job.labels_file) == (
        given["input"],
        ("CT", "MRI"),
        True,
        None,
    )

    own["Beam"] = "2.100.0"
    with pytest.raises(prep.UsageError, match=r"Beam 2\.99\.0, and this command has 2\.100\.0"):
        prep.convert("gs://a/b", "gs://a/c", beam_arguments=flags(CLOUD | {"dry_run": "true"}))


def test_the_image_has_conversions_dependencies_and_no_others():
    project = (ROOT / "pyproject.toml").read_text()
    conversion = tomllib.loads(project.partition("    # Predicting")[0] + "]")["project"]
    lines = (ROOT / "pipelines/dataflow/requirements.txt").read_text().splitlines()
    assert lines[1:] == conversion["dependencies"]


def test_the_slim_install_lacks_only_beam_itk_and_the_training_frameworks():
    full, slim = (
        tomllib.loads((ROOT / name / "pyproject.toml").read_text())["project"]
        for name in (".", "pipelines/slim")
    )
    lacking = {
        re.match(r"[\w-]+", entry)[0] for entry in {*full["dependencies"]} ^ {*slim["dependencies"]}
    }
    assert lacking == {"apache-beam", "keras", "optree", "SimpleITK", "tensorboard", "tensorflow"}
    extras = slim["optional-dependencies"]
    assert {*extras["metaimage"]} < {*full["dependencies"]}
    assert extras["serve"] == full["optional-dependencies"]["serve"]
    assert all(full[key] == slim[key] for key in ("name", "version", "requires-python", "scripts"))


def around_steps(monkeypatch, wrapper):
    process = GraphStep.process

    def wrapped(step, element):
        # Beam's lazy groups can be read only in its own thread.
        key, parcels = element[0], list(element[1])
        return wrapper(step, lambda: process(step, (key, parcels)))

    monkeypatch.setattr(GraphStep, "process", wrapped)


def test_no_voxels_pass_between_steps(tmp_path, monkeypatch):
    sizes = Counter()

    def measured(step, process):
        outputs = process()
        for entry in outputs:
            sizes[type(step).__name__] += len(pickle.dumps(entry))
        return outputs

    around_steps(monkeypatch, measured)
    image, mask = volumes(0, (100, 100, 100))
    assert convert([add_case(tmp_path, "ct", image * 5 - 1000, mask)], tmp_path / "data") == 0
    assert len(sizes) == 5 and sum(sizes.values()) < 19_000 < image.nbytes / 100


def test_histograms_merge_alike_in_any_order_and_grouping():
    from prep.cohort.intensities import BINS, histogram_of, merge, occupied

    def merged(parts):
        totals = {}
        for part in parts:
            merge(totals, part)
        return totals

    random = np.random.default_rng(0)
    parts = [{"a": histogram_of(random.normal(n, 300, 999)).occupied} for n in range(40)]
    total = merged(occupied(merged(parts[start::-2])) for start in (39, 38))["a"]
    assert total.shape == (BINS,) and (total == merged(parts)["a"]).all()


def test_every_task_may_run_and_deliver_twice_at_once(tmp_path, monkeypatch):
    rows = cohort(tmp_path, 6)
    assert convert(rows, tmp_path / "once") == 0

    def twice(step, process):
        with ThreadPoolExecutor(1) as pool:
            other, outputs = pool.submit(process), process()
        # The last step's output is no parcel.
        return outputs if step.stage == "finish" else outputs + other.result()

    around_steps(monkeypatch, twice)
    assert convert(rows, tmp_path / "twice") == 0
    once, again = (
        {path.name: path.read_bytes() for path in (tmp_path / name).rglob("*") if path.is_file()}
        for name in ("once", "twice")
    )
    assert once == again


@pytest.mark.parametrize(
    ("module", "name"),
    [(streams, "open"), (os, "stat"), (os, "fsync"), (os, "replace")],
)
def test_a_passing_fault_is_retried_and_a_lasting_one_fails_the_job(
    tmp_path, monkeypatch, capsys, module, name
):
    rows, data = cohort(tmp_path, 3), tmp_path / "data"
    assert convert(rows[:1], data) == 0
    before, original, left = (
        (data / "manifest.json").read_bytes(),
        getattr(module, name, open),
        [999],
    )

    def failing(first, *rest, **named):
        if left[0] and (name != "stat" or str(first).endswith("c02.nii.gz")):
            left[0] -= 1
            raise OSError(errno.EIO, "Input/output error")
        return original(first, *rest, **named)

    monkeypatch.setattr("prep.core.storage.RETRY_WAITS_SECONDS", (0, 0, 0))
    monkeypatch.setattr(module, name, failing, raising=False)
    assert convert(rows, data) == 1 and "Input/output error" in capsys.readouterr().err
    assert (data / "manifest.json").read_bytes() == before
    left[0] = 3
    assert convert(rows, data) == 0 and left == [0]
    assert not read_json(data / "manifest.json")["rejected"]


def test_a_read_that_fails_once_inside_itk_is_no_bad_scan(tmp_path, monkeypatch):
    import SimpleITK as sitk

    from prep.core.findings import BadCase
    from prep.io import reader_process as itk

    (row,) = cohort(tmp_path, 1)
    sitk.WriteImage(sitk.ReadImage(tmp_path / row["image"]), tmp_path / "a.mha")
    read, calls = itk.read_voxels, iter(range(9))

    def failing(path, *more):
        if next(calls) in (0, 2):  # Once in the survey, and once when the shard is written.
            raise BadCase("damaged-file", "fread failed", "Copy it again.", path[0])
        return read(path, *more)

    monkeypatch.setattr(itk, "read_voxels", failing)
    assert convert([row | {"image": "a.mha"}], tmp_path / "data") == 0 and next(calls) == 4


def test_many_threads_hold_no_more_records_than_the_memory_allows(tmp_path, monkeypatch):
    rows = [row | {"fold": n} for n, row in enumerate(cohort(tmp_path, 8, (70, 60, 50)))]
    gate, checksum, inside, most = machine.MemoryGate(1), tfrecord._masked_crc, set(), []

    def watched(content):
        inside.add(threading.get_ident())
        threading.Event().wait(0.02)
        most.append(len(inside))
        inside.remove(threading.get_ident())
        return checksum(content)

    monkeypatch.setattr(machine, "gate", lambda: gate)
    monkeypatch.setattr(tfrecord, "_masked_crc", watched)
    assert convert(rows, tmp_path / "data", "--workers", 8) == 0 and set(most) == {1}


def test_shards_are_balanced_by_bytes():
    depths = [1500] + [30] * 150
    members = [Member(surveyed(f"c{n}"), 0, (100, 100, z), 1) for n, z in enumerate(depths)]
    sizes = [sum(member.record_bytes for member in shard) for shard in _balanced(members)]
    assert len(sizes) == 5 and max(sizes) == members[0].record_bytes < 1.4 * min(sizes)


def test_counters_give_cases_rejections_bytes_and_time(tmp_path, capsys):
    rows = [*cohort(tmp_path, 3), {"case": "gone", "image": "a.nii", "label": "b.nii"}]
    source = write_csv(tmp_path / "cases.csv", rows)
    counters = prep.convert(source, tmp_path / "data").counters
    size = sum(shard["size"] for shard in read_json(tmp_path / "data/manifest.json")["shards"])
    assert (counters["survey/cases"], counters["write/cases"], counters["write/bytes"]) == (
        4,
        3,
        size,
    )
    assert counters["survey/bytes"] == sum(path.stat().st_size for path in tmp_path.glob("*.gz"))
    assert counters["decide/rejected/missing-file"] == 1 and counters["write/microseconds"] > 0
    assert convert(source, tmp_path / "data") == 3
    output = capsys.readouterr().out
    assert re.search(r"write +3 +3 +0\.0", output) and "Rejected as missing-file: 1" in output
