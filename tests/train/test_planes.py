"""From planes of scores to classes on the scan's grid."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, special

from prep.core.grid import Grid, whole
from prep.core.resample import linear_weights
from train.predict.planes import resample_planes, restore
from train.predict.uncertainty import Uncertainty
from train.predict.windows import placed_windows, slide, window_count

shapes, axes = st.tuples(*[st.integers(1, 14)] * 3), st.integers(0, 2)


def planes_of(volume, new, axis, coarse=None):
    weights = linear_weights(volume.shape, new, coarse)
    return resample_planes(np.moveaxis(volume, axis, 0), weights, axis)


@given(shapes, shapes, axes)
def test_resampling_plane_by_plane_is_linear_zoom(old, new, axis):
    volume = np.random.default_rng(0).normal(size=(*old, 2)).astype(np.float32)
    planes = list(planes_of(volume, new, axis))
    zoom = (*np.divide(new, old), 1)
    expected = ndimage.zoom(volume, zoom, order=1, grid_mode=True, mode="nearest")
    for step in (1, 3):
        found = [plane.resampled(step) for plane in planes]
        wanted = np.moveaxis(expected, axis, 0)[:, ::step, ::step]
        np.testing.assert_allclose(found, wanted, atol=1e-5)


@given(shapes, shapes, axes, st.none() | axes, st.sampled_from([0, 2]))
def test_interpolating_along_outlines_alone_changes_no_class(old, new, axis, coarse, blur):
    noise = np.random.default_rng(0).normal(size=(*old, 4)).astype(np.float32)
    scores = ndimage.gaussian_filter(noise, blur, axes=(0, 1, 2))
    planes = list(planes_of(scores, new, axis, coarse))
    restored = restore(planes, axis, Grid(new, np.eye(4)), whole(new))
    everywhere = np.stack([plane.resampled() for plane in planes], axis)
    np.testing.assert_array_equal(restored.classes, everywhere.argmax(axis=-1))


def test_a_class_that_leads_only_between_two_voxels_is_found():
    scores = np.array([[[[3, 2, 0]], [[0, 2, 3]]]], np.float32)
    grid = Grid((1, 5, 1), np.eye(4))
    restored = restore(planes_of(scores, grid.shape, 0), 0, grid, whole(grid.shape))
    assert restored.classes.ravel().tolist() == [0, 0, 1, 2, 2]


def test_leaving_out_sure_background_changes_no_certainty():
    scores = np.random.default_rng(0).normal([8, 0, 0], 4, (2000, 3))
    quick, full = Uncertainty(3), Uncertainty(3)
    quick.add_scores(scores)
    quick.add_scores(np.array([[20.0, 0, 0]]))
    full.add_probabilities(special.softmax(scores, axis=1))
    assert np.isfinite(full.certainty[1:]).all()
    np.testing.assert_allclose(quick.certainty, full.certainty)


@given(shapes, shapes, axes)
def test_windows_that_overlap_less_still_cover_every_voxel(shape, patch, axis):
    image = np.random.default_rng(0).normal(size=(*shape, 2)).astype(np.float32)
    planes = list(slide(image, patch, axis, iter, 0.25))
    np.testing.assert_allclose(np.stack(planes, axis), image, atol=1e-5)
    assert len(placed_windows(shape, patch, axis, 0.25)) == window_count(shape, patch, 0.25)
