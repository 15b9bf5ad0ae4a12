import msgspec
import nibabel
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from scipy.spatial.transform import Rotation

from prep.core.findings import BadCase
from prep.core.grid import Grid, bounding_box
from prep.core.resample import linear_weights, resample_classes, resample_image
from prep.io.formats import open_scan
from prep.io.nifti import mask_image
from prep.voxels.load import open_case
from tests.helpers import (
    AFFINE,
    ORIENTATIONS,
    assert_same_record,
    plan_of,
    record_of,
    rejection,
    save,
    survey,
    volumes,
    world_centre,
)
from train.predict.planes import resample_planes, restore

IMAGE, MASK = volumes()
shapes = st.tuples(*[st.integers(2, 24)] * 3)


@pytest.fixture
def plain(tmp_path):
    return save(tmp_path / "image.nii", IMAGE), save(tmp_path / "mask.nii", MASK)


def turned(degrees, axes="z"):
    return (
        nibabel.affines.from_matvec(Rotation.from_euler(axes, degrees, degrees=True).as_matrix())
        @ AFFINE
    )


def with_forms(path, voxels, sform, qform):
    image = nibabel.Nifti1Image(voxels, None)
    image.header.set_zooms((1, 1.25, 2))
    image.set_qform(qform, 0 if qform is None else 1)
    image.set_sform(sform, 0 if sform is None else 1)
    return save(path, image)


@pytest.mark.parametrize("affine", [AFFINE, turned(45), turned((20, -10, 30), "xyz")])
def test_all_48_orientations_give_one_record_and_masks_go_back(tmp_path, affine):
    expected = plan = None
    for orientation in ORIENTATIONS:
        image, mask = (
            nibabel.Nifti1Image(one, affine).as_reoriented(orientation) for one in (IMAGE, MASK)
        )
        paths = save(tmp_path / "image.nii", image), save(tmp_path / "mask.nii", mask)
        plan = plan or msgspec.structs.replace(plan_of(*paths), spacing_mm=(0.8, 0.9, 1.1))
        record = record_of(*paths, plan)
        expected = expected or record
        assert_same_record(record, expected)
        written = mask_image(record.source_label(), open_scan(paths[0]))
        np.testing.assert_array_equal(written.dataobj, mask.dataobj)
        np.testing.assert_allclose(written.affine, mask.affine, atol=1e-5)


def test_the_48_real_orientations_give_one_record(real_data):

    cases = [
        open_case([str(path)]).load()
        for path in sorted((real_data / "formats/orientations").glob("*.nii.gz"))
    ]
    assert len(cases) == 48
    for case in cases:
        np.testing.assert_array_equal(case.channels[0], cases[0].channels[0])
        np.testing.assert_allclose(case.grid.affine, cases[0].grid.affine, atol=1e-3)


@pytest.mark.parametrize(("sform", "qform"), [(AFFINE, None), (None, AFFINE), (AFFINE, AFFINE)])
def test_either_form_gives_the_same_record(tmp_path, plain, sform, qform):
    image = with_forms(tmp_path / "forms.nii", IMAGE, sform, qform)
    assert survey(image, plain[1]).findings == ()
    assert_same_record(record_of(image, plain[1]), record_of(*plain))


def test_the_sform_wins_a_disagreement_and_the_gap_is_given(tmp_path, plain):
    shifted = nibabel.affines.from_matvec(np.eye(3), (3, 4, 0)) @ AFFINE
    image = with_forms(tmp_path / "forms.nii", IMAGE, AFFINE, shifted)
    (warning,) = survey(image, plain[1]).findings
    assert "disagree by up to 5.00 mm" in warning.cause and not warning.rejects
    assert_same_record(record_of(image, plain[1]), record_of(*plain))


def test_forms_of_opposite_handedness_are_rejected(tmp_path, plain):
    image = with_forms(tmp_path / "forms.nii", IMAGE, AFFINE, AFFINE * [-1, 1, 1, 1])
    assert "opposite handedness" in rejection(image, plain[1]).cause


