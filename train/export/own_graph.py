"""Gives a user's own network the ONNX graph with which it predicts, and which runs no Python."""

import logging
import os
from collections.abc import Mapping

import numpy as np

from prep.core.advice import as_typed
from prep.core.findings import UsageError
from prep.outputs import Outputs
from train.backend.on_openvino import Compiled, find_runtime
from train.backend.startup import is_installed, loaded_backend, require_tensorflow
from train.config.covariates import encode
from train.config.run_folder import GRAPH_FILE, RunConfig
from train.config.user_code import blamed_on

logger = logging.getLogger(__name__)

ONNX_EXTRA = "ONNX needs the onnx extra: pip install '.[onnx]'"
# As a share of the largest logit. A GPU's float32 convolutions keep ten bits.
_TOLERANCE = 0.01


def _require_converter() -> None:
    """Refuses unless this process can write the graph."""
    need = "a network of your own is exported through ONNX"
    if not (is_installed("tf2onnx") and is_installed("tensorflow")):
        raise UsageError(f"{need}. {ONNX_EXTRA}.")
    if loaded_backend() == "jax":
        raise UsageError(
            f"{need}, which only TensorFlow writes. "
            f"Run {as_typed('voxshard export')} once it is trained."
        )


def own_graph(config: RunConfig, weights: Mapping[str, np.ndarray]) -> bytes:
    """Converts the network for one window, and checks that OpenVINO answers as Keras does."""
    _require_converter()
    require_tensorflow("ONNX", for_keras=True)
    from train.export.graph import window_graph

    shape = (1, *config.settings.patch, len(config.plan.channels))
    window = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    with blamed_on("converting the network to ONNX"):
        graph, expected = window_graph(config, weights, window, encode(config.encoding, {})[None])
        variant = {"mirror": False, "before_head": False}
        answer = Compiled(config, weights, find_runtime(), "float32", graph, None, **variant)(
            window, {}
        )
    if not np.abs(answer - expected).max() <= _TOLERANCE * np.abs(expected).max():
        raise UsageError(
            "as ONNX, the network gives other logits than in Keras. Check that no layer is random "
            "or keeps a state outside training."
        )
    return graph


def warn_unless_exportable(config: RunConfig, weights: Mapping[str, np.ndarray]) -> None:
    """Converts a user's network before it is trained, while it can be changed at no cost."""
    if config.settings.own:
        try:
            own_graph(config, weights)
        except UsageError as error:
            logger.warning(f"as it stands, this run cannot export its network: {error}")


def write_own_graph(
    outputs: Outputs, run: str, config: RunConfig, weights: Mapping[str, np.ndarray]
) -> None:
    """Writes the graph into a run that has a user's network. A failure does not end the run."""
    if own := config.settings.own:
        path = os.path.join(run, GRAPH_FILE)
        outputs.delete(path)
        try:
            outputs.write(path, own_graph(config, weights))
        except UsageError as error:
            trust = "" if own.description else ", with --trust-code"
            logger.warning(f"{run} has no {GRAPH_FILE}, so only Keras can run it{trust}: {error}")
