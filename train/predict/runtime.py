"""Puts a model's networks on what runs them: OpenVINO for an export, and else the back end."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from prep.core.advice import as_typed
from prep.core.findings import UsageError, counted
from train.backend.cards import find_cards, warn_of_unusable_card
from train.backend.interface import Backend
from train.backend.on_openvino import Compiled, find_runtime
from train.backend.startup import (
    BACKENDS,
    OPENVINO,
    choose_backend,
    find_backend,
    is_installed,
    start_backend,
)
from train.config.run_folder import GRAPH_FILE, RunConfig
from train.predict.clean_up import CleanUpRule
from train.predict.ensemble import Ensemble
from train.predict.predictor import Predictor
from train.predict.task import head_comes_last

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class RunOptions:
    """Says how the networks are run. With no `backend`, the model decides."""

    backend: str | None = None
    mirror: bool = True
    clean_up: bool = True
    precision: str = "auto"
    whole_scan: bool = False
    # For OpenVINO; all cores by default.
    threads: int | None = None
    # Whether a user's network may be built by the function that its model names.
    trust_code: bool = False

    def uses_openvino(self, ensemble: Ensemble) -> bool:
        """Tells whether OpenVINO runs that model, and not TensorFlow or JAX."""
        if self.backend:
            return self.backend == OPENVINO
        if ensemble.is_export or not any(map(is_installed, BACKENDS)):
            return True
        return ensemble.needs_code and not self.trust_code and not ensemble.without_graph


def load_predictor(ensemble: Ensemble, options: RunOptions) -> Predictor:
    """Loads the ensemble's networks, with no change to the process."""
    configs = ensemble.configs
    if not options.uses_openvino(ensemble):
        backend = find_backend()
        from train.model.probe import require_own_code

        for config in configs:
            require_own_code(config, trusted=options.trust_code)
        return predictor_on(
            backend,
            configs,
            ensemble.weights,
            mirror=options.mirror,
            precision=options.precision,
            whole_scan=options.whole_scan,
            rules=ensemble.clean_up,
        )
    if lacking := ensemble.without_graph:
        raise UsageError(
            f"{lacking[0]} has a network of your own and no {GRAPH_FILE}, so OpenVINO cannot run "
            + as_typed("it. Run voxshard export on the training's output, and give that export.")
        )
    runtime = find_runtime(options.threads)
    variant = {"mirror": options.mirror, "before_head": head_comes_last(configs)}
    networks = [
        Compiled(
            config,
            weights,
            runtime,
            options.precision,
            ensemble.graphs.get(run),
            ensemble.ranges.get(run),
            **variant,
        )
        for run, config, weights in zip(ensemble.runs, configs, ensemble.weights, strict=True)
    ]
    return Predictor(networks, whole_scan=options.whole_scan, rules=ensemble.clean_up)


def predictor_on(
    backend: Backend,
    configs: Sequence[RunConfig],
    weights: Sequence[Mapping[str, np.ndarray]],
    *,
    mirror: bool = True,
    precision: str = "auto",
    whole_scan: bool = False,
    rules: Mapping[int, CleanUpRule] | None = None,
) -> Predictor:
    """Loads the runs' networks onto the first device of TensorFlow or JAX."""
    # On demand, as it imports Keras.
    from train.backend.forward import Forward

    backend = backend.first_devices(1)
    networks = [
        Forward(config, backend, precision, mirror=mirror, before_head=head_comes_last(configs))
        for config in configs
    ]
    for network, arrays in zip(networks, weights, strict=True):
        network.load(arrays)
    return Predictor(networks, whole_scan=whole_scan, rules=rules)


def start_predictor(ensemble: Ensemble, options: RunOptions) -> Predictor:
    """Loads the networks for a command: it also sets the back end up, and logs the device."""
    if options.uses_openvino(ensemble):
        runtime = find_runtime(options.threads)
        device = f"{runtime.description}, with OpenVINO"
        precision = runtime.precision(options.precision)
        if ensemble.ranges and options.precision == "auto" and runtime.has_eight_bits:
            precision += " and 8 bits"
        if runtime.device == "CPU" and not options.backend and (cards := find_cards().listed):
            trust = ", with --trust-code" if ensemble.needs_code else ""
            logger.warning(
                f"OpenVINO cannot use the {cards[0].name}. With the gpu or jax-cuda extra, "
                f"--backend tensorflow or jax does{trust}."
            )
    else:
        from train.backend.cache import keep_compiled_programs

        keep_compiled_programs(choose_backend(options.backend))
        backend = start_backend()
        warn_of_unusable_card(backend)
        device = f"{backend.device.description}, with {backend.name}"
        precision = backend.device.precision(options.precision)
    networks = counted(len(ensemble.configs), "network")
    logger.info(f"{networks}. Device: {device}; precision: {precision}.")
    return load_predictor(ensemble, options)
