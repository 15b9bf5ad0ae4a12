"""A folder for each case, as BraTS and KiTS are published."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase

from prep.findings import Finding, UsageError, first_few
from prep.scans import files
from prep.sources.case import Case, Description, ListingOptions, Source, lacking
from prep.sources.paired import not_looked_into, passed_over, scans_in
from prep.storage import Storage

_MASK_WORD = re.compile(r"(?:^|[^a-z])(?:seg|segmentation|masks?|labels?|gt|truth)(?:$|[^a-z])")
_MAX_DEPTH = 4


@dataclass(frozen=True)
class CaseFolder:
    path: str
    scans: list[str]
    fault: Finding | None = None
    unused_folders: tuple[str, ...] = ()

    @property
    def id(self) -> str:
        return os.path.basename(self.path)

    def role(self, scan: str) -> str:
        """A file's name without the case's id: `flair` for `BraTS_001_flair.nii.gz`."""
        id = re.escape(self.id)
        name = re.sub(rf"^{id}(?![^\W_])|(?<![^\W_]){id}$", "", files.stem(scan))
        return name.strip("_-. ") or "image"


def case_folders(storage: Storage, root: str, output: str, depth: int = 1) -> Iterator[CaseFolder]:
    """Folders that only group other folders, such as BraTS's HGG and LGG, are looked into."""
    for name in storage.list(root).folders:
        path = os.path.join(root, name)
        if files.is_clutter(name) or path == output:
            continue
        try:
            scans = _scans_of_case(storage, path)
        except PermissionError as error:
            yield CaseFolder(path, [], files.unreadable(error).finding)
            continue
        deeper = not scans and depth < _MAX_DEPTH
        inner = list(case_folders(storage, path, output, depth + 1)) if deeper else []
        if any(folder.scans for folder in inner):
            yield from inner
        elif scans or not output.startswith(path + os.sep):
            unused = passed_over(storage, path, {*scans, output}) if scans else ()
            yield CaseFolder(path, scans, unused_folders=tuple(unused))


def _scans_of_case(storage: Storage, path: str) -> list[str]:
    """DICOM slices that lie beside their mask make the case's folder itself a scan."""
    scans = scans_in(storage, path)
    slices = {scan for scan in scans if files.suffix(scan) in files.DICOM_SUFFIXES}
    if len(slices) != 1 and files.is_dicom_series(storage, path, storage.list(path).files):
        return [path, *(scan for scan in scans if scan not in slices)]
    return scans


def list_folders(folders: list[CaseFolder], options: ListingOptions) -> Source:
    roles = Counter(
        role.lower() for folder in folders for role in set(map(folder.role, folder.scans))
    )
    # A file that few cases have is a stray; one that most have is missing from the others.
    filled = sum(bool(folder.scans) for folder in folders)
    usual = sorted(role for role, count in roles.items() if 2 * count >= filled)
    label = _label_matcher(usual, options)
    channels = _channel_matchers(folders, usual, label, options)
    cases = [_case(folder, channels, label, options.needs_labels) for folder in folders]
    warnings = list(not_looked_into([path for one in folders for path in one.unused_folders]))
    if not options.image_patterns:
        used = {matcher.role for matcher in (*channels, label) if matcher}
        strays = [role for role in roles if role not in used and role not in usual]
        if strays and options.needs_labels:
            cause = f"files that most cases lack are not used: {first_few(sorted(strays))}"
            warnings.append(
                Finding("not-listed", cause, "Choose the channels with --image-pattern.")
            )
    names = tuple(matcher.name for matcher in channels)
    return Source(Description("folder per case", names, warnings=tuple(warnings)), tuple(cases))


@dataclass(frozen=True)
class _Matcher:
    """Picks a case's file by its role, or by the user's pattern."""

    role: str = ""
    pattern: str = ""

    @property
    def name(self) -> str:
        return self.role or files.stem(self.pattern).strip("*_-. ") or "image"

    def pick(self, folder: CaseFolder) -> list[str]:
        if self.pattern:
            pattern = self.pattern.lower()
            return [p for p in folder.scans if fnmatchcase(os.path.basename(p).lower(), pattern)]
        return [path for path in folder.scans if folder.role(path).lower() == self.role]


def _label_matcher(usual: list[str], options: ListingOptions) -> _Matcher | None:
    if options.label_pattern:
        return _Matcher(pattern=options.label_pattern)
    masks = [role for role in usual if _MASK_WORD.search(role)]
    if len(masks) == 1:
        return _Matcher(masks[0])
    if options.needs_labels:
        raise UsageError(
            f"the case folders hold {first_few(usual, 12) or 'files with no name in common'}, and "
            f"{'several' if masks else 'none'} of these look like the mask. Name the files with "
            f"--image-pattern and --label-pattern, as in --label-pattern '*{[*masks, 'seg'][0]}*'."
        )
    return None


def _channel_matchers(
    folders: list[CaseFolder], usual: list[str], label: _Matcher | None, options: ListingOptions
) -> list[_Matcher]:
    if options.image_patterns:
        return [_Matcher(pattern=pattern) for pattern in options.image_patterns]
    masks = {
        folder.role(path).lower()
        for folder in folders
        for path in (label.pick(folder) if label else ())
    }
    roles = [role for role in usual if role not in masks and not _MASK_WORD.search(role)]
    if not roles:
        raise UsageError(
            "the case folders have no image name in common. Name it with --image-pattern."
        )
    return [_Matcher(role) for role in roles]


def _case(
    folder: CaseFolder, channels: list[_Matcher], label: _Matcher | None, needs_label: bool
) -> Case:
    if folder.fault:
        return Case(folder.id, (), fault=folder.fault)
    masks = label.pick(folder) if label else []
    wanted = [
        (f"{one.name} image", [p for p in one.pick(folder) if p not in masks]) for one in channels
    ]
    for what, found in [*wanted, ("mask", masks)] if needs_label else wanted:
        if not found:
            fault = lacking(
                what, "Add the file, or move the folder out of the source.", folder.path
            )
            return Case(folder.id, (), masks[0] if len(masks) == 1 else None, fault=fault)
        if len(found) > 1:
            cause = f"several files could be the {what}: {first_few(map(os.path.basename, found))}"
            remedy = "Remove one, or narrow --image-pattern and --label-pattern."
            return Case(
                folder.id,
                (),
                fault=Finding("ambiguous-files", cause, remedy, folder.path, rejects=True),
            )
    return Case(folder.id, tuple(found[0] for _, found in wanted), masks[0] if masks else None)
