"""Prediction beside nnU-Net's, and the memory and time that a large scan takes.

    python -m benchmarks.prediction --peer NNUNET_VENV --data TEST_DATA --work SCRATCH

The networks are untrained: their weights change neither the work nor the memory.
The limit is the time of nnU-Net's operations at the processor's matrix rate. In float32, voxshard
merges each transposed convolution with the next one, and so does about a sixth fewer.
"""

import argparse
import json
import math
import shutil
import sys
from pathlib import Path

import nibabel
import numpy as np

from benchmarks.conversion import hippocampus, write_raw
from benchmarks.measure import matrix_rate, run_measured
from prep.core.storage import Storage
from train.backend.on_openvino import find_runtime
from train.model.wiring import Layers, features
from train.predict.ensemble import open_ensemble
from train.predict.windows import window_count

LARGE, CLASSES = (512, 512, 400), 100
UNTRAINED_PEER = """
import json, os, shutil, sys, torch
from nnunetv2.utilities.get_network_from_plans import get_network_from_plans
planned, model, classes = sys.argv[1:]
os.makedirs(f"{model}/fold_0", exist_ok=True)
shutil.copy(f"{planned}/nnUNetPlans.json", f"{model}/plans.json")
shutil.copy(f"{planned}/dataset.json", model)
plan = json.load(open(f"{model}/plans.json"))["configurations"]["3d_fullres"]
kind = plan["architecture"]
network = get_network_from_plans(
    kind["network_class_name"], kind["arch_kwargs"], kind["_kw_requires_import"], 1, int(classes),
    True, False
)
checkpoint = {
    "network_weights": network.state_dict(),
    "trainer_name": "nnUNetTrainer",
    "init_args": {"configuration": "3d_fullres"},
    "inference_allowed_mirroring_axes": (0, 1, 2),
}
torch.save(checkpoint, f"{model}/fold_0/checkpoint_final.pth")
print(f"{sum(array.numel() for array in network.parameters()):,} parameters, {plan['patch_size']}")
"""
RESTORE = f"""
import numpy as np
from prep.core.process import reuse_freed_memory
from prep.core.grid import Grid, whole
from prep.core.resample import linear_weights
from train.predict.planes import resample_planes, restore
reuse_freed_memory()
grid, stored = Grid({LARGE}, np.diag([0.8, 0.8, 1.0, 1])), (273, 273, 267)
random = np.random.default_rng(0)
planes = (random.random((*stored[1:], {CLASSES}), np.float32) for _ in range(stored[0]))
planes = resample_planes(planes, linear_weights(stored, grid.shape, None), 0)
classes = restore(planes, 0, grid, whole(grid.shape)).classes
assert len(np.unique(classes[::8, ::8, ::8])) == {CLASSES}
"""


def voxshard(work, *arguments):
    return run_measured([sys.executable, "-m", *arguments], work / "ours.log")


def untrained(work, source, name, **settings):
    data, run, config = work / f"{name}-data", work / f"{name}-run", work / "settings.json"
    config.write_text(json.dumps({"steps": 1, "fold": "all", "batch_size": 1} | settings))
    voxshard(work, "prep", "--input", source, "--output", data)
    voxshard(work, "train", "--data", data, "--output", run, "--config", config)
    return run


def predict(work, run, source, *flags):
    arguments = ("--model", run, "--input", source, "--output", work / "masks", "--overwrite")
    return voxshard(work, "train", "predict", *arguments, *flags)


def untrained_peer(options, title, classes):
    """Has nnU-Net plan that raw folder, and gives a way to run its commands."""
    work = options.work
    folders = {f"nnUNet_{name}": str(work / name) for name in ("raw", "preprocessed", "results")}

    def peer(program, *arguments):
        command = [options.peer / "bin" / program, *arguments]
        return run_measured(command, work / "peer.log", **folders)

    if not (work / "preprocessed" / title / "nnUNetPlans.json").exists():
        peer("nnUNetv2_plan_and_preprocess", "-d", int(title[7:10]), "--no_pp", "-npfp", 2)
    model = work / "results" / title / "nnUNetTrainer__nnUNetPlans__3d_fullres"
    peer("python", "-c", UNTRAINED_PEER, work / "preprocessed" / title, model, classes)
    print("nnU-Net:", (work / "peer.log").read_text().splitlines()[-1], flush=True)
    return peer


