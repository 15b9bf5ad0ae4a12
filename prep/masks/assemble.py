"""Opens a case's annotations, in any format, and makes them one mask on the grid of its image."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from prep.core.findings import BadCase, Finding, counted, first_few
from prep.core.grid import Grid, box_between
from prep.core.limits import MAX_LABELS
from prep.core.storage import Storage
from prep.io import files
from prep.io.align import Alignment, place, slice_for_slice
from prep.io.drafts import refuse_draft
from prep.io.formats import check_file, open_scan
from prep.io.nrrd import SlicerSegment, segments_in
from prep.io.scan import EXPORT_AGAIN, NamedStructure, Scan
from prep.masks.annotation import (
    Annotation,
    Mask,
    Piece,
    Wanted,
    piece_of,
    read_mask,
    told_apart,
    union,
)
from prep.masks.skipped import fill_skipped
from prep.sources.case import Choice, Pick
from prep.sources.spec import folded, names_of

_ONE_VOLUME = "Export one volume with a value for each label."
# How much a first channel covers, of what the others leave, if it is a structure or the background.
_STRUCTURE_SHARE = 0.4
_BACKGROUND_SHARE = 0.7

# Neighbouring outlines always overlap a little.
_NOTED_OVERLAP = 0.05
# A structure of which a larger one holds this much lies within it, as a tumour in its organ.
_WITHIN = 0.9


def open_annotation(
    label: str | Scan, name: str, scans: Sequence[Scan], *, by_name: bool
) -> Annotation | Scan:
    """Opens a file of named structures. A numbered mask stays a `Scan`.

    `name` is that of a file's one structure, if it has one. Without `by_name`, the segments in a
    Slicer file of one layer go by their values.
    """
    if isinstance(label, str) and is_dicom_annotation(label):
        # On demand: pydicom adds a third of a second to start-up.
        from prep.masks.dicom import open_dicom_annotation

        return open_dicom_annotation(label, scans)
    scan = label if isinstance(label, Scan) else open_scan(label)
    scan = slice_for_slice(scan, scans[0])
    if name:
        return _open_structure(scan, name)
    may_be_named = files.suffix(scan.path) == ".nrrd" and (by_name or scan.channels > 1)
    if may_be_named and (segments := segments_in(Storage(), scan.path)):
        return _open_segments(scan, segments)
    return _open_one_hot(scan) if scan.channels > 1 else scan


def is_dicom_annotation(path: str) -> bool:
    """Tells whether a file is an RTSTRUCT or a SEG, which has no grid without its scan."""
    local = Storage()
    if not files.is_dicom_file(local, path) or local.is_folder(path):
        return False
    from prep.io.dicom.header import kind_of_file

    check_file(local, path)
    return kind_of_file(local, path) in ("rtstruct", "seg")


def _open_segments(scan: Scan, segments: Sequence[SlicerSegment]) -> Annotation:
    """Opens a Slicer file, whose segments may lie in several layers."""
    if max(segment.layer for segment in segments) >= scan.channels:
        cause = "the header puts a segment in a layer that the file lacks"
        raise BadCase("bad-header", cause, EXPORT_AGAIN, scan.path)

    structures = [NamedStructure(item.name, item.value, item.code) for item in segments]

    def pieces(wanted: Wanted, _: list[Finding]) -> Iterator[tuple[NamedStructure, Piece]]:
        voxels = scan.read()
        for structure, segment in zip(structures, segments, strict=True):
            layer, value = voxels[..., segment.layer], segment.value
            if wanted(structure) and (piece := piece_of(layer == value if value else layer)):
                yield structure, piece

    return Annotation(scan.path, scan.grid, told_apart(structures), pieces, scan.warnings)


def _open_structure(scan: Scan, name: str) -> Annotation:
    """Opens a file that holds one structure, under whatever value."""
    if scan.channels > 1:
        cause = f"the mask of {name} has {scan.channels} channels"
        raise BadCase("mask-values", cause, "Export it as one volume.", scan.path)

    def pieces(wanted: Wanted, warnings: list[Finding]) -> Iterator[tuple[NamedStructure, Piece]]:
        if not wanted(NamedStructure(name)):
            return
        mask = read_mask(scan.read()[..., 0], None, scan.path)
        if len(mask.values) > 2:
            cause = f"the values {first_few(mask.values[1:])} are all taken for {name}"
            remedy = "Check that the file holds one structure."
            warnings.append(Finding("mask-values", cause, remedy, scan.path))
        if piece := piece_of(mask.classes):
            yield NamedStructure(name), piece

    return Annotation(scan.path, scan.grid, ((name, 0),), pieces, scan.warnings)


def _open_one_hot(scan: Scan) -> Annotation:
    """Opens channels as structures, numbered from 0 if the first is background, else from 1."""

    def pieces(wanted: Wanted, _: list[Finding]) -> Iterator[tuple[NamedStructure, Piece]]:
        voxels = scan.read()
        by_channel = []
        for channel in range(scan.channels):
            mask = read_mask(voxels[..., channel], None, scan.path)
            if len(mask.values) > 2:
                cause = f"the mask has {scan.channels} channels, and they are not one-hot"
                raise BadCase("mask-values", cause, _ONE_VOLUME, scan.path)
            by_channel.append(piece_of(mask.classes))
        first, others = voxels[..., 0] > 0.5, voxels[..., 1:].max(axis=3) > 0.5
        share = 0 if (first & others).any() else first.sum() / max(1, (~others).sum())
        if _STRUCTURE_SHARE < share < _BACKGROUND_SHARE:
            cause = "the first channel of the one-hot mask could be the background or a structure"
            raise BadCase("mask-values", cause, _ONE_VOLUME, scan.path)
        is_background = share >= _BACKGROUND_SHARE
        for number, piece in enumerate(by_channel, 0 if is_background else 1):
            structure = NamedStructure(str(number), number)
            if piece and number and wanted(structure):
                yield structure, piece

    structures = tuple((str(number), number) for number in range(1, scan.channels + 1))
    return Annotation(scan.path, scan.grid, structures, pieces, scan.warnings)


@dataclass(frozen=True)
class OpenMask:
    """Annotations whose headers have been checked. With no `choice`, they keep their numbers."""

    parts: tuple[tuple[Annotation | Scan, Alignment], ...]
    choice: Choice | None
    warnings: tuple[Finding, ...]

    def load(
        self, declared: Collection[int] | None, warnings: list[Finding], *, is_drawn: bool = True
    ) -> Mask:
        """Reads the mask. Skipped slices are filled in if it `is_drawn`, and is no prediction."""
        for part, _ in self.parts if is_drawn else ():
            refuse_draft(part.path)
        first, placement = self.parts[0]
        if isinstance(first, Scan):
            return _numbered(first, placement, self.choice, declared, warnings, is_drawn)
        named = [(part, placed) for part, placed in self.parts if isinstance(part, Annotation)]
        choice = self.choice or _everything(first)
        findings: list[Finding] = []
        drawn = _drawn(named, choice, findings, is_drawn)
        if not drawn and any(finding.code == "label-outside" for finding in findings):
            raise _all_outside(first.path)
        warnings += findings
        if declared is not None and (extra := sorted(drawn.keys() - set(declared))):
            cause = f"the mask marks {first_few(extra)}, which are not among the labels"
            raise BadCase("mask-values", cause, "Declare them with --labels.", first.path)
        mask = _painted(drawn, choice, placement.target, first.path, warnings)
        labels = {pick.value: pick.label for pick in choice.picks}
        names = [labels.get(value, "") for value in mask.values]
        if is_drawn and "ignore" not in names:
            warnings += _filled_in(mask.classes, names, placement.target, first.path)
        return mask


def open_mask(
    labels: Sequence[tuple[str, str | Scan]],
    choice: Choice | None,
    scans: Sequence[Scan],
    *,
    align: bool,
    pads: bool = True,
) -> OpenMask:
    """Checks a case's annotations, each given with the name of its one structure or with none."""
    parts = []
    warnings: list[Finding] = []
    target = scans[0].grid.in_ras_order()
    wanted = {name for pick in choice.picks for name in pick.names} if choice else None
    # A file whose structure is not wanted is never opened.
    used = [
        (name, label)
        for name, label in labels
        if not name or wanted is None or folded(name) in wanted
    ]
    for name, label in used or labels[:1]:
        opened = open_annotation(label, name, scans, by_name=bool(choice and choice.by_name))
        scan = opened if isinstance(opened, Scan) else _stand_in(opened.path, opened.grid)
        placement, findings = place(scan, "mask", scans[0], target, align, pads=pads)
        parts.append((opened, placement))
        warnings += [*opened.warnings, *findings]
    return OpenMask(tuple(parts), choice, tuple(warnings))


