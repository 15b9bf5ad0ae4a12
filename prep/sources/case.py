"""What listing yields: the cases, and what SOURCE says about them all."""

import os
from collections.abc import Callable, Collection, Iterable, Sequence

import msgspec

from prep.core.findings import Finding, first_few
from prep.core.manifest import TEST as TEST
from prep.core.manifest import Origin
from prep.io.scan import ScanRef, location_of, parse_scan_ref
from prep.sources.safe_names import masked_path, masked_text
from prep.sources.spec import Entry

# The codes of the findings on what SOURCE holds besides its cases.
UNUSED_FILES = ("not-listed", "passed-over")
Structures = tuple[tuple[str, int], ...]
# For each file: the name of its one structure, or an empty text for a whole mask, and its path.
Annotations = tuple[tuple[str, str], ...]


class Pick(msgspec.Struct, frozen=True, array_like=True):
    """A label, with the folded names that become it. A numbered mask's names are its numbers."""

    value: int
    label: str
    names: tuple[str, ...]


class Choice(msgspec.Struct, frozen=True):
    """How one case's structures become labels. Of two that overlap, the later pick wins."""

    picks: tuple[Pick, ...]
    # The values that the case lacks, or has only a part of.
    unlabelled: tuple[int, ...] = ()
    by_name: bool = False
    smaller_wins: bool = False
    # For a numbered mask: whether a label that it does not hold is unlabelled, and not absent.
    is_partial: bool = False
    ignore: int | None = None
    # For a numbered mask: whether a value that no pick names is a mistake, and not background.
    is_complete: bool = False

    def unlabelled_in(self, held: Collection[int], labels: Iterable[int]) -> tuple[int, ...]:
        """Returns those of `labels` that a mask with the values `held` is not annotated for."""
        if not self.is_partial:
            return self.unlabelled
        return tuple(value for value in labels if value not in (0, self.ignore, *held))


class Case(msgspec.Struct, frozen=True):
    """One scan with its annotations. `fault` is set if listing already shows it to be unusable."""

    id: str
    images: tuple[ScanRef, ...]
    annotations: Annotations = ()
    patient: str | None = None
    fold: int | None = None
    covariates: dict[str, str] = {}
    fault: Finding | None = None
    # Each name with its number in the file, or 0. None if the mask has only numbers.
    structures: Structures | None = None
    choice: Choice | None = None
    # What another command may have called the case, having read its folders in another way.
    other_ids: tuple[str, ...] = ()
    # Parts of its paths that may identify someone. No finding shows them.
    hidden: tuple[str, ...] = ()
    # Its patient under the user's secret, to know another scan of theirs. They enter no shard.
    patient_codes: tuple[str, ...] = ()
    # Where it lies, in full. Only the user's own list shows this.
    place: str = ""
    # The DICOM registrations that link the frames of reference of its files.
    registrations: tuple[str, ...] = ()
    # Its patient in SOURCE and in the DICOM tags, to know them in another source. Never stored.
    stated_patient: str = ""
    patient_tags: tuple[str, ...] = ()

    @property
    def label(self) -> str | None:
        """The path of the first annotation that is not just one named structure, if any."""
        return next((path for name, path in self.annotations if not name), None)

    @property
    def scans(self) -> list[ScanRef]:
        """The images, then the annotations, then the registrations."""
        return [*self.images, *(path for _, path in self.annotations), *self.registrations]

    def moved(self, place: Callable[[str], str]) -> "Case":
        """Returns the case with each of its paths changed by `place`."""

        def move(image: ScanRef) -> ScanRef:
            if isinstance(image, str):
                return place(image)
            return msgspec.structs.replace(image, folder=place(image.folder))

        return msgspec.structs.replace(
            self,
            images=tuple(map(move, self.images)),
            annotations=tuple((name, place(path)) for name, path in self.annotations),
            registrations=tuple(map(place, self.registrations)),
        )

    def with_fault(self, fault: Finding) -> "Case":
        """Returns the case rejected for this fault, unless it has one already."""
        return msgspec.structs.replace(self, fault=self.fault or fault)


class Labels(msgspec.Struct, frozen=True):
    """Declared mask values. `regions` are named unions of values, as BraTS scores them."""

    names: dict[int, str]
    regions: dict[str, tuple[int, ...]] = {}
    ignore: int | None = None


class NameCount(msgspec.Struct, frozen=True):
    """A structure's name, how many cases have it, the label that it becomes, and names like it."""

    name: str
    cases: int
    label: str
    alike: tuple[str, ...] = ()