def operations_per_window(config):
    """Counts the multiplications and additions of the convolutions, as nnU-Net computes them."""
    counts = []

    def convolve(_, x, filters, kernel, stride):
        voxels = x[0] / math.prod(stride)
        counts.append(2 * voxels * math.prod(kernel) * x[1] * filters)
        return voxels, filters

    def expand(_, x, filters, stride):
        return convolve("", (x[0] * math.prod(stride), x[1]), filters, [1], [1])

    def concatenate(_, parts):
        return parts[0][0], sum(width for _, width in parts)

    layers = Layers(convolve, expand, lambda _, x: x, lambda _, x: x, None, concatenate)
    features(config.settings.network, layers, (math.prod(config.settings.patch), 1))
    return sum(counts)


def hippocampus_exports(options, raw):
    """Exports nnU-Net's network with nnU-Net's windows, and with those that grow, our default."""
    same, grown = options.work / "export", options.work / "export-grown"
    if not grown.exists():
        network = {"strides": [[1, 1, 1], *[[2, 2, 2]] * 3], "kernels": [[3, 3, 3]] * 4}
        settings = {"network": network, "mirror_axes": [0, 1, 2], "window_growth": 0}
        run = untrained(options.work, raw, "hippocampus", patch=[40, 56, 40], **settings)
        voxshard(options.work, "train", "export", "--model", run, "--output", same, "--no-onnx")
        path = shutil.copytree(same, grown) / "predictor/network_0/config.json"
        stored = json.loads(path.read_text())
        stored["settings"]["window_growth"] = 0.25
        path.write_text(json.dumps(stored))
    return same, grown


def beside_nnunet(options):
    work, title = options.work, "Dataset001_hippocampus"
    write_raw(work / "raw" / title, hippocampus(options.data), ["MRI"], 2)
    shutil.rmtree(work / "peer-masks", ignore_errors=True)
    (scans := work / f"scans-{options.scans}").mkdir(exist_ok=True)
    splits = json.loads((options.data / "Task04_Hippocampus_splits.json").read_text())
    for case in splits[0]["val"][: options.scans]:
        scan = options.data / f"Task04_Hippocampus/imagesTr/{case}.nii.gz"
        shutil.copyfile(scan, scans / f"{case}_0000.nii.gz")
    peer = untrained_peer(options, title, 3)
    same, grown = hippocampus_exports(options, work / "raw" / title)
    ensemble = open_ensemble(Storage(), [str(same)])
    (config,), (weights,) = ensemble.configs, ensemble.weights
    shapes = [nibabel.load(path).shape for path in scans.iterdir()]
    copies = 8 * sum(window_count(shape, config.settings.patch) for shape in shapes)
    operations = copies * operations_per_window(config)
    print(f"voxshard: {sum(array.size for array in weights.values()):,} parameters")
    print(f"{len(shapes)} scans, {copies} windows with copies, {operations:.3g} operations")

    flags = f"-d 1 -c 3d_fullres -f 0 -device cpu -npp {options.peer_workers} -nps 1".split()
    theirs = peer("nnUNetv2_predict", "-i", scans, "-o", work / "peer-masks", *flags)
    print(f"nnU-Net in float32: {theirs}", flush=True)
    for precision in dict.fromkeys(["float32", find_runtime().precision("auto")]):
        ours = predict(work, same, scans, "--precision", precision)
        limit = operations / matrix_rate(precision.removeprefix("mixed_"))
        print(
            f"voxshard in {precision}, with the same windows: {ours}; "
            f"{theirs.seconds / ours.seconds:.2f} times faster. At the matrix rate, nnU-Net's "
            f"operations take {limit:.1f} s: {limit / ours.seconds:.0%} of that limit is reached",
            flush=True,
        )
    ours = predict(work, grown, scans, "--precision", "float32")
    ratio = theirs.seconds / ours.seconds
    print(f"voxshard in float32, with windows that grow: {ours}; {ratio:.2f} times faster")


