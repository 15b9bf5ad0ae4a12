"""The public functions, for training with Keras's own `fit` or a loop of your own."""

import math
import os
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import keras
import msgspec
import numpy as np

from prep.cohort.network import network_for
from prep.core.findings import UsageError
from prep.core.grid import Shape, as_shape
from prep.core.storage import Path, Storage
from prep.core.text import comma_list
from train.augment.augmenter import augmenter_of
from train.backend import kernels  # noqa: F401  # Registers its layers, so that saved models load.
from train.backend.startup import find_backend, loaded_backend, require_tensorflow
from train.config.covariates import Encoding, encode, settle_encoding, width_of
from train.config.formats import MODEL_VERSION
from train.config.run_folder import RunConfig, read_config, read_weights
from train.config.settings import Strength, read_settings
from train.config.targets import targets_of
from train.data.batches import sampler_of
from train.data.dataset import Data, case_count, open_data
from train.data.pool import default_pool_mb
from train.data.shards import Shards, refill_schedule
from train.model.probe import require_own_code
from train.model.shapes import ShapeError, check_model, listed_samples
from train.model.unet import unet
from train.model.weights import trained_model
from train.recipe.choices import Recipe


def load_dataset(
    data: Path,
    *,
    fold: int | Literal["all"] = 0,
    split: Literal["train", "validation", "test"] = "train",
    patch: Sequence[int] | None = None,
    batch_size: int | None = 2,
    covariates: Sequence[str] = (),
    augment: bool | Strength = False,
    seed: int = 0,
) -> Any:
    """Reads one epoch of patches from a converted data set.

    Training patches are drawn anew in each epoch. The other splits have one fixed patch for each
    case. Shapes are static, except for the size of their last batch.

    Args:
        data: The folder that conversion wrote.
        fold: The fold that is held out, or "all" to hold out nothing.
        split: "train", "validation" or "test".
        patch: The size along X, Y and Z. The default is the plan's.
        batch_size: The patches in a batch. With None they are not batched.
        covariates: The columns that make a second input.
        augment: Whether to augment training patches as a run does. True is "full"; the others
            are "light" and "strong". It needs Keras on TensorFlow.
        seed: Decides the order of cases, where patches lie and how they are augmented.

    Returns:
        A `tf.data.Dataset` of `(image, label, weight)`. The weight is 0 on padding and on voxels
        that are not annotated. With `covariates`, `(image, covariates)` takes the image's place.

    Example:
        >>> import train
        >>> image, label, weight = next(iter(train.load_dataset("data", patch=(8, 8, 8))))
        >>> tuple(image.shape), tuple(label.shape)
        ((2, 8, 8, 8, 1), (2, 8, 8, 8))
    """
    if split not in ("train", "validation", "test"):
        raise UsageError(f"split is {split!r}. Use 'train', 'validation' or 'test'.")
    if augment and split != "train":
        raise UsageError(f"the {split} split is for scoring, and is never augmented.")
    opened = open_data(os.fspath(data))
    training = split == "train"
    shards = opened.training(fold) if training else opened.held_out(fold)
    if split == "test" and not (shards := list(opened.manifest.test_shards)):
        raise UsageError(f"{data} has no test cases. Convert it with --test-fraction.")
    if not shards:
        raise UsageError(f"fold {fold} of {data} holds out no case, so it has no validation split.")
    require_tensorflow("load_dataset")
    from train.data.tf_dataset import Epochs, augmented

    plan = opened.plan
    size = window = as_shape(patch or plan.suggested.patch)
    if augment:
        config = _augmenting(opened, size, "full" if augment is True else augment)
        window = sampler_of(config, [shape for shard in shards for shape in shard.shapes]).window
    encoding = _encoding(opened, fold, covariates)
    cases = opened.covariates(shards).values() if encoding else [{}] * case_count(shards)
    epochs = Epochs(
        [opened.local_path(shard) for shard in shards],
        [len(shard.cases) for shard in shards],
        np.stack([encode(encoding, row) for row in cases]),
        len(plan.channels),
        targets_of(plan, None, {}),
        window,
        seed,
    )
    if training:
        refill = refill_schedule(opened, shards, epochs.patch, default_pool_mb() * 10**6)
        if refill.patches_per_case is None:
            opened.check_digests(shards)
        patches = epochs.training(refill.slots, refill.patches_per_case)
        if augment:
            patches = augmented(patches, augmenter_of(config), seed)
    else:
        patches = epochs.validation()
    if batch_size is None:
        return patches
    if not training:
        return patches.batch(batch_size).prefetch(1)
    # Rounded up to whole batches, so that an epoch of fewer cases than one batch is not empty.
    steps = math.ceil(int(patches.cardinality()) / batch_size)
    return patches.repeat().batch(batch_size, drop_remainder=True).take(steps).prefetch(1)


