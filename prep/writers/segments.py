"""What every writer is given: a mask in its scan's own axis order, and its structures."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from prep.plan import Label
from prep.scans.scan import Scan

_LONGEST_NAME_BYTES = 64


@dataclass(frozen=True)
class Segments:
    """`classes` has the shape of the scan's grid, and indexes `labels`. The first is background."""

    classes: np.ndarray
    labels: Sequence[Label]
    scan: Scan
    # Tells one trained model from another.
    model: str


def segment_names(labels: Sequence[Label]) -> list[str]:
    """Of all but background, as DICOM allows them, and no two alike."""
    names: list[str] = []
    for label in labels[1:]:
        plain = " ".join(label.name.replace("\\", "/").split()) or "label"
        for end in ("", f" {label.value}"):
            start = plain.encode()[: _LONGEST_NAME_BYTES - len(end)].decode(errors="ignore")
            if start + end not in names:
                break
        names.append(start + end)
    return names
