"""`python -m train preview`: a picture of augmented patches, as the network will see them."""

import io

import msgspec
import numpy as np
from PIL import Image

from prep.pictures import stacked, three_views
from train.augment.augmenter import augmenter_of
from train.backend.device import find_device
from train.backend.fusion import compiled
from train.config.settings import Requested
from train.fit.run import new_config
from train.inputs.data import Data
from train.inputs.supply import Shards

_COLUMNS, _ROWS, _PIXELS, _GAP = 3, 6, 150, 12


def write_preview(data: Data, output: str, requested: Requested) -> None:
    if requested.augmentation is None:
        requested = msgspec.structs.replace(requested, augmentation="full")
    supply = Shards(data, requested.fold)
    config = new_config(supply, requested, find_device())
    augment = compiled(augmenter_of(config).__call__)
    patches = (
        supply.batches(config).map(lambda window, random, *_: augment(*window, random)).unbatch()
    )
    cells = []
    for image, label, weight in patches.take(_COLUMNS * _ROWS).as_numpy_iterator():
        shown = np.where(weight > 0, image[..., 0], image[..., 0].min())
        views = three_views(shown, label, config.targets.values, config.plan.spacing_mm, _PIXELS)
        cells.append(np.pad(np.asarray(views), [(0, _GAP), (0, _GAP), (0, 0)], constant_values=255))
    rows = [
        Image.fromarray(np.hstack(cells[start : start + _COLUMNS]))
        for start in range(0, len(cells), _COLUMNS)
    ]
    content = io.BytesIO()
    stacked(rows).save(content, "PNG")
    data.storage.write(output, content.getvalue())
    print(
        f"Wrote {len(cells)} patches of {config.plan.channels[0].name} to {output}. Voxels that "
        "count in no loss are black."
    )
