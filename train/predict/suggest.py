"""Chooses the unlabelled scans of a data set that are most worth labelling."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import xxhash

from prep.cohort.patients import groups_by_key
from prep.core.findings import BadCase, counted
from prep.core.logs import log_findings, progress_bar
from prep.core.manifest import TEST, Shard
from train.data.dataset import Data
from train.predict.review import Review
from train.predict.variety import looks_of, most_typical, worst_apart

# So many unlabelled scans are read, and so many of those are predicted. They keep the time and
# the memory the same for any size of archive.
MOST_COMPARED, MOST_PREDICTED = 1000, 200


class Suggestion(NamedTuple):
    """Names a scan to label, and says why. Without a model it has no expected Dice."""

    case: str
    reason: str
    expected_dice: float | None = None


def suggest(
    data: Data,
    count: int,
    review: Callable[[str], Review] | None = None,
    done: Collection[str] = (),
) -> list[Suggestion]:
    """Picks up to `count` scans, the most useful first: one for a patient, and no test patient's.

    `review` predicts the case with that id, and may raise `BadCase`. The cases in `done` have been
    labelled since the conversion.
    """
    manifest = data.manifest
    patients = {id: group[0] for group in groups_by_key(data.fingerprints) for id in group}
    labelled = {id for shard in manifest.shards for id in shard.cases}.union(done)
    barred = {patients[id] for id in manifest.test}
    unlabelled = _in_drawn_order(manifest.unlabelled, data.digest)
    candidates = [
        id
        for id in unlabelled
        if id not in labelled
        and patients[id] not in barred
        and TEST not in manifest.withheld.get(id, ())
    ]
    known = [id for id in (*done, *_in_drawn_order(manifest.shards, "")) if id in patients]
    known = known[:MOST_COMPARED]
    # Another scan of a labelled patient teaches least, so those only fill up the list.
    familiar = {patients.get(id) for id in labelled}
    picked: list[Suggestion] = []
    for is_familiar in (False, True):
        ids = [id for id in candidates if (patients[id] in familiar) == is_familiar]
        if ids and (lacking := count - len(picked)) > 0:
            sample = _sample(ids, patients, lacking)
            looks = _looks(data, [*sample, *known, *(pick.case for pick in picked)])
            picked += _pick(sample, looks, patients, lacking, review)
    return picked


def _pick(
    ids: Sequence[str],
    looks: Mapping[str, np.ndarray],
    patients: Mapping[str, str],
    count: int,
    review: Callable[[str], Review] | None,
) -> list[Suggestion]:
    """Picks among `ids`. The other cases in `looks` are labelled, or soon will be."""

    def table(cases: Iterable[str]) -> np.ndarray:
        return np.reshape([looks[id] for id in cases], (-1, len(looks[ids[0]])))

    typical = most_typical(table(ids), [patients[id] for id in ids], table(looks.keys() - ids))
    if review is None:
        return [Suggestion(ids[row], _why_typical(alike)) for row, alike in islice(typical, count)]
    if len(ids) > (most := max(MOST_PREDICTED, 2 * count)):
        ids = [ids[row] for row, _ in islice(typical, most)]
    reviews = _reviews(ids, review)
    ids = list(reviews)
    if not ids:
        return []
    losses = np.array([1 - (reviews[id].expected_dice or 0.0) for id in ids])
    worst = worst_apart(table(ids), [patients[id] for id in ids], losses)
    return [_handled_badly(ids[row], reviews[ids[row]]) for row in islice(worst, count)]


def _why_typical(alike: int) -> str:
    if not alike:
        return "it is the most typical of the scans that are left"
    return f"it stands for {counted(alike, 'other scan')} better than any labelled or earlier one"


def _handled_badly(id: str, review: Review) -> Suggestion:
    texts = [reason.text for reason in review.reasons if reason.kind != "removed"]
    if not any(reason.kind == "unsure" for reason in review.reasons):
        texts.insert(0, f"the expected Dice is {review.expected_dice:.2f}")
    return Suggestion(id, "; ".join(texts), review.expected_dice)


def _in_drawn_order(shards: Iterable[Shard], seed: str) -> list[str]:
    """Lists the cases with whole shards shuffled, so that the first few take little reading."""
    drawn = sorted(shards, key=lambda shard: xxhash.xxh3_64_digest((seed + shard.path).encode()))
    return [id for shard in drawn for id in shard.cases]


def _sample(ids: Sequence[str], patients: Mapping[str, str], count: int) -> list[str]:
    """Takes the first cases, and further ones only if those have too few patients."""
    sample = list(ids[:MOST_COMPARED])
    present = {patients[id] for id in sample}
    others = {patients[id]: id for id in ids if patients[id] not in present}
    return sorted(sample + list(others.values())[: max(0, 2 * count - len(present))])


def _looks(data: Data, ids: Collection[str]) -> dict[str, np.ndarray]:
    looks = {}
    with progress_bar("Comparing", len(ids)) as bar:
        for record in data.records_of(ids):
            looks[record.case_id] = looks_of(record)
            bar.update()
    return looks


def _reviews(ids: Sequence[str], review: Callable[[str], Review]) -> dict[str, Review]:
    """Reviews each case. One that cannot be predicted is named and left out."""
    reviews, failures = {}, []
    with progress_bar("Predicting", len(ids)) as bar:
        for id in ids:
            try:
                reviews[id] = review(id)
            except BadCase as error:
                failures.append(error.finding.of_case(id))
            bar.update()
    log_findings(failures)
    return reviews
