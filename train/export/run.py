"""Writes an export: the runs that predict, a model card, a SavedModel and an ONNX file."""

import importlib.util
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import msgspec

from prep.core.findings import UsageError
from prep.core.plan import PLAN_FILE, Plan, Suggested
from prep.core.storage import Path, Storage, json_text, require_local, writing
from prep.outputs import Outputs, locked
from train.backend.startup import is_installed, loaded_backend, require_tensorflow
from train.config.formats import MODEL_VERSION
from train.config.run_folder import (
    CONFIG_FILE,
    ENSEMBLE_FILE,
    EXPORTED_FOLDER,
    GRAPH_FILE,
    WEIGHTS_FILE,
    RunConfig,
    write_arrays,
)
from train.config.user_code import blamed_on
from train.data.dataset import open_data
from train.export.card import covariate_columns, model_card
from train.export.eight_bits import checked_ranges
from train.export.own_graph import ONNX_EXTRA, own_graph
from train.predict.code_table import TABLE_FILE
from train.predict.ensemble import (
    CARD_FILE,
    RANGES_FILE,
    Ensemble,
    EnsembleFile,
    model_paths,
    open_ensemble,
)

logger = logging.getLogger(__name__)

SAVED_MODEL, ONNX_FILE = "saved_model", "model.onnx"
COVARIATES_FILE = "covariates.json"
# The card is first, so that it never lies beside a part of another model.
_FILES = CARD_FILE, PLAN_FILE, COVARIATES_FILE, ONNX_FILE
_FOLDERS = SAVED_MODEL, EXPORTED_FOLDER


def export_model(
    model: Path | Sequence[Path],
    output: Path,
    *,
    onnx: bool | None = None,
    overwrite: bool = False,
    trust_code: bool = False,
    scores: Path | None = None,
    data: Path | None = None,
) -> None:
    """Writes a folder that predicts with no TensorFlow or JAX, as `voxshard export` does.

    An earlier export there stays whole until the new one is, and is then replaced. A SavedModel is
    written too, if TensorFlow is installed and Keras does not run on JAX.

    Args:
        model: A run, a cross-validated model or an export. Several in a list are averaged.
        output: The local folder to write.
        onnx: Whether to write `model.onnx` too. By default it is written if it can be.
        overwrite: Whether to replace files that no export wrote, or that were edited since.
        trust_code: Whether to import the function that the model names, if its network has layers
            of its own. Only the SavedModel and `model.onnx` need it.
        scores: The folder that `voxshard test` wrote for this model, for the model card.
        data: The data set that the model was trained on. With it, the export is calibrated to
            predict in 8 bits, unless that lowers the held-out Dice by 0.002 or more.

    Returns:
        Nothing. Give `output` to `Segmenter`.

    Raises:
        UsageError: A model cannot be read, a file is in the way, `onnx` needs a package, or
            the model was not trained on `data`.

    Example:
        >>> import os, train
        >>> train.export_model("run", "exported", onnx=False)
        >>> os.path.isfile("exported/model-card.md")
        True
    """
    models = model_paths(model)
    output = os.fspath(output)
    require_local(output)
    storage = Storage()
    has_extra = importlib.util.find_spec("tf2onnx") is not None
    if onnx and not has_extra:
        raise UsageError(f"{ONNX_EXTRA}.")
    # Keras keeps one back end for the life of a process.
    has_graph = onnx or (is_installed("tensorflow") and loaded_backend() != "jax")
    ensemble = open_ensemble(storage, models)
    card = model_card(storage, models, ensemble, os.fspath(scores) if scores else None)
    outputs = Outputs(storage, "export", overwrite)
    has_own = any(config.settings.own for config in ensemble.configs)
    lacks_code = ensemble.needs_code and not (trust_code or onnx or ensemble.without_graph)
    if ensemble.needs_code and not lacks_code:
        _require_code(ensemble, trusted=trust_code)

    def path(name: str) -> str:
        return os.path.join(output, name)

    claim_export(outputs, output, [os.path.join(run, WEIGHTS_FILE) for run in ensemble.runs])
    if data:
        ensemble = replace(ensemble, ranges=checked_ranges(ensemble, open_data(os.fspath(data))))
    with locked(storage, output), outputs.together(output, (*_FILES, *_FOLDERS)) as new:
        contents = {CARD_FILE: card, PLAN_FILE: json_text(_as_trained(ensemble.configs[0]))}
        if columns := covariate_columns(ensemble):
            listed = [{"name": name, "categories": values} for name, values in columns.items()]
            contents[COVARIATES_FILE] = json_text(listed)
        with writing(path(EXPORTED_FOLDER)):
            _write_predictor(storage, os.path.join(new, EXPORTED_FOLDER), ensemble)
        if has_graph and not lacks_code:
            require_tensorflow("ONNX", for_keras=True)
            from train.export.graph import ExportGraph

            with _if_it_converts(insist=bool(onnx)) if has_own else nullcontext():
                graph = ExportGraph(ensemble)
                with writing(path(SAVED_MODEL)):
                    graph.write_saved_model(os.path.join(new, SAVED_MODEL))
                if has_extra and onnx is not False:
                    contents[ONNX_FILE] = graph.onnx()
        for name, content in contents.items():
            with writing(path(name)):
                storage.write(os.path.join(new, name), content)
        written = sorted(os.listdir(new))
    logger.info(f"Wrote {', '.join(written[:-1])} and {written[-1]} to {output}.")
    if not has_graph:
        logger.info("Only TensorFlow can write a SavedModel or ONNX. Predicting needs neither.")
    elif lacks_code:
        logger.info(
            "The network has layers of its own, so a SavedModel or model.onnx needs --trust-code. "
            "Predicting needs neither."
        )
    elif onnx is None and not has_extra:
        logger.info(f"{ONNX_EXTRA}.")


