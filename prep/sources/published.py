"""The layouts in which well-known data sets and tools publish their scans."""

import os
import re
import shlex
from dataclasses import replace
from typing import NamedTuple

from prep.findings import UsageError
from prep.scans import files
from prep.sources.case import Source
from prep.sources.patterns import compiled, list_by_patterns, match_path
from prep.sources.tree import Tree


class _Layout(NamedTuple):
    name: str
    # Found in some path of this layout, and in none of a plain folder for each case.
    sign: str
    images: tuple[str, ...]
    label: str
    # The files that have no annotation, by the layout's own rules.
    unannotated: str = "(?!)"


_LAYOUTS = (
    _Layout(
        "ACDC",
        r"(patient\d+)/\1_(4d|frame(?!01)\d+_gt)\.",
        ("**/{patient}/{case}",),
        "**/{patient}/{case}_gt",
        r"_4d\.nii",
    ),
    _Layout("BTCV", r"label/label\d+\.", ("**/img/img{case}",), "**/label/label{case}"),
    _Layout("LiTS", r"(^|/)segmentation-\d+\.", ("**/volume-{case}",), "**/segmentation-{case}"),
    _Layout("MONAI Label", r"^labels/final/", ("{case}",), "labels/final/{case}"),
    _Layout(
        "autoPET",
        r"PETCT_\w+/[^/]+/SEG\.",
        ("**/PETCT_{patient}/{case}/CTres", "**/PETCT_{patient}/{case}/SUV"),
        "**/PETCT_{patient}/{case}/SEG",
    ),
)


def list_published(tree: Tree) -> Source | None:
    paths = list(map(tree.relative, tree.volumes))
    for layout in _LAYOUTS:
        if not any(map(re.compile(layout.sign).search, paths)):
            continue
        patterns = map(compiled, (*layout.images, layout.label))
        if all(any(match_path(regex, path) for path in paths) for regex in patterns):
            kept = {
                folder: [name for name in names if not re.search(layout.unannotated, name)]
                for folder, names in tree.names.items()
            }
            return list_by_patterns(
                replace(tree, names=kept), layout.images, layout.label, layout.name
            )
    return None


def refuse_bids(tree: Tree) -> None:
    """BIDS does not say which of a subject's scans a mask is for, so the user must."""
    paths = list(map(tree.relative, tree.volumes))
    derived = [path for path in paths if re.match(r"derivatives/(.+/)?sub-[^/]+/", path)]
    mask = next((one for one in derived if re.search("seg|mask|label", files.stem(one))), None)
    if mask is None:
        return
    name = os.path.basename(mask)
    start = re.match(r"(sub-[^_]+)(_ses-[^_]+)?_", name)
    if start is None:
        return
    own = [p for p in paths if p.startswith(f"{start[1]}/") and files.stem(p).startswith(start[0])]
    if not own:
        return
    image = max(own, key=lambda path: name.startswith(files.stem(path)))
    patterns = [
        f"{folder}sub-{{patient}}/**/{{case}}_{os.path.basename(path)[start.end() :]}"
        for folder, path in (("", image), (mask[: mask.index(f"{start[1]}/")], mask))
    ]
    raise UsageError(
        f"{tree.root} is laid out as BIDS, which leaves open which scans and masks are meant. "
        f"Name them, as in --image-pattern {shlex.quote(patterns[0])} --label-pattern "
        f"{shlex.quote(patterns[1])}"
    )
