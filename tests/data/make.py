"""Has an earlier release write a tiny data set, a model and its masks, for tests/test_formats.py.

    git archive COMMIT prep train pipelines | tar -x -C CODE
    python tests/data/make.py CODE tests/data/format-N [--partly-labelled]

Commit 01a4c74 wrote format-1. With --partly-labelled, a891a17 wrote format-2 and 3b48a1b format-3.
The scans are synthetic. Never make a folder again with later code: add one for each format.
"""

import csv
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np

SHAPE, AFFINE = (14, 12, 8), np.diag([-1.0, -1.0, 2.0, 1.0])
SETTINGS = {
    "steps": 200,
    "precision": "float32",
    "patch": SHAPE,
    "network": {"strides": [[1, 1, 1], [2, 2, 1]], "kernels": [[3, 3, 1]] * 2, "filters": 3},
    "learning_rate": 0.03,
    "covariates": ["age"],
}
NOT_KEPT = "*.html", ".lock", "surveys", "tensorboard", "settings.json"


def write_case(number, partly_labelled):
    random, mask = np.random.default_rng(number), np.zeros(SHAPE, np.uint8)
    mask[2 : 6 + number % 2, 3:9, 2:6] = 1
    mask[9:12, 2 + number : 6 + number, 3:6] = 2
    image = 10 + 30 * mask + random.integers(12, size=SHAPE, dtype=np.uint8)
    files = {"image": image, "label": mask}
    if partly_labelled:
        files = {"image": image, "label_organ": mask % 2, "label_lesion": mask // 2}
        if number == 3:
            del files["label_lesion"]
    row = {"case": f"c{number}", "fold": min(number, 1), "age": 40 + number}
    for column, voxels in files.items():
        row[column] = f"scans/c{number}_{column}.nii.gz"
        nibabel.save(nibabel.Nifti1Image(voxels, AFFINE), row[column])
    return row


def main(code, folder, *flags):
    environment = os.environ | {"PYTHONPATH": os.path.abspath(code)}
    Path(folder, "scans").mkdir(parents=True)
    os.chdir(folder)
    rows = [write_case(number, "--partly-labelled" in flags) for number in range(4)]
    with open("cases.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    Path("settings.json").write_text(json.dumps(SETTINGS))
    for command in (
        "prep --input cases.csv --output data --workers 1",
        "train --data data --output run --config settings.json",
        "train predict --model run --input cases.csv --output masks --precision float32",
    ):
        subprocess.run([sys.executable, "-m", *command.split()], check=True, env=environment)
    unwanted = [path for pattern in NOT_KEPT for path in Path().rglob(pattern)]
    unwanted += [path for path in Path("masks").iterdir() if path.suffix != ".gz"]
    for path in {*unwanted, *sorted(Path("run/checkpoints").iterdir())[:-1]}:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


if __name__ == "__main__":
    main(*sys.argv[1:])
