"""Scans without masks, as prediction gets them."""

import os
from collections import defaultdict
from collections.abc import Sequence

from prep.scans import files
from prep.sources.case import Case, Description, Source
from prep.sources.paired import CHANNEL_NUMBER, group_channels
from prep.sources.series import Sorted


def list_plain(paths: Sequence[str], channels: int) -> Source:
    """`_0001` is a channel only if the files cannot be a numbered cohort."""
    numbers = defaultdict(list)
    for path in paths:
        if named := CHANNEL_NUMBER.fullmatch(files.stem(path)):
            numbers[named[1]].append((int(named[2]), path))
    nnunet_style = any(
        min(found)[0] == 0 and max(found)[0] < channels for found in numbers.values()
    )
    grouped = {
        p
        for found in numbers.values()
        if nnunet_style and max(found)[0] < channels
        for _, p in found
    }
    cases = [Case(files.stem(path), (path,)) for path in paths if path not in grouped]
    for case in group_channels(sorted(grouped), channels):
        # A lone _0000 file may hold every channel; its header decides.
        lone = len(case.images) == 1 and files.stem(case.images[0]).endswith("_0000")
        cases.append(Case(case.id, case.images) if lone else case)
    return Source(Description("plain scans"), tuple(cases))


def loose_series(root: str, found: Sorted) -> list[Case]:
    """The series whose slices lie in `root` itself, among other scans."""
    series = [one for one in found.series if not one.header.is_multiframe and one.is_volume]
    name = os.path.basename(root)
    return [
        Case(
            name if len(series) == 1 else f"{name}-{one.key}", (one.reference,), series=one.members
        )
        for one in series
    ]


def is_faithful(source: Source, found: Sorted, channels: int) -> bool:
    """Whether the folders, taken for scans, leave out no series and mix no two studies.

    A folder that is faulty in another way is rejected by name, like any bad scan.
    """
    within, volumes = defaultdict(list), [one for one in found.series if one.is_volume]
    for one in volumes:
        for place in {one.reference, one.folder}:
            within[place].append(one)
    images = [image for case in source.cases for image in case.images]
    annotated = {place for path in found.annotations for place in (path, os.path.dirname(path))}
    named = {*images, *(one.label for one in source.cases)}
    faulty = {one.fault.file for one in source.cases if one.fault}
    return (
        bool(images)
        and len(source.description.channel_names) <= channels
        and all(len({one.study for one in within[image]}) < 2 for image in images)
        and not any(len(within[image]) == 1 and within[image][0].members for image in images)
        and all(within[image] or image not in annotated for image in images)
        and all(
            named & {one.reference, one.folder} or os.path.dirname(one.folder) in faulty
            for one in volumes
        )
    )
