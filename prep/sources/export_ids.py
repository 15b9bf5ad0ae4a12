"""Gives an export's cases their ids and their patients, with no tag that identifies anyone."""

import os
import re
from collections import Counter
from collections.abc import Sequence

import msgspec

from prep.findings import Finding
from prep.scans import files
from prep.scans.header import digest_of
from prep.sources.case import SERIES_MARK, Case
from prep.sources.series import members_of
from prep.sources.studies import Pairing
from prep.sources.test_set import SPLIT_FOLDERS
from prep.sources.tree import Tree

# One patient id on more cases than this, and on all of them, is an anonymiser's.
_MOST_CASES_OF_A_LONE_PATIENT = 4


def named_cases(
    tree: Tree, pairings: Sequence[Pairing], hidden: set[str], *, to_predict: bool
) -> list[Case]:
    """A case is called after its outermost folder, if that is its own and identifies nobody.

    A mask is always called after a folder that is just its scan, as in a folder of plain scans.
    """
    paths = [_parts(pairing, tree) for pairing in pairings]
    tops = [
        (parts[0], bool(one.series)) for parts, one in zip(paths, pairings, strict=True) if parts
    ]
    # A stray damaged file does not take its name from a case.
    with_scans, with_any = Counter(top for top, has in tops if has), Counter(top for top, _ in tops)
    telling, cases, taken = set(map(files.stem, hidden)), [], set[str]()
    for pairing, parts in zip(pairings, paths, strict=True):
        id = coded = _coded_id(pairing, tree, taken)
        if parts and (with_scans if pairing.series else with_any)[parts[0]] == 1:
            is_harmless = (
                bool(pairing.series or pairing.annotations) and files.stem(parts[0]) not in telling
            )
            id = parts[0] if is_harmless or (to_predict and len(parts) == 1) else coded
        own = [*pairing.annotations, *(path for one in pairing.series for path in one.files)]
        own += [pairing.fault.file] if pairing.fault else []
        cases.append(
            Case(
                id,
                tuple(one.reference for one in pairing.series),
                next(iter(pairing.annotations), None),
                fault=pairing.fault,
                more_labels=tuple(("", path) for path in pairing.annotations[1:]),
                series=members_of(pairing.series),
                other_ids=(coded, *parts),
                hidden=tuple(sorted(hidden.intersection("/".join(own).split("/")))),
            )
        )
    return cases


def _parts(pairing: Pairing, tree: Tree) -> list[str]:
    """The names from SOURCE down to the case's scan, without folders such as `train`."""
    place = pairing.series[0].reference if pairing.series else os.path.dirname(_file_of(pairing))
    names = tree.relative(place.partition(SERIES_MARK)[0]).split("/")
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
    modality = re.sub(r"[^a-z]", "", first.header.tag("Modality").lower()) or "scan"
    if (id := f"{modality}-{first.key}") in taken:
        id = f"{modality}-{digest_of(repr([tree.relative(n.reference) for n in pairing.series]))}"
    taken.add(id)
    return id


def with_patients(
    cases: Sequence[Case], pairings: Sequence[Pairing]
) -> tuple[list[Case], list[Finding]]:
    """A patient goes by the first of their cases' ids, so that no tag of theirs is stored."""
    firsts = [pairing.series[0] for pairing in pairings if pairing.series]
    patients = {one.header.patient for one in firsts}
    is_blanket = len(patients) == 1 and len(firsts) > _MOST_CASES_OF_A_LONE_PATIENT
    named: dict[str, str] = {}
    result = []
    for case, pairing in sorted(zip(cases, pairings, strict=True), key=lambda pair: pair[0].id):
        if pairing.series:
            one = pairing.series[0]
            key = one.study if is_blanket else one.header.patient or one.study
            case = msgspec.structs.replace(case, patient=named.setdefault(key or case.id, case.id))
        result.append(case)
    if not is_blanket:
        return result, []
    cause = (
        "all scans have one patient id or none, so a patient's studies may fall in several folds"
    )
    remedy = "Fill the column patient in the CSV that `python -m prep list` writes."
    return result, [Finding("fold-leak", cause, remedy)]
