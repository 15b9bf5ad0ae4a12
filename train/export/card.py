"""Writes the model card: the data, how to call the model, its scores and its limits."""

import os
import re
from collections.abc import Iterator, Sequence

from prep.core.advice import as_typed
from prep.core.findings import UsageError, counted, sizes_text
from prep.core.plan import RAS, Axes, Channel
from prep.core.storage import Storage, read_json
from prep.core.version import release
from train.config.covariates import columns_of
from train.config.run_folder import METRICS_FILE, RunConfig
from train.export.methods import is_saved, labelled_cases, methods
from train.predict.ensemble import BEFORE_CLEAN_UP_FILE, Ensemble
from train.score.dice import Mean, Scores, Summary, dice_text, interval_text

_NORMALISATIONS = {
    "zscore": "subtract the scan's mean, and divide by its standard deviation",
    "zscore_nonzero": "standardise within the scan's non-zero region, holes filled; 0 outside",
    "none": "leave it as it is",
}
_UNRECORDED = "not recorded"


class _TestScores(Summary, frozen=True):
    """What the card reads of the metrics.json that `test` writes."""

    overall: Mean
    # The digests of the models that were scored.
    models: tuple[str, ...] = ()


def covariate_columns(ensemble: Ensemble) -> dict[str, list[str] | None]:
    """Lists the columns of the input `covariates`, with their categories or None for a number."""
    terms = [term for config in ensemble.configs for term in config.encoding]

    def categories(name: str) -> list[str]:
        holding = [term for term in terms if name in term.categories]
        return sorted({entry[t.categories.index(name)] for t in holding for entry in t.vocabulary})

    columns = columns_of(tuple(terms)).items()
    return {name: None if is_number else categories(name) for name, is_number in columns}


def model_card(
    storage: Storage, models: Sequence[str], ensemble: Ensemble, tested: str | None = None
) -> bytes:
    """Returns the card as Markdown. `models` hold the held-out scores, and `tested` the test's."""
    plan, targets, cohort = ensemble.plan, ensemble.targets, ensemble.plan.cohort
    patches = " or ".join(
        dict.fromkeys(sizes_text(config.planned_patch) for config in ensemble.configs)
    )
    mirrored = set.intersection(*(set(config.useful_mirror_axes) for config in ensemble.configs))
    networks = len(ensemble.runs)
    kind = "A network" if networks == 1 else f"The mean logits of {networks} networks"
    has_own = any(config.settings.own for config in ensemble.configs)
    sizes = "of any size that the user's network takes" if has_own else "of any size"
    lines = [
        "# Model card\n",
        f"{kind} for segmentation, made with voxshard.",
        "**It is research software and no medical device.**\n",
        *_origin(ensemble),
        "## Methods\n",
        f"{_text(methods(ensemble))}\n",
        "## Predicting\n",
        "`voxshard predict --model THIS_FOLDER --input SCANS --output MASKS` does all that",
        "is described below. The sections on input and output are for programs that call",
        "`saved_model` or `model.onnx` themselves.\n",
        "## Data\n",
        f"The plan was made from {counted(cohort.cases, 'case')}, with spacings from",
        f"{sizes_text(cohort.finest_spacing_mm)} to {sizes_text(cohort.coarsest_spacing_mm)} mm.",
        f"Their median shape, once preprocessed, is {sizes_text(cohort.median_shape)}.\n",
        "## Input\n",
        f"`image` is float32, batch × X × Y × Z × {len(plan.channels)}, {sizes}.",
        "The model does no preprocessing, so first:\n",
        f"1. {_turning(plan.axes or Axes())}",
        "2. Crop to the box in which any channel is non-zero.",
        "3. Normalise each channel as the table says.",
        f"4. Resample to {sizes_text(plan.spacing_mm)} mm, with cubic splines.\n",
        "| Channel | Name | Usual raw values | Normalisation |\n|---|---|---|---|",
        *(
            f"| {n} | {_text(channel.name)} | {raw.low:g} to {raw.high:g} | {_recipe(channel)} |"
            for n, (channel, raw) in enumerate(zip(plan.channels, cohort.intensities, strict=True))
        ),
        "\n`plan.json` has these numbers in full.\n",
        *_views(ensemble.configs[0]),
        *_covariates(covariate_columns(ensemble)),
        "## Output\n",
        f"`logits` is float32, batch × X × Y × Z × {len(targets.output_names)}.",
        "Each is a region's, for a sigmoid. A voxel's label is the one whose regions have the "
        "largest sum of logits, which for background is 0.\n"
        if targets.regions
        else "The largest gives a voxel's label.\n",
        "| Output | Name | Mask values |\n|---|---|---|",
        *(
            f"| {n} | {_text(name)} | {', '.join(map(str, values))} |"
            for n, (name, values) in enumerate(
                targets.regions.items() or [(label.name, [label.value]) for label in targets.labels]
            )
        ),
        "\n## Scores\n",
        *_test_scores(storage, tested, ensemble),
        "Mean Dice on held-out cases, each on its own grid and predicted by one network alone.\n",
        *_scores(storage, models),
        *_shifts(ensemble.configs[0]),
        "## Limits\n",
        f"- The scores come from windows of {patches}, overlapping by half, with Gaussian weights.",
        "  A network that normalises over whatever it is given, as voxshard's U-Net does, gives",
        "  other values at other sizes.",
        *(
            [f"- Copies mirrored on {', '.join('xyz'[a] for a in sorted(mirrored))} were averaged."]
            if mirrored
            else []
        ),
        *(
            f"- In a copy mirrored on x, the labels {first} and {second} change places."
            for first, second in ensemble.configs[0].settings.mirror_pairs
        ),
        *(
            f"- Not part of the SavedModel or ONNX: for label {value}, {rule}."
            for value, rule in ensemble.clean_up.items()
        ),
        "- The scores hold for scans like the training data. Other scanners and protocols were",
        "  at most simulated, and no other hospital's patients were tested.",
        "- Not part of the SavedModel or ONNX: bringing a scan with unusual intensity levels or",
        "  outliers back to those of the training scans.",
        "- Unlike `voxshard predict`, those two check no input: a wrong orientation,",
        "  spacing or order of channels gives a plausible, wrong mask.\n",
    ]
    return "\n".join(lines).encode()


