"""The public functions, for training with Keras's own `fit` or a loop of your own."""

import os
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import keras
import msgspec
import numpy as np
import tensorflow as tf

from prep.findings import UsageError
from prep.scans.grid import as_shape
from train.convolution import take_gradients_by_planes
from train.device import find_device
from train.fit.sizes import network_for
from train.inputs.batches import plain_patches
from train.inputs.data import open_data
from train.model.shapes import ShapeError, check_model
from train.model.unet import unet
from train.model.weights import model_of, set_weights
from train.run_folder import read_config, read_weights
from train.settings import USUAL_FOREGROUND_SHARE
from train.storage import model_storage
from train.targets import targets_of

Path = str | os.PathLike[str]


def load_dataset(
    data: Path,
    *,
    fold: int | Literal["all"] = 0,
    split: Literal["train", "validation"] = "train",
    patch: Sequence[int] | None = None,
    batch_size: int | None = 2,
    seed: int = 0,
) -> tf.data.Dataset:
    """One epoch of `(image, label, weight)` patches, with weight 0 on padding.

    Training patches are drawn anew in each epoch; validation has one fixed patch for each case.
    Shapes are static, except for the size of validation's last batch. With `batch_size=None` the
    patches are not batched.
    """
    if split not in ("train", "validation"):
        raise UsageError(f"split is {split!r}. Use 'train' or 'validation'.")
    opened, training = open_data(os.fspath(data)), split == "train"
    shards = opened.training(fold) if training else opened.held_out(fold)
    if not shards:
        raise UsageError(f"fold {fold} of {data} holds out no case, so it has no validation split.")
    targets, share = (
        targets_of(opened.plan, None, {}),
        USUAL_FOREGROUND_SHARE if training else 1.0,
    )
    patches = plain_patches(
        opened,
        shards,
        targets,
        as_shape(patch or opened.plan.suggested.patch),
        share,
        seed,
        shuffle=training,
    )
    if batch_size is None:
        return patches
    if not training:
        return patches.batch(batch_size).prefetch(1)
    # Rounded up to whole batches, so that an epoch of fewer cases than one batch is not empty.
    steps = -(-int(patches.cardinality()) // batch_size)
    return patches.repeat().batch(batch_size, drop_remainder=True).take(steps).prefetch(1)


def build_unet(
    data: Path,
    *,
    patch: Sequence[int] | None = None,
    filters: int | None = None,
    precision: str = "auto",
    seed: int = 0,
) -> keras.Model:
    """A new U-Net for DATA's plan: float32 logits, one for each class, of the input's spatial size.

    `patch` only decides the stages; the network takes any size.
    """
    plan = open_data(os.fspath(data)).plan
    network = network_for(plan, patch or plan.suggested.patch)
    network = msgspec.structs.replace(network, filters=filters or network.filters)
    classes = len(targets_of(plan, None, {}).labels)
    device = find_device()
    model = unet(network, len(plan.channels), classes, device.precision(precision), seed)
    if device.gradients_by_planes:
        take_gradients_by_planes(model)
    return model


def load_model(run: Path, *, precision: str = "float32") -> keras.Model:
    """The trained network of a finished RUN. It takes preprocessed images, as records hold them."""
    storage, path = model_storage(), os.fspath(run)
    model = model_of(read_config(storage, path), find_device().precision(precision))
    set_weights(model, read_weights(storage, path))
    return model


def check_shapes(model: keras.Model, batches: Iterable[Any], *, data: Path | None = None) -> None:
    """Raises `ShapeError` unless any Keras `model` fits the first of `batches`.

    `batches` is a data set, or one `(image, label)` or `(image, label, weight)`. With `data`, the
    class count is checked against that data set's plan, and not only against this batch's labels.
    """
    is_batch = isinstance(batches, tuple) and all(hasattr(part, "shape") for part in batches)
    batch = batches if is_batch else next(iter(batches), None)
    if batch is None:
        raise ShapeError(
            "the data set gives no batch. With drop_remainder, it needs at least one batch of "
            "samples."
        )
    if (
        not isinstance(batch, tuple | list)
        or len(batch) not in (2, 3)
        or not all(hasattr(part, "shape") for part in batch)
    ):
        raise ShapeError(
            "a batch must be (image, label) or (image, label, weight), as tensors, but it is a "
            f"{type(batch).__name__}."
        )
    image, label, *weight = (tuple(part.shape) for part in batch)
    classes = (
        len(targets_of(open_data(os.fspath(data)).plan, None, {}).labels)
        if data is not None
        else None
    )
    check_model(model, image, label, weight[0] if weight else None, classes, int(np.max(batch[1])))
