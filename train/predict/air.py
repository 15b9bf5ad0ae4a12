"""Windows that hold nothing, which are background without asking the network."""

from collections.abc import Callable
from functools import cache

import numpy as np

from prep.plan import Plan

# Lung is darker, but any window in it also holds vessels.
_AIR_HOUNSFIELD = -800
# Of resampling and float16, in standard deviations.
_ROUNDING = 0.01
# By how much background's score is to lead, and by how much at least.
_LEAD, _LEAST_LEAD = 12.0, 6.0


def air_test(plan: Plan, image: np.ndarray) -> Callable[[np.ndarray], bool]:
    """For parts of that preprocessed image. In CT, all below the plan's window counts as air, as
    the network cannot tell the two apart. Another channel must be all 0, or all at its lowest.
    """
    levels = [
        (max(window.low, _AIR_HOUNSFIELD) - window.mean) / window.std + _ROUNDING
        if one.normalisation == "ct" and (window := one.window) and window.high > _AIR_HOUNSFIELD
        else None
        for one in plan.channels
    ]

    @cache
    def lowest(channel: int) -> float:
        return float(min(plane.astype(np.float32).min() for plane in image[..., channel]))

    def is_empty(channel: int, values: np.ndarray) -> bool:
        most, level = values.max(), levels[channel]
        if level is not None:
            return bool(most <= level)
        return bool(values.min() == most and (most == 0 or most == lowest(channel)))

    def holds(part: np.ndarray) -> bool:
        return all(is_empty(n, part[..., n].astype(np.float32)) for n in range(part.shape[3]))

    # Most windows are ruled out by a few of their voxels.
    return lambda part: holds(part[::4, ::4, ::4]) and holds(part)


def background_answer(matrix: np.ndarray, bias: np.ndarray) -> np.ndarray | None:
    """An answer that `matrix` and `bias` turn into background's score leading, if there is one."""
    leads, given = matrix[:, :1] - matrix[:, 1:], bias[:1] - bias[1:]
    answer = np.linalg.lstsq(leads.T, _LEAD - given)[0].astype(np.float32)
    return answer if (answer @ leads + given).min() >= _LEAST_LEAD else None
