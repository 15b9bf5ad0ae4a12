r"""Do the cases that `suggest` picks train a better model than random ones?

    python -m benchmarks.suggestions TASK SPLITS.json --work DIR --steps 600 --patient 'patient\d+'

TASK is an nnU-Net raw or Decathlon folder. The candidates are one fold's training cases, and its
validation cases are the test set. Each way of picking trains once, for the same steps and with no
unlabelled scans, so that only the picks differ. Random picks also take one scan of a patient.
That makes six runs. Finished work in DIR is kept, so the command goes on where it stopped.
"""

import argparse
import csv
import json
import random
import re
import statistics
import sys
from pathlib import Path

from benchmarks.measure import run_measured
from prep.core.storage import Storage
from prep.sources.case import ListingOptions
from prep.sources.listing import list_source


class Study:
    """Converts, trains and suggests with any choice of labelled cases, each in its own folder."""

    def __init__(self, options):
        self.options = options
        listed = list_source(Storage(), str(options.task.resolve()), ListingOptions())
        self.cases = {case.id: case for case in listed.cases if not case.fault}
        self.modalities = listed.description.modalities
        split = json.loads(options.splits.read_text())[options.fold]
        self.tested = sorted(split["val"])[: options.most_cases]
        tested = set(map(self.patient, split["val"]))
        candidates = [id for id in sorted(split["train"]) if self.patient(id) not in tested]
        self.candidates = candidates[: options.most_cases]

    def patient(self, id):
        return re.search(self.options.patient, id)[0]

    def at_random(self, seed):
        shuffled = random.Random(seed).sample(self.candidates, len(self.candidates))
        return list({self.patient(id): id for id in shuffled}.values())[: self.options.count]

    def suggested(self, name, labelled, count):
        """Lists what `suggest` picks, with a model of the `labelled` cases if there are any."""
        folder = self._folder(name)
        table = folder / "masks/suggested.csv"
        if not table.exists():
            others = dict.fromkeys(self.candidates, "unlabelled")
            self._convert(folder, others | dict.fromkeys(labelled, "train"))
            model = ["--model", self._train(folder)] if labelled else []
            flags = ["--data", folder / "data", "--count", count, "--output", table.parent]
            self._run(folder, "pipelines.suggest", *flags, *model)
        with table.open(encoding="utf-8-sig") as file:
            return [row["case"] for row in csv.DictReader(file)]

    def dice(self, name, labelled):
        """Trains on the `labelled` cases, and returns the mean Dice on the test set."""
        folder = self._folder(name)
        metrics = folder / "scores/metrics.json"
        if not metrics.exists():
            splits = dict.fromkeys(labelled, "train") | dict.fromkeys(self.tested, "test")
            self._convert(folder, splits)
            flags = ["--model", self._train(folder), "--data", folder / "data"]
            self._run(folder, "train", "test", *flags, "--output", metrics.parent)
        return json.loads(metrics.read_text())["mean_dice"]

    def _folder(self, name):
        options = self.options
        kind = f"{options.task.name}-{options.fold}-{options.count}-{options.steps}"
        folder = options.work / f"{kind}-{options.most_cases or 'all'}" / name.replace(" ", "-")
        folder.mkdir(parents=True, exist_ok=True)
        return folder

    def _convert(self, folder, splits):
        rows = [
            {
                "case": id,
                **{f"image_{n}": image for n, image in enumerate(self.cases[id].images)},
                "label": "" if split == "unlabelled" else self.cases[id].label,
                "patient": self.patient(id),
                "split": split,
            }
            for id, split in splits.items()
        ]
        with (folder / "cases.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        flags = ["--input", folder / "cases.csv", "--output", folder / "data"]
        flags += ["--labels", self.options.task / "dataset.json"]
        if self.modalities:
            flags += ["--modality", ",".join(self.modalities)]
        self._run(folder, "prep", *flags)

    def _train(self, folder):
        flags = ["--fold", "all", "--steps", self.options.steps, "--no-unlabelled"]
        flags += ["--config", self.options.config] if self.options.config else []
        self._run(folder, "train", "--data", folder / "data", "--output", folder / "run", *flags)
        return folder / "run"

    def _run(self, folder, module, *arguments):
        run_measured([sys.executable, "-m", module, *arguments], folder / "last.log")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("task", type=Path)
    parser.add_argument("splits", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--fold", type=int, default=0)
    parser.add_argument("--count", type=int, default=10, help="how many cases are labelled")
    parser.add_argument("--random", type=int, default=3, help="how many random picks")
    parser.add_argument("--patient", default=".+", help="finds the patient in a case's id")
    parser.add_argument("--most-cases", type=int, help="candidates and test cases, for a trial")
    parser.add_argument("--config", type=Path, help="settings for every run")
    options = parser.parse_args()
    study = Study(options)
    varied = study.suggested("no labels", [], options.count)
    # The rule is greedy, so its first half is what it picks when asked for half as many.
    first = varied[: options.count // 2]
    picks = {f"random {seed}": study.at_random(seed) for seed in range(options.random)}
    picks["no model"] = varied
    picks["two rounds"] = first + study.suggested("first round", first, options.count - len(first))
    print("| Picks | Mean Dice | Cases |\n|---|---|---|")
    dice = {}
    for name, cases in picks.items():
        dice[name] = study.dice(name, cases)
        print(f"| {name} | {dice[name]:.4f} | {', '.join(cases)} |", flush=True)
    chance = [dice.pop(f"random {seed}") for seed in range(options.random)]
    mean = statistics.mean(chance)
    print(f"\nRandom picks: {mean:.4f}, from {min(chance):.4f} to {max(chance):.4f}.")
    for name, figure in dice.items():
        print(f"{name}: {figure - mean:+.4f}, on {len(study.tested)} test cases")


if __name__ == "__main__":
    main()
