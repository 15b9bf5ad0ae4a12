"""Cases that patterns name, such as `img/{case}.nii.gz`."""

import os
import re
from collections import ChainMap, Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import regex

from prep.core.findings import Finding, UsageError, first_few
from prep.io import files
from prep.sources.case import Case, Description, Source, lacking, whole_mask
from prep.sources.layouts.root import Root
from prep.sources.tree import TEST_FOLDERS, Tree, walk

_TOKEN = re.compile(r"(\{\w*\}|\*\*/|\*+|\?)")
_WILDCARDS = {"**/": "(?:[^/]+/)*", "?": "[^/]"}
_MOST_TOKENS = 12
# For one path. Unlike `re`, `regex` can give up.
_SECONDS = 0.25
_OWN_NAMES = ("case", "patient", "structure")
# Each of these is more likely meant as one of those than as a column.
_MISTAKEN_NAMES = ("id", "image", "label")


class _Key(NamedTuple):
    """What a pattern found in a path, by which a case's files find each other."""

    patient: str
    case: str
    is_test: bool
    # The values of the columns that every pattern names.
    shared: tuple[str, ...]


class _Fit(NamedTuple):
    """A file that fits a pattern, with what each name in that stands for."""

    path: str
    named: dict[str, str]


def recognises(root: Root) -> bool:
    """Tells whether a pattern holds `{case}`, `{patient}` or a column, so starts from SOURCE."""
    patterns = *root.options.image_patterns, root.options.label_pattern or ""
    return any(_has_key(pattern) or _columns_in(pattern) for pattern in patterns)


def list_cases(root: Root) -> Source:
    """Lists the cases that the user's patterns name."""
    tree = walk(root.storage, root.path, root.options.output, aliases=True)
    return list_by_patterns(tree, root.options.image_patterns, root.options.label_pattern)


def compiled(pattern: str) -> regex.Pattern[str]:
    """Compiles a pattern. A name that comes twice in it must stand for the same text."""
    parts = _TOKEN.split(pattern.replace("\\", "/").removeprefix("./").rstrip("/"))
    seen = set()
    if len(parts) // 2 > _MOST_TOKENS:
        raise UsageError(f"the pattern {pattern} has over {_MOST_TOKENS} wildcards. Use fewer.")
    for index, part in enumerate(parts):
        name = part[1:-1].lower()
        if index % 2 == 0:
            parts[index] = regex.escape(part)
        elif not part.startswith("{"):
            parts[index] = _WILDCARDS.get(part, "[^/]*")
        elif name.isidentifier() and name not in _MISTAKEN_NAMES:
            parts[index] = f"(?P={name})" if name in seen else f"(?P<{name}>[^/]+)"
            seen.add(name)
        else:
            raise UsageError(
                f"the pattern {pattern} holds {part}. Use {{case}}, {{patient}}, {{structure}}, or "
                "the name of a column, such as {site}."
            )
    return regex.compile("".join(parts), regex.IGNORECASE)


def match_path(pattern: regex.Pattern[str], path: str) -> regex.Match[str] | None:
    """Matches a path, with or without its suffix."""
    bare = os.path.join(os.path.dirname(path), files.stem(path))
    try:
        return pattern.fullmatch(bare, timeout=_SECONDS) or pattern.fullmatch(
            path, timeout=_SECONDS
        )
    except TimeoutError:
        raise UsageError(
            f"a pattern's wildcards can be tried on {path} in too many ways. Use fewer."
        ) from None


def list_by_patterns(
    tree: Tree, images: Sequence[str], label: str | None, layout: str = "patterns"
) -> Source:
    """Lists the cases that a pattern for each channel and one for the mask name."""
    patterns = [*images, *filter(None, [label])]
    if not patterns or not all(map(_has_key, patterns)):
        raise UsageError(
            "once one pattern holds {case} or {patient}, every pattern must, and so it is with a "
            "column such as {site}. An example is "
            "--image-pattern 'img/img{case}.nii.gz' --label-pattern 'label/label{case}.nii.gz'."
        )
    paths = _candidates(tree)
    columns = tuple(dict.fromkeys(name for pattern in patterns for name in _columns_in(pattern)))
    shared = [name for name in columns if all(name in _columns_in(p) for p in patterns)]
    masks = _files_fitting(tree, label, paths, shared, is_mask=True) if label else {}
    taken = {fit.path for fitting in masks.values() for fit in fitting}
    others = [path for path in paths if path not in taken]
    channels = [_files_fitting(tree, pattern, others, shared) for pattern in images]
    keys = list(channels[0] if channels else masks)
    # A pattern with only {patient} serves all of that patient's cases.
    shares = [_shared_key(by_key) for by_key in (*channels, masks)]
    covered = {shares[-1](key) for key in keys}
    keys += [key for key in masks if key not in covered]
    counts = Counter(key[:3] for key in keys)
    of_patients = Counter((case, is_test) for _, case, is_test in counts if case)
    is_prefixed = max(of_patients.values(), default=0) > 1
    is_suffixed = max(counts.values()) > 1
    cases = []
    for key in keys:
        *fitting, labels = (
            by_key.get(share(key), [])
            for by_key, share in zip((*channels, masks), shares, strict=True)
        )
        parts = [key.patient, key.case] if is_prefixed else [key.case or key.patient]
        id = "_".join(filter(None, [*parts, *(key.shared if is_suffixed else ())]))
        # Scans that only a column tells apart may be one patient's, as two phases are.
        patient = key.patient or (key.case if counts[key[:3]] > 1 else "")
        cases.append(_case(id, patient, fitting, labels, images, columns))
    names = tuple(map(_channel_name, images)) if len(images) > 1 else ()
    return Source(Description(layout, names, columns=columns), tuple(cases))


