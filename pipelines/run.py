"""`voxshard run`: converts, trains, scores the test set and exports. Each step resumes."""

import argparse
import os
import sys
from collections.abc import Sequence

import prep.cli
import train.cli
from prep.console import COMMON, DASK_OPTIONS, command_parser, run_command
from prep.findings import UsageError
from prep.job.runners import DATAFLOW, runner_of
from prep.remote import parents, require_local
from train.arguments import add_backend, add_budget, add_fold
from train.backend.startup import choose_backend

DESCRIPTION = "convert, train, score the test set and export, in one command"
_REJECTED = 3


def main(argv: Sequence[str] | None = None, program: str = "python -m pipelines.run") -> int:
    parser = command_parser(
        program,
        "SOURCE OUTPUT [--minutes M] [options]",
        f"{DESCRIPTION}. The same command goes on from where it stopped",
        "pacs liver-model --minutes 30 --structures 'liver,tumour=GTV*'",
        DASK_OPTIONS,
    )
    add = (common := parser.add_argument_group(COMMON)).add_argument
    add("input", metavar="SOURCE", help=prep.cli.SOURCES)
    add("folder", metavar="OUTPUT", help="gets the folders data, model, test and export")
    add_budget(common, "of training and its validation")
    prep.cli.add_conversion(parser, common)
    add_fold(training := parser.add_argument_group("training"))
    training.add_argument("--config", metavar="FILE", help="JSON with any other settings")
    add_backend(training)
    options, beam_arguments = parser.parse_known_args(argv)
    return run_command(lambda: _run(options, beam_arguments))


def _run(options: argparse.Namespace, beam_arguments: list[str]) -> int:
    from prep.manifest import read_manifest
    from prep.storage import Storage

    _check(options, beam_arguments)
    data, model, test, export = (
        os.path.join(options.folder, name) for name in ("data", "model", "test", "export")
    )

    def step(title: str, *words: str, flags: Sequence[str] = ()) -> int:
        print(f"\n{title}", flush=True)
        given = [f"--{n}={value}" for n in flags if (value := getattr(options, n)) is not None]
        return train.cli.main([*words, *given, *["--overwrite"] * options.overwrite])

    print("Converting", flush=True)
    options.output = data
    # Rejected cases are named and left out, and the status at the end tells of them.
    converted = prep.cli.run_job(options, beam_arguments, audit=False)
    flags = ("minutes", "steps", "fold", "config", "backend")
    if status := step("Training", f"--data={data}", f"--output={model}", flags=flags):
        return status
    manifest, pages = read_manifest(Storage(), data), {"the scans": data}
    if manifest.test:
        words = "test", f"--model={model}", f"--data={data}", f"--output={test}"
        if status := step("Scoring the test set", *words, flags=["backend"]):
            return status
    if status := step("Exporting", "export", f"--model={model}", f"--output={export}"):
        return status
    pages |= {"the test set": test} if manifest.test else {}
    print(f"\nDone. Predict with: voxshard predict --model {export} --input SCANS --output MASKS")
    if converted == _REJECTED:
        print(f"warning: {len(manifest.rejected):,} rejected, and not trained on.", file=sys.stderr)
    for name, folder in pages.items():
        print(f"The page on {name}: {os.path.join(folder, 'report.html')}")
    print(f"Open {os.path.join(model, 'report.html')}")
    return converted


def _check(options: argparse.Namespace, beam_arguments: Sequence[str]) -> None:
    """What would else be refused only after hours of conversion."""
    from prep.storage import Storage
    from train.config.settings import read_settings

    require_local(options.folder)
    if runner_of(beam_arguments, options.workers) == DATAFLOW:
        raise UsageError("Dataflow writes to a bucket. Convert with voxshard prep, then train.")
    folder = os.path.realpath(options.folder)
    if os.path.realpath(options.input) in (folder, *parents(folder)):
        raise UsageError(
            f"{options.folder} lies in SOURCE, where its masks would be taken for cases. Give a "
            "folder outside it."
        )
    choose_backend(options.backend)
    given = {name: getattr(options, name) for name in ("minutes", "steps", "fold")}
    read_settings(Storage(), options.config, {k: v for k, v in given.items() if v is not None})


if __name__ == "__main__":
    sys.exit(main())
