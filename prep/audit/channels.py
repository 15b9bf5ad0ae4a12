"""Cases of another modality than their cohort, or with two channels in each other's place."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from prep.audit.measures import Table
from prep.audit.usual import range_of
from prep.findings import Finding

_MOST_LABELS = 8
# In deviations, summed over what is compared.
_CLEARLY_CLOSER, _FARTHEST = 6.0, 6.0


def other_modality(
    table: Table, reference: np.ndarray, is_ct: Sequence[bool]
) -> Iterator[tuple[int, Finding]]:
    for index, like_ct in enumerate(table.like_ct.T):
        share, low = like_ct[reference].mean(), table.intensities[:, index, 0]
        if share > 0.5 and is_ct[index]:
            # A scan of soft tissue alone fails the test for CT narrowly, and is still below 0.
            odd, verdict = ~like_ct & ((low >= -20) | (low < -50)), "is not in Hounsfield units"
        elif share < 0.5:
            odd, verdict = like_ct & (low < -500), "looks like CT"
        else:
            continue
        typical = np.median(table.intensities[reference, index], axis=0)
        for row in np.flatnonzero(odd).tolist():
            own = table.intensities[row, index]
            cause = (
                f"channel {index} {verdict}, unlike in most cases: it runs from {own[0]:g} to "
                f"{own[2]:g}, and the typical one from {typical[0]:g} to {typical[2]:g}"
            )
            remedy = "Check its modality, and that its slope and intercept were applied."
            yield row, Finding("unlike-intensity", cause, remedy)


def swapped_channels(table: Table, reference: np.ndarray) -> Iterator[tuple[int, Finding]]:
    channels = table.like_ct.shape[1]
    if channels < 2:
        return
    common = np.argsort(np.isnan(table.volume_ml[reference]).sum(axis=0), kind="stable")
    # Each is case × channel, with the smallest deviation that is believed.
    traits = [
        (table.middle, 0.04),
        (np.log(np.maximum(table.spread, 1e-30)), 0.2),
        (table.like_ct.astype(float), 0.1),
        *((table.brightness[:, column], 0.04) for column in common[:_MOST_LABELS]),
    ]
    values = np.stack([trait for trait, _ in traits], axis=-1)
    typical, deviation = np.full((2, channels, len(traits)), np.nan)
    for channel, trait in np.ndindex(typical.shape):
        own = values[reference, channel, trait]
        if usual := range_of(own):
            typical[channel, trait] = usual.middle
            spread = 1.4826 * np.nanmedian(np.abs(own - usual.middle))
            deviation[channel, trait] = max(spread, traits[trait][1])

    def misfit(given: int, place: int) -> np.ndarray:
        apart = np.abs(values[:, given] - typical[place]) / deviation[place]
        return np.nansum(np.minimum(apart, _FARTHEST), axis=1)

    as_given = [misfit(channel, channel) for channel in range(channels)]
    for first, second in itertools.combinations(range(channels), 2):
        kept, swapped = (
            as_given[first] + as_given[second],
            misfit(first, second) + misfit(second, first),
        )
        cause = f"channels {first} and {second} each look like the other does in most cases"
        for row in np.flatnonzero(
            (kept - swapped > _CLEARLY_CLOSER) & (kept > 2 * swapped)
        ).tolist():
            yield row, Finding("channels-swapped", cause, "Check the order of the case's images.")
