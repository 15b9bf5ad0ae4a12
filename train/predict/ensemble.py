"""Opens the runs, cross-validated folders or exports that `--model` names as one model."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain

import msgspec
import numpy as np
import xxhash

from prep.core.advice import as_typed
from prep.core.findings import Finding, UsageError, first_few
from prep.core.plan import Axes, Plan, StrictStruct
from prep.core.storage import Path, Storage, check_version, read_json
from prep.io.dicom.codes import CodeTable
from train.backend.openvino_graph import Ranges
from train.config.covariates import Row, columns_of, covariate_warnings
from train.config.formats import MODEL_VERSION, export_without_predictor
from train.config.run_folder import (
    CONFIG_FILE,
    ENSEMBLE_FILE,
    EXPORTED_FOLDER,
    GRAPH_FILE,
    RunConfig,
    RunNames,
    read_config,
    read_weights,
)
from train.config.targets import Targets
from train.predict.clean_up import CleanUpRule, rules_of
from train.predict.code_table import TABLE_FILE, read_code_table

CARD_FILE = "model-card.md"
RANGES_FILE = "ranges.json"
BEFORE_CLEAN_UP_FILE = "validation/metrics-before-clean-up.json"


class EnsembleFile(StrictStruct, frozen=True):
    """Describes `ensemble.json`. `runs` are folders beside it; `clean_up` is by label value."""

    format_version: int
    runs: RunNames
    clean_up: dict[int, CleanUpRule]


@dataclass(frozen=True)
class Ensemble:
    """Holds one or more runs whose logits are averaged, and the clean-up of their mask."""

    runs: tuple[str, ...]
    configs: tuple[RunConfig, ...]
    weights: tuple[dict[str, np.ndarray], ...]
    clean_up: dict[int, CleanUpRule]
    # Whether every model that was named is an export.
    is_export: bool = False
    # By run: the ONNX of a user's own network, if it has one.
    graphs: dict[str, bytes] = field(default_factory=dict)
    # What the user calls it: its folder's name.
    name: str = ""
    # The first structures.csv in its folders, if any, and that file's rows.
    table_path: str = ""
    code_table: CodeTable = field(default_factory=dict)
    # By run, for those that an export calibrated for 8 bits.
    ranges: dict[str, Ranges] = field(default_factory=dict)

    @property
    def plan(self) -> Plan:
        return self.configs[0].plan

    @property
    def targets(self) -> Targets:
        return self.configs[0].targets

    @property
    def needs_code(self) -> bool:
        """Tells whether Keras can build a network only with the user's code."""
        networks = (config.settings.own for config in self.configs)
        return any(own and not own.description for own in networks)

    @property
    def without_graph(self) -> list[str]:
        """Lists the runs that have a user's network and not its ONNX."""
        pairs = zip(self.runs, self.configs, strict=True)
        return [run for run, config in pairs if config.settings.own and run not in self.graphs]

    def covariate_warnings(self, row: Row) -> list[Finding]:
        """Warns of unusual covariates. Raises `BadCase` for text where a number is needed."""
        by_run = (covariate_warnings(config.encoding, row) for config in self.configs)
        return list(dict.fromkeys(chain.from_iterable(by_run)))

    @cached_property
    def digest(self) -> str:
        """Gives a hash of everything in the model that could change a mask."""
        digest = xxhash.xxh3_128(msgspec.json.encode([self.configs, self.clean_up, self.id]))
        for graph in self.graphs.values():
            digest.update(graph)
        for ranges in self.ranges.values():
            digest.update(msgspec.json.encode(ranges))
        return digest.hexdigest()

    @cached_property
    def id(self) -> str:
        """Gives a short hash of the weights alone, which an export or a later release keeps."""
        digest = xxhash.xxh3_128()
        for weights in self.weights:
            for name in sorted(weights):
                digest.update(weights[name].tobytes())
        return digest.hexdigest()[:12]


def model_paths(model: Path | Sequence[Path]) -> list[str]:
    """Returns one path, or several, as a list."""
    paths = list(model) if isinstance(model, Iterable) and not isinstance(model, str) else [model]
    if any(hasattr(path, "trainable_weights") for path in paths):
        raise UsageError(
            "a Keras model does not say how to preprocess a scan. Make it a model folder with "
            "voxshard.save_model(model, data, folder), and give that folder."
        )
    return [os.fspath(path) for path in paths]


