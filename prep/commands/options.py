"""The flags of `python -m prep`, and those that it shares with the other commands."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from msgspec.structs import replace

from prep.commands.shell import REJECTED, RUNNING, SOURCE, at_least, flag
from prep.core.machine import cache_folder
from prep.core.text import comma_list

if TYPE_CHECKING:
    from prep.sources.case import ListingOptions

SOURCES = "a DICOM export, a Decathlon or nnU-Net raw folder, a folder per case, or a CSV"
CLUSTER_HELP = """on a cluster (docs/cluster.md); these and any further options go to Beam:
  --runner DaskRunner   start --workers processes on this machine
  --dask_client_address tcp://HOST:PORT, or --dask_scheduler_file FILE
                        with that runner, join a cluster that is running"""
_BAD_CASES, _PLAN, _COLUMNS = "bad cases", "labels, folds and the plan", "a CSV's columns"


@dataclass(frozen=True)
class OverwriteOptions:
    """The flag of every command that writes results."""

    overwrite: bool = flag(
        "replace files that this command did not write, or that were changed since",
        default=False,
        group=RUNNING,
    )


@dataclass(frozen=True)
class RejectionOptions:
    """The flag of every command that sets bad cases aside and goes on."""

    max_rejected: int = flag(
        "exit with 3 if more cases are rejected; default: 0",
        "N",
        0,
        type=at_least(0),
        group=RUNNING,
    )

    def status(self, rejected: int) -> int:
        """Returns the exit status of a command that has rejected this many cases."""
        return REJECTED if rejected > self.max_rejected else 0


@dataclass(frozen=True)
class BeamOptions:
    """The words that no flag takes. They go to Beam, which knows runners and buckets."""

    beam_arguments: tuple[str, ...] = ()


@dataclass(frozen=True)
class WorkerOptions(BeamOptions):
    """The flags of a command that runs a Beam graph."""

    workers: int | None = flag(
        "default: the cores, as far as memory allows; on Dataflow, the most machines",
        "N",
        type=at_least(1),
    )


@dataclass(frozen=True)
class SourceOptions:
    """The flags that say how to find the scans in SOURCE."""

    layout: str | None = flag(
        "only needed when the layout is ambiguous",
        choices=("paired", "folders", "scans", "dicom"),
        group=SOURCE,
    )
    image_patterns: tuple[str, ...] = flag(
        "a channel's file in a case's folder, as '*_t1.nii.gz', or in SOURCE, as "
        "'{site}/{patient}/{case}_t1.nii.gz'; one for each channel",
        "PATTERN",
        (),
        name="--image-pattern",
        action="append",
        group=SOURCE,
    )
    label_pattern: str | None = flag(
        "the mask's file likewise, or one for each structure, as 'masks/{structure}.nii.gz'",
        "PATTERN",
        group=SOURCE,
    )
    series: tuple[str, ...] = flag(
        "a channel's DICOM series, as Modality=CT or 'Modality=MR&SeriesDescription=*t2*'",
        "TAG=PATTERN",
        (),
        action="append",
        group=SOURCE,
    )
    table: str | None = flag(
        "a spreadsheet whose columns, such as site, are joined to the scans by case or patient",
        "FILE.csv",
        group=SOURCE,
    )
    align: bool = flag(
        "resample a mask or channel that lies on another grid, by world position",
        default=False,
        group=SOURCE,
    )

    def listing(self) -> "ListingOptions":
        """Returns these flags as listing takes them."""
        from prep.sources.case import ListingOptions

        return ListingOptions(
            layout=self.layout,
            image_patterns=self.image_patterns,
            label_pattern=self.label_pattern,
            series=self.series,
            table=self.table,
            cache=cache_folder(),
        )


@dataclass(frozen=True)
class AnnotatedSourceOptions(SourceOptions):
    """The flags that say how to find the scans in SOURCE, and which labels their masks hold."""

    structures: str | None = flag(
        "the labels, as 'liver,kidney=kidney_left+kidney_right,tumour=GTV*' or "
        "'spleen=1,kidney=2+3', or a file with that; default: all",
        "SPEC",
    )
    if_absent: str | None = flag(
        "what a label is in a case that lacks it; unlabelled counts in no loss and no score; "
        "default: unlabelled for named structures, negative for numbered masks",
        choices=("unlabelled", "negative"),
        group=SOURCE,
    )

    def listing(self) -> "ListingOptions":
        return replace(super().listing(), structures=self.structures, if_absent=self.if_absent)


@dataclass(frozen=True)
class ConvertOptions(OverwriteOptions, RejectionOptions, WorkerOptions, AnnotatedSourceOptions):
    """The flags of `prep` and `check`. All but `max_rejected` are arguments of `prep.convert`."""

    source: str | None = flag(SOURCES, "SOURCE", name="--input")
    output: str = flag("the folder to write", "DATA", required=True)
    unlabelled: str | None = flag(
        "scans with no masks, in any layout, which training learns from too", "SOURCE"
    )
    masks: tuple[str, ...] = flag(
        "masks that you drew or corrected for those scans, in the --output of suggest",
        "DIR",
        (),
        action="append",
    )
    accept: tuple[str, ...] = flag(
        "cases that are right as they are, though the audit warns; later runs remember them",
        "ID",
        (),
        nargs="+",
        action="extend",
        group=_BAD_CASES,
    )
    exclude: tuple[str, ...] = flag(
        "cases to leave out; later runs remember them",
        "ID",
        (),
        nargs="+",
        action="extend",
        group=_BAD_CASES,
    )
    labels: str | None = flag(
        'JSON such as {"1": "liver", "2": "tumour"}; default: the values in the masks',
        "FILE",
        group=_PLAN,
    )
    modality: tuple[str, ...] = flag(
        "CT or any other name; one, or one for each channel: CT,MRI",
        "M",
        (),
        type=comma_list,
        group=_PLAN,
    )
    splits: str | None = flag(
        "folds, as in nnU-Net's splits_final.json; default: five, by patient", "FILE", group=_PLAN
    )
    test_fraction: float | None = flag(
        "draw this share of the patients as a test set, such as 0.2; later runs keep and extend it",
        "F",
        type=float,
        group=_PLAN,
    )
    stratify: str | None = flag(
        "balance the test set and the folds by this column", "COLUMN", group=_PLAN
    )
    plan: str | None = flag(
        "apply this plan.json, such as another cohort's", "FILE", group=_PLAN, exclusive="plan"
    )
    replan: bool = flag(
        "derive a new plan in place of the output folder's",
        default=False,
        group=_PLAN,
        exclusive="plan",
    )
    drop_columns: tuple[str, ...] = flag(
        "columns to keep out of the records", "A,B", (), type=comma_list, group=_COLUMNS
    )
    keep_columns: tuple[str, ...] = flag(
        "columns to store in the records although they may be personal",
        "A,B",
        (),
        type=comma_list,
        group=_COLUMNS,
    )


@dataclass(frozen=True)
class ListOptions(OverwriteOptions, BeamOptions, AnnotatedSourceOptions):
    """The flags of `list`."""

    source: str = flag(SOURCES, "SOURCE", name="--input", required=True)
    output: str = flag("the table to write", "FILE.csv", required=True)


@dataclass(frozen=True)
class DataOptions:
    """The flag of every command that reads a converted data set."""

    data: str = flag("a data set that prep has converted", "DATA", required=True)


@dataclass(frozen=True)
class UpkeepOptions(BeamOptions, DataOptions):
    """The flags of `verify` and `prune`."""


@dataclass(frozen=True)
class ExtractOptions(OverwriteOptions, UpkeepOptions):
    """The flags of `extract`."""

    case: str = flag("its id, as in the report", "ID", required=True)
    output: str = flag("gets image.nii.gz and label.nii.gz", "DIR", required=True)