def test_no_form_is_accepted_with_a_warning(tmp_path):
    image, mask = (
        with_forms(tmp_path / f"{n}.nii", one, None, None) for n, one in enumerate((IMAGE, MASK))
    )
    found = survey(image, mask)
    assert found.summary.spacing_mm == (1, 1.25, 2)
    assert "left and right are unknown" in found.findings[0].cause
    written = nibabel.load(
        save(
            tmp_path / "out.nii",
            mask_image(record_of(image, mask).source_label(), open_scan(image)),
        )
    )
    assert (written.header["sform_code"], written.header["qform_code"]) == (0, 0)
    np.testing.assert_array_equal(written.dataobj, MASK)


def test_gantry_tilt_is_kept_and_reported(tmp_path):
    tilted = AFFINE.copy()
    tilted[1:3, 2] = 2 * np.sin(np.radians(15)), 2 * np.cos(np.radians(15))
    paths = save(tmp_path / "i.nii", IMAGE, tilted), save(tmp_path / "m.nii", MASK, tilted)
    found = survey(*paths)
    assert found.summary.spacing_mm == (1, 1.25, 2) and found.summary.obliquity_degrees == 15
    assert "sheared by 15.0°" in found.findings[0].cause
    np.testing.assert_allclose(record_of(*paths).grid.affine, tilted, atol=1e-5)


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"sform_code": 0, "qform_code": 1, "pixdim": [1, 1, 0, 2, 0, 0, 0, 0]}, "spacing is zero"),
        ({"sform_code": 0, "qform_code": 0, "pixdim": [1, 0, 1, 2, 0, 0, 0, 0]}, "spacing is zero"),
        ({"srow_z": [0, 0, 0, 0]}, "spacing is zero"),
        ({"srow_x": [1, 1, 0, 0], "srow_y": [1, 1, 0, 0]}, "singular"),
        ({"srow_x": [np.nan, 0, 0, 0]}, "NaN"),
        ({"datatype": 77}, "header is invalid"),
        ({"dim": [3, -4, 12, 10, 1, 1, 1, 1]}, "gives the size"),
    ],
)
def test_broken_headers_are_rejected(tmp_path, plain, header, cause):
    assert cause in rejection(save(tmp_path / "bad.nii", IMAGE, **header), plain[1]).cause


@pytest.mark.parametrize(("code", "mm_per_unit"), [(1, 1000), (3, 0.001), (0, 1)])
def test_units_become_millimetres_and_masks_keep_the_scans(tmp_path, plain, code, mm_per_unit):
    affine = np.diag([1 / mm_per_unit] * 3 + [1]) @ AFFINE
    image = save(tmp_path / "units.nii", IMAGE, affine, xyzt_units=code)
    assert_same_record(record_of(image, plain[1]), record_of(*plain))
    written = mask_image(MASK, open_scan(image))
    assert written.header["xyzt_units"] == code
    np.testing.assert_allclose(written.affine, affine, rtol=1e-6)


def test_a_mask_off_by_rounding_is_accepted_but_the_tolerance_is_in_voxels(tmp_path, plain):
    nudge = np.zeros((4, 4))
    nudge[:3, 3] = 3e-4
    assert_same_record(
        record_of(plain[0], save(tmp_path / "m.nii", MASK, AFFINE + nudge)), record_of(*plain)
    )
    tiny = np.diag([1e-3, 1e-3, 1e-3, 1])
    assert (
        rejection(
            save(tmp_path / "i.nii", IMAGE, tiny), save(tmp_path / "m.nii", MASK, tiny + nudge)
        ).code
        == "other-grid"
    )


