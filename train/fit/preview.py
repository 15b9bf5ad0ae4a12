"""Runs `preview`: draws a picture of augmented patches, as the network will see them."""

import io
import itertools
import logging

import msgspec
import numpy as np
from PIL import Image

from prep.core.grid import Grid
from prep.core.pictures import stacked, three_views
from prep.outputs import Outputs
from train.augment.augmenter import augmenter_of
from train.augment.batch import Batch
from train.backend.startup import find_backend
from train.config.settings import Requested
from train.data.batches import sampler_of, samples_of
from train.data.dataset import Data
from train.data.shards import Shards
from train.fit.configure import new_config

logger = logging.getLogger(__name__)

_COLUMNS, _ROWS = 3, 6
_PIXELS = 150
_GAP_PIXELS = 12


def write_preview(
    data: Data, output: str, requested: Requested, *, overwrite: bool, config_file: str | None
) -> None:
    """Writes a PNG of the first patches that a run with those settings would train on."""
    outputs = Outputs(data.storage, "preview", overwrite)
    outputs.claim([output], [config_file])
    if requested.augmentation is None:
        requested = msgspec.structs.replace(requested, augmentation="full")
    # A picture needs no budget, so no step is timed: it shows the patches of a run of given steps.
    if not (requested.steps or requested.minutes):
        requested = msgspec.structs.replace(requested, steps=1)
    supply = Shards(data, requested.fold, requested.unlabelled)
    backend = find_backend().first_devices(1)
    config = new_config(supply, requested, backend)
    sampler = sampler_of(config, supply.training_shapes)
    augment = augmenter_of(config)
    samples = samples_of(supply.pool(config, sampler.window, backend), sampler)
    compiled = backend.compile(lambda batch: augment(batch))
    gaps = [(0, _GAP_PIXELS), (0, _GAP_PIXELS), (0, 0)]
    cells = []
    for sample in itertools.islice(samples, _COLUMNS * _ROWS):
        batch = Batch(*(part[None] for part in sample))
        (image,), (label,), (weight,), *_ = map(np.asarray, compiled(batch))
        shown = np.where(weight > 0, image[..., 0], image[..., 0].min())
        grid = Grid(shown.shape, np.diag([*config.scale.spacing_mm, 1]), is_oriented=False)
        views = three_views(shown, label, config.targets.values, grid, _PIXELS)
        cells.append(np.pad(np.asarray(views), gaps, constant_values=255))
    rows = [
        Image.fromarray(np.hstack(cells[start : start + _COLUMNS]))
        for start in range(0, len(cells), _COLUMNS)
    ]
    content = io.BytesIO()
    stacked(rows).save(content, "PNG")
    outputs.write(output, content.getvalue())
    logger.info(
        f"Wrote {len(cells)} patches of {config.plan.channels[0].name} to {output}. Voxels that "
        "count in no loss are black. Patches are turned and mirrored, so their sides have no names."
    )
