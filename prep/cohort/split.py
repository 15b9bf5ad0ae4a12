"""Draws the test set by patient, and sorts patients into the strata that balance a split."""

import hashlib
import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

import numpy as np
from msgspec.structs import replace

from prep.cohort.cache import SurveyedCase
from prep.cohort.changes import former_folds
from prep.cohort.choices import EarlierChoices
from prep.cohort.patients import patient_groups
from prep.core.findings import Finding, counted
from prep.core.manifest import NO_MASK, TEST

_BINS = 4


def strata_of(cases: Sequence[SurveyedCase], column: str) -> dict[str, str]:
    """Returns each case's value in a column. Numbers of many values become their quartiles."""
    values = {s.case.id: s.case.covariates.get(column, "").casefold() for s in cases}
    numbers = {}
    for id, value in values.items():
        with suppress(ValueError):
            if math.isfinite(number := float(value)):
                numbers[id] = number
    if len(set(numbers.values())) <= _BINS:
        return values | {id: str(number) for id, number in numbers.items()}
    edges = np.quantile(list(numbers.values()), np.arange(1, _BINS) / _BINS)
    return values | {id: f"bin {np.searchsorted(edges, number)}" for id, number in numbers.items()}


def shuffled(group: Sequence[str]) -> bytes:
    """Returns a key that sorts patients at random, and alike in every run."""
    return hashlib.sha256(group[0].encode()).digest()


def drawn_test_cases(
    every: Sequence[SurveyedCase],
    labelled: Sequence[SurveyedCase],
    related: Sequence[Sequence[str]],
    earlier: EarlierChoices,
) -> tuple[dict[str, SurveyedCase], list[Finding]]:
    """Returns by id, marked as test cases, those of `labelled` that are drawn now or were before.

    `every` also has the excluded and the unlabelled cases, which `related` groups.
    """
    folds = earlier.standing_folds(surveyed.case for surveyed in every)
    # Until there were masks, no model trained on any scan.
    if (last := earlier.manifest) and last.shards:
        before = former_folds(last, (), set(last.case_ids))
        for surveyed in every:
            id = surveyed.case.id
            had = {before[entry] for entry in surveyed.fingerprints if entry in before}
            folds[id] = folds.get(id) or ({TEST} if TEST in last.withheld.get(id, ()) else had)
    near: dict[str, Collection[int]] = {}
    for group in related:
        near |= dict.fromkeys(group, tuple({fold for id in group for fold in folds.get(id, ())}))
    readable = {surveyed.case.id: surveyed for surveyed in labelled if surveyed.summary}
    tests, findings = draw_test_set(
        patient_groups(list(readable.values()))[0],
        earlier.test_fraction or 0,
        {id: of_case - {NO_MASK} for id, of_case in folds.items()},
        near,
        strata_of(list(readable.values()), earlier.stratify),
    )
    drawn = (readable[id] for id in sorted(tests) if readable[id].case.fold != TEST)
    return {s.case.id: replace(s, case=replace(s.case, fold=TEST)) for s in drawn}, findings


def draw_test_set(
    patients: Sequence[Sequence[str]],
    fraction: float,
    folds: Mapping[str, Collection[int]],
    near: Mapping[str, Collection[int]],
    strata: Mapping[str, str],
) -> tuple[set[str], list[Finding]]:
    """Returns the ids of the test cases. Only patients who are new to the data set are drawn.

    `folds` has the folds that a case is given or has had, and `near` those of the scans that may
    be its patient's.
    """
    tests = set[str]()
    sizes, tested = Counter[str](), Counter[str]()
    new = []
    for group in sorted(patients, key=shuffled):
        own = {fold for id in group for fold in folds.get(id, ())}
        held = own or {fold for id in group for fold in near.get(id, ())}
        stratum = strata.get(group[0], "")
        sizes[stratum] += 1
        if held == {TEST} or TEST in own:
            tests.update(id for id in group if TEST in (folds.get(id) or [TEST]))
            tested[stratum] += 1
        elif not held:
            new.append((stratum, group))
    wanted = min(max(round(fraction * len(patients)), fraction > 0), len(patients) - 1)
    # New patients do not make up for all earlier ones, or none of them would train.
    count = max(0, min(wanted - tested.total(), math.ceil(fraction * len(new))))
    findings = _too_few(tested.total() + count, wanted)
    # As seats are shared out among parties: the next goes to the stratum that is owed most.
    queue = []
    for stratum, group in new:
        queue.append(((tested[stratum] + 0.5) / sizes[stratum], shuffled(group), group))
        tested[stratum] += 1
    tests.update(id for *_, group in sorted(queue)[:count] for id in group)
    return tests, findings


def _too_few(count: int, wanted: int) -> list[Finding]:
    if count >= 0.75 * wanted:
        return []
    cause = (
        f"the test set has {counted(count, 'patient')} where --test-fraction asks for {wanted:,}, "
        "as the others have a fold, or a model may have trained on their scans"
    )
    remedy = "To draw from all patients, convert into a new folder with no given folds."
    return [Finding("test-set", cause, remedy)]
