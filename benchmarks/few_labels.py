"""What unlabelled scans and scribbles add, from whole commands with default settings.

    python -m benchmarks.few_labels --data PUBLIC_DATA --acdc ACDC --work DIR --parts 3 7

A part trains with the unlabelled scans and then without, and scores the 20 test patients of the
few-label papers. No setting was chosen on those. Finished runs in DIR are kept.

    3, 7        So many of ACDC's 70 training patients are labelled, and the others are not.
    all         All 70 are labelled, and the ten patients that the papers validate on are not.
    foreign     As 7, but a third of the unlabelled scans are of brains.
    scribbles   All 70 have only scribbles. There is no run without.
    hippocampus Five scans of fold 0's training cases are labelled, and its held-out ones test.
    adapt       --init MODEL learns from half of --mscmr, unlabelled, and the other half tests.
"""

import argparse
import csv
import json
import shutil
import sys
from pathlib import Path

from benchmarks.measure import run_measured

PARTS = ["3", "7", "all", "foreign", "scribbles", "hippocampus", "adapt"]
HEART = {"RV": 1, "MYO": 2, "LV": 3}


def row(folder, case, patient, split, masks="labelsTr"):
    (image,) = (folder / "imagesTr").resolve().glob(f"{case}[._]*")
    mask = "" if split == "unlabelled" else next((folder / masks).resolve().glob(f"{case}.*"))
    return case, image, mask, patient, split


def cases_in(folder):
    return sorted(path.name.split(".")[0] for path in (folder / "labelsTr").glob("[!.]*"))


def heart_rows(part, options):
    lists = json.loads((options.data / "acdc_few_labels.json").read_text())
    labelled = lists["train"][: {"3": 3, "7": 7, "foreign": 7}.get(part)]
    splits = {}
    if part not in ("scribbles", "adapt"):
        splits = dict.fromkeys(range(1, 101) if part == "all" else lists["train"], "unlabelled")
    splits |= dict.fromkeys(labelled, "train")
    if part != "adapt":
        splits |= dict.fromkeys(lists["test"], "test")
    for case in cases_in(options.acdc):
        patient = case.split("_")[0]
        if split := splits.get(int(patient.removeprefix("patient"))):
            is_scribbled = part == "scribbles" and split == "train"
            yield row(
                options.acdc, case, patient, split, "scribbles" if is_scribbled else "labelsTr"
            )


def rows_of(part, options):
    brains = options.data / "Task04_Hippocampus"
    if part == "hippocampus":
        fold = json.loads((options.data / "Task04_Hippocampus_splits.json").read_text())[0]
        splits = dict.fromkeys(fold["train"], "unlabelled") | dict.fromkeys(fold["val"], "test")
        splits |= dict.fromkeys(fold["train"][::42], "train")
        return [row(brains, case, case, split) for case, split in splits.items()]
    rows = list(heart_rows(part, options))
    if part == "foreign":
        count = sum(split == "unlabelled" for *_, split in rows) // 2
        rows += [row(brains, case, case, "unlabelled") for case in cases_in(brains)[:count]]
    if part == "adapt":
        for number, case in enumerate(cases_in(options.mscmr)):
            rows.append(row(options.mscmr, case, case, "test" if number % 2 else "unlabelled"))
    return rows


def run(log, module, *arguments):
    return run_measured([sys.executable, "-m", module, *arguments], log)


def converted(part, options):
    folder = options.work / part
    if not (folder / "data/manifest.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        with (folder / "cases.csv").open("w", newline="") as file:
            header = "case", "image", "label", "patient", "split"
            csv.writer(file).writerows([header, *rows_of(part, options)])
        flags = ["--input", folder / "cases.csv", "--output", folder / "data"]
        if part != "hippocampus":
            labels = HEART | ({"ignore": 4} if part == "scribbles" else {})
            (folder / "labels.json").write_text(json.dumps(labels))
            flags += ["--labels", folder / "labels.json"]
        # Status 3 tells of rejected scans, as the foreign ones should be.
        run_measured([sys.executable, "-m", "prep", *flags], folder / "prep.log", (0, 3))
    return folder / "data"


def measure(part, with_unlabelled, options):
    """Trains and tests, unless that is done, and returns the cells of a line."""
    data = converted(part, options)
    budget = ["--steps", options.steps] if options.steps else ["--minutes", options.minutes]
    name = f"{'with' if with_unlabelled else 'without'}-{budget[1]}-{budget[0][2:]}-{options.seed}"
    model, scores = data.parent / name, data.parent / f"{name}-test"
    if not (scores / "metrics.json").exists():
        shutil.rmtree(model, ignore_errors=True)  # A resumed run would have paid for two starts.
        flags = [*budget, "--fold", "all", "--seed", options.seed]
        flags += [] if with_unlabelled else ["--no-unlabelled"]
        flags += ["--init", options.init] if part == "adapt" else []
        run(f"{model}.log", "train", "--data", data, "--output", model, *flags)
        run(f"{scores}.log", "train", "test", "--model", model, "--data", data, "--output", scores)
    settings = json.loads((model / "config.json").read_text())["settings"]
    metrics = json.loads((scores / "metrics.json").read_text())
    labels = ", ".join(f"{m['name']} {m['mean_dice']:.3f}" for m in metrics["labels"].values())
    steps = settings["steps"] or sum(settings["pace"])
    return part, name, f"{steps:,}", f"{metrics['mean_dice']:.4f}", labels


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--data", type=Path, required=True, help="the folder of public scans")
    parser.add_argument("--acdc", type=Path, required=True, help="as get_acdc.py lays it out")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS[:-1])
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument("--steps", type=int, help="in place of --minutes")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", choices=["with", "without"], help="to run one side alone")
    parser.add_argument("--mscmr", type=Path, help="for adapt, as get_mscmr.py lays it out")
    parser.add_argument("--init", type=Path, help="for adapt, a model of ACDC")
    options = parser.parse_args()
    print("| Part | Run | Steps | Dice | Labels |\n|---|---|---|---|---|")
    for part in options.parts:
        for side in ["with"] if part == "scribbles" else ["with", "without"]:
            if options.only in (None, side):
                print("", *measure(part, side == "with", options), "", sep=" | ", flush=True)


if __name__ == "__main__":
    main()
