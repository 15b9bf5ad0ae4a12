"""Reads a case's truth and its predictions onto one grid, with conversion's own readers."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import NamedTuple

import numpy as np

from prep.core.findings import BadCase, Finding, UsageError, counted, first_few
from prep.io import files
from prep.io.align import box_within, default_geometry, place, slice_for_slice, starts_alike
from prep.io.formats import open_scan
from prep.io.scan import Scan, ScanRef
from prep.masks.annotation import Mask
from prep.masks.assemble import is_dicom_annotation, open_annotation, open_mask
from prep.sources.case import Annotations, Case, Choice, Structures
from prep.voxels.load import faults_as_bad_case, in_one_frame
from train.evaluate.matching import LabelMapping


class Truth(NamedTuple):
    """A case's true mask, ready to load. The first of `reference` gives the grid to score on."""

    reference: Sequence[Scan]
    annotations: Sequence[tuple[str, str | Scan]]
    choice: Choice | None
    # Only for pictures.
    image: ScanRef | Scan | None

    @property
    def path(self) -> str:
        label = self.annotations[0][1]
        return label.path if isinstance(label, Scan) else label

    def load(self, align: bool) -> tuple[Mask, list[Finding]]:
        """Reads the mask, and returns it with its warnings."""
        with named_faults(self.path):
            warnings: list[Finding] = []
            opened = open_mask(self.annotations, self.choice, self.reference, align=align)
            # A record's mask had its skipped slices filled in by conversion.
            is_drawn = not isinstance(self.annotations[0][1], Scan)
            return opened.load(None, warnings, is_drawn=is_drawn), warnings


@contextmanager
def named_faults(path: str) -> Iterator[None]:
    """Turns any failure to read `path` into a `BadCase`."""
    try:
        with faults_as_bad_case(path):
            yield
    except PermissionError as error:
        raise files.unreadable(error) from None


def first_path(mask: Annotations) -> str | None:
    """Returns the path of a mask, or of its first structure, or None if there is no mask."""
    return mask[0][1] if mask else None


def truth_in_files(case: Case, predictions: Sequence[str | None]) -> Truth:
    """Opens the truth of a case that lies in files."""
    image = case.images[0] if case.images else None
    return Truth(_reference_of(case, predictions), case.annotations, case.choice, image)


def load_prediction(
    parts: Annotations, case: Case, reference: Sequence[Scan], mapping: LabelMapping, align: bool
) -> tuple[Mask, list[Finding]]:
    """Reads a prediction onto the reference's grid, in the truth's label values."""
    name, path = parts[0]
    with named_faults(path):
        structures: Structures = ()
        if name:
            structures = tuple((name, 0) for name, _ in parts)
        elif files.annotation_suffix(path) or is_dicom_annotation(path):
            named = open_annotation(path, "", reference, by_name=True)
            structures = () if isinstance(named, Scan) else tuple(named.structures)
        choice = mapping.choice(case, structures, has_only_names=bool(name))
        opened = open_mask(parts, choice, reference, align=align)
        warnings = list(opened.warnings)
        mask = opened.load(None, warnings, is_drawn=False)
    if mapping.renumbered:
        becomes = [mapping.renumbered.get(value, value) if value else 0 for value in mask.values]
        values = sorted(set(becomes))
        table = np.array(list(map(values.index, becomes)), np.uint8)
        mask = Mask(np.asfortranarray(table[mask.classes]), tuple(values))
    return mask, warnings


def require_equal_grids(pairs: Iterable[tuple[Case, Sequence[str | None]]], align: bool) -> None:
    """Refuses predictions that do not lie on their truth's grid, before anything is scored."""
    unequal: dict[str, str] = {}
    lost: dict[str, str] = {}
    for case, predictions in pairs:
        for path in filter(None, predictions if case.annotations else ()):
            try:
                with named_faults(path):
                    if is_dicom_annotation(path):
                        continue
                    predicted, truth = open_scan(path), _reference_of(case, predictions)[0]
            except BadCase:  # It is named when the case is scored.
                continue
            if _fits(predicted, truth, align=False):
                continue
            both = f"{path} is {predicted.grid}, and the truth {truth.grid}"
            if side := _side_without_header(predicted, truth):
                lost[case.id] = f"{both}. The {side}'s header seems lost"
            elif not _fits(predicted, truth, align=align):
                unequal[case.id] = both
    if faulty := lost or unequal:
        remedy = "Write each prediction on its scan's grid"
        if lost:
            remedy = "Save each mask with its scan's affine, in that scan's axis order"
        elif not align:
            remedy += ", or pass --align to resample it by world position"
        raise UsageError(
            f"the grids of prediction and truth differ in {counted(len(faulty), 'case')}: "
            f"{first_few(faulty, 20)}. {next(iter(faulty.values()))}. {remedy}."
        )


def _reference_of(case: Case, predictions: Sequence[str | None]) -> list[Scan]:
    """Opens the scans whose first gives the grid to score on.

    That is the true mask, unless it is cropped or has no grid. Then it is the image, or
    else a prediction.
    """
    path = case.annotations[0][1]
    with named_faults(path):
        mask = None if is_dicom_annotation(path) else open_scan(path)
    predicted = _opened(list(filter(None, predictions))[:1])
    if mask and predicted and sorted(mask.grid.shape) == sorted(predicted[0].grid.shape):
        return [mask]
    images = _opened(case.images)
    if images and mask is None:
        with named_faults(path):
            return in_one_frame(images, case.registrations)
    for scans in (images, predicted):
        if scans and (mask is None or slice_for_slice(mask, scans[0]) is not mask):
            return scans
        if scans and mask and box_within(mask.grid, scans[0].grid):
            # A prediction that is longer, and no image to tell, is as likely to be the wrong one.
            return [mask] if scans is predicted and starts_alike(mask, scans[0]) else scans
    if mask is None:
        cause = "the annotation has no grid of its own, and there is no readable image"
        raise BadCase("missing-file", cause, "Give the scans with --images.", path)
    return [mask]


def _opened(scans: Sequence[ScanRef]) -> list[Scan]:
    with suppress(BadCase), named_faults(""):
        return list(map(open_scan, scans))
    return []


def _fits(predicted: Scan, truth: Scan, *, align: bool) -> bool:
    # One that only lacks its last slices is not cropped, but wrong.
    pads = not starts_alike(predicted, truth)
    try:
        place(predicted, "mask", truth, truth.grid.in_ras_order(), align, pads=pads)
    except BadCase:
        return False
    return True


def _side_without_header(predicted: Scan, truth: Scan) -> str | None:
    """Names the one of two masks of equal sizes that has more of an array's default geometry."""
    if sorted(predicted.grid.shape) != sorted(truth.grid.shape):
        return None
    in_prediction, in_truth = default_geometry(predicted), default_geometry(truth)
    if not (in_prediction or in_truth):
        return None
    return "prediction" if in_prediction >= in_truth else "truth"
