"""The layouts in which well-known data sets and tools publish their scans."""

import re
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from prep.sources.case import Source
from prep.sources.layouts.patterns import compiled, list_by_patterns, match_path
from prep.sources.layouts.root import Root


class _Published(NamedTuple):
    name: str
    # Found in some path of this layout, and in none of a plain folder for each case.
    sign: str
    images: tuple[str, ...]
    label: str | None
    # The files that have no annotation, by the layout's own rules.
    unannotated: str = "(?!)"


_PUBLISHED = (
    _Published(
        "ACDC",
        r"(patient\d+)/\1_(4d|frame(?!01)\d+_gt)\.",
        ("**/{patient}/{case}",),
        "**/{patient}/{case}_gt",
        r"_4d\.nii",
    ),
    _Published("BTCV", r"label/label\d+\.", ("**/img/img{case}",), "**/label/label{case}"),
    _Published("LiTS", r"(^|/)segmentation-\d+\.", ("**/volume-{case}",), "**/segmentation-{case}"),
    _Published("MONAI Label", r"^labels/final/", ("{case}",), "labels/final/{case}"),
    _Published(
        "autoPET",
        r"PETCT_\w+/[^/]+/SEG\.",
        ("**/PETCT_{patient}/{case}/CTres", "**/PETCT_{patient}/{case}/SUV"),
        "**/PETCT_{patient}/{case}/SEG",
    ),
)


def recognises(root: Root) -> bool:
    """Tells whether the files are named as those of a published data set."""
    return _published_as(root) is not None


def list_cases(root: Root) -> Source:
    """Lists the cases by the patterns of that data set."""
    layout = _published_as(root)
    assert layout is not None
    kept = {
        folder: [name for name in names if not re.search(layout.unannotated, name)]
        for folder, names in root.tree.names.items()
    }
    tree = replace(root.tree, names=kept)
    return list_by_patterns(tree, layout.images, layout.label, layout.name)


def _published_as(root: Root) -> _Published | None:
    paths = list(map(root.tree.relative, root.tree.volumes))

    def fits(pattern: str | None) -> bool:
        return any(map(partial(match_path, compiled(pattern)), paths)) if pattern else False

    for layout in _PUBLISHED:
        if any(map(re.compile(layout.sign).search, paths)):
            if all(map(fits, (*layout.images, layout.label))):
                return layout
            if root.contents.is_unlabelled and all(map(fits, layout.images)):
                return layout._replace(label=None)
    return None