def _stand_in(path: str, grid: Grid) -> Scan:
    """Makes a blank scan, to place a grid whose voxels come from elsewhere."""
    return Scan(path, grid, 1, lambda: np.zeros((*grid.shape, 1), np.uint8))


def _filled_in(classes: np.ndarray, names: Sequence[str], grid: Grid, path: str) -> list[Finding]:
    """Fills skipped slices in place, and says so. `names` has an entry for each class."""
    filled = fill_skipped(classes, grid.spacing_mm)
    if not filled:
        return []
    cause = "slices were skipped in drawing, and are filled in: " + first_few(
        f"{counted(count, 'slice')} of {names[number]}" for number, count in sorted(filled.items())
    )
    return [Finding("skipped-slices", cause, "Check the overlay in the report.", path)]


def _numbered(
    scan: Scan,
    placement: Alignment,
    choice: Choice | None,
    declared: Collection[int] | None,
    warnings: list[Finding],
    is_drawn: bool,
) -> Mask:
    """Loads a numbered mask, and gives it the values that `choice` asks for."""
    becomes = {name: pick.value for pick in choice.picks for name in pick.names} if choice else {}
    allowed = declared
    if choice and (choice.picks or not choice.is_complete):
        allowed = [0, *map(int, becomes)] if choice.is_complete else None
    mask = read_mask(scan.read()[..., 0], allowed, scan.path)
    # An ignore label already says which slices were skipped.
    ignore = choice.ignore if choice else None
    has_ignored = ignore in [becomes.get(str(value), value) for value in mask.values]
    if is_drawn and not has_ignored and (placement.box or not _covers_a_slice(mask.classes)):
        names = [f"label {value}" for value in mask.values]
        warnings += _filled_in(mask.classes, names, scan.grid, scan.path)
    classes = np.asfortranarray(placement.apply(mask.classes, order=0, fill=0))
    if placement.resamples and len(mask.values) > 1 and not classes.any():
        raise _all_outside(scan.path)
    mask = Mask(classes, mask.values)
    if choice is None:
        return mask
    if choice.picks or not choice.is_complete:
        chosen = [becomes.get(str(value), 0) if value else 0 for value in mask.values]
        values = sorted(set(chosen))
        table = np.array(list(map(values.index, chosen)), np.uint8)
        mask = Mask(np.asfortranarray(table[classes]), tuple(values), (), mask.values)
    if choice.is_partial and set(mask.values) <= {0, choice.ignore}:
        cause = "the mask holds none of the labels, so nothing is annotated in it"
        remedy = "If it is a true negative, leave out --if-absent unlabelled."
        raise BadCase("no-structure", cause, remedy, scan.path)
    unlabelled = choice.unlabelled_in(mask.values, declared or ())
    return replace(mask, unlabelled=unlabelled, is_partial=choice.is_partial)


