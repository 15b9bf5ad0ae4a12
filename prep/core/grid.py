"""Where voxels lie in the world. docs/coordinates.md explains the conventions."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import nibabel
import numpy as np

from prep.core.findings import sizes_text

Shape = tuple[int, int, int]
Spacing = tuple[float, float, float]
Box = tuple[slice, slice, slice]
LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


def as_shape(sizes: object) -> Shape:
    """Converts three numbers to a tuple of Python integers."""
    x, y, z = (int(size) for size in np.asarray(sizes))
    return x, y, z


def as_spacing(sizes_mm: object) -> Spacing:
    """Rounds a spacing to five digits, so that a format's own rounding cannot change a shape."""
    x, y, z = (float(f"{size:.5g}") for size in np.asarray(sizes_mm))
    return x, y, z


@dataclass(frozen=True)
class Orientation:
    """A lossless change of storage order: new axis i is old axis `axes[i]`, perhaps reversed."""

    axes: tuple[int, ...]
    flipped: tuple[int, ...]

    def apply(self, voxels: np.ndarray) -> np.ndarray:
        """Returns a view of the voxels in the new order."""
        return np.flip(voxels.transpose(self.axes), self.flipped)

    @property
    def matrix(self) -> np.ndarray:
        """Returns the matrix that gives a grid's new directions, multiplied from the right."""
        return np.eye(3)[:, self.axes] * [-1 if axis in self.flipped else 1 for axis in range(3)]

    def box(self, box: Box, shape: Shape) -> Box:
        """Finds where a box of a volume of that shape comes to lie."""
        corners = corners_of(box)[:, self.axes]
        mirrored = np.take(shape, self.axes) - corners[::-1]
        return box_between(*np.where(np.isin(range(3), self.flipped), mirrored, corners))

    def undo(self, voxels: np.ndarray) -> np.ndarray:
        """Returns a view of the voxels in the old order. Channels stay last."""
        return np.flip(voxels, self.flipped).transpose(
            *np.argsort(self.axes), *range(3, voxels.ndim)
        )


UNCHANGED = Orientation((0, 1, 2), ())
ALL_ORIENTATIONS = tuple(
    Orientation(axes, flipped)
    for axes in itertools.permutations(range(3))
    for count in range(4)
    for flipped in itertools.combinations(range(3), count)
)


