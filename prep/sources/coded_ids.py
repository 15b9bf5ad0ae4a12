"""Gives a coded id to each case whose own may identify someone, and marks what its paths hide.

With DICOM, a name stays only if it is known to be safe. Other scans have been named by the user,
so there a name goes only if it is a folder's and reads as a person's.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import msgspec
import xxhash

from prep.core.findings import Finding
from prep.core.secret import config_folder, keyed_code, own_secret
from prep.core.storage import Storage, scheme_of
from prep.io import files
from prep.io.dicom.index import shared_folder
from prep.io.identity import tokens_of
from prep.io.scan import digest_of, location_of, parse_scan_ref
from prep.sources.case import Case, Contents, ListingOptions, Source, locations_of, without_parts
from prep.sources.headers import Headers
from prep.sources.layouts.export import EXPORT_LAYOUT
from prep.sources.patients import CaseTags, codes_of, tags_of, with_patients
from prep.sources.safe_names import (
    GENERIC,
    NO_SIBLINGS,
    Siblings,
    is_full_name,
    is_safe,
    masked_text,
    reads_as_name,
    shape_of,
    siblings_of,
    words_of,
)
from prep.sources.table import TABLE_LAYOUT
from prep.sources.tree import Tree, may_be_dicom

_ALIASES_FILE = "coded-ids"
# So many files are opened to learn whether a folder holds DICOM.
_SNIFFED = 50
_SAMPLE_BYTES = 1 << 16


class Aliases:
    """The coded ids that folders have had on this machine, kept under the user's secret.

    They let a command that cannot see a folder take its name in place of the id.
    """

    def __init__(self) -> None:
        self._secret = own_secret()
        self._path = os.path.join(config_folder(), _ALIASES_FILE)
        self._ids: dict[str, list[str]] = defaultdict(list)
        with suppress(OSError):
            lines = Path(self._path).read_text("ascii", "replace") if self._secret else ""
            for code, _, id in (line.partition(" ") for line in lines.splitlines()):
                self._ids[code].append(id)

    def ids_of(self, name: str) -> tuple[str, ...]:
        """Returns the coded ids of the folders of this name, the newest first."""
        return tuple(reversed(self._ids.get(self._code(name), [])))

    def remember(self, ids: Mapping[str, str]) -> None:
        """Stores the coded id of each name."""
        new = [f"{self._code(n)} {id}\n" for n, id in ids.items() if id not in self.ids_of(n)]
        if new and self._secret:
            with suppress(OSError), open(self._path, "ab", buffering=0) as file:
                file.write("".join(new).encode())

    def _code(self, name: str) -> str:
        return keyed_code(self._secret, f"folder {name}")


@dataclass(frozen=True)
class PathPrivacy:
    """Decides which names of folders and files in one SOURCE may be shown."""

    has_dicom: bool
    # The folders that hold several patients, and so are called after none.
    above: frozenset[str]
    siblings: Siblings = NO_SIBLINGS
    # The parts of paths that repeat protected health information (PHI) from a tag.
    phi: frozenset[str] = frozenset()

    def is_safe(self, part: str) -> bool:
        """Tells whether the name is known to identify nobody."""
        return part not in self.phi and (part in self.above or is_safe(part, self.siblings))

    def named_folders(self, parts: Iterable[str]) -> set[str]:
        """Returns the folders among `parts` that read as a person's name."""
        folders = (p for p in parts if not (p in self.above or files.suffix(p)))
        return {name for name in folders if reads_as_name(name, self.siblings)}

    def hidden(self, parts: Sequence[str], *, is_dicom: bool) -> set[str]:
        """Returns the parts of one case's paths that must not be shown."""
        if is_dicom:
            return {part for part in parts if not self.is_safe(part)}
        words = {word for name in self.named_folders(parts) for word in words_of(name)} - GENERIC
        return {part for part in parts if part not in self.above and words & words_of(part)}

    def masked(self, warnings: Sequence[Finding], tree: Tree | None) -> list[Finding]:
        """Masks the warnings of SOURCE as a whole, which may name anything in `tree`."""
        named = self.mentioned("\n".join({warning.cause for warning in warnings}), tree)
        return [
            without_parts(
                warning, [*named, *self.hidden(_parts_of(warning.file), is_dicom=self.has_dicom)]
            )
            for warning in warnings
        ]

    def mentioned(self, text: str, tree: Tree | None) -> set[str]:
        """Returns the names in `tree` that the text holds and must not."""
        if tree is None or not text:
            return set()
        folders = {os.path.basename(path) for path in (*tree.names, *tree.denied)}
        lower = text.lower()
        hidden = set[str]()
        for name in folders.union(*tree.names.values()) if self.has_dicom else folders:
            if (stem := files.stem(name)).lower() not in lower:
                continue
            may_hold_tags = self.has_dicom and (name in folders or may_be_dicom(name))
            is_name = self.named_folders([stem]) or (self.has_dicom and is_full_name(stem))
            if name in self.phi or (not self.is_safe(name) and (may_hold_tags or is_name)):
                hidden |= {name, stem, stem.lower()}
        return hidden


