"""Surveys several cases, as one task of the graph does."""

import time
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from prep import machine
from prep.findings import UsageError
from prep.sources.case import TEST, Case
from prep.storage import Storage
from prep.survey.cache import Surveyed, cached_survey, file_stats
from prep.survey.intensities import HistogramKey, Occupied, Totals, merge, occupied
from prep.survey.measure import SurveySettings


class Surveys(NamedTuple):
    surveyed: list[Surveyed]
    # Merged, and without the test cases'.
    histograms: dict[HistogramKey, Occupied]
    counts: Counter[str]


def survey_parcel(
    storage: Storage, output: str, cases: Sequence[Case], settings: SurveySettings
) -> Surveys:
    surveyed, totals, counts = [], Totals(), Counter[str]()
    started = time.monotonic()
    for case in cases:
        key, survey, size = cached_survey(storage, output, case, settings)
        counts.update(cases=1, bytes=size, reused=int(bool(key) and not size))
        surveyed.append(Surveyed(case, key, survey.summary, survey.findings))
        if case.fold != TEST:
            merge(totals, {kind: one.occupied for kind, one in survey.histograms})
    counts["microseconds"] = round(1e6 * (time.monotonic() - started))
    return Surveys(surveyed, occupied(totals), counts)


def are_tiny(cases: Sequence[Case]) -> bool:
    """Judged by a few of them. Files in a bucket never count, as their time goes to waiting."""
    try:
        found = [file_stats(Storage(), case) for case in cases[:: len(cases) // 16 + 1]]
    except (OSError, UsageError):
        return False
    sizes = (sum(stat.size for scan in case for _, stat in scan if stat) for case in found)
    return max(sizes) < machine.TINY_BYTES
