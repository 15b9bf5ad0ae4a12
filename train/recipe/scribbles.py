"""Tells scribbles from other partial masks, and estimates the structures that they mark."""

import itertools

import numpy as np
from scipy import ndimage
from scipy.cluster.hierarchy import fclusterdata
from scipy.spatial import ConvexHull

from prep.core.grid import Spacing, bounding_box

# Of strokes, at most that share is so many voxels wide in any plane.
_STROKE_VOXELS, _MOST_WIDE = 9, 0.3
# Strokes that come this near, or lie in neighbouring slices, mark one piece.
_GAP_MM, _GAP_SLICES = 20.0, 2
_VOXEL_CORNERS = np.array(list(itertools.product((-0.5, 0.5), repeat=3)))


def are_strokes(annotated: np.ndarray) -> bool:
    """Tells scribbles from whole slices or blocks, beside which a structure may lie unmarked."""
    annotated = annotated[bounding_box(annotated) or ()]
    planes = _STROKE_VOXELS - (_STROKE_VOXELS - 1) * np.eye(3, dtype=int)
    wide = max(ndimage.minimum_filter(annotated, plane, mode="constant").sum() for plane in planes)
    return bool(wide <= _MOST_WIDE * annotated.sum())


def marked_pieces(places: np.ndarray, spacing_mm: Spacing, slice_mm: float) -> np.ndarray:
    """Estimates the voxels of each piece that one label's strokes mark, by their convex hull."""
    piece = np.ones(len(places))
    if len(places) > 1:
        piece = fclusterdata(places * spacing_mm, max(_GAP_MM, _GAP_SLICES * slice_mm), "distance")
    corners = places[:, None] + _VOXEL_CORNERS
    hulls = (ConvexHull(corners[piece == number].reshape(-1, 3)) for number in np.unique(piece))
    return np.array([max(1, round(hull.volume)) for hull in hulls])
