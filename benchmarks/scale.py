"""Conversion's time and memory from 500 to 50,000 small cases, and what can be done at the end.

python -m benchmarks.scale --work SCRATCH
python -m benchmarks.scale --work SCRATCH --labelled 20 --counts 200 2000 20000

With --labelled, all further scans are given as a folder of unlabelled ones, and each data set is
trained on.
"""

import argparse
import gzip
import json
import shutil
import sys
import time
from functools import partial
from pathlib import Path

import nibabel
import numpy as np
import psutil

from benchmarks.measure import run_measured

SHAPE, ADDED, BAD_EVERY = (20, 18, 16), 100, 997


def write_cases(folder, count):
    """Writes distinct noisy scans. One in about a thousand is cut short."""
    folder.mkdir(parents=True, exist_ok=True)
    header = nibabel.Nifti1Image(np.zeros(SHAPE, np.uint8), np.eye(4)).to_bytes()[:352]
    for number in range(count):
        if not (folder / f"{number}_mask.nii.gz").exists():
            random, mask = np.random.default_rng(number), np.zeros(SHAPE, np.uint8)
            mask[tuple(slice(start, start + 6) for start in random.integers(1, 9, 3))] = 1
            image = random.integers(20, 80, SHAPE, np.uint8) + 150 * mask
            for name, voxels in (("image", image), ("mask", mask)):
                content = gzip.compress(header + voxels.tobytes("F"), 1)
                cut = -50 if name == "image" and number % BAD_EVERY == 7 else None
                (folder / f"{number}_{name}.nii.gz").write_bytes(content[:cut])


def convert(work, count, data):
    rows = (f"c{n},scans/{n}_image.nii.gz,scans/{n}_mask.nii.gz\n" for n in range(count))
    (work / "cases.csv").write_text("case,image,label\n" + "".join(rows))
    flags = ("--input", work / "cases.csv", "--output", data, "--max-rejected", count)
    cost = run_measured([sys.executable, "-m", "prep", *flags], work / f"{count}.log")
    manifest = json.loads((data / "manifest.json").read_text())
    written = [case for shard in manifest["shards"] for case in shard["cases"]]
    named = [entry["case"] for entry in manifest["rejected"]]
    assert sorted(written + named) == sorted(f"c{n}" for n in range(count))
    assert sorted(named) == sorted(f"c{n}" for n in range(7, count, BAD_EVERY))
    print(f"{count:,} cases: {cost}; {len(written):,} written, {len(named)} named", flush=True)
    return cost


def convert_unlabelled(work, count, data, labelled):
    """Converts the first scans with their masks, and `count` more from a folder without."""
    rows = (f"c{n},scans/{n}_image.nii.gz,scans/{n}_mask.nii.gz\n" for n in range(labelled))
    (work / "cases.csv").write_text("case,image,label\n" + "".join(rows))
    numbers, archive = range(labelled, labelled + count), work / "archive"
    archive.mkdir(exist_ok=True)
    for number in numbers:
        if not (link := archive / f"u{number}.nii.gz").exists():
            link.hardlink_to(work / f"scans/{number}_image.nii.gz")
    flags = ("--input", work / "cases.csv", "--unlabelled", archive, "--output", data)
    words = [sys.executable, "-m", "prep", *flags, "--max-rejected", count]
    cost = run_measured(words, work / f"{count}.log")
    manifest = json.loads((data / "manifest.json").read_text())
    written = [case for shard in manifest["unlabelled"] for case in shard["cases"]]
    assert sorted(written) == sorted(f"u{n}" for n in numbers if n % BAD_EVERY != 7)
    print(f"{count:,} unlabelled scans: {cost}; {len(manifest['withheld'])} withheld", flush=True)
    shutil.rmtree(work / "run", ignore_errors=True)
    flags = ("--data", data, "--output", work / "run", "--steps", 100)
    training = run_measured([sys.executable, "-m", "train", *flags], work / "train.log")
    print(f"  100 steps, half of them with self-training: {training}", flush=True)
    return cost


def seconds_to_first_step(work, data):
    """Times a default training's first step, whose end a checkpoint shows."""
    run = work / "run"
    shutil.rmtree(run, ignore_errors=True)
    flags = ("--data", data, "--output", run, "--checkpoint-seconds", "0")
    started = time.monotonic()
    with open(work / "train.log", "w") as log:
        job = psutil.Popen([sys.executable, "-m", "train", *flags], stdout=log, stderr=log)
    while not list(run.glob("checkpoints/step-*")):
        assert job.poll() is None, f"see {log.name}"
        time.sleep(0.1)
    seconds = time.monotonic() - started
    job.kill()
    job.wait()
    return seconds


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--work", type=Path, required=True, help="scratch space, about 2 GB")
    parser.add_argument("--counts", type=int, nargs="+", default=[500, 5_000, 50_000])
    parser.add_argument("--labelled", type=int, default=0, help="the number of cases with masks")
    options = parser.parse_args()
    work, data, last = options.work, options.work / "data", None
    write_cases(work / "scans", options.labelled + options.counts[-1] + ADDED)
    shutil.rmtree(work / "archive", ignore_errors=True)
    run = partial(convert_unlabelled, labelled=options.labelled) if options.labelled else convert
    for count in options.counts:
        shutil.rmtree(data, ignore_errors=True)
        cost = run(work, count, data)
        if last:
            time_ratio, memory_ratio = cost.seconds / last.seconds, cost.peak_gb / last.peak_gb
            print(f"  {time_ratio:.2f} times the time, {memory_ratio:.2f} times the memory")
        last = cost
    if options.labelled:
        return
    grown = run(work, count + ADDED, data)
    print(f"  adding {ADDED} took {grown.seconds / last.seconds:.1%} of the first run", flush=True)
    print(f"Training's first step ended after {seconds_to_first_step(work, data):.1f} s")


if __name__ == "__main__":
    main()
