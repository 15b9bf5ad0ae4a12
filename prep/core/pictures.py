"""Draws slices with a mask over them, for reports, TensorBoard and the demo."""

import colorsys
import io
from collections.abc import Sequence
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFilter, ImageFont
from scipy import ndimage

from prep.core.grid import (
    Box,
    Grid,
    Shape,
    as_shape,
    bounding_box,
    box_between,
    corners_of,
    whole,
)

_FIRST_COLOURS = (
    (255, 80, 70),
    (60, 200, 255),
    (255, 215, 0),
    (90, 230, 110),
    (225, 120, 255),
    (255, 150, 40),
)
_THUMBNAIL_PIXELS = 128
_DIVIDER = (48, 48, 48)
# A direction gets a further letter once it leans 20° to that side.
_LEAST_COSINE = 0.34


def colour(value: int) -> tuple[int, ...]:
    """Returns the RGB colour that a label value has in every picture."""
    if 0 < value <= len(_FIRST_COLOURS):
        return _FIRST_COLOURS[value - 1]
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(value * 0.381966 % 1, 0.7, 1))


def busiest_point(classes: np.ndarray) -> tuple[int, int, int]:
    """Finds a labelled voxel in the axial slice with most of them, or else the centre."""
    box = bounding_box(classes)
    if box is None:
        return as_shape(np.array(classes.shape) // 2)
    inside = classes[box] != 0
    z = inside.sum(axis=(0, 1)).argmax()
    y = inside[:, :, z].sum(axis=0).argmax()
    row = np.flatnonzero(inside[:, y, z])
    return as_shape(np.add((row[len(row) // 2], y, z), [side.start for side in box]))


def point_of_error(truth: np.ndarray, predicted: np.ndarray) -> Shape:
    """Finds a voxel whose slices show both the true structure and the error, or else the error."""
    wrong = truth != predicted
    weights = truth.sum(axis=(0, 1)) * wrong.sum(axis=(0, 1))
    if not weights.any():
        return busiest_point(wrong if wrong.any() else truth)
    z = int(weights.argmax())
    return *busiest_point(truth[:, :, z : z + 1])[:2], z


def with_context(box: Box, grid: Grid) -> Box:
    """Widens a box to a cube in millimetres, as far as the scan reaches."""
    starts, stops = np.array([(side.start, side.stop) for side in box]).T
    side_mm = max(1.5 * ((stops - starts) * grid.spacing_mm).max(), 48 * min(grid.spacing_mm))
    sizes = np.minimum(grid.shape, np.ceil(side_mm / np.array(grid.spacing_mm))).astype(int)
    first = as_shape(np.clip((starts + stops - sizes) // 2, 0, grid.shape - sizes))
    x, y, z = (slice(start, start + size) for start, size in zip(first, sizes, strict=True))
    return x, y, z


def box_around(masks: Sequence[np.ndarray], grid: Grid) -> Box:
    """Finds what to show of a scan: all structures of the masks with their context, or else all."""
    corners = [corners_of(box) for box in map(bounding_box, masks) if box]
    if not corners:
        return whole(grid.shape)
    return with_context(box_between(np.min(corners, (0, 1)), np.max(corners, (0, 1))), grid)


def three_views(
    image: np.ndarray,
    classes: np.ndarray,
    values: Sequence[int],
    grid: Grid,
    pixels: int,
    point: Shape | None = None,
    over: Sequence[np.ndarray] = (),
) -> Image.Image:
    """Draws the axial, coronal and sagittal slice through a point, as a PACS shows them.

    The patient's right is on the left, as is the front in the sagittal view. `grid` gives the
    volume's directions and spacing, in any axis order. Letters name the sides, unless it has no
    orientation. `over` has further volumes of classes, which are drawn on top.
    """
    to_ras = grid.orientation_to()
    first = np.array(point or busiest_point(classes))
    at = to_ras.box(box_between(first, first + 1), image.shape)
    image, *masks = map(to_ras.apply, (image, classes, *over))
    grid = grid.reoriented(to_ras)
    cuts = [(slice(None),) * axis + (at[axis].start,) for axis in (2, 1, 0)]
    greys = _grey([image[cut].astype(np.float32) for cut in cuts])
    sides_mm = np.multiply(image.shape, grid.spacing_mm)
    sides = np.maximum(1, np.rint(sides_mm * pixels / sides_mm.max())).astype(int).tolist()
    sheet = Image.new("RGB", (3 * pixels, pixels))
    for index, (across, up) in enumerate(((0, 1), (0, 2), (1, 2))):
        size = sides[across], sides[up]
        view = _outlined(greys[index], [mask[cuts[index]] for mask in masks], values, size)
        cell = Image.new("RGB", (pixels, pixels))
        cell.paste(view, ((pixels - view.width) // 2, (pixels - view.height) // 2))
        if grid.is_oriented:
            _name_sides(cell, grid.directions[:, across], grid.directions[:, up])
        sheet.paste(cell, (index * pixels, 0))
        if index:
            sheet.paste(_DIVIDER, (index * pixels, 0, index * pixels + 1, pixels))
    return sheet


def side_letters(direction: np.ndarray) -> str:
    """Names a direction in RAS by the sides that it points to, the nearest first, as in "RA"."""
    axes = np.argsort(-np.abs(direction), kind="stable")
    named = (axis for axis in axes if abs(direction[axis]) > _LEAST_COSINE)
    return "".join(("RAS" if direction[axis] > 0 else "LPI")[axis] for axis in named)


def case_thumbnail(
    image: np.ndarray, classes: np.ndarray, values: Sequence[int], grid: Grid
) -> bytes:
    """Draws a small JPEG of a case's three views, close around its structures."""
    box = box_around([classes], grid)
    return jpeg_of(three_views(image[box], classes[box], values, grid, _THUMBNAIL_PIXELS))


def jpeg_of(picture: Image.Image) -> bytes:
    """Encodes a picture as JPEG, with colours sharp enough for thin outlines."""
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=80, subsampling=0)
    return content.getvalue()


def stacked(rows: Sequence[Image.Image]) -> Image.Image:
    """Joins pictures of one width from top to bottom."""
    return Image.fromarray(np.concatenate([np.asarray(row) for row in rows]))


def _grey(planes: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Scales planes alike to 8 bits, between their 1st and 99th percentile."""
    samples = [plane.ravel()[:: plane.size // 4096 + 1] for plane in planes]
    ordered = np.sort(np.concatenate(samples))
    low, high = ordered[ordered.size // 100], ordered[-1 - ordered.size // 100]
    return [np.clip((plane - low) / (high - low or 1), 0, 1) * 255 for plane in planes]


def _outlined(
    grey: np.ndarray, masks: Sequence[np.ndarray], values: Sequence[int], size: tuple[int, int]
) -> Image.Image:
    """Draws one slice with its masks. A single mask is also filled."""
    view = _upright(grey).resize(size, Image.Resampling.BILINEAR).convert("RGB")
    for layer, mask in enumerate(masks):
        overlay = _upright(mask).resize(size, Image.Resampling.NEAREST)
        opacity = _opacity(np.asarray(overlay), fill=50 if len(masks) == 1 else 0)
        if len(masks) > 1 and not layer:
            # Wider, so that it still shows where another outline lies on it.
            opacity = ndimage.maximum_filter(opacity, 3)
            overlay = overlay.filter(ImageFilter.MaxFilter(3))
        overlay.putpalette([part for value in values for part in colour(value)])
        view.paste(overlay.convert("RGB"), mask=Image.fromarray(opacity))
    return view


def _upright(plane: np.ndarray) -> Image.Image:
    """Makes a picture whose first axis runs to the left, and whose second runs up."""
    return Image.fromarray(np.ascontiguousarray(plane.T[::-1, ::-1], np.uint8))


def _name_sides(cell: Image.Image, leftward: np.ndarray, upward: np.ndarray) -> None:
    """Writes at the left, right and upper edge which side of the patient lies there."""
    for direction, place in ((leftward, (0, 0.5)), (-leftward, (1, 0.5)), (upward, (0.5, 0))):
        text = _lettering(side_letters(direction), 8 + cell.width // 40)
        x, y = np.subtract(cell.size, text.size) * place
        cell.paste(text, (round(x), round(y)), text)


@cache
def _lettering(text: str, size: int) -> Image.Image:
    """Draws white letters with a black rim, which show on any grey, and a clear margin."""
    font = ImageFont.load_default(size)
    picture = Image.new("RGBA", (round(font.getlength(text)) + 8, size + 6))
    ImageDraw.Draw(picture).text((4, 2), text, "white", font, stroke_width=1, stroke_fill="black")
    return picture


def _opacity(classes: np.ndarray, fill: int) -> np.ndarray:
    """Gives each structure a solid outline and a faint fill, which leaves the anatomy visible."""
    edge = np.zeros(classes.shape, bool)
    for ahead, behind in ((np.s_[1:], np.s_[:-1]), (np.s_[:, 1:], np.s_[:, :-1])):
        differs = classes[ahead] != classes[behind]
        edge[ahead] |= differs
        edge[behind] |= differs
    return (classes != 0) * (edge * np.uint8(255 - fill) + np.uint8(fill))