def claim_export(outputs: Outputs, output: str, inputs: Iterable[str]) -> None:
    """Refuses if an export into `output` would lose anything, or replace one of `inputs`."""
    files = [os.path.join(output, name) for name in _FILES]
    folders = [os.path.join(output, name) for name in _FOLDERS]
    outputs.claim(files, inputs, folders=folders)


def _require_code(ensemble: Ensemble, *, trusted: bool) -> None:
    require_tensorflow("exporting a network of your own", for_keras=True)
    from train.model.probe import require_own_code

    for config in ensemble.configs:
        require_own_code(config, trusted=trusted)


@contextmanager
def _if_it_converts(*, insist: bool) -> Iterator[None]:
    """Lets an export go on if a user's network cannot be traced for images of any size."""
    try:
        with blamed_on("converting the network for images of any size", apart_from=OSError):
            yield
    except UsageError as error:
        if insist:
            raise
        logger.warning(f"{error}\nPredicting with this export does not need that.")


def _write_predictor(storage: Storage, folder: str, ensemble: Ensemble) -> None:
    """Writes what `predict` reads, laid out as a cross-validated model is."""
    runs = [f"network_{number}" for number in range(len(ensemble.runs))]
    networks = zip(runs, ensemble.runs, ensemble.configs, ensemble.weights, strict=True)
    for run, source, config, weights in networks:
        if config.settings.own:
            graph = ensemble.graphs.get(source) or own_graph(config, weights)
            storage.write(os.path.join(folder, run, GRAPH_FILE), graph)
        if ranges := ensemble.ranges.get(source):
            storage.write(os.path.join(folder, run, RANGES_FILE), json_text(ranges))
        config = msgspec.structs.replace(config, format_version=MODEL_VERSION)
        storage.write(os.path.join(folder, run, CONFIG_FILE), json_text(config))
        with storage.create(os.path.join(folder, run, WEIGHTS_FILE)) as file:
            write_arrays(file, weights)
    if ensemble.table_path:
        storage.write(os.path.join(folder, TABLE_FILE), storage.read(ensemble.table_path))
    listed = EnsembleFile(MODEL_VERSION, tuple(runs), ensemble.clean_up)
    storage.write(os.path.join(folder, ENSEMBLE_FILE), json_text(listed))


def _as_trained(config: RunConfig) -> Plan:
    """Returns the plan, with what training settled in place of its suggestions."""
    targets = config.targets
    settled = Suggested(
        config.planned_patch,
        config.settings.batch_size,
        config.settings.network,
        config.settings.mirror_axes or (),
        targets.ignore_label,
        {name: tuple(values) for name, values in targets.regions.items()},
    )
    reasons = {k: v for k, v in config.plan.reasons.items() if k.startswith(("spacing", "channel"))}
    return msgspec.structs.replace(config.plan, suggested=settled, reasons=reasons)
