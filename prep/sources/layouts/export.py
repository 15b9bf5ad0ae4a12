"""A DICOM export of any shape, as a PACS or a planning system writes it."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import msgspec

from prep.core.advice import as_typed
from prep.core.findings import Finding, UsageError, counted, first_few
from prep.io import files
from prep.io.dicom.index import DicomIndex, DicomSeries
from prep.io.scan import EXPORT_AGAIN, ScanRef, digest_of, location_of, parse_scan_ref, passed_over
from prep.sources.case import Case, Description, Source, without_parts
from prep.sources.chosen_series import SEE_THE_LIST, SeriesFilter, scan_ref
from prep.sources.layouts import folders, plain
from prep.sources.layouts.root import Root
from prep.sources.layouts.studies import Pairing, pair_annotations, pair_studies
from prep.sources.patients import MOST_CASES_OF_A_LONE_PATIENT, series_id
from prep.sources.tree import SPLIT_FOLDERS, Tree, may_be_dicom

EXPORT_LAYOUT = "DICOM export"
# The values of other tags are never printed, as they may identify someone.
_HARMLESS_TAGS = ("Modality", "SeriesNumber", "EchoNumbers", "ImageType", "ConvolutionKernel")


def recognises(root: Root) -> bool:
    """Tells whether the cases must be found by the files' tags, as the folders do not show them.

    Headers are slow to read, so they are asked last.
    """
    if not root.tree.maybe_dicom:
        return False
    if not root.contents.has_masks:
        return not root.tree.volumes and bool(root.dicom.series) and not _folders_show_scans(root)
    volumes = len(root.tree.volumes)
    if volumes and root.has_case_folders and folders.has_clear_names(root):
        # A few stray scans do not stop an export from being one.
        cases = folders.list_cases(root).cases
        is_doubtful = volumes < len(cases) or all(c.fault or not c.annotations for c in cases)
        return (
            is_doubtful and bool(root.dicom.series) and len(root.dicom.annotations) > volumes // 2
        )
    return bool(root.dicom.series and root.dicom.annotations)


def list_cases(root: Root) -> Source:
    """Lists a case for each annotated series or, if no masks are expected, for each scan."""
    tree, index, rules = root.tree, root.dicom, root.rules
    has_masks = root.contents.has_masks
    _require_matches(index.series, rules)
    drawn, orphans = pair_annotations(index, rules)
    pairings = pair_studies(index, drawn, rules, each_scan=not has_masks)
    pairings = _with_damage(pairings, index) + (orphans if has_masks else [])
    cases = _named_cases(tree, pairings)
    unused = list(_unused(tree, pairings, index, rules, has_masks))
    # What lies among a case's own slices is named when they are read.
    opened = {
        series.folder for pairing in pairings for series in pairing.series if series.whole_folder
    }
    warnings = [
        *(
            passed_over(what, path)
            for path, what in unused
            if os.path.dirname(path) not in opened or not may_be_dicom(path)
        ),
        *_mixed_modalities(pairings),
    ]
    for number, warning in enumerate(warnings):
        parts = location_of(parse_scan_ref(warning.file)).split("/")
        warnings[number] = without_parts(warning, sorted(index.hidden.intersection(parts)))
    cases, leaks = _with_patients(cases, pairings)
    names = tuple(rule.channel_name for rule in rules) if len(rules) > 1 else ()
    if len(set(names)) < len(names):
        names = tuple(f"{name}_{number}" for number, name in enumerate(names))
    titles = {
        str(scan_ref(series)): f"{series.title}: {series.header.tag('SeriesDescription')}".rstrip(
            ": "
        )
        for series in (
            *index.series,
            *(series for pairing in pairings for series in pairing.series),
        )
    }
    denied = [
        Case(id, (), fault=files.unreadable(PermissionError(13, "", path)).finding, other_ids=(id,))
        for path in tree.denied
        for id in [f"unread-{digest_of(path)}"]
    ]
    description = Description(EXPORT_LAYOUT, names, warnings=(*warnings, *leaks))
    return Source(description, (*cases, *denied), titles, tuple(unused))


def _named_cases(tree: Tree, pairings: Sequence[Pairing]) -> list[Case]:
    """Makes the cases. Each is called after its outermost folder, if that is its alone."""
    paths = [_parts(pairing, tree) for pairing in pairings]
    tops = [
        (parts[0], bool(paired.series))
        for parts, paired in zip(paths, pairings, strict=True)
        if parts
    ]
    # A stray damaged file does not take its name from a case.
    with_scans, with_any = Counter(top for top, has in tops if has), Counter(top for top, _ in tops)
    cases = []
    taken = set[str]()
    for pairing, parts in zip(pairings, paths, strict=True):
        id = coded = _coded_id(pairing, tree, taken)
        is_alone = parts and (with_scans if pairing.series else with_any)[parts[0]] == 1
        if is_alone and (pairing.series or pairing.annotations):
            id = parts[0]
        cases.append(
            Case(
                id,
                tuple(map(scan_ref, pairing.series)),
                tuple(("", path) for path in pairing.annotations),
                fault=pairing.fault,
                registrations=pairing.registrations,
                other_ids=(coded, *parts),
            )
        )
    return cases


def _parts(pairing: Pairing, tree: Tree) -> list[str]:
    """Returns the names from SOURCE down to the case's scan, without folders such as `train`."""
    place = (
        location_of(scan_ref(pairing.series[0]))
        if pairing.series
        else os.path.dirname(_file_of(pairing))
    )
    names = tree.relative(place).split("/")
    parts = [name for name in names if name and name.lower() not in SPLIT_FOLDERS]
    if pairing.series and pairing.series[0].header.is_multiframe:
        return [*parts[:-1], files.stem(place)]
    return parts or [os.path.basename(tree.root)]


