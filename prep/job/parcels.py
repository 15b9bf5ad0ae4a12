"""Cuts work into the parcels that are a runner's tasks."""

from collections.abc import Sequence
from typing import Any

# Also as many workers as one stage can keep busy.
MOST_PARCELS = 2048


def in_parcels(items: Sequence[Any]) -> list[Sequence[Any]]:
    size = -(-len(items) // MOST_PARCELS)
    return [items[start : start + size] for start in range(0, len(items), size or 1)]
