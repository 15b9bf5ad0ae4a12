"""`train.save_model`: makes a model folder of a Keras model that the user's own loop trained."""

import os
import time
from collections.abc import Sequence
from typing import Any, Literal

from msgspec.structs import replace

from prep.core.findings import UsageError
from prep.core.storage import Path
from prep.core.text import comma_list
from prep.outputs import Outputs, locked
from train.backend.startup import find_backend
from train.config.run_folder import GRAPH_FILE, write_config, write_weights
from train.config.settings import SAVED_NETWORK, read_settings
from train.config.user_code import standing_for
from train.data.dataset import open_data
from train.data.shards import Shards
from train.export.own_graph import own_graph, write_own_graph
from train.fit.configure import held_apart, new_config
from train.fit.resume import claim_run, has_work
from train.fit.run import train
from train.model.probe import as_network, fixed_size
from train.model.weights import get_weights, model_of


def save_model(
    model: Any,
    data: Path,
    output: Path,
    *,
    fold: int | Literal["all"] | None = None,
    patch: Sequence[int] | None = None,
    covariates: Sequence[str] = (),
    overwrite: bool = False,
) -> float | None:
    """Makes a model folder of a Keras model that was trained on `load_dataset`'s patches.

    `Segmenter` and every command take the folder as they take a run.

    Args:
        model: From batch × X × Y × Z × channels to a logit, or a softmax, for each class.
        data: The converted data set that it was trained on.
        output: The folder to write. One that holds a model is refused.
        fold: The fold that training held out, which is then scored. By default every fold counts
            as trained on, so that no score can include such a case.
        patch: The size of the sliding window. The default is the plan's, or the model's fixed size.
        covariates: The columns of its second input, as given to `load_dataset` with that `fold`.
        overwrite: Whether files that voxshard did not write may be replaced.

    Returns:
        The mean Dice on the held-out fold, or None if there is none.

    Example:
        >>> import train
        >>> model = train.build_unet("data", patch=(8, 8, 8), filters=2)
        >>> train.save_model(model, "data", "saved")
        >>> list(train.Segmenter("saved").labels)
        [0, 1]
    """
    started, opened, run = time.monotonic(), open_data(os.fspath(data)), os.fspath(output)
    storage, supply = (
        opened.storage,
        Shards(opened, "all" if fold is None else fold, with_unlabelled=False),
    )
    if has_work(storage, run):
        raise UsageError(f"{run} holds a model already. Use another folder.")
    if covariates and fold is None:
        raise UsageError(
            "covariates are encoded by the training folds. Give save_model the fold that "
            "load_dataset had, which is 0 by default."
        )
    outputs = Outputs(storage, "train", overwrite)
    claim_run(outputs, run)
    # `load_dataset` gives classes, at the plan's spacing. Whether it mirrored them is not known.
    as_loaded = {"spacing": opened.plan.spacing_mm, "regions": {}, "mirror_axes": ()}
    unknown = {"steps": 1, "coarse_spacing": "none", "unlabelled": False}
    terms = comma_list(covariates) if isinstance(covariates, str) else covariates
    given = {"fold": supply.fold, "patch": patch, "covariates": terms, "own_network": SAVED_NETWORK}
    with (
        as_network(model, has_covariates=bool(terms)) as network,
        standing_for(SAVED_NETWORK, lambda channels, outputs: network),
    ):
        if patch is None and not any(fixed_size(network)):
            given["patch"] = opened.plan.suggested.patch
        requested = read_settings(storage, None, as_loaded | unknown | given)
        config = new_config(supply, requested, find_backend())
        settings = replace(config.settings, precision="float32")
        note = "Training: in the user's own loop (saved with save_model)"
        _, config, _ = held_apart(supply, replace(config, settings=settings, notes=(note,)))
        weights = get_weights(model_of(config, "float32", to_train=True))
        with locked(storage, run):
            if settings.own and settings.own.description:
                write_own_graph(outputs, run, config, weights)
            else:  # No other process could build it, so a failure must be an error.
                outputs.write(os.path.join(run, GRAPH_FILE), own_graph(config, weights))
            write_config(outputs, run, config)
            write_weights(outputs, run, weights)
        return train(supply, run, requested, started=started, overwrite=overwrite).mean_dice
