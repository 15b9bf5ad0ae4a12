"""Chooses a series where a CSV or a layout of folders names a DICOM folder that has several."""

from collections.abc import Sequence

import msgspec

from prep.findings import Finding, UsageError
from prep.sources.case import SERIES_MARK, Case, ListingOptions, Source, lacking
from prep.sources.headers import Headers
from prep.sources.series import (
    Found,
    Rule,
    hidden_parts,
    keywords_of,
    matching,
    members_of,
    parse_reference,
    sort_files,
)
from prep.sources.studies import not_one
from prep.sources.tree import walk
from prep.storage import Storage


def with_chosen_series(
    storage: Storage, source: Source, rules: Sequence[Rule], options: ListingOptions
) -> Source:
    """An image that is `FOLDER#series=…` gets its files. `rules` choose within other folders."""
    images = {image for case in source.cases if not case.fault for image in case.images}
    named = {image: parse_reference(image) for image in images if SERIES_MARK in image}
    folders = {image for image in images - named.keys() if rules and storage.is_folder(image)}
    if rules and not folders and not named:
        raise UsageError("--series chooses among DICOM series, and no image is a DICOM folder.")
    if not named and not folders:
        return source
    keywords = keywords_of([*rules, *(rule for _, _, rule in named.values() if rule)])
    headers = Headers(storage, keywords, options.cache, options.most_unread)
    paths = {
        folder: walk(storage, folder).maybe_dicom
        for folder in folders | {folder for folder, _, _ in named.values()}
    }
    headers.of([path for own in paths.values() for path in own])
    within = {folder: sort_files(headers.of(own)).series for folder, own in paths.items()}
    by_key = {(folder, one.key): one for folder, own in within.items() for one in reversed(own)}

    def choices(image: str, case: Case) -> Sequence[Found | Finding]:
        if image in named:
            folder, key, rule = named[image]
            found = by_key.get((folder, key))
            found = found and (found.narrowed(rule) if rule else found)
            return [found or lacking("such series", "List the export again.", image)]
        # A case's one folder gives all its channels. Of several folders, each has its own rule.
        own = rules
        if len(case.images) == len(rules):
            own = [rules[case.images.index(image)]]
        volumes = [one for one in within[image] if one.is_volume]
        fitting = [(rule, matching(volumes, rule)) for rule in own]
        return [not_one(series, rule, image) or series[0] for rule, series in fitting]

    def resolved(case: Case) -> Case:
        images, chosen = [], []
        for image in case.images:
            if image not in named and image not in folders:
                images.append(image)
                continue
            for one in choices(image, case):
                if isinstance(one, Finding):
                    return case.with_fault(one)
                images.append(one.reference)
                chosen.append(one)
        hidden = tuple(sorted({part for one in chosen for part in hidden_parts(one.files)}))
        return msgspec.structs.replace(
            case, images=tuple(images), series=members_of(chosen), hidden=hidden
        )

    cases = [case if case.fault else resolved(case) for case in source.cases]
    if len(rules) > 1 and len(source.description.channel_names) < len(rules):
        source = source.described(channel_names=tuple(rule.channel_name for rule in rules))
    return source.with_cases(cases)
