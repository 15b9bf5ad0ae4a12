"""Pictures show the patient as a PACS does, whatever order a scan or its record is stored in."""

import io

import nibabel
import numpy as np
import pytest
from PIL import Image
from scipy.spatial.transform import Rotation

from prep.core.grid import Grid, grid_along, whole
from prep.core.pictures import _lettering, case_thumbnail, side_letters, three_views
from prep.dataset.record import decode_record, encode_record
from tests.helpers import AFFINE, ORIENTATIONS, record_of, save, survey
from train.predict.picture import picture_of

# Left, right and top of the axial, the coronal and the sagittal view.
USUAL = [("R", "L", "A"), ("R", "L", "S"), ("A", "P", "S")]


def phantom():
    """An RAS mask with a box at the patient's right, front and head."""
    mask = np.zeros((40, 32, 20), np.uint8)
    mask[28:34, 22:27, 14:17] = 1
    return mask


def views_of(picture):
    picture = Image.open(io.BytesIO(picture)) if isinstance(picture, bytes) else picture
    return np.split(np.asarray(picture, int), 3, axis=1)


def is_red(view):
    return view[..., 0] - view[..., 2] > 100


def letters_in(view):
    """Reads the letters at the left, right and upper edge of a view of a black scan."""
    white, pixels = view.min(axis=-1), len(view)

    def misfit(text, place):
        letters = np.asarray(_lettering(text, 8 + pixels // 40), int)
        height, width = letters.shape[:2]
        x, y = round((pixels - width) * place[0]), round((pixels - height) * place[1])
        found = white[y : y + height, x : x + width]
        return np.abs(found - letters[..., 0] * letters[..., 3] / 255).sum() - found.sum()

    texts = ["", *"RLAPSI", "RA", "LP", "AL", "PR"]
    return tuple(min(texts, key=lambda t: misfit(t, at)) for at in ((0, 0.5), (1, 0.5), (0.5, 0)))


def test_the_right_front_and_head_are_at_the_upper_left_in_every_storage_order():
    for orientation in ORIENTATIONS:
        stored = nibabel.Nifti1Image(phantom(), AFFINE).as_reoriented(orientation)
        mask, grid = np.asarray(stored.dataobj), Grid(stored.shape, stored.affine)
        black = np.zeros((*mask.shape, 1), np.float16)
        for picture in (
            three_views(black[..., 0], mask, (0, 1), grid, 160),
            picture_of(black, grid, whole(mask.shape), [mask], (0, 1)),
        ):
            views = views_of(picture)
            assert list(map(letters_in, views)) == USUAL
            for view in views:
                assert np.argwhere(is_red(view)).max() < len(view) / 2


@pytest.mark.parametrize(("code", "letters"), [(2, USUAL), (0, [("", "", "")] * 3)])
def test_a_file_with_no_orientation_gets_no_letters_nor_does_its_record(tmp_path, code, letters):
    image = np.ones((40, 32, 20), np.uint8) + 9 * phantom()
    files = [
        save(tmp_path / f"{n}.nii", voxels, sform_code=code, qform_code=0)
        for n, voxels in enumerate((image, phantom()))
    ]
    record = decode_record(encode_record(record_of(*files)))
    masks = [record.source_label()]
    drawn = picture_of(record.image, record.source_grid, record.crop, masks, (0, 1))
    for picture in (survey(*files).thumbnail, drawn):
        assert list(map(letters_in, views_of(picture))) == letters


def test_an_oblique_scan_gets_two_letters_where_it_leans():
    turn = Rotation.from_euler("z", 30, degrees=True).as_matrix()
    grid, mask = grid_along(turn @ AFFINE[:3, :3], (40, 32, 20)), phantom()
    views = views_of(three_views(0 * mask, mask, (0, 1), grid, 160))
    assert list(map(letters_in, views)) == [
        ("RA", "LP", "AL"),
        ("RA", "LP", "S"),
        ("AL", "PR", "S"),
    ]


@pytest.mark.parametrize(
    ("direction", "letters"), [((-0.98, 0.2, 0), "L"), ((0.4, -0.6, -0.69), "IPR")]
)
def test_a_slight_lean_gets_no_letter_and_the_nearest_side_comes_first(direction, letters):
    assert side_letters(np.array(direction)) == letters


def test_a_thumbnail_is_cropped_to_a_small_structure():
    mask = np.zeros((256, 256, 64), np.uint8)
    mask[200:212, 30:42, 20:32] = 1
    for view in views_of(case_thumbnail(0 * mask, mask, (0, 1), grid_along(np.eye(3), mask.shape))):
        assert np.ptp(np.argwhere(is_red(view)), axis=0).min() >= len(view) // 5