def _origin(ensemble: Ensemble) -> Iterator[str]:
    """Says which model this is, and what each of its networks came from."""
    yield f"Its id is `{ensemble.id}`, which its DICOM results carry too.\n"
    yield "| Network | Trained with | Labelled cases | Unlabelled scans | Started from |"
    yield "|---|---|---|---|---|"
    for number, config in enumerate(ensemble.configs, 1):
        version = f"voxshard {config.release}" if config.release else _UNRECORDED
        cases = labelled_cases(config) if config.training_cases else _UNRECORDED
        parent = (
            os.path.basename(config.settings.init) if config.settings.init else "random weights"
        )
        if is_saved(config):
            version, parent = "the user's own loop", _UNRECORDED
        unlabelled = f"{config.unlabelled_scans:,}"
        yield f"| {number} | {_text(version)} | {cases} | {unlabelled} | {_text(parent)} |"
    yield f"\nIt was exported with voxshard {release()}.\n"


def _shifts(config: RunConfig) -> Iterator[str]:
    if shifts := config.validated.shifts:
        yield "| Simulated shift | Change in Dice | Cases |\n|---|---|---|"
        yield from (f"| {name} | {s.change:+.3f} | {s.cases} |" for name, s in shifts.items())
        yield ""


def _turning(axes: Axes) -> str:
    target = "RAS" if axes.directions == RAS else f"these directions in RAS: {axes.directions}"
    text = f"Swap and reverse the axes until they are nearest to {target}."
    if axes.slice_axis is None:
        return text
    return f"{text} Stack thick slices along {'XYZ'[axes.slice_axis]}, and mirror nothing."