def _covers_a_slice(classes: np.ndarray) -> bool:
    """Tells whether a slice is marked up to its four corners, as only an ignore label marks it."""
    stacks = (np.moveaxis(classes, axis, 0) for axis in range(3))
    return any(stack[:, [0, 0, -1, -1], [0, -1, 0, -1]].all(axis=1).any() for stack in stacks)


def _all_outside(path: str) -> BadCase:
    cause = "nothing that the mask marks lies within the image"
    return BadCase("other-grid", cause, "Check that the mask belongs to this scan.", path)


def _everything(annotation: Annotation) -> Choice:
    """Chooses every structure, under its own number if all have distinct ones."""
    names = [name for name, _ in annotation.structures]
    numbers = [number for _, number in annotation.structures]
    if 0 in numbers or len(set(numbers)) < len(numbers):
        numbers = list(range(1, len(names) + 1))
    picks = (
        Pick(number, name, (folded(name),)) for name, number in zip(names, numbers, strict=True)
    )
    return Choice(tuple(picks), by_name=True, smaller_wins=True)


def _drawn(
    parts: Sequence[tuple[Annotation, Alignment]],
    choice: Choice,
    warnings: list[Finding],
    is_drawn: bool,
) -> dict[int, Piece]:
    """Gathers by value the voxels of each label that has any, on the target grid."""

    def values_of(structure: NamedStructure) -> set[int]:
        names = names_of(structure)
        return {pick.value for pick in choice.picks if not names.isdisjoint(pick.names)}

    placed = defaultdict(list)
    for annotation, placement in parts:
        for structure, piece in annotation.pieces(values_of, warnings):
            if is_drawn and placement.resamples:  # Afterwards they could no longer be told.
                voxels = piece.inside.view(np.uint8)
                names = ["", structure.name]
                warnings += _filled_in(voxels, names, annotation.grid, annotation.path)
            if moved := _on_target(piece, annotation, placement):
                for value in values_of(structure):
                    placed[value].append(moved)
            else:
                cause = f"{structure.name} lies outside the image, or between its voxels"
                remedy = "Check that the mask belongs to this scan."
                warnings.append(Finding("label-outside", cause, remedy, annotation.path))
    return {value: union(pieces) for value, pieces in placed.items()}


