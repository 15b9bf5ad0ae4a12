"""`voxshard run`: converts, trains, scores the test set and exports. Each step resumes."""

import os
import shlex
import sys
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import prep.cli
import train.cli
from prep.commands.options import CLUSTER_HELP, SOURCES, ConvertOptions
from prep.commands.shell import REJECTED, Command, flag
from prep.core.advice import as_typed
from prep.core.findings import UsageError, first_few
from prep.core.storage import Storage, parents, require_local
from train.backend.startup import choose_backend
from train.options import (
    BudgetOptions,
    ConfigOptions,
    ExportOptions,
    FoldOptions,
    ScoreTestSetOptions,
    TrainOptions,
)

if TYPE_CHECKING:
    from pipelines.run_folders import RunFolders


@dataclass(frozen=True)
class WholeRunOptions(ConfigOptions, FoldOptions, ConvertOptions, BudgetOptions):
    """The flags of `run`: all of conversion's, and the main ones of training."""

    source: str = flag(SOURCES, "SOURCE", name="source")
    output: str = flag("gets the folders data, model, test and export", "OUTPUT", name="output")
    init: str | None = flag(
        "fine-tune this model. Given OUTPUT itself, its model is kept in OUTPUT/earlier", "RUN"
    )


def _run(options: WholeRunOptions) -> int:
    """Runs the four steps. Rejected cases are left out, and the exit status tells of them."""
    from pipelines.run_folders import RunFolders
    from prep.core.manifest import read_manifest

    _check(options)
    folders = RunFolders(options, train.cli.requested_settings(options))
    _check_training(folders)
    folders.claim(options.config)

    print("Converting", flush=True)
    with folders.with_parents_split():
        status = _convert(options, folders)
    folders.require_same_run()  # DATA may have been deleted, and made anew.
    if folders.is_outdated():
        _check_data(folders)
        print(f"The earlier model is kept in {folders.keep_model()}, with its scores and export.")
    folders.remove_outdated()
    manifest = read_manifest(Storage(), folders.data)

    print("\nTraining", flush=True)
    given = {name: value for name, value in vars(options).items() if name in vars(TrainOptions())}
    given |= {"data": folders.data, "output": folders.model, "init": folders.requested.init}
    train.cli.train(TrainOptions(**given))
    trusts = bool(folders.requested.own_network)  # The user has just named that code.
    if manifest.test:
        print("\nScoring the test set", flush=True)
        train.cli.score_test_set(
            ScoreTestSetOptions(
                model=(folders.model,),
                data=folders.data,
                output=folders.test,
                backend=options.backend,
                trust_code=trusts,
                overwrite=options.overwrite,
            )
        )
    print("\nExporting", flush=True)
    train.cli.export(
        ExportOptions(
            model=(folders.model,),
            output=folders.export,
            scores=folders.test if manifest.test else None,
            trust_code=trusts,
            overwrite=options.overwrite,
        )
    )

    if status == REJECTED:
        print(f"warning: {len(manifest.rejected):,} rejected, and not trained on.", file=sys.stderr)
    _print_ending(options.output, folders, has_test_set=bool(manifest.test))
    return status


def _print_ending(output: str, folders: "RunFolders", *, has_test_set: bool) -> None:
    """Says whether the model is of use, what to do with it, and where its pages are."""
    from train.fit.report import NEAR_ZERO

    print(f"\nThe page on the scans: {os.path.join(folders.data, 'report.html')}")
    if has_test_set:
        print(f"The page on the test set: {os.path.join(folders.test, 'report.html')}")
    dice = _held_out_dice(folders.model)
    unlearned = [name for name, score in dice.items() if score < NEAR_ZERO]
    if unlearned and len(unlearned) == len(dice):
        print(
            f"The model has learned nothing: its best held-out Dice is {max(dice.values()):.2f}. "
            "Do not use its masks. The warnings above give the likely cause. To train for longer, "
            f"add --init {shlex.quote(output)} and give more --minutes or --steps."
        )
    else:
        verdict = f"The model has not learned {first_few(unlearned)}" if unlearned else "Done"
        words = "--model", folders.export, "--input", "SCANS", "--output", "MASKS"
        print(f"{verdict}. Predict with: {as_typed('voxshard predict')} {shlex.join(words)}")
        if (parent := folders.requested.init) and has_test_set:
            models = "--model", folders.model, "--model", parent
            places = "--data", folders.data, "--output", os.path.join(output, "comparison")
            print(f"Compare with: {as_typed('voxshard compare')} {shlex.join(models + places)}")
    print(f"Open {os.path.join(folders.model, 'report.html')}")


