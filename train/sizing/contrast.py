"""Finds CT structures whose contrast the plan's window has flattened.

That window spans all labels. With a bone among them, a gland differs from the muscle beside it by a
tenth of a standard deviation, which a network takes long to notice.
"""

import statistics

import numpy as np

from prep.plan import Plan
from train.config.settings import Stretch
from train.sizing.anatomy import Anatomy

# In standard deviations, between a label's quartiles.
_FLAT, _NARROWEST = 0.2, 0.1


def stretches(plan: Plan, anatomy: Anatomy) -> tuple[Stretch, ...]:
    found = []
    for number, channel in enumerate(plan.channels):
        quartiles = [
            np.percentile(one[:, number], [25, 50, 75]) for one in anatomy.intensities.values()
        ]
        flat = [(middle, high - low) for low, middle, high in quartiles if high - low < _FLAT]
        if channel.normalisation == "ct" and flat:
            middles, widths = zip(*flat, strict=True)
            # One label's own value: halfway between lung and liver there is neither.
            centre, width = statistics.median_high(middles), max(_NARROWEST, *widths)
            found.append(Stretch(number, round(float(centre), 3), round(float(width), 3)))
    return tuple(found)
