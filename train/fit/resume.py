"""Decides whether an output folder may be trained into, and with which settled choices."""

import os

import msgspec

from prep.core.findings import UsageError
from prep.core.receipts import is_result, is_run_folder
from prep.core.storage import Storage
from prep.outputs import Outputs, page_path
from train.config.run_folder import (
    CONFIG_FILE,
    ENSEMBLE_FILE,
    GRAPH_FILE,
    METRICS_FILE,
    WEIGHTS_FILE,
    RunConfig,
    read_config,
)
from train.config.settings import FREE_ON_RESUME, Requested
from train.fit.checkpoints import Checkpoints
from train.recipe.own import changed_code


def has_work(storage: Storage, run: str) -> bool:
    """Tells whether the folder has a checkpoint, or weights that training made."""
    if Checkpoints(storage, run).paths():
        return True
    weights = os.path.join(run, WEIGHTS_FILE)
    return storage.is_file(weights) and (
        is_result(storage, weights, "train") or is_run_folder(storage, run)
    )


def is_finished(storage: Storage, run: str) -> bool:
    """Tells whether a run has weights and scores. Without either it goes on from its checkpoint."""
    return all(storage.is_file(os.path.join(run, name)) for name in (WEIGHTS_FILE, METRICS_FILE))


def claim_run(outputs: Outputs, run: str, config_file: str | None = None) -> None:
    """Refuses if training into `run` would lose a file, such as the settings' `config_file`."""
    config, weights, metrics = (
        os.path.join(run, name) for name in (CONFIG_FILE, WEIGHTS_FILE, METRICS_FILE)
    )
    paths = [config, weights, metrics, page_path(outputs, run), os.path.join(run, GRAPH_FILE)]
    if not has_work(outputs.storage, run):
        if outputs.storage.is_file(os.path.join(run, ENSEMBLE_FILE)):
            raise UsageError(f"{run} holds a cross-validated model. Use another --output.")
        outputs.claim(paths, [config_file])
        return
    # A run that goes on reads its config and weights, edited or not. Finished, it writes nothing.
    if not is_finished(outputs.storage, run):
        has_receipts = is_result(outputs.storage, config)
        accepted = (config, weights) if has_receipts else (config, weights, metrics)
        outputs.claim(paths, accept=lambda path: path in accepted)


def changed_settings(config: RunConfig, requested: Requested) -> list[str]:
    """Describes each setting that keeps the run of `config` from going on."""
    changes = [
        f"{name} was {_text(old)} and is now {_text(new)}"
        for name in Requested.__struct_fields__
        if name not in FREE_ON_RESUME
        and (old := getattr(config.requested, name)) != (new := getattr(requested, name))
    ]
    return changes or changed_code(config)


def earlier_config(
    storage: Storage, run: str, requested: Requested, digest: str
) -> RunConfig | None:
    """Returns the config of the run to resume, or None if the folder has no work to keep.

    It refuses a run with other settings, or one on records with another `digest`.
    """
    if not has_work(storage, run):
        return None
    config = read_config(storage, run)
    changes = changed_settings(config, requested)
    if config.data_digest != digest:
        changes.append("the data set's records have changed")
    if changes:
        if storage.is_file(os.path.join(run, WEIGHTS_FILE)):
            state, remedy = "a finished", "with --init to start from these weights"
        else:
            state, remedy = "an unfinished", "or the first command to resume"
        raise UsageError(
            f"{run} holds {state} run, and {'; '.join(changes)}. Use another --output, {remedy}."
        )
    free = {
        name: getattr(requested, name)
        for name in FREE_ON_RESUME
        if getattr(requested, name) != getattr(config.requested, name)
    }
    return msgspec.structs.replace(
        config, settings=msgspec.structs.replace(config.settings, **free), requested=requested
    )


def _text(value: object) -> str:
    return "unset" if value is None else msgspec.json.encode(value).decode()