def build_unet(
    data: Path,
    *,
    patch: Sequence[int] | None = None,
    filters: int | None = None,
    covariates: Sequence[str] = (),
    fold: int | Literal["all"] = 0,
    precision: str = "auto",
    seed: int = 0,
) -> keras.Model:
    """Builds a new U-Net for a converted data set.

    Args:
        data: The folder that conversion wrote. Its plan gives the channels and the classes.
        patch: Decides the stages, though the network takes any size. The default is the plan's.
        filters: The width of the first stage. The default is the plan's.
        covariates: The columns that make a second input, as for `load_dataset`.
        fold: The fold that is held out. The others decide the width of that second input.
        precision: "auto", "float32", "mixed_float16" or "mixed_bfloat16".
        seed: Decides the first weights.

    Returns:
        A model from batch × X × Y × Z × channels to float32 logits, with one for each class.

    Example:
        >>> import numpy as np, train
        >>> model = train.build_unet("data", patch=(8, 8, 8), filters=2)
        >>> tuple(model(np.zeros((1, 9, 7, 5, 1))).shape)
        (1, 9, 7, 5, 2)
    """
    opened = open_data(os.fspath(data))
    plan = opened.plan
    width = width_of(_encoding(opened, fold, covariates))
    network = network_for(plan, patch or plan.suggested.patch)
    network = msgspec.structs.replace(network, filters=filters or network.filters)
    classes = len(targets_of(plan, None, {}).labels)
    backend = find_backend()
    precision = backend.device.precision(precision)
    layer_types = backend.layer_types(any_size=True)
    return unet(network, len(plan.channels), classes, precision, seed, width, (), layer_types)


def load_model(run: Path, *, precision: str = "float32", trust_code: bool = False) -> keras.Model:
    """Loads the trained network of a finished run, or of its export.

    Args:
        run: The folder that training or `export` wrote.
        precision: "auto", "float32", "mixed_float16" or "mixed_bfloat16".
        trust_code: Whether to import the function that the model names. A network with layers of
            its own needs that.

    Returns:
        A model from preprocessed images, as records hold them, to logits of their size. If the run
        has another spacing, the model resamples the images, and its logits back.

    Example:
        >>> import numpy as np, train
        >>> tuple(train.load_model("run")(np.zeros((1, 9, 7, 5, 1))).shape)
        (1, 9, 7, 5, 2)
    """
    storage = Storage()
    path = os.fspath(run)
    precision = find_backend().device.precision(precision)
    config = read_config(storage, path)
    require_own_code(config, trusted=trust_code)
    return trained_model(config, read_weights(storage, path), precision)


def check_shapes(model: keras.Model, batches: Iterable[Any], *, data: Path | None = None) -> None:
    """Checks that any Keras model fits a batch, without running it.

    Args:
        model: The network.
        batches: A data set, whose first batch is checked; or one `(inputs, label)` or
            `(inputs, label, weight)`.
        data: A converted data set. With it, the class count is checked against the plan, and not
            only against this batch's labels.

    Returns:
        None, if all fits.

    Raises:
        ShapeError: Otherwise. It names the axis, both sizes and the remedy.

    Example:
        >>> import numpy as np, train
        >>> model = train.build_unet("data", patch=(8, 8, 8), filters=2)
        >>> batch = np.zeros((2, 8, 8, 8, 1)), np.zeros((2, 8, 8, 8), int)
        >>> train.check_shapes(model, batch, data="data")
    """
    inputs, label, *weight = _first_batch(batches)
    if isinstance(inputs, dict) and getattr(model, "inputs", None):
        inputs = [inputs[tensor.name] for tensor in model.inputs if tensor.name in inputs]
    shapes = [tuple(part.shape) for part in keras.tree.flatten(inputs)]
    if sum(len(shape) == 4 for shape in shapes) > 1:
        raise listed_samples(len(inputs))
    image, *others = sorted(shapes, key=len, reverse=True) or [()]
    classes = None
    if data is not None:
        classes = len(targets_of(open_data(os.fspath(data)).plan, None, {}).labels)
    weight_shape = tuple(weight[0].shape) if weight else None
    check_model(model, image, tuple(label.shape), weight_shape, classes, int(np.max(label)), others)


def _augmenting(data: Data, patch: Shape, strength: str) -> RunConfig:
    """Configures a run that augments patches of that size, at the plan's spacing."""
    if loaded_backend() != "tensorflow":
        raise UsageError("augment runs inside tf.data, so it needs KERAS_BACKEND=tensorflow.")
    given = {"steps": 1, "patch": patch, "augmentation": strength}
    requested = read_settings(data.storage, None, given)
    settings = Recipe(requested, data.plan, find_backend().device, cases=1).propose().settings
    return RunConfig(MODEL_VERSION, settings, requested, data.plan, data.digest)


def _encoding(data: Data, fold: int | str, terms: Sequence[str]) -> Encoding:
    terms = comma_list(terms) if isinstance(terms, str) else terms
    return settle_encoding(terms, *Shards(data, fold).covariates()) if terms else ()


def _first_batch(batches: Any) -> Sequence[Any]:
    def is_batch(batch: Any) -> bool:
        return (
            isinstance(batch, tuple | list)
            and len(batch) in (2, 3)
            and all(hasattr(part, "shape") for part in (*keras.tree.flatten(batch[0]), *batch[1:]))
        )

    if isinstance(batches, tuple) and is_batch(batches):
        return batches
    batch = next(iter(batches), None)
    if batch is None:
        raise ShapeError(
            "the data set gives no batch. With drop_remainder, it needs at least one batch of "
            "samples."
        )
    if isinstance(batches, list | tuple):
        ranks = [np.ndim(part) for part in keras.tree.flatten(batch)]
        if max(ranks, default=0) in (3, 4) and not is_batch(batches):
            is_whole = isinstance(batches, tuple) and isinstance(batch, list)
            raise listed_samples(len(batch if is_whole else batches))
    if not is_batch(batch):
        raise ShapeError(
            "a batch must be (image, label) or (image, label, weight), as tensors, but it is a "
            f"{type(batch).__name__}."
        )
    return batch
