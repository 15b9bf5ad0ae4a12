"""Brings a further channel or a mask onto the grid of a case's first image."""

from dataclasses import dataclass, replace

import numpy as np

from prep.core.findings import BadCase, Finding, sizes_text
from prep.core.grid import Box, Grid, box_between
from prep.core.resample import resample_affine
from prep.io.files import format_of
from prep.io.scan import Scan

# Headers round their affines. This much moves no voxel to a neighbour's place.
SAME_GRID_VOXELS = 0.05


@dataclass(frozen=True)
class Alignment:
    """How one file's voxels reach `target`: by reordering alone, or also by resampling.

    `box` is the part of `target` that a cropped mask covers.
    """

    scan: Scan
    target: Grid
    resamples: bool
    box: Box | None = None

    def apply(self, voxels: np.ndarray, *, order: int, fill: float) -> np.ndarray:
        """Brings one channel of `scan` onto `target`. `order` and `fill` are for resampling."""
        orientation = self.scan.grid.orientation_to(self.target)
        voxels = orientation.apply(voxels)
        if self.box is not None:
            padded = np.zeros(self.target.shape, voxels.dtype, order="F")
            padded[self.box] = voxels
            return padded
        if not self.resamples:
            return voxels
        source = self.scan.grid.reoriented(orientation)
        to_source = np.linalg.solve(source.affine, self.target.affine)
        return resample_affine(voxels, to_source, self.target.shape, order=order, fill=fill)


def box_within(grid: Grid, target: Grid) -> Box | None:
    """Finds the part of `target` that is `grid`, if its voxels are some of the target's own."""
    grid = grid.reoriented(grid.orientation_to(target))
    first = np.rint(np.linalg.solve(target.affine, grid.affine[:, 3])[:3])
    if (first < 0).any() or (first + grid.shape > target.shape).any():
        return None
    box = box_between(first, first + grid.shape)
    return box if target.cropped(box).gap_voxels(grid) <= SAME_GRID_VOXELS else None


def place(
    scan: Scan, role: str, first: Scan, target: Grid, align: bool, *, pads: bool = False
) -> tuple[Alignment, list[Finding]]:
    """Works out how `scan` reaches `target`, the grid of `first`, or raises `BadCase`.

    `role` names the scan in messages. With `pads` it may be cropped, as tools save masks. A case
    that has registrations needs no `align`, as they say where each file belongs.
    """
    grid = scan.grid.reoriented(scan.grid.orientation_to(target))
    if grid.shape == target.shape and target.gap_voxels(grid) <= SAME_GRID_VOXELS:
        return Alignment(scan, target, resamples=False), []
    if pads and (box := box_within(grid, target)):
        return Alignment(scan, target, False, box), _check_padding(scan, first, align)
    both = f"the {role} is {scan.grid} but the image is {first.grid}"
    lost = without_header(scan, first)
    # An image may well start at the origin, so only the identity counts against it.
    if lost is scan or (lost is first and default_geometry(first) > 1):
        side, other = (role, "image") if lost is scan else ("image", role)
        cause = f"{both}. The {side}'s header seems lost, as it has no position or orientation"
        remedy = (
            f"Save the {side} with the {other}'s affine, in the same axis order. Resampling it by "
            "world position would misplace it."
        )
        raise BadCase("other-grid", cause, remedy, lost.path)
    if not (align or first.registered):
        remedy = (
            f"Export the {role} on the image's grid, or pass --align to resample it by world "
            "position."
        )
        raise BadCase("other-grid", both, remedy, scan.path)
    covered, kept = _share_inside(target, grid), _share_inside(grid, target)
    if covered == kept == 0:
        remedy = f"Register the {role} to the image: --align only follows the headers."
        raise BadCase(
            "other-grid", f"{both}, and they do not overlap in the world", remedy, scan.path
        )
    means = "the case's registration" if first.registered else "world position"
    remedy = "Check the overlay" + ("." if first.registered else ": --align does not register.")
    cause = (
        f"the {role} was resampled onto the image's grid by {means}: "
        f"it covers {covered:.0%} of the image, and {1 - kept:.0%} of it lies outside"
    )
    return Alignment(scan, target, resamples=True), [Finding("aligned", cause, remedy, scan.path)]


