"""Finds a file for each structure, in a case's folder or in one below it."""

import os
import re
from collections.abc import Callable, Sequence

from prep.core.storage import Storage
from prep.io import files
from prep.sources.layouts.case_folders import without_id
from prep.sources.layouts.patterns import compiled, match_path
from prep.sources.layouts.root import Root
from prep.sources.tree import walk

_MASK = r"seg|segmentation|masks?|labels?|gt|truth"
MASK_WORD = re.compile(rf"(?:^|[^a-z])(?:{_MASK})(?:$|[^a-z])")
_AFFIX = re.compile(rf"^(?:{_MASK})[\W_]+|[\W_]+(?:{_MASK})$", re.IGNORECASE)
MASK_FOLDER = re.compile(rf"(?:{_MASK}|segs|segmentations|structures|rois|contours)", re.I)
IMAGE_WORD = re.compile(
    r"(?:^|[^a-z])(?:c?ct(?:a|res)?|cbct|mri?|t[12](?:w|c|ce|gd|star)?(?!\d)|flair|dwi|adc|pet?|pt|suv|dose|us|"
    r"im(?:g|age|aging)|volume|scan)(?:$|[^a-z])"
)
# What tells several whole masks of one scan apart, and so is no structure.
_VERSION_WORD = re.compile(
    r"\d*|v\d+|(?:rater|reader|observer|expert|annotator|r)[\W_]*\w?|"
    r"old|new|final|manual|auto\w*|corrected|orig\w*|copy"
)
# From a case's folder to its files, each with the name of its structure.
MaskFinder = Callable[[str], list[tuple[str, str]]]


def without_mask_word(role: str) -> str:
    """Returns `liver` for `mask_liver` or `liver_seg`."""
    return _AFFIX.sub("", role)


def mask_finder(
    root: Root, folders: Sequence[str], usual: Sequence[str], rare: Sequence[str]
) -> MaskFinder | None:
    """Tells where the structures' files lie. Returns None if a case's one mask is in its folder.

    Most cases have files with the `usual` roles, and few have those with the `rare` ones.
    """
    storage, options = root.storage, root.options

    def volumes(folder: str) -> list[str]:
        names = files.scan_names(storage.list(folder).files)
        return [f"{folder}/{n}" for n in names if files.suffix(n) not in files.DICOM_SUFFIXES]

    def below(folder: str) -> list[tuple[str, str]]:
        inner = filter(MASK_FOLDER.fullmatch, storage.list(folder).folders)
        return named_structures(
            folder, [path for name in inner for path in volumes(f"{folder}/{name}")]
        )

    def beside(is_mask: Callable[[str], object]) -> MaskFinder:
        return lambda folder: named_structures(
            folder, [p for p in volumes(folder) if is_mask(_role(p, folder).lower() or "image")]
        )

    if pattern := options.label_pattern:
        return _by_pattern(storage, pattern) if "/" in pattern or "{" in pattern else None
    masks = [role for role in usual if MASK_WORD.search(role)]
    # A plan that numbers its labels was made when only the usual mask was read.
    if options.planned.get(1) != "label 1":
        masks += filter(MASK_WORD.search, rare)
    images = [role for role in usual if role not in masks and IMAGE_WORD.search(role)]
    if masks:
        names = list(map(without_mask_word, masks))
        are_structures = len(masks) > 1 and not any(
            MASK_WORD.search(name) or IMAGE_WORD.search(name) or _VERSION_WORD.fullmatch(name)
            for name in names
        )
        if are_structures or set(masks) & set(usual):
            return beside(MASK_WORD.search) if are_structures else None
    if any(map(_may_be_read(below), folders[:50])):
        return below
    is_open = not options.image_patterns and (
        root.contents.has_masks or set(root.contents.channels) == set(images)
    )
    if is_open and 0 < len(images) < len(usual):
        return beside(lambda role: not IMAGE_WORD.search(role))
    return None


def _may_be_read(find: MaskFinder) -> Callable[[str], bool]:
    def has_files(folder: str) -> bool:
        try:
            return bool(find(folder))
        except PermissionError:  # Its case is rejected by name.
            return False

    return has_files


def _role(path: str, folder: str) -> str:
    return without_id(path, os.path.basename(folder))


def named_structures(folder: str, paths: Sequence[str]) -> list[tuple[str, str]]:
    """Names each file's structure. One that is only called mask, or has names, is a whole mask."""

    def name(path: str) -> str:
        bare = without_mask_word(_role(path, folder))
        return "" if files.annotation_suffix(path) or MASK_FOLDER.fullmatch(bare) else bare

    return [(name(path), path) for path in paths]


def _by_pattern(storage: Storage, pattern: str) -> MaskFinder:
    regex = compiled(pattern)

    def find(folder: str) -> list[tuple[str, str]]:
        tree = walk(storage, folder)
        paths = (*tree.volumes, *tree.maybe_dicom)
        fitting = {
            path: match for path in paths if (match := match_path(regex, tree.relative(path)))
        }
        if "structure" in regex.groupindex:
            return [(match["structure"], path) for path, match in fitting.items()]
        is_each = "*" in os.path.basename(pattern) and set(fitting) <= set(tree.volumes)
        return (
            named_structures(folder, list(fitting)) if is_each else [("", path) for path in fitting]
        )

    return find