def _file_of(pairing: Pairing) -> str:
    assert pairing.fault is not None
    return pairing.fault.file


def _coded_id(pairing: Pairing, tree: Tree, taken: set[str]) -> str:
    if not pairing.series:
        return f"file-{digest_of(tree.relative(_file_of(pairing)))}"
    first = pairing.series[0]
    modality = first.header.tag("Modality")
    if (id := series_id(modality, first.key)) in taken:
        paths = [tree.relative(str(scan_ref(series))) for series in pairing.series]
        id = series_id(modality, digest_of(repr(paths)))
    taken.add(id)
    return id


def _with_patients(
    cases: Sequence[Case], pairings: Sequence[Pairing]
) -> tuple[list[Case], list[Finding]]:
    """Names each patient after the first of their cases' ids, so that no tag is stored."""
    firsts = [pairing.series[0] for pairing in pairings if pairing.series]
    patients = {series.header.patient for series in firsts}
    is_blanket = len(patients) == 1 and len(firsts) > MOST_CASES_OF_A_LONE_PATIENT
    named: dict[str, str] = {}
    result = []
    for case, pairing in sorted(zip(cases, pairings, strict=True), key=lambda pair: pair[0].id):
        if pairing.series:
            series = pairing.series[0]
            key = series.study if is_blanket else series.header.patient or series.study
            case = msgspec.structs.replace(case, patient=named.setdefault(key or case.id, case.id))
        result.append(case)
    if not is_blanket:
        return result, []
    cause = (
        "all scans have one patient id or none, so a patient's studies may fall in several folds"
    )
    remedy = "Fill the column patient in the CSV that `python -m prep list` writes."
    return result, [Finding("fold-leak", cause, remedy)]


def _folders_show_scans(root: Root) -> bool:
    """Tells whether the folders, taken for scans, leave out no series and mix no two studies.

    A folder that is faulty in another way is rejected by name, like any bad scan.
    """
    is_plain = plain.recognises(root)
    if root.rules or is_plain == root.has_case_folders:
        return False
    if not (is_plain or folders.has_clear_names(root)):
        return False
    source = plain.list_cases(root) if is_plain else folders.list_cases(root)
    places = {s: {scan_ref(s), s.folder} for s in root.dicom.series if s.is_volume}
    within = defaultdict(list)
    for series in places:
        for place in places[series]:
            within[place].append(series)
    images = [image for case in source.cases for image in case.images]
    annotated = {at for path in root.dicom.annotations for at in (path, os.path.dirname(path))}
    named = {*images, *(case.label for case in source.cases)}
    faulty = {case.fault.file for case in source.cases if case.fault}

    def is_whole_scan(image: ScanRef) -> bool:
        series = within[image]
        if len(series) == 1:
            return isinstance(scan_ref(series[0]), str)
        return len({s.study for s in series}) == 1 if series else image not in annotated

    return (
        bool(images)
        and len(source.description.channel_names) <= len(root.contents.channels)
        and all(map(is_whole_scan, images))
        and all(named & places[s] or os.path.dirname(s.folder) in faulty for s in places)
    )


