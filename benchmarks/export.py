"""Predicting from an export: start-up, the install's size, ACDC beside nnU-Net, and a large CT.

    python -m benchmarks.export --data PUBLIC --acdc ACDC --acdc-run RUN --peer PEER \\
        --work DIR

RUN is a finished run on one of ACDC's folds. PEER has nnunetv2. Every command of
ours but the training runs in the slim install, which this program makes first.
"""

import argparse
import json
import re
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import nibabel
import numpy as np

from benchmarks.measure import run_measured
from benchmarks.prediction import LARGE, untrained_peer, voxshard
from tests.dicom_files import Series, ras
from tests.helpers import read_csv, read_json, save

ROOT = Path(__file__).parents[1]
LARGE_MM, TRAINED_MM = (0.8, 0.8, 1.0), (2.4, 2.4, 2.0)


def slim(options, *arguments):
    return run_measured([options.work / "slim/bin/voxshard", *arguments], options.work / "slim.log")


def predict(options, model, source, output, *flags):
    shutil.rmtree(options.work / output, ignore_errors=True)
    paths = "--model", model, "--input", source, "--output", options.work / output
    return slim(options, "predict", *paths, *flags)


def exported(options, run, name, *flags):
    shutil.rmtree(options.work / name, ignore_errors=True)
    slim(options, "export", "--model", run, "--output", options.work / name, *flags)
    return options.work / name


def install(options):
    folder = options.work / "slim"
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    subprocess.run([folder / "bin/pip", "install", "-q", ROOT / "pipelines/slim"], check=True)
    size = sum(path.lstat().st_size for path in folder.rglob("*") if not path.is_dir())
    print(f"The slim install, with pip and compiled bytecode: {size / 1e6:.0f} MB", flush=True)


def mask_pairs(first, second):
    return [
        [np.asarray(nibabel.load(folder / path.name).dataobj) for folder in (first, second)]
        for path in first.glob("*.nii.gz")
    ]


def share_equal(pairs):
    return sum((a == b).sum() for a, b in pairs) / sum(a.size for a, _ in pairs)


def dice_of(pair):
    a, b = pair
    return 2 * ((a == b) & (a > 0)).sum() / (np.count_nonzero(a) + np.count_nonzero(b))


def beside_its_run(options, run, export, scans, name):
    ours = predict(options, export, scans, f"{name}-masks", "--precision=float32")
    shutil.rmtree(other := options.work / f"{name}-of-run", ignore_errors=True)
    flags = "--model", run, "--input", scans, "--output", other, "--precision=float32"
    theirs = voxshard(options.work, "train", "predict", *flags)
    equal = share_equal(mask_pairs(options.work / f"{name}-masks", other))
    print(f"{name}: export {ours}; run {theirs}; {equal:.6%} of voxels equal", flush=True)
    default = predict(options, export, scans, f"{name}-default")
    pairs = mask_pairs(options.work / f"{name}-masks", options.work / f"{name}-default")
    print(
        f"{name} in the default precision: {default}; {share_equal(pairs):.6%} of voxels equal "
        f"float32's, and the least Dice of a scan against it is {min(map(dice_of, pairs)):.4f}",
        flush=True,
    )


def one_scan(options):
    work, task = options.work, options.data / "Task04_Hippocampus"
    splits = options.data / "Task04_Hippocampus_splits.json"
    voxshard(work, "prep", "--input", task, "--output", work / "small-data", "--splits", splits)
    run = work / "small-run"
    voxshard(work, "train", "--data", work / "small-data", "--output", run, "--minutes", 2)
    export, scan = exported(options, run, "small-export"), task / "imagesTr/hippocampus_001.nii.gz"
    costs = [predict(options, export, scan, "one") for _ in range(5)]
    seconds = statistics.median(cost.seconds for cost in costs)
    print(f"One scan: {seconds:.2f} s, {max(cost.peak_gb for cost in costs):.2f} GB", flush=True)
    beside_its_run(options, run, export, scan, "one")
    held_out = read_json(splits)[0]["val"]
    rows = "".join(f"{case},{task}/imagesTr/{case}.nii.gz\n" for case in held_out)
    (work / "small.csv").write_text(f"case,image\n{rows}")
    beside_its_run(options, run, export, work / "small.csv", "Hippocampus")


def runtimes(options):
    """On one window of the Hippocampus model."""
    import onnxruntime

    from prep.core.storage import Storage
    from train.backend.on_openvino import Compiled, find_runtime
    from train.config.run_folder import read_config, read_weights

    run, folder = str(options.work / "small-run"), options.work / "small-onnx"
    voxshard(options.work, "train", "export", "--model", run, "--output", folder, "--onnx")
    config, weights = read_config(Storage(), run), read_weights(Storage(), run)
    window = np.random.default_rng(0).random((1, *config.settings.patch, 1), np.float32)
    session = onnxruntime.InferenceSession(folder / "model.onnx")
    network = Compiled(config, weights, find_runtime(), "float32", mirror=False, before_head=False)
    for name, call in (
        ("OpenVINO", lambda: network(window, {})),
        ("onnxruntime", lambda: session.run(None, {"image": window})),
    ):
        times = [time.monotonic() for _ in range(40) if call() is not None]
        print(f"One window with {name}: {1000 * np.median(np.diff(times)):.1f} ms", flush=True)