def masked_error(text: str, tree: Tree) -> str:
    """Masks a message from before any case was known."""
    sample = tree.maybe_dicom[:: len(tree.maybe_dicom) // _SNIFFED + 1]
    try:
        has_dicom = any(files.is_dicom_file(tree.storage, path) for path in sample)
    except PermissionError:
        has_dicom = True
    above = set(_parts_of(tree.root))
    siblings = NO_SIBLINGS if has_dicom else _folders(map(_parts_of, tree.names), above)
    privacy = PathPrivacy(has_dicom, frozenset(above), siblings)
    return masked_text(text, privacy.mentioned(text, tree))


def with_coded_ids(
    source: Source, root: str, headers: Headers, options: ListingOptions, contents: Contents
) -> tuple[Source, PathPrivacy]:
    """Codes the ids, and groups the patients. Also returns the rule for showing other paths."""
    cases, layout = source.cases, source.description.layout
    tags = [tags_of(case, headers) for case in cases]
    privacy = _path_privacy(root, list(map(_paths, cases)), tags)
    secret = own_secret() if options.secret is None else options.secret
    in_table = siblings_of([[case.id] for case in cases]) if layout == TABLE_LAYOUT else None
    uses = Counter(case_tags.series_ids[0] for case_tags in tags if case_tags.series_ids)

    def stays(case: Case, tags: CaseTags, parts: list[str], is_dicom: bool) -> bool:
        if in_table:
            return not tags.files or _is_own_choice(case.id, tags, in_table)
        if layout == EXPORT_LAYOUT and case.other_ids[:1] == (case.id,):
            return False
        if is_dicom:
            return privacy.is_safe(case.id) and not _repeats_a_tag(case.id, tags)
        return not any(_is_from(case.id, name) for name in privacy.named_folders(parts))

    taken = Counter[str]()
    result = []
    for case, case_tags in zip(cases, tags, strict=True):
        parts = [part for path in _paths(case) for part in _parts_of(path)]
        # A case that was rejected before its scans were found may be of either kind.
        is_dicom = bool(case_tags.files) or (
            privacy.has_dicom and not any(map(files.suffix, parts))
        )
        id = case.id
        if not stays(case, case_tags, parts, is_dicom):
            id = next(iter(case_tags.series_ids), "")
            id = id if uses[id] == 1 else _content_id(headers.storage, case, case_tags)
            taken[id] += 1
            id += f"-{taken[id]}" if taken[id] > 1 else ""
        hidden = privacy.hidden(parts, is_dicom=is_dicom) | _slices(case_tags, privacy)
        # An export's patients are called after cases, and known by their tags.
        patient = "" if layout == EXPORT_LAYOUT else case.patient or ""
        result.append(
            msgspec.structs.replace(
                case,
                id=id,
                other_ids=tuple(dict.fromkeys((case.id, *case.other_ids, *case_tags.series_ids))),
                hidden=tuple(sorted(hidden)),
                place=(case.fault and case.fault.file) or str(next(iter(case.scans), "")),
                patient_codes=codes_of(secret, patient),
                stated_patient=patient,
                patient_tags=(case_tags.patient, case_tags.identity) if case_tags.files else (),
            )
        )
    names = source.description.channel_names
    # A channel is named by what half of the cases share, which among so few may be one patient's.
    if privacy.has_dicom and len(cases) < 3 and len(names) == 1 and not privacy.is_safe(names[0]):
        source = source.described(channel_names=("image",))
    result = with_patients(
        result, [case_tags.identity for case_tags in tags], secret, to_convert=contents.is_stored
    )
    return _with_former_ids(source, result, tags, contents), privacy


def _parts_of(path: str) -> list[str]:
    """Splits a path into the names of its folders and its file, without a bucket's scheme."""
    parts = location_of(parse_scan_ref(path)).split("/")
    return [part for part in parts if part and not part.endswith(":")]


def _path_privacy(
    root: str, paths: Sequence[Sequence[str]], tags: Sequence[CaseTags]
) -> PathPrivacy:
    """Derives the rule from each case's paths and tags."""
    split = [[_parts_of(path) for path in of_case] for of_case in paths]
    every = [parts for of_case in split for parts in of_case]
    above = set(_parts_of(root))
    if paths[1:] and every:
        above.update(_parts_of(shared_folder("/".join(min(every)), "/".join(max(every)))))
    if not any(of_case.files for of_case in tags):
        return PathPrivacy(False, frozenset(above), _folders(every, above))
    by_patient = defaultdict[str, set[str]](set)
    for of_case, case_tags in zip(split, tags, strict=True):
        by_patient[case_tags.patient].update(
            p for parts in of_case for p in parts if p not in above
        )
    by_patient.pop("", None)
    return PathPrivacy(
        True,
        frozenset(name for name in above if len(by_patient) > 1 and not is_full_name(name)),
        siblings_of(by_patient.values()),
        frozenset(part for of_case in tags for part in of_case.phi),
    )


def _folders(paths: Iterable[Sequence[str]], above: set[str]) -> Siblings:
    """Counts the words in the names of the folders below those in `above`."""
    by_depth = defaultdict(set)
    for parts in paths:
        for depth, name in enumerate(parts):
            if name not in above and not files.suffix(name):
                by_depth[depth].add(name)
    names = set[str]().union(*by_depth.values())
    return siblings_of([[name] for name in names], max(map(len, by_depth.values()), default=0))


def _paths(case: Case) -> list[str]:
    return [*locations_of(case), *([case.fault.file] if case.fault and case.fault.file else [])]


def _slices(tags: CaseTags, privacy: PathPrivacy) -> set[str]:
    """Returns what to hide of the DICOM files' paths. Hundreds of names have only a few shapes."""
    folders, names = zip(*map(os.path.split, tags.files or [""]), strict=True)
    # Of names with one shape, the last has the largest number.
    by_shape = {shape_of(name): name for name in sorted(names)}
    parts = [part for folder in set(folders) for part in _parts_of(folder)]
    unsafe = privacy.hidden([*parts, *by_shape.values()], is_dicom=True)
    return unsafe | set(map(shape_of, tags.phi))


def _is_from(id: str, folder: str) -> bool:
    """Tells whether the id holds the folder's name, or a piece of it that a pattern cut out."""
    return f"_{folder}_" in f"_{id}_" or (id in folder and reads_as_name(id))


def _repeats_a_tag(id: str, tags: CaseTags) -> bool:
    tokens = tokens_of(id)
    digests = map(digest_of, [*tokens, "".join(tokens)])
    return not tags.words.isdisjoint(digests) or any(files.stem(n) in id for n in tags.phi)


def _is_own_choice(id: str, tags: CaseTags, siblings: Siblings) -> bool:
    """Tells whether a table's id stands, not being plainly the patient's name or number."""
    return is_safe(id, siblings) or not (_repeats_a_tag(id, tags) or is_full_name(id, siblings))


def _content_id(storage: Storage, case: Case, tags: CaseTags) -> str:
    """Makes an id of the bytes of the case's first file. One of its name would confirm a guess."""
    digest = xxhash.xxh3_64()
    for path in (*tags.files[:1], *_files_at(storage, case)):
        with suppress(PermissionError):
            if stat := storage.stat(path):
                digest.update(str(stat.size).encode())
                with storage.open(path, 16 * _SAMPLE_BYTES if scheme_of(path) else -1) as file:
                    for start in (0, min(stat.size // 2, 15 * _SAMPLE_BYTES)):
                        file.seek(start)
                        digest.update(file.read(_SAMPLE_BYTES))
                break
    return f"{'case' if case.images else 'file'}-{digest.hexdigest()[:12]}"


def _files_at(storage: Storage, case: Case) -> Iterator[str]:
    for path in _paths(case)[:1]:
        with suppress(PermissionError):
            # The largest first, as a detached header may be the same in all cases.
            yield from sorted(files.members(storage, path), key=lambda p: -_size(storage, p))


def _size(storage: Storage, path: str) -> int:
    return stat.size if (stat := storage.stat(path)) else -1


def _with_former_ids(
    source: Source, cases: Sequence[Case], tags: Sequence[CaseTags], contents: Contents
) -> Source:
    """Notes what the user or an earlier conversion may call each case."""
    pairs = list(zip(source.cases, cases, strict=True))
    coded = {before.id: case.id for before, case in pairs if before.id != case.id}
    # True masks may lie in a folder that is named like one whose scans were predicted.
    aliases = Aliases() if coded or not contents.has_images else None
    renamed, others = defaultdict(list), defaultdict(list)
    result = []
    for (before, case), case_tags in zip(pairs, tags, strict=True):
        earlier = aliases.ids_of(before.id) if aliases else ()
        if before.id != case.id:
            renamed[before.id].append(case.id)
        # An export gives its own coded id first, and then the outermost folder.
        for name in {*before.other_ids[:2], *case_tags.series_ids[:1], *earlier}:
            others[name].append(case.id)
        result.append(msgspec.structs.replace(case, other_ids=(*case.other_ids, *earlier)))
    if aliases:
        aliases.remember(coded)
    live = {case.id for case in cases}
    former = {name: tuple(ids) for name, ids in (others | renamed).items() if name not in live}
    return source.with_cases(result).described(former_ids=former)