@dataclass(frozen=True, eq=False)
class Grid:
    """A shape, and the affine from voxel indices to the RAS millimetres of voxel centres."""

    shape: Shape
    affine: np.ndarray
    # False if the file does not say how its axes lie in the body, so that RAS is only assumed.
    is_oriented: bool = True

    def __str__(self) -> str:
        codes = "".join(nibabel.aff2axcodes(self.affine))
        origin = ", ".join(f"{value:.2f}" for value in self.affine[:3, 3])
        tilt = (
            f", oblique by {self.obliquity_degrees:.1f}°" if self.obliquity_degrees > 0.05 else ""
        )
        spacing = sizes_text(self.spacing_mm)
        return f"{sizes_text(self.shape)} ({spacing} mm, {codes} from {origin}{tilt})"

    @cached_property
    def spacing_mm(self) -> Spacing:
        """Returns the length of a step along each axis."""
        return as_spacing(np.linalg.norm(self.affine[:3, :3], axis=0))

    @cached_property
    def directions(self) -> np.ndarray:
        """Returns a unit vector for each axis, as columns."""
        return self.affine[:3, :3] / np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def voxel_ml(self) -> float:
        """Returns the volume of one voxel."""
        return abs(float(np.linalg.det(self.affine))) / 1000

    @property
    def obliquity_degrees(self) -> float:
        """Measures the largest angle between a voxel axis and its nearest world axis."""
        return float(np.degrees(np.arccos(min(1.0, np.abs(self.directions).max(axis=0).min()))))

    @property
    def shear_degrees(self) -> float:
        """Measures how far two voxel axes are from a right angle, at most."""
        cosines = self.directions.T @ self.directions - np.eye(3)
        return float(np.degrees(np.arcsin(min(1.0, np.abs(cosines).max()))))

    def corners(self) -> np.ndarray:
        """Returns the eight corner voxels, as homogeneous columns."""
        return np.array([*itertools.product(*((0, size - 1) for size in self.shape), (1,))]).T

    def gap_voxels(self, other: "Grid") -> float:
        """Measures how far a voxel of `other` lies, at most, from that with its index here."""
        corners = other.corners()
        return float(np.abs(np.linalg.solve(self.affine, other.affine @ corners) - corners).max())

    def orientation_to(self, target: "Grid | None" = None) -> Orientation:
        """Finds the storage order nearest to that of `target`, or to RAS."""
        cosines = self.directions if target is None else target.directions.T @ self.directions

        def closeness(axes: tuple[int, ...]) -> tuple[float, list[float]]:
            ordered = cosines[:, axes]
            diagonal = ordered.diagonal()
            # At 45° two orders fit alike. The directions decide, so that storage order cannot.
            signed = (ordered * np.sign(diagonal)).round(3).ravel().tolist()
            return round(float(np.abs(diagonal).sum()), 4), signed

        axes = tuple(np.abs(cosines).argmax(axis=1).tolist())
        if len(set(axes)) < 3 or np.abs(cosines).max(axis=1).min() < 0.99:
            axes = max(itertools.permutations(range(3)), key=closeness)
        return Orientation(
            axes, tuple(new for new, old in enumerate(axes) if cosines[new, old] < 0)
        )

    def reoriented(self, orientation: Orientation) -> "Grid":
        """Returns the same voxels in another storage order."""
        shape = as_shape([self.shape[axis] for axis in orientation.axes])
        affine = self.affine[:, [*orientation.axes, 3]]
        for axis in orientation.flipped:
            affine[:, 3] += affine[:, axis] * (shape[axis] - 1)
            affine[:, axis] *= -1
        return Grid(shape, affine, self.is_oriented)

    def in_ras_order(self) -> "Grid":
        """Returns the same voxels in the storage order nearest to RAS."""
        return self.reoriented(self.orientation_to())

    def cropped(self, box: Box) -> "Grid":
        """Returns the grid of the voxels within `box`."""
        affine = self.affine.copy()
        affine[:, 3] = self.affine @ [*(side.start for side in box), 1]
        return Grid(as_shape([side.stop - side.start for side in box]), affine, self.is_oriented)

    def resized(self, shape: Shape) -> "Grid":
        """Divides the same outer faces into other voxels."""
        scale = np.divide(self.shape, shape)
        new_to_old = np.diag([*scale, 1.0])
        new_to_old[:3, 3] = (scale - 1) / 2
        return Grid(shape, self.affine @ new_to_old, self.is_oriented)


def grid_along(steps_mm: np.ndarray, shape: Shape = (1, 1, 1)) -> Grid:
    """Makes a grid at the origin. `steps_mm` has a column for each axis."""
    return Grid(shape, nibabel.affines.from_matvec(steps_mm))


def bounding_box(inside: np.ndarray) -> Box | None:
    """Finds the smallest box around all non-zero voxels."""
    # NumPy is five times slower on a reversed view, as an LPS scan's is.
    ways = tuple(slice(None, None, -1 if stride < 0 else 1) for stride in inside.strides)
    forward = inside[ways]
    plane = np.asarray(forward.any(axis=2))
    if not plane.any():
        return None
    lines = [plane.any(axis=1), plane.any(axis=0)]
    lines.append(forward[_span(lines[0]), _span(lines[1])].any(axis=(0, 1)))
    x, y, z = (_span(np.asarray(line)[way]) for line, way in zip(lines, ways, strict=True))
    return x, y, z


def corners_of(box: Sequence[slice]) -> np.ndarray:
    """Returns a box as two rows: its starts and its stops."""
    return np.transpose([(side.start, side.stop) for side in box])


def box_between(first: Sequence[int] | np.ndarray, last: Sequence[int] | np.ndarray) -> Box:
    """Makes the box from the voxel `first` up to, and without, `last`."""
    x, y, z = map(slice, as_shape(first), as_shape(last))
    return x, y, z


def whole(shape: tuple[int, ...]) -> Box:
    """Makes the box that covers a whole volume."""
    return slice(0, shape[0]), slice(0, shape[1]), slice(0, shape[2])


def _span(line: np.ndarray | np.bool) -> slice:
    indices = np.flatnonzero(line)
    return slice(int(indices[0]), int(indices[-1]) + 1)
