"""Finds the cases that are one patient or one scan.

`patient_groups` goes by what is known, and decides folds. `related_groups` also goes by what is
likely: it only keeps unlabelled scans from training, where a wrong guess costs one scan.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence

from prep.cohort.cache import SurveyedCase
from prep.cohort.sketch import near_copies
from prep.core.findings import Finding
from prep.io.identity import tokens_of
from prep.io.scan import digest_of
from prep.sources.case import Case
from prep.sources.patients import MOST_CASES_OF_A_LONE_PATIENT

# These match the words and numbers of an id, joined by spaces.
_NUMBERED_PATIENT = re.compile(r"\b(patient|pat|pt|subject|subj|sub|participant) \d+\b")
_NUMBERED_COHORT = re.compile(r"\b(site|cent(re|er)|hospital|batch|task|(data)?set) \d+$")
# The start of an id that more scans share is taken for a cohort's, and not a patient's.
_MOST_SCANS_OF_A_GUESS = 12


def patient_groups(cases: Sequence[SurveyedCase]) -> tuple[list[list[str]], list[Finding]]:
    """Groups the ids of each patient's scans and of their copies, and warns of each copy.

    Where SOURCE names no patient, an id such as patient007_frame12 does.
    """
    copies = defaultdict(list)
    named = {s.case.id: _numbered_patient(s.case.id) for s in cases if s.case.patient is None}
    blanket = _shared_by_most([[name] for name in named.values()])
    keys: dict[str, list[Hashable]] = {}
    for surveyed in cases:
        id = surveyed.case.id
        copies[surveyed.voxels].append(id)
        name = "" if named.get(id) in blanket else named.get(id)
        keys[id] = [surveyed.voxels, surveyed.case.patient, name and ("named", name)]
    remedy = "Remove one if it is a copy; unless folds are given, both stay in one fold."
    findings = [
        Finding("duplicate", f"the image has the same voxels as case {first}", remedy, case=other)
        for first, *others in copies.values()
        for other in others
    ]
    return groups_by_key(keys), findings


def related_groups(
    labelled: Sequence[SurveyedCase], unlabelled: Sequence[SurveyedCase]
) -> list[list[str]]:
    """Groups the ids of all cases that may be one patient, though they come from two sources."""
    cases = [*labelled, *unlabelled]
    known = {s.case.id: {*_patient_keys(s.case), *s.fingerprints} for s in cases}
    # An anonymiser's one id, or an atlas as a channel, tells nobody apart.
    blanket = _shared_by_most([known[surveyed.case.id] for surveyed in labelled])
    guessed = {surveyed.case.id: set(_starts_of_id(surveyed.case)) for surveyed in cases}
    holders = Counter(start for starts in guessed.values() for start in starts)
    most = min(_MOST_SCANS_OF_A_GUESS, len(cases) - 1)
    keys: dict[str, list[Hashable]] = {}
    for surveyed in cases:
        id = surveyed.case.id
        likely = (start for start in guessed[id] if holders[start] <= most)
        keys[id] = [*(known[id] - blanket), *likely, surveyed.voxels, ("scan", id)]
    for copy, original in near_copies(_sketches(unlabelled), _sketches(labelled)):
        keys[copy].append(("scan", original))
    return groups_by_key(keys)


def _sketches(cases: Sequence[SurveyedCase]) -> dict[str, bytes]:
    return {s.case.id: s.summary.sketch for s in cases if s.summary and s.summary.sketch}


def groups_by_key(keys: Mapping[str, Iterable[Hashable]]) -> list[list[str]]:
    """Joins the ids that share a key, directly or through others. An empty key joins none."""
    group_of = {id: [id] for id in keys}
    first_with: dict[Hashable, str] = {}
    for id in keys:
        for key in filter(None, keys[id]):
            first = first_with.setdefault(key, id)
            large, small = sorted((group_of[first], group_of[id]), key=len, reverse=True)
            if large is not small:
                large += small
                group_of.update(dict.fromkeys(small, large))
    return [sorted(group) for group in {group[0]: group for group in group_of.values()}.values()]


def _shared_by_most(keys: Sequence[Iterable[str]]) -> set[str]:
    counts = Counter(key for of_case in keys for key in of_case)
    most = max(MOST_CASES_OF_A_LONE_PATIENT, len(keys) / 2)
    return {key for key, count in counts.items() if count > most}


def _words(name: str) -> str:
    return " ".join(tokens_of(name))


def _numbered_patient(id: str) -> str:
    """Returns the id up to the number of its patient, if it has one, as in `site 2 patient 7`."""
    found = _NUMBERED_PATIENT.search(words := _words(id))
    return words[: found.end()] if found else ""


def _own_id(case: Case) -> str:
    return case.other_ids[0] if case.other_ids else case.id


def _patient_keys(case: Case) -> Iterator[str]:
    """Yields what says whose the case is, each as another source would have it."""
    yield from case.patient_tags
    if case.patient:
        yield f"with {case.patient}"
    if case.stated_patient:
        yield _words(case.stated_patient)
    for name in (case.stated_patient, _own_id(case)):
        yield digest_of(f"{name}/") if name else ""  # As the tag PatientID.
        # Where patients are stated, two sites may each have their patient 7.
        if not (case.stated_patient and name == case.stated_patient):
            yield _numbered_patient(name)


def _starts_of_id(case: Case) -> Iterator[str]:
    """Yields the id, and each start of it that ends in a number: `p 7` of P007_followup."""
    yield (words := _words(_own_id(case)))
    if found := _NUMBERED_PATIENT.search(words):
        yield found[0]
        return
    for number in re.finditer(r"\d+", words):
        if not _NUMBERED_COHORT.search(words[: number.end()]):
            yield words[: number.end()]
