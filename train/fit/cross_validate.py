"""Runs `cross-validate`: trains each fold, pools their scores, and leaves them as one model."""

import gc
import logging
import math
import os
import re
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import nibabel
import numpy as np
from isal import igzip
from msgspec.structs import replace

from prep.core.advice import as_typed
from prep.core.findings import UsageError, counted, first_few
from prep.core.logs import log_findings, progress_bar
from prep.core.plan import Plan
from prep.core.storage import json_text
from prep.dataset.record import Record
from prep.io.nifti import mask_file_name
from prep.masks.annotation import read_mask
from prep.outputs import Outputs, locked, named_results
from prep.voxels.components import Runs, runs_of
from train.config.formats import MODEL_VERSION
from train.config.lineage import trained_on_by
from train.config.run_folder import ENSEMBLE_FILE, METRICS_FILE, RunConfig, read_config
from train.config.settings import Requested
from train.config.targets import UNLABELLED, Targets
from train.config.trained_on import left_out
from train.data.dataset import Data, case_count
from train.data.shards import Shards
from train.fit.resume import claim_run, earlier_config, has_work, is_finished
from train.fit.run import train
from train.fit.suspects import (
    SUSPECTS_PAGE,
    SUSPECTS_TABLE,
    agreements,
    suspects,
    suspects_page,
    suspects_table,
    to_examine,
)
from train.fit.validation import read_scores
from train.predict.clean_up import CleanUpRule, clean_up, rules_of
from train.predict.ensemble import BEFORE_CLEAN_UP_FILE, EnsembleFile
from train.predict.sidecars import (
    labels_path,
    scored_in,
    trained_on_path,
    write_labels,
    write_trained_on,
)
from train.score.dice import (
    Scores,
    dice_text,
    pooled,
    score_record,
    summarise,
    truth_of,
    uncertainty,
)

logger = logging.getLogger(__name__)

_MASKS_FOLDER = "held-out"
# The share of `--minutes` that the folds get. The rest is for pooling.
_FOR_FOLDS = 0.98
# In the order of writing. The last makes the folder a model.
_RESULTS = SUSPECTS_TABLE, SUSPECTS_PAGE, BEFORE_CLEAN_UP_FILE, METRICS_FILE, ENSEMBLE_FILE

# The clean-ups that are tried drop pieces under so many voxels of the plan's spacing.
_SMALL_VOXELS = (8, 32, 128, 512, 2048, 8192)
# A smaller gain is as likely to be chance, and dropping a true lesion is never free.
_LEAST_GAIN = 0.0005
# A true piece of so few voxels is a slip of the hand.
_SPECK_VOXELS = 10


def cross_validate(
    data: Data,
    output: str,
    requested: Requested,
    started: float,
    *,
    overwrite: bool,
    config_file: str | None,
) -> None:
    """Trains the folds that are not finished, then scores them together and chooses a clean-up."""
    folds = [fold for fold in range(data.manifest.folds) if data.held_out(fold)]
    if len(folds) < 2:
        raise UsageError(
            f"{data.path} has cases in {counted(len(folds), 'fold')}, and cross-validation needs "
            f"two or more. Use {as_typed('voxshard train')}."
        )
    if requested.minutes:
        minutes = round(_FOR_FOLDS * requested.minutes / len(folds), 4)
        logger.info(
            f"{len(folds)} folds share {requested.minutes:g} minutes: {minutes:.3g} for each."
        )
        requested = replace(requested, minutes=minutes)
    folder = _ModelFolder(data, output, folds, overwrite)
    folder.claim(requested, config_file)
    with locked(data.storage, output, _MASKS_FOLDER, os.path.dirname(METRICS_FILE)):
        folder.remove_outdated()
        scores = []
        for fold in folds:
            logger.info(f"\nFold {fold}")
            scores.append(folder.train_fold(fold, requested, started))
            gc.collect()  # Frees the fold's pool of decoded cases.
            started = time.monotonic()
        folder.write_results(scores)
    logger.info(f"Predict with --model {output}. The held-out masks are in {folder.masks}.")