def _require_matches(series: Sequence[DicomSeries], rules: Sequence[SeriesFilter]) -> None:
    for rule in rules:
        if not any(rule.select(scan) for scan in series):
            tags = [tag for tag, _ in rule.conditions if tag in _HARMLESS_TAGS]
            values = {
                tag: sorted({scan.header.tag(tag) or "unset" for scan in series}) for tag in tags
            }
            known = "".join(f"{tag} is {first_few(texts)}. " for tag, texts in values.items())
            raise UsageError(f"--series {rule} fits no series. {known}{as_typed(SEE_THE_LIST)}")


def _with_damage(pairings: list[Pairing], index: DicomIndex) -> list[Pairing]:
    """Rejects each case that a damaged file may be the last slice of.

    Where it can be no slice of a case, it is a rejected case of its own.
    """
    by_folder = defaultdict(list)
    for path in index.damaged:
        by_folder[os.path.dirname(path)].append(path)
    studies_in = defaultdict(set)
    for series in index.series:
        for folder in {os.path.dirname(path) for path in series.files} if by_folder else ():
            studies_in[folder].add(series.study)

    def fault(path: str) -> Finding:
        return Finding(
            "damaged-file", f"there is {index.damaged[path].what}", EXPORT_AGAIN, path, rejects=True
        )

    blamed = set()
    result = []
    for pairing in pairings:
        near = [
            path
            for series in pairing.series
            for path in by_folder.get(series.folder, ())
            if len(studies_in[series.folder]) == 1
            or index.damaged[path].series == series.header.series
        ]
        blamed.update(near)
        result.append(pairing._replace(fault=fault(near[0])) if near else pairing)
    for paths in by_folder.values():
        if rest := [path for path in paths if path not in blamed]:
            result.append(Pairing((), (), fault(rest[0])))
    return result


def _unused(
    tree: Tree,
    pairings: Sequence[Pairing],
    index: DicomIndex,
    rules: Sequence[SeriesFilter],
    has_masks: bool,
) -> Iterator[tuple[str, str]]:
    """Yields each file or series that no case uses, with what it is."""
    used = {path for pairing in pairings for series in pairing.series for path in series.files}
    for series in index.series:
        if used.isdisjoint(series.files):
            if not series.is_volume:
                why = "a single slice"
            elif rules and not any(rule.select(series) for rule in rules):
                why = "which --series does not choose"
            else:
                why = "which no annotation is paired with"
            yield str(scan_ref(series)), f"{series.title}, {why},"
    used.update(path for pairing in pairings for path in pairing.annotations)
    if has_masks:
        for path in (path for path in index.annotations if path not in used):
            yield path, "an annotation of a series that --series does not choose"
    alike = defaultdict(list)
    used.update(path for pairing in pairings for path in pairing.registrations)
    for path, what in index.others:
        if path not in used:
            alike[os.path.dirname(path), what].append(path)
    for folder, names in tree.names.items():
        for name in filter(files.unread_format, names):
            what = f"a file in a format that is not read ({files.unread_format(name)})"
            alike[folder, what].append(f"{folder}/{name}")
    for (_, what), paths in alike.items():
        yield (
            paths[0],
            what + (f", with {len(paths) - 1:,} more in its folder," if paths[1:] else ""),
        )
    yield from ((path, "a scan that is no DICOM") for path in tree.volumes)


def _mixed_modalities(pairings: Sequence[Pairing]) -> list[Finding]:
    counts = Counter(
        pairing.series[0].header.tag("Modality") for pairing in pairings if pairing.series
    )
    if len(counts) < 2:
        return []
    cause = "the cases are of several modalities: " + first_few(
        f"{name} in {counted(count, 'case')}" for name, count in counts.most_common()
    )
    return [Finding("mixed-modalities", cause, "Choose one, as in --series Modality=CT.")]
