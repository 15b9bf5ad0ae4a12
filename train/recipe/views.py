"""Chooses what the network sees with a patch of so many voxels: a spacing, and a coarse view.

A coarser grid lets a patch cover more of the anatomy, and blurs each structure's outline. Both are
counted in Dice, and the spacing with the smallest sum wins.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from prep.cohort.network import shrink_patch
from prep.core.grid import Shape, Spacing, as_shape, as_spacing
from prep.core.plan import Plan
from prep.core.resample import coarse_axis, resampled_shape
from train.data.sampler import MARGINS_PER_PATCH
from train.recipe.anatomy import Anatomy

# Each spacing that is tried is this much coarser than the last.
_ZOOM = 2 ** (1 / 3)
# A network makes mistakes of its own, which overlap with those of the grid.
_SHARE_OF_GRID_LOSS = 0.5
# The Dice that is lost if the structures' region is twice a patch of up to 48³. It grows with the
# square of such doublings. A larger patch sees enough around each voxel to lose less.
_LOSS_AT_TWICE, _AT_VOXELS = 0.008, 48**3
# Even a tiny structure is known by what lies around it.
_FEWEST_VOXELS = 40**3
# A coarse view must rule out most of a scan, cost far less than the fine one, and show the
# structures. Where much is ignored, the masks do not say where structures end.
_MOST_REGION_SHARE, _LEAST_SAVING, _LEAST_COARSE_DICE, _MOST_IGNORED = 1 / 2, 3, 0.4, 0.1


@dataclass(frozen=True)
class ViewPlanner:
    """Chooses spacings and patches. Without an anatomy, it never leaves the plan's spacing."""

    plan: Plan
    anatomy: Anatomy | None

    def scan(self, spacing_mm: Spacing) -> Shape:
        """Returns the shape of the median scan at a spacing."""
        return resampled_shape(self.plan.cohort.median_shape, self.plan.spacing_mm, spacing_mm)

    def region(self, spacing_mm: Spacing) -> Shape:
        """Returns the usual box around all structures with its margin, or else the whole scan."""
        scan = self.scan(spacing_mm)
        anatomy = self.anatomy
        if not anatomy or not anatomy.measured:
            return scan
        if anatomy.ignored_share > _MOST_IGNORED and not anatomy.is_scribbled:
            return scan
        sizes = np.divide(anatomy.region_mm, spacing_mm) * (1 + 1 / MARGINS_PER_PATCH)
        return as_shape(np.clip(np.ceil(sizes), 1, scan))

    def spacing(self, voxels: float) -> Spacing:
        """Chooses the spacing at which a patch of so many voxels loses least Dice."""
        anatomy = self.anatomy
        if not anatomy or not anatomy.measured:
            return self.plan.spacing_mm
        at_twice = _LOSS_AT_TWICE * min(1, math.sqrt(_AT_VOXELS / voxels))
        if anatomy.is_anchored and self.is_compact(self.plan.spacing_mm):
            at_twice /= 2  # The coarse view will keep it from painting organs far from their place.
        losses = {}
        for spacing in self._coarsenings(anatomy):
            doublings = max(0, math.log2(math.prod(self.region(spacing)) / voxels))
            blurred = _SHARE_OF_GRID_LOSS * (1 - np.mean([*anatomy.ceilings(spacing).values()]))
            losses[spacing] = blurred + at_twice * doublings**2
            if not doublings or blurred > min(losses.values()):
                break
        return min(losses, key=losses.__getitem__)

    def _coarsenings(self, anatomy: Anatomy) -> Iterator[Spacing]:
        """Yields ever coarser spacings. The finest axes grow first, so voxels near cubes."""
        base = np.array(self.plan.spacing_mm)
        # The plan spares the few scans with thin slices, and so stores most slices twice.
        if (thick := coarse_axis(self.plan.spacing_mm)) is not None:
            base[thick] = max(base[thick], anatomy.scanned_mm[thick])
        least = base.min()
        yield as_spacing(base)
        while True:
            least *= _ZOOM
            # An axis is not blurred for a few percent.
            yield as_spacing(np.where(least > 1.1 * base, _rounded(least), base))

    def patch(self, spacing_mm: Spacing, voxels: float, *, on_region: bool) -> Shape:
        """Chooses a patch no larger than the scan or, `on_region`, than the structures need."""
        wanted = scan = self.scan(spacing_mm)
        if on_region:
            wanted = self.region(spacing_mm)
            side_mm = min(spacing_mm)
            while math.prod(wanted) < min(voxels, _FEWEST_VOXELS) and wanted != scan:
                side_mm *= 1.05
                wanted = as_shape(np.clip(np.divide(side_mm, spacing_mm), wanted, scan))
        return shrink_patch(wanted, spacing_mm, int(voxels))

    @staticmethod
    def covered(patch: Shape, shape: Shape) -> float:
        """Returns the share of a box of that shape which one patch holds."""
        return math.prod(map(min, patch, shape)) / math.prod(shape)

    def is_compact(self, spacing_mm: Spacing) -> bool:
        """Tells whether the structures leave most of a scan empty."""
        share = math.prod(self.region(spacing_mm)) / math.prod(self.scan(spacing_mm))
        return share <= _MOST_REGION_SHARE

    def coarse_spacing(self, spacing_mm: Spacing, patch: Shape) -> Spacing | None:
        """Chooses the coarse view's spacing, or None where such a view would not pay.

        It is the coarsest that still shows every label, up to one at which a patch holds the scan.
        """
        if not self.anatomy or not self.anatomy.is_anchored or not self.is_compact(spacing_mm):
            return None
        fitting = np.maximum(1, np.divide(self.scan(spacing_mm), patch))
        zooms = np.ones(3)
        for step in range(1, math.ceil(math.log(fitting.max(), _ZOOM)) + 1):
            tried = np.minimum(fitting, _ZOOM**step)
            trips = self.anatomy.round_trips(_zoomed(spacing_mm, tried)).values()
            if min(np.percentile(dice, 10) for dice in trips) < _LEAST_COARSE_DICE:
                break
            zooms = tried
        return _zoomed(spacing_mm, zooms) if zooms.prod() >= _LEAST_SAVING else None


def _zoomed(spacing_mm: Spacing, zooms: np.ndarray) -> Spacing:
    pairs = zip(spacing_mm, zooms, strict=True)
    return as_spacing([_rounded(size * zoom) if zoom > 1 else size for size, zoom in pairs])


def _rounded(size_mm: float) -> float:
    return float(f"{size_mm:.3g}")
