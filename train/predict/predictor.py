"""From a preprocessed image to classes on the scan's grid. Validation and `predict` share it."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np

from prep import machine
from prep.ahead import ahead
from prep.findings import BadCase
from prep.scans.grid import Box, Grid, as_shape
from prep.voxels.restore import Planes, Restored, restore
from train.backend.device import Device
from train.backend.forward import Forward
from train.config.covariates import Row
from train.config.run_folder import RunConfig
from train.model.weights import set_weights
from train.predict.windows import slide, sliding_axis


class Predictor:
    """The mean logits of one or more runs.

    Blending and resampling are linear, and so is a network's head. With more classes than filters
    the head is therefore applied last, which spares most of the memory and the work.
    """

    def __init__(
        self,
        configs: Sequence[RunConfig],
        device: Device,
        *,
        mirror: bool = True,
        precision: str = "auto",
    ) -> None:
        self.plan, self.targets = configs[0].plan, configs[0].targets
        filters = sum(config.settings.network.widths[0] for config in configs)
        self._head_last = filters < len(self.targets.output_names)
        self._channels = min(filters, len(self.targets.output_names))
        self.networks = [
            Forward(config, device, precision, mirror=mirror, before_head=self._head_last)
            for config in configs
        ]
        self._by_patch = {
            config.settings.patch: [
                one for one in self.networks if one.config.settings.patch == config.settings.patch
            ]
            for config in configs
        }

    def load(self, weights: Iterable[Mapping[str, np.ndarray]]) -> None:
        for network, arrays in zip(self.networks, weights, strict=True):
            set_weights(network.model, arrays)

    def predict(
        self,
        image: np.ndarray,
        grid: Grid,
        crop: Box,
        covariates: Row,
        *,
        probabilities: bool = False,
    ) -> Restored:
        """Indices into the targets' labels, on `grid`, of which `image` covers `crop`."""
        shape = as_shape(image.shape[:3])
        axis = sliding_axis(shape, next(iter(self._by_patch)))
        classes = len(self.targets.labels) if probabilities else 0
        layers = sum(min(1, patch[axis] / shape[axis]) for patch in self._by_patch)
        _require_room(layers * math.prod(shape) * self._channels, classes * math.prod(grid.shape))
        streams = [
            slide(image, patch, axis, partial(self._answers, networks, covariates))
            for patch, networks in self._by_patch.items()
        ]
        planes = Planes(map(self._joined, zip(*streams, strict=True)), shape, axis)
        heads = [one.head(covariates) for networks in self._by_patch.values() for one in networks]
        kernel, bias = np.concatenate([k for k, _ in heads]), sum(b for _, b in heads)

        def scores_of(values: np.ndarray) -> np.ndarray:
            if self._head_last:
                values = values @ kernel
                values += bias
            return self.targets.class_scores(values / len(heads) if len(heads) > 1 else values)

        return restore(planes, grid, crop, self.plan, scores_of, classes)

    def _answers(
        self, networks: Sequence[Forward], covariates: Row, windows: Iterable[np.ndarray]
    ) -> Iterator[np.ndarray]:
        size, rest = min(network.windows_per_batch for network in networks), iter(windows)

        def answer(some: list[np.ndarray]) -> np.ndarray:
            batch = np.stack(some + some[-1:] * (size - len(some)))
            answers = [np.asarray(network(batch, covariates)) for network in networks]
            return self._joined(answers)[: len(some)]

        batches = iter(lambda: list(itertools.islice(rest, size)), [])
        return itertools.chain.from_iterable(ahead(answer, batches))

    def _joined(self, parts: Sequence[np.ndarray]) -> np.ndarray:
        if len(parts) == 1:
            return parts[0]
        return np.concatenate(parts, axis=-1) if self._head_last else sum(parts[1:], parts[0])


def _require_room(blended: float, probabilities: int) -> None:
    """The system would kill the command unasked, with the scans after this one undone."""
    needed, total = 4 * (blended + probabilities), machine.total_bytes()
    if needed > 0.8 * total:
        remedy = "Leave out --probabilities" if probabilities else "Crop the scan"
        raise BadCase(
            "too-large",
            f"its scores need {needed / 1e9:.0f} GB, and the machine has {total / 1e9:.0f} GB",
            f"{remedy}, or use a machine with more memory.",
        )
