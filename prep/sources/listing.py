"""Lists SOURCE for conversion, for prediction or for scoring, and checks what each requires."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from prep.core.advice import as_typed
from prep.core.findings import Finding, UsageError, first_few
from prep.core.limits import MAX_LABELS
from prep.core.manifest import NO_MASK
from prep.core.storage import Storage
from prep.sources.case import Case, Contents, Description, ListingOptions, Source, lacking
from prep.sources.discover import Discovery, discover
from prep.sources.headers import Headers
from prep.sources.joined import without_case
from prep.sources.labels import NEW_PLAN, with_labels
from prep.sources.new_masks import labelled_apart, with_new_masks
from prep.sources.spec import Entry, read_spec
from prep.sources.unlabelled import (
    channels_of,
    discover_alone,
    discover_unlabelled,
    joined,
    origin_of,
    without_masks,
)


def list_source(
    storage: Storage,
    path: str,
    options: ListingOptions,
    *,
    limits_labels: bool = True,
    labelled_before: Collection[str] = (),
) -> Source:
    """Lists scans for conversion. A case that lacks its image, or a mask that is due, has a fault.

    `path` is empty if there are only the scans of `options.unlabelled`.
    """
    spec = _spec_of(storage, options)
    listed = _discover_both(storage, path, options, labelled_before)
    given, drafted = with_new_masks(
        listed.source, spec, listed.headers, [*filter(None, options.masks)]
    )
    every = given.cases
    cases = [_require_image(_require_mask(case)) for case in every if case.fold != NO_MASK]
    source = labelled_apart(
        given.with_cases(cases), drafted, spec if cases else (), listed.headers, options
    )
    if options.planned and _labels_are_inferred(listed.source, source, options):
        _require_in_plan(source.description)
    if limits_labels:
        _require_few_labels(source.description)
    unlabelled = [_require_image(case) for case in every if case.fold == NO_MASK]
    return listed.masked(source.with_cases([*source.cases, *unlabelled]))


def list_scans(
    storage: Storage, path: str, options: ListingOptions, channel_names: Sequence[str]
) -> Source:
    """Lists the scans that a model with these channels is to segment. They need no masks."""
    channels = tuple(name.lower() for name in channel_names)
    listed = discover(storage, path, options, Contents(has_masks=False, channels=channels))
    return listed.masked(listed.source)


def list_truth(storage: Storage, path: str, options: ListingOptions) -> Source:
    """Lists true masks for scoring. They need no images."""
    listed = discover(storage, path, options, Contents(has_images=False))
    cases = [_require_mask(case) for case in listed.source.cases if case.fold != NO_MASK]
    return listed.masked(label_truth(storage, listed.source.with_cases(cases), options))


def label_truth(storage: Storage, listed: Source, options: ListingOptions) -> Source:
    """Gives true masks their labels, and warns if the predictions' values have to be assumed."""
    headers = Headers(storage, (), options.cache)
    source = with_labels(listed, _spec_of(storage, options), headers, options)
    _require_few_labels(source.description)
    labels = source.description.labels
    if not labels or options.planned or not _labels_are_inferred(listed, source, options):
        return source
    taken = first_few((f"{value} for {name}" for value, name in labels.names.items() if value), 12)
    cause = f"the predictions' values are taken as {taken}"
    remedy = "If not so, give their order in --structures."
    return source.with_warnings(Finding("mask-values", cause, remedy))


def _discover_both(
    storage: Storage, path: str, options: ListingOptions, labelled_before: Collection[str]
) -> Discovery:
    """Lists SOURCE and the unlabelled source as one."""
    if path:
        listed = discover(storage, path, options, Contents())
        channels = channels_of(listed.source)
    else:
        listed, channels = discover_alone(storage, options)
    source = without_masks(listed.source)
    table = path if any(case.fold == NO_MASK for case in source.cases) else ""
    if path and options.unlabelled:
        scans = discover_unlabelled(storage, options.unlabelled, options, channels)
        source = joined(source, scans.source, labelled_before)
        idle = {line: id for line, id in source.idle_rows.items() if line in scans.source.idle_rows}
        source = replace(source, idle_rows=idle)
    if options.unlabelled:
        source = without_case(source, options.table)
    if unlabelled := [case for case in source.cases if case.fold == NO_MASK]:
        source = source.described(origin=origin_of(table, options, channels, unlabelled))
    return listed._replace(source=source)


def _spec_of(storage: Storage, options: ListingOptions) -> tuple[Entry, ...]:
    return () if options.structures is None else read_spec(storage, options.structures)


def _labels_are_inferred(listed: Source, labelled: Source, options: ListingOptions) -> bool:
    """Tells whether the labels come from the structures' names, as nobody has declared any."""
    is_declared = labelled.description.spec or options.labels or listed.description.labels
    return not is_declared and labelled.description.labels is not None


def _require_mask(case: Case) -> Case:
    if case.annotations:
        return case
    remedy = "Annotate the scan and add its mask, or leave the case out."
    return case.with_fault(lacking("mask", remedy, str(case.images[0]) if case.images else ""))


def _require_image(case: Case) -> Case:
    return case if case.images else case.with_fault(lacking("image", "List its images."))


def _require_in_plan(description: Description) -> None:
    if new := sorted(entry.name for entry in description.names if not entry.label):
        raise UsageError(
            f"the plan lacks the structures {first_few(new, 20)}. Choose with --structures which "
            f"to use. Otherwise: {NEW_PLAN}"
        )


def _require_few_labels(description: Description) -> None:
    count = len(description.labels.names) - 1 if description.labels and description.names else 0
    if count >= MAX_LABELS:
        raise UsageError(
            f"the annotations name {count:,} structures, over the limit of {MAX_LABELS - 1}. "
            f"Choose some with --structures; `{as_typed('voxshard list')}` shows them."
        )
