"""`voxshard suggest`: says which unlabelled scans to label next."""

import sys
from dataclasses import dataclass

import train.cli
from prep.commands.options import DataOptions
from prep.commands.shell import RUNNING, Command, at_least, flag
from train.options import InferenceOptions


@dataclass(frozen=True)
class SuggestOptions(DataOptions, InferenceOptions):
    """The flags of `suggest`."""

    model: tuple[str, ...] = flag(
        "a run, a cross-validation or an export; without one, typical and varied scans are picked",
        "MODEL",
        (),
        action="append",
    )
    count: int = flag("how many scans to pick", "N", required=True, type=at_least(1))
    output: str = flag("gets suggested.csv, and the model's drafts", "DIR", required=True)
    formats: tuple[str, ...] = flag(
        "of the drafts; repeat it for several; default: nifti, and for DICOM also rtstruct",
        default=(),
        name="--format",
        action="append",
        choices=("nifti", "seg.nrrd", "dicom-seg", "rtstruct"),
    )
    unlabelled: str | None = flag(
        "where the unlabelled scans are, if they have moved", "SOURCE", group=RUNNING
    )


def _suggest(options: SuggestOptions) -> int:
    from train.predict.drafts import write_suggestions

    write_suggestions(
        options.data,
        options.model,
        options.count,
        options.output,
        train.cli.run_options_of(options),
        formats=options.formats,
        moved_to=options.unlabelled,
        overwrite=options.overwrite,
    )
    return 0


SUGGEST = Command(
    _suggest,
    SuggestOptions,
    "pick the unlabelled scans that are most worth labelling, and draft their masks",
    "--data data --model run --count 5 --output masks",
)

if __name__ == "__main__":
    sys.exit(SUGGEST.main(None, "python -m pipelines.suggest"))