class Description(msgspec.Struct, frozen=True):
    """What SOURCE says of all its cases. A field is empty or None where it does not say."""

    layout: str
    channel_names: tuple[str, ...] = ()
    modalities: tuple[str, ...] = ()
    labels: Labels | None = None
    columns: tuple[str, ...] = ()
    warnings: tuple[Finding, ...] = ()
    names: tuple[NameCount, ...] = ()
    spec: tuple[Entry, ...] = ()
    # Whether it is a table with a column fold or split.
    has_folds: bool = False
    # The ids of cases that SOURCE holds, and that the user has left out.
    excluded: tuple[str, ...] = ()
    # As --if-absent says, if it is given.
    if_absent: str | None = None
    # What the user or an earlier conversion may call a case, with the ids that this means now.
    # It may hold patients' names, so it is never stored or shown.
    former_ids: dict[str, tuple[str, ...]] = {}
    # The excluded cases that are labelled. Unlabelled scans of their patients are still withheld.
    set_aside: tuple[Case, ...] = ()
    origin: Origin | None = None


class Source(msgspec.Struct, frozen=True):
    """The result of listing: the cases, and what holds for them all."""

    description: Description
    cases: tuple[Case, ...]
    # For the user's own list: each DICOM series in words, and each file that is not used, with why.
    series_titles: dict[str, str] = {}
    unused: tuple[tuple[str, str], ...] = ()
    # By line, the rows of --table that belong to no case, with their ids as they may be shown.
    idle_rows: dict[int, str] = {}

    def with_cases(self, cases: Sequence[Case]) -> "Source":
        """Returns a copy that has these cases."""
        return msgspec.structs.replace(self, cases=tuple(cases))

    def described(self, **changes: object) -> "Source":
        """Returns a copy with these fields of the description changed."""
        description = msgspec.structs.replace(self.description, **changes)
        return msgspec.structs.replace(self, description=description)

    def with_warnings(self, *warnings: Finding) -> "Source":
        """Returns a copy that has these warnings too."""
        return self.described(warnings=(*self.description.warnings, *warnings))


class Contents(msgspec.Struct, frozen=True):
    """What the caller takes SOURCE to hold. It settles folders that could be read in two ways."""

    has_images: bool = True
    has_masks: bool = True
    # The channels' names in lower case. Only scans without masks need them.
    channels: tuple[str, ...] = ()
    # Whether the scans are to be converted without masks.
    is_unlabelled: bool = False

    @property
    def is_stored(self) -> bool:
        """Whether the cases can become records."""
        return self.has_images and (self.has_masks or self.is_unlabelled)


class ListingOptions(msgspec.Struct, frozen=True):
    """How the user wants SOURCE to be read. Most fields are the flags of the same name."""

    layout: str | None = None
    image_patterns: tuple[str, ...] = ()
    label_pattern: str | None = None
    drop_columns: tuple[str, ...] = ()
    # The output folder, which may lie inside SOURCE and is no case.
    output: str = ""
    series: tuple[str, ...] = ()
    structures: str | None = None
    # "negative" or "unlabelled". By default a missing name is unlabelled, and a number negative.
    if_absent: str | None = None
    # From --labels, in place of those that SOURCE declares.
    labels: Labels | None = None
    # The names of a plan or a model that stands. Structures keep the values they have there.
    planned: dict[int, str] = {}
    # Those of a plan that --replan replaces. Structures keep these too, and new ones come last.
    replanned: dict[int, str] = {}
    # The folder that keeps DICOM headers. Empty if none does.
    cache: str = ""
    # The key of the patients' codes, where it is not this machine's own.
    secret: str | None = None
    # CSV columns to store although they may be personal.
    keep_columns: tuple[str, ...] = ()
    # A spreadsheet to join to the cases.
    table: str | None = None
    # A second source, whose scans need no masks.
    unlabelled: str = ""
    # Folders with the masks that such scans have been given since.
    masks: tuple[str, ...] = ()


def whole_mask(path: str | None) -> Annotations:
    """Returns the annotations of a case that has just this mask, or none."""
    return (("", path),) if path else ()


def locations_of(case: Case) -> list[str]:
    """Returns the path of each of the case's scans, which for a series is its folder."""
    annotations = (path for _, path in case.annotations)
    return [*map(location_of, case.images), *annotations, *case.registrations]


def lacking(what: str, remedy: str, file: str = "") -> Finding:
    """Returns the fault of a case that has no `what`."""
    return Finding("missing-file", f"the case has no {what}", remedy, file, rejects=True)


def without_parts(finding: Finding, hidden: Sequence[str]) -> Finding:
    """Stars out the `hidden` folders and files in a finding. A shell can still find the path."""
    path = location_of(parse_scan_ref(finding.file))
    return msgspec.structs.replace(
        finding,
        cause=masked_text(finding.cause, hidden),
        remedy=masked_text(finding.remedy, hidden),
        file=masked_path(path, hidden) + finding.file[len(path) :],
    )


def with_unused(source: Source, paths: list[str], why: str) -> Source:
    """Adds a warning that names these files, if there are any."""
    if not paths:
        return source
    cause = f"not used, being {why}: {first_few(map(os.path.basename, paths))}"
    return source.with_warnings(Finding("not-listed", cause, "Check that no scan is among them."))
