"""Lists scans that nobody has labelled, joins them to the labelled cases, and finds them again."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress

from msgspec.structs import replace

from prep.core.findings import Finding, UsageError, counted, first_few
from prep.core.machine import cache_folder
from prep.core.manifest import NO_MASK, TEST, Manifest, Origin
from prep.core.storage import Storage, absolute
from prep.sources.case import Case, Contents, ListingOptions, Source
from prep.sources.discover import Discovery, discover
from prep.sources.layouts.paired import CHANNEL_NUMBER
from prep.sources.safe_names import is_full_name

# Starts the id of an unlabelled scan whose own id is that of another case.
_PREFIX = "unlabelled_"
_MOST_NUMBERED = 8
# For an archive that is in no layout, such as one with a folder for each site.
_EVERY_FILE = "**/{case}.nii*"
_TAKEN_WHOLE = Finding(
    "not-listed",
    "the unlabelled source has no known layout, so each NIfTI file in it is taken for one scan",
    "If it holds other sequences too, list the right ones in a CSV.",
)


def channels_of(labelled: Source) -> tuple[str, ...]:
    """Returns the names of the channels that unlabelled scans must have. A name may be empty."""
    counts = Counter(len(case.images) for case in labelled.cases if case.images)
    count = max(counts, key=counts.__getitem__, default=1)
    names = tuple(name.lower() for name in labelled.description.channel_names)
    return names if len(names) >= count else ("",) * count


def discover_unlabelled(
    storage: Storage,
    path: str,
    options: ListingOptions,
    channels: tuple[str, ...],
    *,
    is_second: bool = True,
) -> Discovery:
    """Lists scans without their masks.

    Where they are a second source, the options that fit only the first are left out.
    """
    contents = Contents(has_masks=False, channels=channels, is_unlabelled=True)
    attempts = [options, replace(options, label_pattern=None)]
    if is_second:
        attempts.append(replace(attempts[1], layout=None, image_patterns=()))
        attempts += [replace(attempt, drop_columns=(), keep_columns=()) for attempt in attempts]
    attempts = [attempt for n, attempt in enumerate(attempts) if attempt not in attempts[:n]]
    last = attempts[-1]
    if len(channels) == 1 and not (last.layout or last.image_patterns or last.series):
        attempts.append(replace(last, image_patterns=(_EVERY_FILE,)))
    for attempt in attempts:
        with suppress(UsageError):
            listed = discover(storage, path, attempt, contents)
            cases = listed.source.cases
            if 2 * sum(bool(case.fault) for case in cases) <= len(cases):
                if attempt.image_patterns == (_EVERY_FILE,):
                    listed = listed._replace(source=listed.source.with_warnings(_TAKEN_WHOLE))
                return _as_unlabelled(listed, channels)
    # None fits, so the plainest attempt names the fault.
    return _as_unlabelled(discover(storage, path, last, contents), channels)


def discover_alone(storage: Storage, options: ListingOptions) -> tuple[Discovery, tuple[str, ...]]:
    """Lists unlabelled scans whose channels no labelled case shows. Also returns those."""
    channels: tuple[str, ...] = ("",) * max(1, len(options.series), len(options.image_patterns))
    listed = discover_unlabelled(storage, options.unlabelled, options, channels, is_second=False)
    numbered = [CHANNEL_NUMBER.fullmatch(case.id) for case in listed.source.cases]
    counts = Counter(Counter(name[1] for name in numbered if name).values())
    # Where several scans each have the same few numbers, those are nnU-Net's channels.
    if all(numbered) and counts.total() > 1 and counts.most_common(1)[0][0] <= _MOST_NUMBERED:
        channels = ("",) * counts.most_common(1)[0][0]
        listed = discover_unlabelled(
            storage, options.unlabelled, options, channels, is_second=False
        )
    return listed, channels


def without_masks(source: Source) -> Source:
    """Takes the masks from the rows that a table calls unlabelled, and warns of any."""
    masked = [case.id for case in source.cases if case.fold == NO_MASK and case.annotations]
    if not masked:
        return source
    cases = [replace(c, annotations=()) if c.fold == NO_MASK else c for c in source.cases]
    cause = f"the masks of {first_few(masked)} are not used, as their split is unlabelled"
    warning = Finding("not-listed", cause, "Empty that cell to train on a mask.")
    return source.with_cases(cases).with_warnings(warning)


def joined(source: Source, unlabelled: Source, labelled_before: Collection[str]) -> Source:
    """Adds the unlabelled scans that `source` does not list with a mask.

    A case that lacks its mask gives way to its unlabelled self, unless it has a fold or was
    `labelled_before`: then the mask is missing.
    """
    offered = {case.images for case in unlabelled.cases if case.images}
    cases = [
        case
        for case in source.cases
        if case.annotations
        or case.images not in offered
        or case.fold is not None
        or case.id in labelled_before
    ]
    images = {case.images for case in cases if case.images}
    ids = {case.id for case in cases}
    taken = ids | {case.id for case in unlabelled.cases}
    renamed = {}
    columns = source.description.columns
    for case in unlabelled.cases:
        if case.images not in images:
            id = case.id
            while id in (ids if id == case.id else taken):
                id = _PREFIX + id
            renamed[case.id] = id
            covariates = {
                name: case.covariates[name] for name in columns if name in case.covariates
            }
            cases.append(replace(case, id=id, covariates=covariates))
    former = dict(source.description.former_ids)
    for name, meant in unlabelled.description.former_ids.items():
        now = (renamed[id] for id in meant if id in renamed)
        former[name] = tuple(dict.fromkeys((*former.get(name, ()), *now)))
    return (
        source.with_cases(sorted(cases, key=lambda case: case.id))
        .described(
            former_ids={name: now for name, now in former.items() if now and name not in taken}
        )
        .with_warnings(*unlabelled.description.warnings)
    )


def origin_of(
    table: str, options: ListingOptions, channels: tuple[str, ...], cases: Sequence[Case]
) -> Origin:
    """Notes how the unlabelled `cases` were listed, with no path that may name a patient."""
    hidden = {part for case in cases for part in case.hidden}

    def shown(path: str) -> str:
        names_someone = any(part in hidden or is_full_name(part) for part in path.split("/"))
        return "" if names_someone else path

    return Origin(
        shown(table),
        shown(options.unlabelled),
        options.layout,
        options.image_patterns,
        options.label_pattern,
        options.series,
        options.drop_columns,
        channels,
    )


def original_cases(
    storage: Storage, manifest: Manifest, source: str | None = None
) -> dict[str, Case]:
    """Lists a data set's unlabelled scans again, and returns those that are still there by id.

    `source` is where they lie, if not where they were converted from.
    """
    origin = manifest.origin or Origin()
    paths = [absolute(source)] if source else filter(None, (origin.unlabelled, origin.table))
    options = ListingOptions(
        layout=origin.layout,
        image_patterns=origin.image_patterns,
        label_pattern=origin.label_pattern,
        series=origin.series,
        drop_columns=origin.drop_columns,
        cache=cache_folder(),
    )
    found: dict[str, Case] = {}
    for path in paths:
        if source or storage.is_file(path) or storage.is_folder(path):
            cases = discover_unlabelled(storage, path, options, origin.channels).source.cases
            found = {_PREFIX + case.id: case for case in cases} | found
            found |= {case.id: case for case in cases}
    ids = (id for shard in manifest.unlabelled for id in shard.cases)
    if originals := {id: replace(found[id], id=id) for id in ids if id in found}:
        return originals
    where = source or origin.unlabelled or origin.table
    cause = f"are not in {where}" if where else "lie where the data set does not record"
    raise UsageError(f"the unlabelled scans {cause}. Name their folder or CSV with --unlabelled.")


def _as_unlabelled(listed: Discovery, channels: Sequence[str]) -> Discovery:
    """Marks the cases, puts named channels in the given order, and leaves out a test set."""
    source = listed.source
    named = [name.lower() for name in source.description.channel_names]
    is_named = len(set(named)) > 1 and sorted(named) == sorted(channels)
    cases = []
    for case in source.cases:
        images = case.images
        if is_named and len(images) == len(set(named)):
            images = tuple(images[named.index(name)] for name in channels)
        if case.fold != TEST:
            cases.append(replace(case, images=images, annotations=(), fold=NO_MASK))
    if tests := [case.id for case in source.cases if case.fold == TEST]:
        cause = (
            f"the unlabelled source has a test set, which is not used: "
            f"{counted(len(tests), 'scan')}, {first_few(tests)}"
        )
        source = source.with_warnings(Finding("not-listed", cause, "Move any that may train."))
    return listed._replace(source=listed.masked(source.with_cases(cases)))