def held_out_scans(options, name, count=None):
    shutil.rmtree(folder := options.work / name, ignore_errors=True)
    folder.mkdir()
    scored = read_json(options.acdc_run / "validation/metrics.json")["cases"]
    for case in sorted(entry["case"] for entry in scored)[:count]:
        shutil.copy(options.acdc / f"imagesTr/{case}_0000.nii.gz", folder)
    return folder


def acdc(options):
    export = exported(options, options.acdc_run, "acdc-export")
    beside_its_run(options, options.acdc_run, export, held_out_scans(options, "acdc-scans"), "ACDC")


def acdc_peer(options):
    export, title = exported(options, options.acdc_run, "acdc-export"), "Dataset027_acdc"
    shutil.copytree(options.acdc, options.work / "raw" / title, dirs_exist_ok=True)
    peer, scans = untrained_peer(options, title, 4), held_out_scans(options, "few", options.scans)
    shutil.rmtree(masks := options.work / "peer-masks", ignore_errors=True)
    flags = ["-d", "27", "-c", "3d_fullres", "-f", "0", "-device", "cpu"]
    theirs = peer("nnUNetv2_predict", "-i", scans, "-o", masks, *flags)
    ours = predict(options, export, scans, "few-masks")
    ratio = theirs.seconds / ours.seconds
    print(f"{options.scans} scans: nnU-Net {theirs}; voxshard {ours}; {ratio:.0f} times")
    fold = predict(options, export, held_out_scans(options, "acdc-scans"), "few-masks")
    print(f"The whole fold, voxshard alone: {fold}", flush=True)


def ten_organs(shape, seed):
    """Lumpy balls of 30 to 330 ml, at places that vary a little."""
    random, mask = np.random.default_rng(seed), np.zeros(shape, np.uint8)
    x, y, z = (np.float32(line) for line in np.ogrid[tuple(slice(-1, 1, n * 1j) for n in shape)])
    for label, radius in enumerate(np.linspace(0.21, 0.095, 10), 1):
        centre = np.array([np.cos(2.4 * label), np.sin(2.4 * label), label / 3.5 - 1.6]) / 2
        a, b, c = np.float32(centre + random.normal(0, 0.02, 3))
        lumps = 1 + 0.2 * np.sin(40 * x) * np.sin(30 * y)
        mask[(x - a) ** 2 + (y - b) ** 2 + (z - c) ** 2 < radius**2 * lumps] = label
    return mask


def body_ct(mask, seed):
    """Organs of ten densities in a round body, with noise in the air too."""
    x, y = np.ogrid[-1 : 1 : mask.shape[0] * 1j, -1 : 1 : mask.shape[1] * 1j]
    body = np.where(x**2 + y**2 < 0.85, -80, -1000).astype(np.int16)[..., None]
    image = np.where(mask > 0, 60 * mask.astype(np.int16), body)
    return image + np.random.default_rng(seed).integers(-15, 15, mask.shape, np.int16)


def large(options):
    work, run = options.work, options.work / "large-run"
    if not (work / "series").exists():
        mask = ten_organs(LARGE, 0)
        Series(affine=ras(np.diag([*LARGE_MM, 1]))).slices(work / "series", body_ct(mask, 0))
        for seed in range(1, 3):
            coarse = ten_organs((171, 171, 200), seed)
            for name, voxels in (("image", body_ct(coarse, seed)), ("mask", coarse)):
                save(work / f"large-scans/{seed}/{name}.nii", voxels, np.diag([*TRAINED_MM, 1]))
    if not run.exists():
        voxshard(work, "prep", "--input", work / "large-scans", "--output", work / "large-data")
        settings = {"steps": 1200, "fold": "all", "patch": [64] * 3, "batch_size": 1}
        settings |= {"coarse_spacing": "none", "mirror_axes": [0], "spacing": TRAINED_MM}
        settings |= {"foreground_share": 0.9, "augmentation": "none"}
        (config := work / "large.json").write_text(json.dumps(settings))
        voxshard(work, "train", "--data", work / "large-data", "--output", run, "--config", config)
    if not (export := work / "large-export").exists():
        exported(options, run, export.name, "--data", work / "large-data")
        print((work / "slim.log").read_text(), flush=True)
        # As a run on scans of the full size is, when it has chosen that coarser spacing.
        stored = read_json(config := export / "predictor/network_0/config.json")
        stored["plan"]["spacing_mm"], stored["plan"]["cohort"]["median_shape"] = LARGE_MM, LARGE
        config.write_text(json.dumps(stored))
    for name, precision in ("rtstruct", "auto"), ("nifti", "auto"), ("rtstruct", "mixed_bfloat16"):
        flags = f"--format={name}", f"--precision={precision}"
        cost = predict(options, export, work / "series", "large-masks", *flags)
        found = sum(
            float(row["volume_ml"]) > 0 for row in read_csv(work / "large-masks/volumes.csv")
        )
        used = re.findall("precision: (.*)[.]", (work / "slim.log").read_text())[0]
        print(f"{LARGE} to {name} in {used}, with {found} structures: {cost}", flush=True)


PARTS = {part.__name__: part for part in (install, one_scan, runtimes, acdc, acdc_peer, large)}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    for name in ("--data", "--acdc", "--acdc-run", "--peer"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--scans", type=int, default=40, help="that nnU-Net predicts")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args()
    options.work.mkdir(parents=True, exist_ok=True)
    for part in options.parts:
        PARTS[part](options)


if __name__ == "__main__":
    main()