def choose_clean_up(
    cases: Iterable[tuple[np.ndarray, np.ndarray, float, Sequence[int]]],
    targets: Targets,
    plan: Plan,
) -> dict[int, CleanUpRule]:
    """Chooses a rule for each label value that gains from a clean-up.

    Each of `cases` has its true classes, predicted classes, voxel volume and unannotated classes.
    The mildest rule wins that raises the label's mean and lowers that of no region around it. None
    may drop a piece of over half the size of the label's smallest true one.
    """
    planned_ml = math.prod(plan.spacing_mm) / 1000
    limits_ml = [0.0, *(float(f"{voxels * planned_ml:.2g}") for voxels in _SMALL_VOXELS)]
    rules = [CleanUpRule(least_ml=limit_ml) for limit_ml in limits_ml]
    values = targets.values
    regions = [list(map(values.index, region)) for region in targets.regions.values()]
    # For each class, the structures that it is part of: its own label, and then its regions.
    affected = {n: [[n], *(r for r in regions if n in r)] for n in range(1, len(values))}
    # For each class, the sum and the count of Dice, by structure and rule.
    totals = {number: np.zeros((2, len(affected[number]), len(rules))) for number in affected}
    smallest_ml = dict.fromkeys(affected, math.inf)
    for truth, predicted, voxel_ml, unknown in cases:
        trial = _CleanUpTrial(runs_of(truth), runs_of(predicted), voxel_ml)
        for number, structures in affected.items():
            smallest_ml[number] = min(smallest_ml[number], trial.smallest_true_ml(number))
            dropped = trial.dropped_runs(number, rules)
            for row, classes in enumerate(structures):
                if not set(classes) & set(unknown):
                    totals[number][:, row] += trial.dice(classes, number, dropped)
    chosen = {}
    for number, (sums, counts) in totals.items():
        means = sums / np.maximum(counts, 1)
        gains = means - means[:, :1]
        is_safe = 2 * np.array(limits_ml) <= smallest_ml[number]
        gain = np.where(is_safe & (gains >= -1e-9).all(axis=0), gains[0], 0)
        if gain.max() >= _LEAST_GAIN:
            chosen[values[number]] = rules[int(np.argmax(gain > gain.max() - _LEAST_GAIN / 5))]
    return chosen


class _CleanUpTrial:
    """One case's masks as runs of voxels, in which all rules are scored without applying any."""

    def __init__(self, truth: Runs, predicted: Runs, voxel_ml: float) -> None:
        self._truth = truth
        self._predicted = predicted
        self._voxel_ml = voxel_ml
        in_truth, self._in_prediction, self._shared = truth.overlaps(predicted)
        self._true_classes = truth.classes[in_truth]
        self._judged = predicted.lengths - self._voxels_in([UNLABELLED])

    def smallest_true_ml(self, number: int) -> float:
        """Returns the volume of a class's smallest true piece that is no speck."""
        runs = self._truth.of_classes([number])
        pieces = np.bincount(runs.components(), runs.lengths).astype(float)
        return float(self._voxel_ml * pieces[pieces > _SPECK_VOXELS].min(initial=math.inf))

    def dropped_runs(self, number: int, rules: Sequence[CleanUpRule]) -> np.ndarray:
        """Tells, for each rule and each predicted run of a class, whether the rule drops it."""
        runs = self._predicted.of_classes([number])
        component = runs.components()
        volumes_ml = self._voxel_ml * np.bincount(component, runs.lengths)
        return np.array([rule.drops(volumes_ml)[component] for rule in rules])

    def dice(self, classes: Sequence[int], number: int, dropped: np.ndarray) -> np.ndarray:
        """Returns two rows: the Dice of `classes` after each rule, and 1 where that is defined."""
        right = self._voxels_in(classes)
        inside = np.isin(self._predicted.classes, classes)
        cleaned = self._predicted.classes == number
        sizes = self._truth.of_classes(classes).lengths.sum() + self._judged[inside].sum()
        sizes = sizes - dropped @ self._judged[cleaned]
        shared = right[inside].sum() - dropped @ right[cleaned]
        return np.array([2 * shared / np.maximum(sizes, 1), sizes > 0])

    def _voxels_in(self, classes: Sequence[int]) -> np.ndarray:
        """Counts each predicted run's voxels whose true class is among `classes`."""
        shared = self._shared * np.isin(self._true_classes, classes)
        return np.bincount(self._in_prediction, shared, len(self._predicted.starts))


