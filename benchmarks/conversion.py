"""Conversion beside nnU-Net's, on the same files, with two workers each, as whole commands.

    python -m benchmarks.conversion --peer NNUNET_VENV --data TEST_DATA --work SCRATCH

It then converts again with nnU-Net's spacing and CT window, and compares the voxels. The limit
that it states is the time in which two cores inflate each file once.
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
from scipy import ndimage

from benchmarks.inflation import inflating
from benchmarks.measure import make_brain, run_measured
from prep.core.manifest import read_manifest
from prep.core.storage import Storage
from prep.dataset.shard import read_shard
from prep.io.formats import open_scan

# The last is over three times coarser along z, which both tools resample by whole slices.
CT_SPACINGS = [(0.70, 1.5), (0.76, 2.0), (0.82, 1.25), (0.88, 2.5), (0.98, 2.0), (0.79, 2.5)]
WORKERS = 2
EXPORT_PEER_CASE = """
import sys, blosc2, numpy
image, label = (blosc2.open(sys.argv[1] + end)[:] for end in (".b2nd", "_seg.b2nd"))
numpy.savez(sys.argv[2], image=image, label=label[0])
"""


def hippocampus(data):
    for image in sorted((data / "Task04_Hippocampus/imagesTr").glob("h*.nii.gz")):
        yield [image], image.parent.parent / "labelsTr" / image.name


def brains(_):
    affine = np.diag([-1.0, -1.0, 1.0, 1.0])
    for seed in range(24):
        channels, mask = make_brain(seed)
        yield (
            [nibabel.Nifti1Image(channel, affine) for channel in channels],
            nibabel.Nifti1Image(mask, affine),
        )


def cts(data):
    random = np.random.default_rng(0)
    for folder, (fine, coarse) in zip(
        sorted((data / "soft-tissue-sarcoma").glob("STS*")), CT_SPACINGS, strict=False
    ):
        image, mask = (
            np.asarray(nibabel.load(folder / f"CT_{part}.nii.gz").dataobj)
            for part in ("image", "mask")
        )
        zoom = np.divide((512, 512, random.integers(140, 160)), image.shape)
        image = ndimage.zoom(image, zoom, order=1)
        image += 12 * random.standard_normal(image.shape, np.float32)
        affine = np.diag([-fine, -fine, coarse, 1.0])
        mask = ndimage.zoom(mask, zoom, order=0).astype(np.uint8)
        yield (
            [nibabel.Nifti1Image(image.astype(np.int16), affine)],
            nibabel.Nifti1Image(mask, affine),
        )


WORK = {
    "hippocampus": (1, hippocampus, ["MRI"], 2),
    "brain": (2, brains, ["FLAIR", "T1", "T1c", "T2"], 3),
    "ct": (3, cts, ["CT"], 1),
}


def write_raw(folder, cases, channels, labels):
    if (folder / "dataset.json").exists():
        return
    count = 0
    for count, (images, mask) in enumerate(cases, 1):
        files = {f"imagesTr/case{count:03}_{n:04}.nii.gz": image for n, image in enumerate(images)}
        for name, volume in (files | {f"labelsTr/case{count:03}.nii.gz": mask}).items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (shutil.copyfile if isinstance(volume, Path) else nibabel.save)(volume, folder / name)
    names = {"background": 0} | {f"label{value}": value for value in range(1, labels + 1)}
    description = {
        "channel_names": dict(enumerate(channels)),
        "labels": names,
        "numTraining": count,
        "file_ending": ".nii.gz",
    }
    (folder / "dataset.json").write_text(json.dumps(description))


def convert_command(raw, output):
    return [sys.executable, "-m", "prep", "--input", raw, "--output", output, "--workers", WORKERS]


def share_of_limit(raw, seconds):
    size, alone = inflating(raw.rglob("*.nii.gz"))
    return (
        f"limit: a core inflates the {size / 1e6:,.0f} MB at {size / alone / 1e6:,.0f} MB/s, so "
        f"{alone / WORKERS:.2f} s; the command reaches {alone / WORKERS / seconds:.1%} of that rate"
    )


def adopt_peer_plan(ours, peer_plan):
    """Puts nnU-Net's spacing and CT window into our plan, and describes both tools' choices."""
    plan = json.loads((ours / "plan.json").read_text())
    spacing = np.take(
        peer_plan["configurations"]["3d_fullres"]["spacing"], peer_plan["transpose_backward"]
    )[::-1]
    notes = [f"spacing: ours {plan['spacing_mm']}, nnU-Net {spacing.round(5).tolist()}"]
    plan["spacing_mm"] = spacing.tolist()
    for index, channel in enumerate(plan["channels"]):
        if channel["window"]:
            measured = peer_plan["foreground_intensity_properties_per_channel"][str(index)]
            keys = {
                "low": "percentile_00_5",
                "high": "percentile_99_5",
                "mean": "mean",
                "std": "std",
            }
            window = {ours: round(measured[theirs], 4) for ours, theirs in keys.items()}
            notes.append(f"CT window: ours {channel['window']}, nnU-Net {window}")
            channel["window"] = window
    (ours / "plan.json").write_text(json.dumps(plan))
    return notes


def compare_voxels(options, raw, ours, theirs):
    peer_plan = json.loads((theirs / "nnUNetPlans.json").read_text())
    notes = adopt_peer_plan(ours, peer_plan)
    subprocess.run(list(map(str, convert_command(raw, ours))), check=True, capture_output=True)
    storage, exported = Storage(), options.work / "peer-case.npz"
    shards = read_manifest(storage, str(ours)).shards
    worst, differing, grown, foreground, count = 0.0, 0, 0, 0, 0
    for record in (record for shard in shards for record in read_shard(storage, str(ours), shard)):
        peer_case = theirs / "nnUNetPlans_3d_fullres" / record.case_id
        subprocess.run(
            [options.peer / "bin/python", "-c", EXPORT_PEER_CASE, peer_case, exported], check=True
        )
        orientation = open_scan(
            str(raw / f"labelsTr/{record.case_id}.nii.gz")
        ).grid.orientation_to()
        with np.load(exported) as peer:
            *channels, label = (
                orientation.apply(volume.transpose(peer_plan["transpose_backward"]).T)
                for volume in (*peer["image"], peer["label"])
            )
        for index, channel in enumerate(channels):
            error = np.abs(record.image[..., index] - channel) / np.maximum(np.abs(channel), 1)
            worst = max(worst, float(error.max()))
        differing += np.count_nonzero(record.label != np.maximum(label, 0))
        grown += np.count_nonzero((record.label > 0) & (label <= 0))
        foreground += np.count_nonzero(label > 0)
        count += 1
        if count == options.compare:
            break
    agreement = (
        f"voxels of {count} cases: largest error {worst:.2e} of the value or of 1 (float16 rounds "
        f"by up to {2**-11:.2e}); {differing:,} label voxels differ, of {foreground:,} in the "
        f"foreground; {grown:,} of them are foreground only in ours"
    )
    return [*notes, agreement]


def beside_earlier(options, raw, output, rounds=3):
    """Times two checkouts in turns, and gives the median of each."""
    seconds = {options.earlier: [], Path.cwd(): []}
    python, *arguments = convert_command(raw, output)
    for checkout in [*seconds] * rounds:
        shutil.rmtree(output, ignore_errors=True)
        # -P keeps the current folder's own package from being imported in its place.
        cost = run_measured(
            [python, "-P", *arguments], options.work / "ours.log", PYTHONPATH=str(checkout)
        )
        seconds[checkout].append(cost.seconds)
    earlier, now = map(np.median, seconds.values())
    return f"earlier {earlier:.1f} s; now {now:.1f} s\n  {share_of_limit(raw, now)}"


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--peer", type=Path, help="a virtual environment with nnunetv2")
    parser.add_argument("--earlier", type=Path, help="a checkout to compare with, in its place")
    parser.add_argument(
        "--data", type=Path, required=True, help="the folder that VOXSHARD_TEST_DATA names"
    )
    parser.add_argument("--work", type=Path, required=True, help="scratch space, about 6 GB")
    parser.add_argument("--only", choices=WORK, nargs="+", default=list(WORK))
    parser.add_argument("--compare", type=int, default=12, help="cases whose voxels are compared")
    options = parser.parse_args()
    if bool(options.peer) == bool(options.earlier):
        parser.error("give either --peer or --earlier")
    folders = {
        f"nnUNet_{name}": str(options.work / name) for name in ("raw", "preprocessed", "results")
    }
    for name in options.only:
        number, cases, channels, labels = WORK[name]
        title = f"Dataset{number:03}_{name}"
        raw, ours, theirs = (
            options.work / part / title for part in ("raw", "ours", "preprocessed")
        )
        write_raw(raw, cases(options.data), channels, labels)
        if options.earlier:
            print(f"{name}: {beside_earlier(options, raw, ours)}", flush=True)
            continue
        for folder in (ours, theirs):
            shutil.rmtree(folder, ignore_errors=True)
        arguments = f"-d {number} -c 3d_fullres --verify_dataset_integrity -np 2 -npfp 2".split()
        peer = run_measured(
            [options.peer / "bin/nnUNetv2_plan_and_preprocess", *arguments],
            options.work / "peer.log",
            **folders,
        )
        cost = run_measured(convert_command(raw, ours), options.work / "ours.log")
        print(
            f"{name}: nnU-Net {peer}; voxshard {cost}; {peer.seconds / cost.seconds:.1f} times "
            "faster",
            flush=True,
        )
        for line in [
            share_of_limit(raw, cost.seconds),
            *compare_voxels(options, raw, ours, theirs),
        ]:
            print(f"  {line}", flush=True)


if __name__ == "__main__":
    main()