def _on_target(piece: Piece, annotation: Annotation, placement: Alignment) -> Piece | None:
    grid = annotation.grid.cropped(piece.box)
    target = placement.target
    if placement.resamples:
        resampling = Alignment(_stand_in(annotation.path, grid), target, resamples=True)
        return piece_of(resampling.apply(piece.inside.view(np.uint8), order=0, fill=0))
    orientation = annotation.grid.orientation_to(target)
    grid = grid.reoriented(orientation)
    first = np.rint(np.linalg.solve(target.affine, grid.affine[:, 3])[:3])
    return Piece(box_between(first, first + grid.shape), orientation.apply(piece.inside))


def _painted(
    drawn: dict[int, Piece], choice: Choice, target: Grid, path: str, warnings: list[Finding]
) -> Mask:
    """Paints the labels into one mask, and warns of those that lose voxels to others."""
    if len(drawn) >= MAX_LABELS:
        cause = f"the mask has more structures than the limit of {MAX_LABELS - 1}"
        raise BadCase("mask-values", cause, "Choose some with --structures.", path)
    sizes = {value: np.count_nonzero(piece.inside) for value, piece in drawn.items()}
    names = {pick.value: pick.label for pick in choice.picks if pick.value in drawn}
    order = sorted(names, key=lambda value: -sizes[value]) if choice.smaller_wins else list(names)
    classes = np.zeros(target.shape, np.uint8, order="F")
    values = (0, *sorted(drawn))
    for value in order:
        np.copyto(classes[drawn[value].box], values.index(value), where=drawn[value].inside)
    # Whatever their order, a structure is not lost within a larger one.
    for value in sorted(() if choice.smaller_wins else order, key=lambda value: -sizes[value]):
        box, inside = drawn[value]
        winners = np.bincount(classes[box][inside], minlength=len(values))
        larger = [n for n, other in enumerate(values) if n and sizes[other] > sizes[value]]
        larger = [n for n in larger if names[values[n]] != "ignore"]
        if winners[larger].sum() >= _WITHIN * sizes[value]:
            classes[box][inside & np.isin(classes[box], larger)] = values.index(value)
    kept = {v: np.count_nonzero(classes[drawn[v].box] == values.index(v)) for v in order}
    shares = {value: 1 - kept[value] / sizes[value] for value in order}
    if lost := [f"{names[v]} {share:.0%}" for v, share in shares.items() if share > _NOTED_OVERLAP]:
        cause = f"structures overlap, and these lose voxels to others: {first_few(lost)}"
        remedy = "--structures sets the order. A structure that holds others can be a region."
        warnings.append(Finding("overlap", cause, remedy, path))
    if not all(kept.values()):
        left = np.cumsum([0, *(kept[value] > 0 for value in values[1:])]).astype(np.uint8)
        classes = np.asfortranarray(left[classes])
        values = (0, *(value for value in values[1:] if kept[value]))
    return Mask(classes, values, choice.unlabelled)