def large_scan(options):
    work, random = options.work, np.random.default_rng(0)
    affine, case = np.diag([0.8, 0.8, 1.0, 1]), work / "many-labels/case"
    case.mkdir(parents=True, exist_ok=True)
    for name, voxels in (
        ("image", random.integers(1, 300, (64, 64, 64), np.int16)),
        ("mask", random.integers(0, CLASSES, (64, 64, 64), np.uint8)),
    ):
        nibabel.save(nibabel.Nifti1Image(voxels, affine), case / f"{name}.nii")
    run = untrained(work, case.parent, "large", patch=[128] * 3, filters=16, mirror_axes=[])
    cost = voxshard_script(work, RESTORE)
    print(f"{CLASSES} classes from 1.5 mm back to {LARGE}: {cost}", flush=True)
    scan = nibabel.Nifti1Image(random.integers(1, 300, LARGE, np.int16), affine)
    nibabel.save(scan, work / "large.nii")
    cost = predict(work, run, work / "large.nii")
    print(f"{CLASSES} classes predicted on {LARGE} at its own spacing: {cost}", flush=True)


def voxshard_script(work, script, *arguments):
    return run_measured([sys.executable, "-c", script, *arguments], work / "ours.log")


def organs(seed):
    """Ten lumpy organs of 2 to 2,000 ml. With a seed they are off by millimetres, among specks."""
    random, errors = np.random.default_rng(0), np.random.default_rng(seed)
    mask = np.zeros(LARGE, np.uint8, order="F")
    for label, radius in enumerate(np.geomspace(95, 9, 10), 1):
        centre = random.uniform(radius + 15, np.subtract(LARGE, radius + 15))
        radii = radius * random.uniform(0.8, 1.1, 3) * (1 + bool(seed) * errors.normal(0, 0.03, 3))
        centre += bool(seed) * errors.normal(0, 1.5, 3)
        box = tuple(slice(int(c - radius - 15), int(c + radius + 15)) for c in centre)
        x, y, z = (axis - c for axis, c in zip(np.ogrid[box], centre, strict=True))
        lumps = 0.08 * np.sin(x / 7 + seed) * np.sin(y / 9) * np.sin(z / 5)
        inside = (x / radii[0]) ** 2 + (y / radii[1]) ** 2 + (z / radii[2]) ** 2 < 1 + lumps
        mask[box][inside] = label
    for x, y, z in errors.integers(0, LARGE, (200 * bool(seed), 3)):
        mask[x : x + 2, y : y + 2, z : z + 2] = errors.integers(1, 11)
    return nibabel.Nifti1Image(mask, np.diag([0.8, 0.8, 1.0, 1]))


def metrics(options):
    truth, predictions = folders = [options.work / name for name in ("truth", "predictions")]
    for seed, folder in enumerate(folders):
        folder.mkdir(exist_ok=True)
        nibabel.save(organs(seed), folder / "case.nii.gz")
    arguments = (
        "--truth",
        truth,
        "--predictions",
        predictions,
        "--output",
        options.work / "scores",
    )
    cost = voxshard(options.work, "train", "evaluate", *arguments)
    dice = json.loads((options.work / "scores/metrics.json").read_text())["mean_dice"]
    print(f"All metrics and the report for 10 labels on {LARGE}, at Dice {dice:.2f}: {cost}")


PARTS = {"nnunet": beside_nnunet, "large": large_scan, "metrics": metrics}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--peer", type=Path, help="a virtual environment with nnunetv2")
    parser.add_argument("--peer-workers", type=int, default=1, help="its preprocessing processes")
    parser.add_argument("--scans", type=int, default=52, help="that both tools predict")
    parser.add_argument("--data", type=Path, help="the folder of public scans")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    for part in options.parts:
        PARTS[part](options)


if __name__ == "__main__":
    main()