def model_name(model: str) -> str:
    """Names a model by its folder, or by the output of `run` that holds it."""
    parent, name = os.path.split(os.path.abspath(model))
    is_part = name in ("model", "export") and os.path.isdir(os.path.join(parent, "data", "shards"))
    return os.path.basename(parent) if is_part else name


def open_ensemble(storage: Storage, models: Sequence[str], *, clean_up: bool = True) -> Ensemble:
    """Reads the models' settings and weights. Raises `UsageError` if they cannot be combined."""
    if not models:
        raise UsageError(as_typed("no model is given. Name the output of voxshard train."))
    runs: list[str] = []
    single_runs = []
    rules = []
    folders = [_folder_of(storage, model) for model in models]
    for model in folders:
        path = os.path.join(model, ENSEMBLE_FILE)
        if storage.is_file(path):
            check_version(storage, path, MODEL_VERSION)
            listed = read_json(storage, path, EnsembleFile)
            runs += [os.path.join(model, name) for name in listed.runs]
            rules.append(listed.clean_up if clean_up else {})
        else:
            runs.append(model)
            single_runs.append(model)
    configs = [read_config(storage, run) for run in runs]
    # Beside an ensemble that removes nothing, single runs remove nothing either.
    if single_runs and (not rules or any(rules)):
        singles = [config for run, config in zip(runs, configs, strict=True) if run in single_runs]
        rules.append(rules_of(singles) if clean_up else {})
    for run, config in zip(runs[1:], configs[1:], strict=True):
        _require_alike(runs[0], configs[0], run, config)
    if any(other != rules[0] for other in rules):
        raise UsageError(
            f"{first_few(models)} cannot be combined: each has a clean-up of its own, or none. "
            "Pass --no-clean-up."
        )
    if unknown := rules[0].keys() - set(configs[0].targets.values[1:]):
        raise UsageError(
            f"{models[0]} cleans up {first_few(unknown)}, which is no label. Undo that edit."
        )
    weights = tuple(read_weights(storage, run) for run in runs)
    graphs = {
        run: storage.read(path)
        for run, config in zip(runs, configs, strict=True)
        if config.settings.own and storage.is_file(path := os.path.join(run, GRAPH_FILE))
    }
    tables = (os.path.join(folder, TABLE_FILE) for folder in (*models, *folders))
    table = next(filter(storage.is_file, tables), "")
    return Ensemble(
        tuple(runs),
        tuple(configs),
        weights,
        rules[0],
        is_export=set(folders).isdisjoint(models),
        graphs=graphs,
        name="+".join(map(model_name, models)),
        table_path=table,
        code_table=read_code_table(storage, table) if table else {},
        ranges={
            run: read_json(storage, path, Ranges)
            for run in runs
            if storage.is_file(path := os.path.join(run, RANGES_FILE))
        },
    )


def _folder_of(storage: Storage, model: str) -> str:
    """Returns the folder that predicts: the model itself, or a part of an export."""
    inner = os.path.join(model, EXPORTED_FOLDER)
    if any(storage.is_file(os.path.join(model, name)) for name in (CONFIG_FILE, ENSEMBLE_FILE)):
        return model
    if storage.is_file(os.path.join(inner, ENSEMBLE_FILE)):
        return inner
    if storage.is_file(os.path.join(model, CARD_FILE)):
        raise export_without_predictor(model)
    return model


def _require_alike(first_run: str, first: RunConfig, run: str, config: RunConfig) -> None:
    ours, theirs = _traits(first), _traits(config)
    for trait, value in ours.items():
        if theirs[trait] != value:
            raise UsageError(
                f"{first_run} and {run} cannot be combined: they differ in {trait}, {value} "
                f"against {theirs[trait]}. Train both with the same labels and covariates, on "
                "data converted under one plan (--plan)."
            )


def _traits(config: RunConfig) -> dict[str, str]:
    """Describes what runs must share. The first difference is told, so causes precede effects."""
    plan, targets = config.plan, config.targets
    columns = sorted(columns_of(config.encoding).items())
    return {
        "labels": str({label.value: label.name for label in targets.labels}),
        "regions": str({name: list(values) for name, values in targets.regions.items()}),
        "channels": str([channel.name.lower() for channel in plan.channels]),
        "covariates": str({k: "number" if v else "category" for k, v in columns}),
        "axes": str((plan.axes or Axes()).directions),
        "spacing": f"{list(plan.spacing_mm)} mm",
        "normalisation": str(
            [channel.window or channel.normalisation for channel in plan.channels]
        ),
        "units": str([channel.units for channel in plan.channels if channel.keeps_scale]),
    }