def without_header(scan: Scan, other: Scan) -> Scan | None:
    """Of two scans with the same sizes, returns that which has more of a bare array's geometry."""
    if sorted(scan.grid.shape) != sorted(other.grid.shape):
        return None
    lead = default_geometry(scan) - default_geometry(other)
    return scan if lead > 0 else other if lead < 0 else None


def slice_for_slice(mask: Scan, image: Scan) -> Scan:
    """Puts a mask that has a slice for each frame of an uneven series on that series' grid.

    One affine cannot place such slices, so its header is right only at an end. Any other mask is
    returned as it is.
    """
    if image.places is None:
        return mask
    grid = image.grid
    orientation = mask.grid.orientation_to(grid)
    turned = mask.grid.reoriented(orientation)
    if (
        turned.shape != (*grid.shape[:2], len(image.places))
        or grid.gap_voxels(turned) <= SAME_GRID_VOXELS
    ):
        return mask
    corners = turned.corners()
    there = np.linalg.solve(grid.affine, turned.affine @ corners)
    fits = (np.abs(there[:2] - corners[:2]) <= 0.5).all(axis=0)
    fits &= np.abs(there[2] - image.places[corners[2]]) <= 0.5
    if not (fits[corners[2] == 0].all() or fits[corners[2] > 0].all()):
        return mask
    nearest = np.abs(np.arange(grid.shape[2])[:, None] - image.places).argmin(axis=1)

    def read() -> np.ndarray:
        voxels = mask.read().transpose(*orientation.axes, 3)
        return np.flip(voxels, orientation.flipped)[:, :, nearest]

    return replace(mask, grid=grid, read=read, nifti_header=None)


def starts_alike(scan: Scan, other: Scan) -> bool:
    """Tells whether two scans have the same affine, whatever their shapes."""
    return bool(np.abs(scan.grid.affine - other.grid.affine).max() <= 1e-3)


def default_geometry(scan: Scan) -> int:
    """Returns 1 if a scan has no place in the world, 2 if it has no spacing either, and else 0."""
    affine = scan.grid.affine
    is_unplaced = not affine[:3, 3].any() and np.count_nonzero(affine[:3, :3]) == 3
    if scan.frames or (scan.grid.is_oriented and not is_unplaced):
        return 0
    return 2 if scan.grid.spacing_mm == (1, 1, 1) else 1


def _check_padding(scan: Scan, first: Scan, align: bool) -> list[Finding]:
    """Tells a cropped mask from one that lost slices and was saved with its image's header.

    Scripts do that to NIfTI files, and a true crop seldom starts at the very corner.
    """
    if not starts_alike(scan, first):
        return []
    cause = (
        f"the mask is {sizes_text(scan.grid.shape)} but the image is "
        f"{sizes_text(first.grid.shape)}. Both start at one corner, so the mask"
    )
    file_format = format_of(scan.path)
    if file_format and file_format.module == "prep.io.nifti" and not align:
        remedy = "Export the whole mask, or pass --align if the rest of it is background."
        raise BadCase("other-grid", f"{cause} may have lost slices", remedy, scan.path)
    remedy = "Check the overlay: it may have lost slices."
    return [Finding("padded", f"{cause} is padded", remedy, scan.path)]


def _share_inside(grid: Grid, other: Grid) -> float:
    """Estimates the share of `grid` that lies within `other`, on a lattice of points."""
    lines = [(np.arange(32) + 0.5) * size / 32 - 0.5 for size in grid.shape]
    points = np.stack(np.meshgrid(*lines, [1.0])).reshape(4, -1)
    there = np.linalg.solve(other.affine, grid.affine @ points)[:3].T + 0.5
    return float(((there >= 0) & (there <= other.shape)).all(axis=1).mean())
