"""Dice for each budget, from whole commands with default settings, beside the published figures.

    python -m tests.benchmarks.accuracy --data PUBLIC_DATA --work DIR --plot docs/dice.png

All parts take three hours. Finished runs in DIR are kept, so the command goes on where it stopped.
The budgets assume bfloat16. Without it, give --slower the ratio of the step times.
"""

import argparse
import json
import shutil
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

import nibabel
import numpy as np
from scipy import ndimage

from tests.benchmarks.measure import run_measured

NNUNET_FIVE_FOLDS, MONAI_FIVE_FOLDS, MONAI_FOLD_0 = 0.8891, 0.8900, 0.8921


class Run(NamedTuple):
    task: str
    minutes: float
    fold: int = 0
    seed: int = 0
    change: str = ""

    @property
    def name(self):
        return "-".join(str(part) for part in self if part != "").replace(" ", "-")


CHANGES = {
    "nothing": {},
    "AdamW": {"optimiser": "adamw"},
    "the full network": {"architecture": "full"},
    "a batch of 4": {"batch_size": 4},
    "full augmentation": {"augmentation": "full"},
}
# For the long run. It keeps that run's augmentation, which its fewer steps would not choose.
WIDER = {"32 filters": {"filters": 32, "augmentation": "full", "mirror_axes": [0, 2]}}
PARTS = {
    "short": [Run("hippocampus", 2, seed=seed) for seed in range(3)],
    "folds": [Run("hippocampus", 10, fold) for fold in range(5)],
    "long": [Run("hippocampus", 45)],
    "wider": [Run("hippocampus", 45, change=change) for change in WIDER],
    "recipe": [Run("hippocampus", 2, change=change) for change in CHANGES],
    "lesions": [Run("lesions", 3)],
    "ct": [Run("ct", 4)],
    "mri": [Run("mri", 4)],
}


def lesion_scan(seed, shape=(160, 160, 48), spacing=(1.0, 1.0, 3.0)):
    """Up to two faint lesions, under a thousandth of the voxels, among vessels just as bright."""
    random = np.random.default_rng(seed)
    x, y, z = np.ix_(*(np.arange(n) * mm for n, mm in zip(shape, spacing, strict=True)))
    extent = np.multiply(shape, spacing)
    mask, vessels = np.zeros(shape, bool), np.zeros(shape, bool)
    for _ in range(seed % 3):
        cx, cy, cz = random.uniform(0.15, 0.85, 3) * extent
        mask |= (x - cx) ** 2 + (y - cy) ** 2 + (z - cz) ** 2 < random.uniform(4, 8) ** 2
    for _ in range(6):
        (cx, cy), (dx, dy) = random.uniform(0, 1, 2) * extent[:2], random.normal(0, 0.3, 2)
        vessels |= (x - cx - dx * z) ** 2 + (y - cy - dy * z) ** 2 < random.uniform(1.5, 3) ** 2
    texture = ndimage.gaussian_filter(random.standard_normal(shape), np.divide(6, spacing))
    image = 300 + 15 * texture / texture.std() + 50 * (mask | vessels)
    image += random.normal(0, 25, shape)
    affine = np.diag([*spacing, 1])
    return [nibabel.Nifti1Image(one.astype(np.int16), affine) for one in (image, mask)]


def source_of(task, public, work):
    """The arguments of `python -m prep`."""
    if task == "hippocampus":
        return [
            public / "Task04_Hippocampus",
            "--splits",
            public / "Task04_Hippocampus_splits.json",
        ]
    if task == "lesions":
        for seed in range(40):
            folder = work / "lesion-scans" / f"case_{seed:02}"
            folder.mkdir(parents=True, exist_ok=True)
            for volume, name in zip(lesion_scan(seed), ("image", "mask"), strict=True):
                nibabel.save(volume, folder / f"{name}.nii")
        source, prefix = work / "lesion-scans", ""
    else:
        source, prefix = public / "soft-tissue-sarcoma", {"ct": "CT_", "mri": "MR*_"}[task]
    return [source, "--image-pattern", f"{prefix}image*", "--label-pattern", f"{prefix}mask*"]


def result_of(run, public, work):
    data, folder, saved = work / run.task, work / run.name, work / f"{run.name}.json"
    if not saved.exists():
        if not (data / "manifest.json").exists():
            source = source_of(run.task, public, work)
            command = [sys.executable, "-m", "prep", "--output", data, "--input", *source]
            run_measured(command, work / f"{run.task}.log")
        # A resumed run would have paid for two starts.
        shutil.rmtree(folder, ignore_errors=True)
        flags = ["--minutes", run.minutes, "--fold", run.fold, "--seed", run.seed]
        if run.change:
            (work / "change.json").write_text(json.dumps((CHANGES | WIDER)[run.change]))
            flags += ["--config", work / "change.json"]
        command = [sys.executable, "-m", "train", "--data", data, "--output", folder, *flags]
        cost = run_measured(command, work / f"{run.name}.log")
        settings = json.loads((folder / "config.json").read_text())["settings"]
        metrics = json.loads((folder / "validation/metrics.json").read_text())
        result = {
            "dice": metrics["mean_dice"],
            "scored": f"{len(metrics['cases'])} of {metrics['held_out']}",
            "seconds": cost.seconds,
            "steps": sum(settings["pace"]),
            "size": f"{settings['architecture']}, {settings['filters']} filters, "
            f"{settings['batch_size']} × {settings['patch']}, {settings['precision']}",
        }
        saved.write_text(json.dumps(result))
    return json.loads(saved.read_text())


def plot(results, path):
    import matplotlib.figure

    points = [
        (run.minutes, result["dice"])
        for run, result in results.items()
        if (run.task, run.fold, run.change) == ("hippocampus", 0, "")
    ]
    budgets = sorted({minutes for minutes, _ in points})
    means = [statistics.mean(dice for at, dice in points if at == one) for one in budgets]
    figure = matplotlib.figure.Figure((6, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.axhline(MONAI_FOLD_0, color="grey", linestyle="--", label="MONAI, published")
    axes.plot(budgets, means, color="C0", label="voxshard; each dot is one run")
    axes.scatter(*zip(*points, strict=True), color="C0", s=18)
    axes.set(xscale="log", xlabel="Minutes on two cores, whole command", ylabel="Mean Dice")
    axes.set_xticks(budgets, [f"{one:g}" for one in budgets])
    axes.minorticks_off()
    axes.set_title("Hippocampus, fold 0")
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="the folder of public scans")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--slower", type=float, default=1, help="multiplies each budget")
    parser.add_argument("--plot", type=Path, metavar="FILE.png")
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    print("| Task | Minutes | Fold | Seed | Change | Dice | Scored | Seconds | Steps | Size |")
    print("|---" * 10 + "|")
    results = {}
    for run in (run for part in options.parts for run in PARTS[part]):
        scaled = run._replace(minutes=round(run.minutes * options.slower, 1))
        found = results[run] = result_of(scaled, options.data, options.work)
        cells = (*scaled, f"{found['dice']:.4f}", found["scored"], f"{found['seconds']:.1f}")
        print("", *cells, f"{found['steps']:,}", found["size"], "", sep=" | ", flush=True)
    if "folds" in options.parts:
        mean = statistics.mean(results[run]["dice"] for run in PARTS["folds"])
        print(
            f"\nFive folds: {mean:.4f}. Published: nnU-Net {NNUNET_FIVE_FOLDS:.4f}, MONAI "
            f"{MONAI_FIVE_FOLDS:.4f}."
        )
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