def _views(config: RunConfig) -> Iterator[str]:
    planned, trained = config.scale
    if trained != planned:
        yield f"Inside, the image is resampled to {sizes_text(trained)} mm, and the logits back.\n"
    if config.looks_coarsely_first and (coarse := config.coarse_scale):
        input_mm = [a * b / c for a, b, c in zip(coarse.spacing_mm, planned, trained, strict=True)]
        yield "The same model finds the structures in a coarse view. Run it first on the scan at"
        yield f"{sizes_text(input_mm)} mm. Then run it as above on the box around what it found,"
        yield "and an eighth of a window more. It has learnt little about the rest of a scan.\n"


def _covariates(columns: dict[str, list[str] | None]) -> Iterator[str]:
    if columns:
        yield f"`covariates` is float32, batch × {len(columns)}. Give NaN for a missing value, and"
        yield "for a category that is not listed. `covariates.json` has the same table.\n"
        yield "| Column | Name | Value |\n|---|---|---|"
        for n, (name, categories) in enumerate(columns.items()):
            codes = ", ".join(
                f"{code} = {_text(text)}" for code, text in enumerate(categories or ())
            )
            yield f"| {n} | {_text(name)} | {codes or 'the number as it is'} |"
        yield ""


def _scores(storage: Storage, models: Sequence[str]) -> Iterator[str]:
    for number, model in enumerate(models, 1):
        title = f"Model {number}" if len(models) > 1 else "This model"
        files = {title: METRICS_FILE}
        if storage.is_file(os.path.join(model, BEFORE_CLEAN_UP_FILE)):
            files = {
                f"{title}, all folds": BEFORE_CLEAN_UP_FILE,
                f"{title}, after a clean-up chosen on these cases": METRICS_FILE,
            }
        for title, name in files.items():
            path = os.path.join(model, name)
            scores = read_json(storage, path, Scores) if storage.is_file(path) else None
            if scores is None or not scores.cases:
                yield f"{title} was never scored on held-out cases.\n"
                continue
            yield from _score_table(title, scores, scores.overall)


def _test_scores(storage: Storage, folder: str | None, ensemble: Ensemble) -> Iterator[str]:
    """Gives the scores that `test` wrote into `folder`, once they are known to be this model's."""
    if folder is None:
        yield "No test score was given. `voxshard export --scores` takes the output of `test`.\n"
        return
    scores = read_json(storage, os.path.join(folder, "metrics.json"), _TestScores)
    if scores.models[:1] != (ensemble.digest,):
        raise UsageError(
            f"the scores in {folder} are not those of this model. "
            f"Run {as_typed('voxshard test')} with it, and give that output."
        )
    if not scores.cases:
        yield "It has no test score, as it was trained on every patient of the test set.\n"
        return
    patients = counted(scores.patient_count, "patient")
    yield f"Mean Dice on the test set: {counted(len(scores.cases), 'case')} of {patients}.\n"
    yield from _score_table("Test set", scores, scores.overall)


def _score_table(title: str, scores: Summary, overall: Mean | None) -> Iterator[str]:
    kind = "regions" if scores.regions else "labels"
    rows: list[tuple[str, float | None, int, Mean | None]] = [
        *((mean.name, mean.mean_dice, mean.count, mean) for mean in scores.structures),
        (f"Mean of {kind}", scores.mean_dice, len(scores.cases), overall),
    ]
    yield f"| {title} | Dice | Cases | 95% interval |\n|---|---|---|---|"
    for name, dice, count, mean in rows:
        interval = interval_text(mean.dice) if mean else ""
        yield f"| {_text(name)} | {dice_text(dice)} | {count:,} | {interval} |"
    yield ""


def _recipe(channel: Channel) -> str:
    """Says how the channel is normalised."""
    if channel.normalisation != "ct" or not (window := channel.window):
        return _NORMALISATIONS[channel.normalisation]
    return (
        f"clip to {window.low:g}..{window.high:g}, subtract {window.mean:g}, and divide by "
        f"{window.std:g}"
    )


def _text(name: str) -> str:
    """Escapes a user's name for something, which must not become Markdown or HTML."""
    return re.sub(r"[\\`*_\[\]<>|&~]", r"\\\g<0>", " ".join(name.split()))