class _ModelFolder:
    """The output: a run for each fold, the held-out masks, and the results of all together."""

    def __init__(self, data: Data, path: str, folds: Sequence[int], overwrite: bool) -> None:
        self.masks = os.path.join(path, _MASKS_FOLDER)
        self._data = data
        self._storage = data.storage
        self._path = path
        self._runs = {fold: os.path.join(path, f"fold_{fold}") for fold in folds}
        self._results = [os.path.join(path, name) for name in _RESULTS]
        protected = named_results(data.storage, data.path)
        self._outputs = Outputs(data.storage, "cross-validate", overwrite, protected)
        self._run_outputs = Outputs(data.storage, "train", overwrite)

    def claim(self, requested: Requested, config_file: str | None) -> None:
        """Refuses, before any work, foreign files and folds of other settings or records."""
        if has_work(self._storage, self._path):
            raise UsageError(f"{self._path} holds a single run. Use another --output.")
        beside_masks = labels_path(self.masks), trained_on_path(self.masks)
        paths = [*self._results, *beside_masks, *self._mask_paths(self._runs)]
        self._outputs.claim(paths, [config_file])
        for run in self._runs.values():
            claim_run(self._run_outputs, run, config_file)
        digest = self._data.training_digest(unlabelled=requested.unlabelled)
        for name in self._storage.list(self._path).folders:
            if match := re.fullmatch(r"fold_(\d+)", name):
                run = os.path.join(self._path, name)
                settings = replace(requested, fold=int(match[1]))
                earlier_config(self._storage, run, settings, digest)

    def remove_outdated(self) -> None:
        """Removes the results while a fold is still to be trained: the folder is no model then."""
        finished = [fold for fold, run in self._runs.items() if is_finished(self._storage, run)]
        if len(finished) < len(self._runs):
            self._outputs.discard(reversed(self._results))
            current = set(self._mask_paths(finished))
            self._outputs.discard(
                p for p in self._outputs.own_files(self.masks) if p not in current
            )

    def train_fold(self, fold: int, requested: Requested, started: float) -> Scores:
        cases = requested.validate_cases
        if cases is None:  # With a number, a short budget never leaves a case unscored.
            cases = case_count(self._data.held_out(fold))
        self._forget_partial_scores(self._runs[fold], cases)
        return train(
            Shards(self._data, fold, requested.unlabelled),
            self._runs[fold],
            replace(requested, fold=fold, validate_cases=cases),
            started=started,
            overwrite=self._outputs.overwrite,
            keep_mask=lambda case, mask: self._outputs.write(self._mask_path(case), mask),
        )

    def write_results(self, scores: Sequence[Scores]) -> None:
        """Pools the folds' scores, chooses a clean-up and lists the suspect masks."""
        configs = [read_config(self._storage, run) for run in self._runs.values()]
        targets = configs[0].targets
        self._describe_masks(configs)
        before = pooled(scores, targets)
        rules = self._chosen_rules(before, targets)
        after = self._cleaned_scores(before, targets, rules) if rules else before
        # The held-out masks have been through their own fold's rules already.
        rules |= rules_of(configs)
        names = tuple(map(os.path.basename, self._runs.values()))
        ranked = agreements(before)
        examined = self._predictions(to_examine(ranked), targets, "Examining masks")
        listed = suspects(ranked, examined, targets)
        contents = (
            suspects_table(listed),
            suspects_page(listed, targets),
            json_text(before),
            json_text(after),
            json_text(EnsembleFile(MODEL_VERSION, names, rules)),
        )
        for path, content in zip(self._results, contents, strict=True):
            self._outputs.write(path, content)
        _log_scores(before, after, rules, len(names))
        if unusual := [f"{mask.agreement.case} ({mask.kind})" for mask in listed if mask.kind]:
            logger.info(
                f"{counted(len(unusual), 'mask')} may be wrong: {first_few(unusual)}. "
                f"See {os.path.join(self._path, SUSPECTS_PAGE)}"
            )

    def _mask_path(self, case: str) -> str:
        return os.path.join(self.masks, mask_file_name(case))

    def _mask_paths(self, folds: Iterable[int]) -> list[str]:
        shards = (shard for fold in folds for shard in self._data.held_out(fold))
        return [self._mask_path(case) for shard in shards for case in shard.cases]

    def _forget_partial_scores(self, run: str, wanted: int) -> None:
        """Has a finished fold validated again, if it scored too few cases or masks are gone."""
        path = os.path.join(run, METRICS_FILE)
        if self._storage.is_file(path) and has_work(self._storage, run):
            scores = read_scores(self._storage, run)
            kept = sum(self._outputs.owns(self._mask_path(case.case)) for case in scores.cases)
            if kept < max(len(scores.cases), min(wanted, scores.held_out)):
                self._run_outputs.delete(path)

    def _describe_masks(self, configs: Sequence[RunConfig]) -> None:
        """Writes what `evaluate` needs to judge each mask by the fold that predicted it."""
        folds = []
        for (fold, run), config in zip(self._runs.items(), configs, strict=True):
            record = trained_on_by(self._storage, [run], [config], self._data.manifest)
            folds.append(
                scored_in(Shards(self._data, fold, config.settings.unlabelled).cohort(), record)
            )
        write_labels(self._outputs, self.masks, configs[0].targets)
        write_trained_on(self._outputs, self.masks, folds)

    def _predictions(
        self, cases: Collection[str], targets: Targets, title: str
    ) -> Iterator[tuple[Record, np.ndarray]]:
        """Yields the record and the predicted classes of each of those cases that has a mask."""
        cases = {case for case in cases if self._storage.is_file(self._mask_path(case))}
        shards = [shard for shard in self._data.manifest.shards if cases.intersection(shard.cases)]
        with progress_bar(title, len(cases)) as bar:
            for record in self._data.records(shards):
                if record.case_id not in cases:
                    continue
                path = self._mask_path(record.case_id)
                image = nibabel.Nifti1Image.from_bytes(igzip.decompress(self._storage.read(path)))
                mask = read_mask(np.asarray(image.dataobj), targets.values, path)
                yield record, mask.as_classes_of(targets.values)
                bar.update()

    def _chosen_rules(self, scores: Scores, targets: Targets) -> dict[int, CleanUpRule]:
        ids = [case.case for case in scores.cases]
        cases = (
            (
                truth_of(record, targets),
                predicted,
                record.source_grid.voxel_ml,
                targets.unknown_in(record.unlabelled_classes),
            )
            for record, predicted in self._predictions(ids, targets, "Trying clean-ups")
        )
        return choose_clean_up(cases, targets, self._data.plan)

    def _cleaned_scores(
        self, before: Scores, targets: Targets, rules: Mapping[int, CleanUpRule]
    ) -> Scores:
        cases = {case.case: case for case in before.cases}
        for record, predicted in self._predictions(list(cases), targets, "Cleaning up"):
            cleaned = clean_up(predicted, targets.values, rules, record.source_grid.voxel_ml)
            scores = score_record(record, cleaned.classes, targets)
            cases[record.case_id] = replace(scores, patient=cases[record.case_id].patient)
        after = summarise(list(cases.values()), targets, before.held_out)
        return replace(after, trained_on=before.trained_on, warnings=before.warnings)


def _log_scores(
    before: Scores, after: Scores, rules: Mapping[int, CleanUpRule], folds: int
) -> None:
    if before.trained_on:
        log_findings([left_out(before.trained_on)])
    if before.trained_on and not before.cases:
        logger.info("\nNothing was scored: no fold holds out a patient who is new to its network.")
        return
    logger.info(f"\nDice over {folds} folds, before → after clean-up:")
    for old, new in zip(before.structures, after.structures, strict=True):
        logger.info(
            f"  {old.name}: {dice_text(old.mean_dice)} over {counted(old.count, 'case')} → "
            f"{dice_text(new.mean_dice)} over {new.count:,}"
        )
    for value, rule in sorted(rules.items()):
        logger.info(f"Clean-up of {before.labels[value].name}: {rule}.")
    logger.info(
        f"Mean Dice {dice_text(before.mean_dice)} → {dice_text(after.mean_dice)}, on "
        f"{len(before.cases):,} of {counted(before.held_out, 'case')}. The clean-up was chosen on "
        f"these same cases, so report the first figure. {uncertainty(before)}"
    )