def _held_out_dice(run: str) -> dict[str, float]:
    """Returns each structure's Dice. With no case scored, the last check's patches must tell."""
    from train.fit.checkpoints import Checkpoints
    from train.fit.validation import read_scores

    scores = read_scores(Storage(), run)
    if dice := {one.name: one.mean_dice for one in scores.structures if one.mean_dice is not None}:
        return dice
    checks = Checkpoints(Storage(), run).last_position().monitored_dice
    return {"all labels": checks[-1]} if checks else {}


def _check(options: WholeRunOptions) -> None:
    """Refuses the paths, runners and cards that would else fail after hours of conversion."""
    from prep.job.runners import DATAFLOW, Runner
    from train.backend.diagnosis import check_card

    require_local(options.output)
    if Runner.of(options.beam_arguments, options.workers).name == DATAFLOW:
        raise UsageError(
            as_typed("Dataflow writes to a bucket. Convert with voxshard prep, then train.")
        )
    folder = os.path.realpath(options.output)
    for name, source in (("SOURCE", options.source), ("--unlabelled", options.unlabelled)):
        if source and os.path.realpath(source) in (folder, *parents(folder)):
            raise UsageError(
                f"{options.output} lies in {name}, where its masks would be taken for cases. Give "
                "a folder outside it."
            )
    check_card(choose_backend(options.backend))


def _check_training(folders: "RunFolders") -> None:
    """Refuses a parent that cannot be read or does not fit, and user's code that cannot be run."""
    from train.config.fine_tuning import require_same_network
    from train.config.run_folder import read_config, read_weights
    from train.recipe.own import check_own_code

    parent = None
    if folders.parent:
        parent = read_config(Storage(), folders.parent)
        read_weights(Storage(), folders.parent)
        if not parent.settings.own:
            require_same_network(folders.requested, parent.settings)
    check_own_code(folders.requested, parent)


def _check_data(folders: "RunFolders") -> None:
    """Refuses records that a fine-tuning could not start on, while the model is in its place."""
    from train.config.covariates import learn_encoding
    from train.config.targets import targets_of
    from train.data.dataset import open_data

    data, requested = open_data(folders.data), folders.requested
    if new := [entry for entry in data.manifest.rejected if entry.code == "mask-values"]:
        raise UsageError(
            f"the masks of {first_few(entry.case for entry in new)} hold values that the study "
            "has no label for, so the model is left as it was. To add that structure, pass "
            "--replan, and name it wherever the other labels are declared. Otherwise correct the "
            "masks, or --exclude those cases."
        )
    training = data.training(requested.fold)
    targets = targets_of(data.plan, requested.ignore_label, requested.regions)
    targets.output_weights(requested.class_weights)
    if requested.covariates:
        learn_encoding(requested.covariates, list(data.covariates(training).values()))


def _convert(options: WholeRunOptions, folders: "RunFolders") -> int:
    """Converts SOURCE. Once training has begun, its cases stay as they are, whatever SOURCE has."""
    from prep.job.settings import RECORDS_WOULD_CHANGE

    try:
        into_data = replace(options, output=folders.data)
        if folders.keeps_records() and not folders.requested.unlabelled:
            return prep.cli.convert(into_data, keep_records="labelled")
        return prep.cli.convert(into_data, keep_records=folders.keeps_records())
    except UsageError as error:
        if str(error) != RECORDS_WOULD_CHANGE:
            raise
    changed = "SOURCE and the options now give other cases or records than training began with"
    if folders.is_done():
        raise UsageError(
            f"{options.output} holds a finished model, and {changed}. {folders.remedy}"
        )
    print(f"warning: {changed}, so it is finished on those. {folders.remedy}", file=sys.stderr)
    return 0


RUN = Command(
    _run,
    WholeRunOptions,
    "convert, train, score the test set and export, in one command. The same command goes on "
    "from where it stopped",
    "pacs liver-model --minutes 30 --structures 'liver,tumour=GTV*'",
    CLUSTER_HELP,
)

if __name__ == "__main__":
    sys.exit(RUN.main(None, "python -m pipelines.run"))
