"""A case's annotations become one mask on the grid of its image."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from prep.findings import BadCase, Finding, first_few
from prep.limits import MAX_LABELS
from prep.scans.align import Placement, place
from prep.scans.grid import Grid, box_between
from prep.scans.scan import Scan
from prep.sources.case import Choice, Pick
from prep.sources.spec import folded
from prep.structures.annotation import Annotation, Piece, piece_of, union
from prep.structures.formats import open_annotation
from prep.structures.masks import Mask, read_mask

# Neighbouring outlines always overlap a little.
_NOTED_OVERLAP = 0.05


@dataclass(frozen=True)
class OpenMask:
    """Its headers have passed every check. With no `choice`, its own numbers are its values."""

    parts: tuple[tuple[Annotation | Scan, Placement], ...]
    choice: Choice | None
    warnings: tuple[Finding, ...]

    def load(self, declared: Collection[int] | None, warnings: list[Finding]) -> Mask:
        first, placement = self.parts[0]
        if isinstance(first, Scan):
            return _numbered(first, placement, self.choice, declared)
        named = [(one, placed) for one, placed in self.parts if isinstance(one, Annotation)]
        choice, own = self.choice or _everything(first), list[Finding]()
        drawn = _drawn(named, choice, own)
        if not drawn and any(one.code == "label-outside" for one in own):
            raise _all_outside(first.path)
        warnings += own
        if declared is not None and (extra := sorted(drawn.keys() - set(declared))):
            cause = f"the mask marks {first_few(extra)}, which are not among the labels"
            raise BadCase("mask-values", cause, "Declare them with --labels.", first.path)
        return _painted(drawn, choice, placement.target, first.path, warnings)


def open_mask(
    labels: Sequence[tuple[str, str | Scan]],
    choice: Choice | None,
    scans: Sequence[Scan],
    *,
    align: bool,
    pads: bool = True,
) -> OpenMask:
    """`labels` has each file with the name of its one structure, or with none."""
    parts, warnings, target = [], list[Finding](), scans[0].grid.in_ras_order()
    wanted = {name for pick in choice.picks for name in pick.names} if choice else None
    # A file whose structure is not wanted is never opened.
    used = [one for one in labels if not one[0] or wanted is None or folded(one[0]) in wanted]
    for name, label in used or labels[:1]:
        opened = open_annotation(label, name, scans, by_name=bool(choice and choice.by_name))
        scan = opened if isinstance(opened, Scan) else _stand_in(opened.path, opened.grid)
        placement, found = place(scan, "mask", scans[0], target, align, pads=pads)
        parts.append((opened, placement))
        warnings += [*opened.warnings, *found]
    return OpenMask(tuple(parts), choice, tuple(warnings))


def _stand_in(path: str, grid: Grid) -> Scan:
    """To place a grid whose voxels come from elsewhere."""
    return Scan(path, grid, 1, lambda: np.zeros((*grid.shape, 1), np.uint8))


def _numbered(
    scan: Scan, placement: Placement, choice: Choice | None, declared: Collection[int] | None
) -> Mask:
    mask = read_mask(scan.read()[..., 0], None if choice else declared, scan.path)
    classes = np.asfortranarray(placement.apply(mask.classes, order=0, fill=0))
    if placement.resamples and len(mask.values) > 1 and not classes.any():
        raise _all_outside(scan.path)
    if choice is None:
        return Mask(classes, mask.values)
    becomes = {name: pick.value for pick in choice.picks for name in pick.names}
    chosen = [becomes.get(str(value), 0) if value else 0 for value in mask.values]
    values = sorted(set(chosen))
    table = np.array(list(map(values.index, chosen)), np.uint8)
    return Mask(np.asfortranarray(table[classes]), tuple(values), choice.unlabelled, mask.values)


def _all_outside(path: str) -> BadCase:
    cause = "nothing that the mask marks lies within the image"
    return BadCase("other-grid", cause, "Check that the mask belongs to this scan.", path)


def _everything(annotation: Annotation) -> Choice:
    names, numbers = (
        [one[0] for one in annotation.structures],
        [n for _, n in annotation.structures],
    )
    if 0 in numbers or len(set(numbers)) < len(numbers):
        numbers = list(range(1, len(names) + 1))
    picks = (
        Pick(number, name, (folded(name),)) for name, number in zip(names, numbers, strict=True)
    )
    return Choice(tuple(picks), by_name=True, smaller_wins=True)


def _drawn(
    parts: Sequence[tuple[Annotation, Placement]], choice: Choice, warnings: list[Finding]
) -> dict[int, Piece]:
    """By value, the voxels of each label that has any, on the target grid."""
    values, placed = defaultdict(list), defaultdict(list)
    for pick in choice.picks:
        for name in pick.names:
            values[name].append(pick.value)
    for annotation, placement in parts:
        found = defaultdict(list)
        for name, piece in annotation.pieces(values.keys(), warnings):
            found[name].append(piece)
        for name in list(found):
            if moved := _on_target(union(found.pop(name)), annotation, placement):
                for value in values[name]:
                    placed[value].append(moved)
            else:
                cause = f"{name} lies outside the image, or between its voxels"
                remedy = "Check that the mask belongs to this scan."
                warnings.append(Finding("label-outside", cause, remedy, annotation.path))
    return {value: union(pieces) for value, pieces in placed.items()}


def _on_target(piece: Piece, annotation: Annotation, placement: Placement) -> Piece | None:
    grid, target = annotation.grid.cropped(piece.box), placement.target
    if placement.resamples:
        resampling = Placement(_stand_in(annotation.path, grid), target, resamples=True)
        return piece_of(resampling.apply(piece.inside.view(np.uint8), order=0, fill=0))
    orientation = annotation.grid.orientation_to(target)
    grid = grid.reoriented(orientation)
    first = np.rint(np.linalg.solve(target.affine, grid.affine[:, 3])[:3])
    return Piece(box_between(first, first + grid.shape), orientation.apply(piece.inside))


def _painted(
    drawn: dict[int, Piece], choice: Choice, target: Grid, path: str, warnings: list[Finding]
) -> Mask:
    if len(drawn) >= MAX_LABELS:
        cause = f"the mask has more structures than the limit of {MAX_LABELS - 1}"
        raise BadCase("mask-values", cause, "Choose some with --structures.", path)
    sizes = {value: np.count_nonzero(piece.inside) for value, piece in drawn.items()}
    names = {pick.value: pick.label for pick in choice.picks if pick.value in drawn}
    order = sorted(names, key=lambda value: -sizes[value]) if choice.smaller_wins else list(names)
    classes, values = np.zeros(target.shape, np.uint8, order="F"), (0, *sorted(drawn))
    for value in order:
        np.copyto(classes[drawn[value].box], values.index(value), where=drawn[value].inside)
    kept = {v: np.count_nonzero(classes[drawn[v].box] == values.index(v)) for v in order}
    shares = {value: 1 - kept[value] / sizes[value] for value in order}
    if lost := [f"{names[v]} {share:.0%}" for v, share in shares.items() if share > _NOTED_OVERLAP]:
        winners = "smaller" if choice.smaller_wins else "later"
        cause = f"structures overlap, and these lose voxels to {winners} ones: {first_few(lost)}"
        remedy = "--structures sets the order. A structure that holds others can be a region."
        warnings.append(Finding("overlap", cause, remedy, path))
    if not all(kept.values()):
        left = np.cumsum([0, *(kept[value] > 0 for value in values[1:])]).astype(np.uint8)
        classes = np.asfortranarray(left[classes])
        values = (0, *(value for value in values[1:] if kept[value]))
    return Mask(classes, values, choice.unlabelled)
