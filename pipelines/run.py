"""`voxshard run`: converts, trains, scores the test set and exports. Each step resumes."""

import os
import sys
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import prep.cli
import train.cli
from prep.commands.options import CLUSTER_HELP, SOURCES, ConvertOptions
from prep.commands.shell import REJECTED, Command, flag
from prep.core.findings import UsageError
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


def _run(options: WholeRunOptions) -> int:
    """Runs the four steps. Rejected cases are left out, and the exit status tells of them."""
    from pipelines.run_folders import RunFolders
    from prep.core.manifest import read_manifest

    _check(options)
    folders = RunFolders(options.output, train.cli.requested_settings(options))
    folders.claim(options, options.config)

    print("Converting", flush=True)
    status = _convert(options, folders)
    folders.require_same_run()  # DATA may have been deleted, and made anew.
    folders.remove_outdated()
    manifest = read_manifest(Storage(), folders.data)

    print("\nTraining", flush=True)
    train.cli.train(
        TrainOptions(
            data=folders.data,
            output=folders.model,
            minutes=options.minutes,
            steps=options.steps,
            no_unlabelled=options.no_unlabelled,
            fold=options.fold,
            config=options.config,
            backend=options.backend,
            overwrite=options.overwrite,
        )
    )
    if manifest.test:
        print("\nScoring the test set", flush=True)
        train.cli.score_test_set(
            ScoreTestSetOptions(
                model=(folders.model,),
                data=folders.data,
                output=folders.test,
                backend=options.backend,
                overwrite=options.overwrite,
            )
        )
    print("\nExporting", flush=True)
    train.cli.export(
        ExportOptions(model=(folders.model,), output=folders.export, overwrite=options.overwrite)
    )

    predicting = f"voxshard predict --model {folders.export} --input SCANS --output MASKS"
    print(f"\nDone. Predict with: {predicting}")
    if status == REJECTED:
        print(f"warning: {len(manifest.rejected):,} rejected, and not trained on.", file=sys.stderr)
    print(f"The page on the scans: {os.path.join(folders.data, 'report.html')}")
    if manifest.test:
        print(f"The page on the test set: {os.path.join(folders.test, 'report.html')}")
    print(f"Open {os.path.join(folders.model, 'report.html')}")
    return status


def _check(options: WholeRunOptions) -> None:
    """Refuses the paths, runners and cards that would else fail after hours of conversion."""
    from prep.job.runners import DATAFLOW, Runner
    from train.backend.diagnosis import check_card

    require_local(options.output)
    if Runner.of(options.beam_arguments, options.workers).name == DATAFLOW:
        raise UsageError("Dataflow writes to a bucket. Convert with voxshard prep, then train.")
    folder = os.path.realpath(options.output)
    if os.path.realpath(options.source) in (folder, *parents(folder)):
        raise UsageError(
            f"{options.output} lies in SOURCE, where its masks would be taken for cases. Give a "
            "folder outside it."
        )
    check_card(choose_backend(options.backend))


def _convert(options: WholeRunOptions, folders: "RunFolders") -> int:
    """Converts SOURCE. Once training has begun, its cases stay as they are, whatever SOURCE has."""
    from prep.job.settings import RECORDS_WOULD_CHANGE

    try:
        into_data = replace(options, output=folders.data)
        return prep.cli.convert(into_data, keep_records=folders.has_begun())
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