def test_a_mask_and_a_channel_in_another_axis_order_lose_nothing(tmp_path, plain):
    other, mask = (
        save(tmp_path / f"{n}.nii", nibabel.Nifti1Image(one, AFFINE).as_reoriented(ORIENTATIONS[n]))
        for n, one in ((13, IMAGE), (38, MASK))
    )
    assert_same_record(
        record_of([plain[0], other], mask), record_of([plain[0], plain[0]], plain[1])
    )


def test_another_grid_is_rejected_with_both_grids_until_aligned(tmp_path, plain):
    shifted = AFFINE @ nibabel.affines.from_matvec(np.eye(3), (1, 0, 0))
    for voxels in (np.roll(MASK, -1, axis=0), np.pad(MASK[1:], [(0, 3), (0, 0), (0, 0)])):
        mask = save(tmp_path / "m.nii", voxels, shifted)
        finding = rejection(plain[0], mask)
        assert (
            "from -6.00, 11.00, 3.00" in finding.cause
            and "from -7.00, 11.00, 3.00" in finding.cause
        )
        assert "--align" in finding.remedy
        assert_same_record(record_of(plain[0], mask, align=True), record_of(*plain))
    far = save(tmp_path / "far.nii", MASK, nibabel.affines.from_matvec(np.eye(3), (900, 0, 0)))
    assert "do not overlap" in rejection(plain[0], far, align=True).cause


def test_align_puts_a_real_mri_on_its_ct(real_data):
    folder = real_data / "soft-tissue-sarcoma/STS_024"
    images, mask = (
        [str(folder / f"{name}_image.nii.gz") for name in ("CT", "MR_T1")],
        str(folder / "MR_T1_mask.nii.gz"),
    )
    assert rejection(images, mask).code == "other-grid"
    record, source = record_of(images, mask, align=True), nibabel.load(mask)
    assert record.image.shape[3] == 2
    gap = world_centre(record.label, record.grid.affine) - world_centre(
        source.dataobj, source.affine
    )
    assert (np.abs(gap) <= np.array(record.grid.spacing_mm) / 2).all()


@pytest.mark.parametrize(
    "spacing",
    [(0.6, 0.7, 0.8), (1.03, 0.97, 1.0), (1.5, 2.0, 1.3), (2.0, 2.0, 2.0), (0.9, 1.1, 3.6)],
)
def test_resampling_does_not_shift_a_ball(tmp_path, spacing):
    distance = np.linalg.norm(np.indices((48, 44, 50)).T - (22.3, 20.6, 26.2), axis=-1).T
    mask = (distance < 12).astype(np.uint8)
    paths = (
        save(tmp_path / "i.nii", 1 + np.clip(12.5 - distance, 0, 1), np.eye(4)),
        save(tmp_path / "m.nii", mask, np.eye(4)),
    )
    record = record_of(*paths, msgspec.structs.replace(plan_of(*paths), spacing_mm=spacing))
    image = record.image[..., 0].astype(float)
    for weights in (image - image[0, 0, 0], record.label):
        gap = world_centre(weights, record.grid.affine) - world_centre(mask, np.eye(4))
        assert np.abs(gap / spacing).max() < 0.1


@given(
    st.tuples(st.integers(2, 130), st.integers(2, 9), st.integers(2, 9)),
    shapes,
    st.permutations(range(3)),
)
def test_cubic_resampling_matches_scipy(old, new, axes):
    voxels = np.random.default_rng(0).normal(size=old).astype(np.float32).transpose(axes)
    expected = ndimage.zoom(
        voxels, np.divide(new, voxels.shape), order=3, mode="nearest", grid_mode=True
    )
    found = resample_image(np.asfortranarray(voxels), new, None)
    np.testing.assert_allclose(found, expected.clip(voxels.min(), voxels.max()), atol=2e-5)