def _has_key(pattern: str) -> bool:
    return "{case}" in pattern.lower() or "{patient}" in pattern.lower()


def _columns_in(pattern: str) -> list[str]:
    return [name for name in re.findall(r"\{(\w+)\}", pattern.lower()) if name not in _OWN_NAMES]


def _candidates(tree: Tree) -> list[str]:
    """Returns the scans and DICOM files, and the folders that hold DICOM files."""
    folders = dict.fromkeys(path.rpartition("/")[0] for path in tree.maybe_dicom)
    return [
        *tree.volumes,
        *tree.maybe_dicom,
        *(folder for folder in folders if folder != tree.root),
    ]


def _files_fitting(
    tree: Tree, pattern: str, paths: Iterable[str], shared: Sequence[str], *, is_mask: bool = False
) -> dict[_Key, list[_Fit]]:
    wanted = compiled(pattern)
    by_key = defaultdict(list)
    for path in paths:
        relative = tree.relative(path)
        if (match := match_path(wanted, relative)) and _is_scan(tree, path):
            named = match.groupdict()
            is_test = any(name.lower() in TEST_FOLDERS for name in relative.split("/")[:-1])
            values = tuple(named[name] for name in shared)
            key = _Key(named.get("patient", ""), named.get("case", ""), is_test, values)
            by_key[key].append(_Fit(path, named))
    if not by_key:
        examples = first_few(map(tree.relative, tree.volumes or tree.maybe_dicom), 4)
        flag = "--label-pattern" if is_mask else "--image-pattern"
        raise UsageError(
            f"{flag} {pattern} matches no scan. It starts from {tree.root}, which holds "
            f"{examples or 'none'}."
        )
    return by_key


def _is_scan(tree: Tree, path: str) -> bool:
    if path in tree.names:
        return files.is_dicom_series(tree.storage, path, tree.names[path])
    return bool(files.suffix(path)) or files.is_dicom_file(tree.storage, path)


def _shared_key(keys: Iterable[_Key]) -> Callable[[_Key], _Key]:
    patient, case, *_ = next(iter(keys), _Key("", "", False, ()))
    return lambda key: key._replace(patient=patient and key.patient, case=case and key.case)


def _case(
    id: str,
    patient: str,
    channels: Sequence[list[_Fit]],
    masks: list[_Fit],
    patterns: Sequence[str],
    columns: Sequence[str],
) -> Case:
    labels = [(fit.named.get("structure", ""), fit.path) for fit in masks]
    named = ChainMap(*(fitting[0].named for fitting in (*channels, masks) if fitting))
    plain = [path for name, path in labels if not name]
    case = Case(
        id,
        tuple(fitting[0].path for fitting in channels) if all(channels) else (),
        (*whole_mask(next(iter(plain), None)), *(label for label in labels if label[0])),
        patient or None,
        covariates={name: named.get(name, "") for name in columns},
    )
    for pattern, fitting in zip(patterns, channels, strict=True):
        if not fitting:
            file = labels[0][1] if labels else ""
            case = case.with_fault(lacking(f"image that fits {pattern}", "Add it.", file))
    for paths in (*([fit.path for fit in fitting] for fitting in channels), plain):
        if len(paths) > 1:
            cause = f"several files fit one pattern: {first_few(map(os.path.basename, paths))}"
            remedy = "Narrow the pattern. For a file for each structure, put {structure} in it."
            case = case.with_fault(
                Finding("ambiguous-files", cause, remedy, paths[0], rejects=True)
            )
    return case


def _channel_name(pattern: str) -> str:
    fixed = (_TOKEN.sub("", files.stem(part)).strip("_-. ") for part in pattern.split("/")[::-1])
    return next(filter(None, fixed), "image").lower()