@given(shapes, shapes, st.integers(0, 99))
def test_each_voxel_takes_the_class_with_the_largest_linear_weight(old, new, seed):
    classes = np.random.default_rng(seed).choice([0, 0, 1, 2, 7], old).astype(np.uint8)
    zoom = np.divide(new, old)
    shares = np.stack(
        [
            ndimage.zoom((classes == n) * 1.0, zoom, order=1, mode="nearest", grid_mode=True)
            for n in range(8)
        ]
    )
    chosen = np.take_along_axis(
        shares, resample_classes(classes, new, None)[None].astype(int), axis=0
    )[0]
    np.testing.assert_allclose(chosen, shares.max(axis=0), atol=1e-4)


@given(shapes, shapes, st.tuples(*[st.floats(-180, 180)] * 3))
def test_a_resized_grid_keeps_its_outer_faces(old, new, angles):
    grid = Grid(old, turned(angles, "xyz"))
    resized = grid.resized(new)
    for first, second in (([-0.5] * 3, [-0.5] * 3), (np.subtract(old, 0.5), np.subtract(new, 0.5))):
        np.testing.assert_allclose(
            grid.affine @ [*first, 1], resized.affine @ [*second, 1], atol=1e-9
        )


def test_scores_return_to_the_uncropped_source_grid(tmp_path):
    image, mask = (np.pad(one, [(3, 1), (0, 4), (2, 2)]) for one in (IMAGE, MASK))
    paths = save(tmp_path / "i.nii", image), save(tmp_path / "m.nii", mask)
    plan = msgspec.structs.replace(plan_of(*paths), spacing_mm=(1 / 3, 1.25 / 3, 2 / 3))
    record = record_of(*paths, plan)
    assert record.label.shape == (42, 36, 30)
    scores = np.eye(2, dtype=np.float32)[record.label]
    for axis in range(3):
        weights = linear_weights(record.label.shape, record.scanned_shape, None)
        planes = resample_planes(np.moveaxis(scores, axis, 0), weights, axis)
        restored = restore(planes, axis, record.source_grid, record.crop, probabilities=2)
        np.testing.assert_array_equal(restored.classes, mask)
        np.testing.assert_array_equal(restored.probabilities.argmax(axis=-1), mask)


def test_a_negative_spacing_with_no_form_mirrors_nothing(tmp_path):
    image, mask = volumes()
    formless = {"sform_code": 0, "qform_code": 0}
    label = save(tmp_path / "mask.nii", mask, **formless)
    signed = save(tmp_path / "signed.nii", image, pixdim=[1, -1, 1.25, 2, 0, 0, 0, 0], **formless)
    plain = save(tmp_path / "plain.nii", image, **formless)
    assert_same_record(record_of(signed, label), record_of(plain, label))


@given(shapes, st.tuples(*[st.sampled_from([1, -1])] * 3), st.integers(0, 99))
def test_the_bounding_box_of_a_reversed_view_is_that_of_its_voxels(shape, ways, seed):
    voxels = -(np.random.default_rng(seed).random(shape) < 3 / np.prod(shape)).astype(np.int16)
    view = voxels[tuple(slice(None, None, way) for way in ways)]
    assert [bounding_box(view)] == (ndimage.find_objects(-view) or [None])


@pytest.mark.parametrize("align", [False, True])
@pytest.mark.parametrize(
    ("side", "spacing"), [("mask", (1, 1, 1)), ("mask", (1, 1.25, 2)), ("image", (1, 1, 1))]
)
def test_a_lost_header_is_named_and_never_aligned(tmp_path, align, side, spacing):
    oblique = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.2, 0.1, -0.1)) @ AFFINE
    paths = {
        name: save(
            tmp_path / f"{name}.nii", voxels, np.diag([*spacing, 1]) if name == side else oblique
        )
        for name, voxels in zip(("image", "mask"), volumes(), strict=True)
    }
    with pytest.raises(BadCase, match=f"The {side}'s header seems lost") as caught:
        open_case([paths["image"]], paths["mask"], align=align)
    assert "--align" not in str(caught.value) and caught.value.finding.file == paths[side]
