"""Joins an ensemble's networks into one float32 function, for a SavedModel and for ONNX."""

import logging
import os
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from prep.core.storage import WRITE_FAULTS
from train.backend import kernels  # noqa: F401  # Registers layers that `save_model` may store.
from train.config.covariates import Encoding
from train.config.run_folder import RunConfig
from train.export.card import covariate_columns
from train.model.weights import model_of, set_weights, trained_model
from train.predict.ensemble import Ensemble

_OPSET = 17


class ExportGraph:
    """Computes the mean logits of an ensemble, from an image and any covariates."""

    def __init__(self, ensemble: Ensemble) -> None:
        self._models = list(map(trained_model, ensemble.configs, ensemble.weights))
        shape = tf.TensorShape(None)
        for model in self._models:  # A user's network may have a fixed size.
            shape = shape.merge_with(model.inputs[0].shape)
        self._signature = [tf.TensorSpec(shape, name="image")]
        self._encodings = [config.encoding for config in ensemble.configs]
        self._columns = covariate_columns(ensemble)
        if self._columns:
            self._signature.append(tf.TensorSpec((None, len(self._columns)), name="covariates"))

    def _logits(self, image: Any, covariates: Any = None) -> dict[str, Any]:
        logits = [
            model((image, self._encoded(encoding, covariates)) if encoding else image)
            for model, encoding in zip(self._models, self._encodings, strict=True)
        ]
        return {"logits": tf.add_n(logits) / len(logits)}

    def _encoded(self, encoding: Encoding, covariates: Any) -> Any:
        """Encodes the covariates inside the graph, as each fold has statistics of its own."""
        columns = {name: covariates[:, n : n + 1] for n, name in enumerate(self._columns)}
        parts = []
        for term in encoding:
            part = tf.ones((1, len(term.vocabulary)))
            for n, name in enumerate(term.categories):
                places = [(self._columns[name] or []).index(entry[n]) for entry in term.vocabulary]
                part *= tf.cast(tf.abs(columns[name] - places) < 0.5, tf.float32)
            for name, (mean, deviation) in term.numbers.items():
                part *= tf.where(
                    tf.math.is_nan(columns[name]), 0.0, (columns[name] - mean) / deviation
                )
            parts.append(part)
        return tf.concat(parts, axis=1)

    def write_saved_model(self, path: str) -> None:
        """Writes a SavedModel into that folder. Raises `OSError` if that fails."""
        archive = keras.export.ExportArchive()
        for model in self._models:
            archive.track(model)
        archive.add_endpoint("serve", self._function())
        try:
            archive.write_out(path, verbose=False)
        except tf.errors.OpError as error:  # TensorFlow's own kind, for a full disk too.
            for number in WRITE_FAULTS:
                if os.strerror(number) in error.message:
                    raise OSError(number, os.strerror(number)) from None
            raise OSError(f"the SavedModel cannot be written: {error.message}") from None

    def onnx(self) -> bytes:
        """Returns the content of an ONNX file."""
        return _onnx(self._function(), self._signature)

    def _function(self) -> Any:
        return tf.function(self._logits, input_signature=self._signature, autograph=False)


def window_graph(
    config: RunConfig, weights: Mapping[str, np.ndarray], window: np.ndarray, row: np.ndarray
) -> tuple[bytes, np.ndarray]:
    """Returns a network's ONNX for inputs of exactly those shapes, and Keras's logits for them."""
    model = model_of(config, "float32")
    set_weights(model, weights)
    inputs = {"image": window, "covariates": row} if config.encoding else {"image": window}
    signature = [tf.TensorSpec(array.shape, name=name) for name, array in inputs.items()]

    @tf.function(input_signature=signature, autograph=False)
    def logits(*tensors: Any) -> Any:
        return model(tensors if config.encoding else tensors[0])

    return _onnx(logits, signature), np.asarray(logits(*inputs.values()))


def _onnx(function: Any, signature: list[Any]) -> bytes:
    import onnx
    import tf2onnx

    # Its warnings concern its own internals. The host program's level is put back.
    converter_log = logging.getLogger("tf2onnx")
    level = converter_log.level
    converter_log.setLevel(logging.CRITICAL)
    try:
        model, _ = tf2onnx.convert.from_function(function, signature, opset=_OPSET)
    finally:
        converter_log.setLevel(level)
    # The converter only logs an operation that it cannot translate, and passes it on.
    nodes = [part for node in model.graph.node for part in _without_erfc(node)]
    if unknown := {node.op_type for node in nodes if not onnx.defs.has(node.op_type, node.domain)}:
        raise ValueError(f"ONNX has no {', '.join(sorted(unknown))}")
    model.graph.ClearField("node")
    model.graph.node.extend(nodes)
    return bytes(model.SerializeToString())


def _without_erfc(node: Any) -> list[Any]:
    """Writes erfc, which TensorFlow's GELU uses and ONNX lacks, as 1 - erf."""
    from onnx.helper import make_node

    if node.op_type != "Erfc":
        return [node]
    one, erf = f"{node.name}/one", f"{node.name}/erf"
    return [
        make_node("Constant", [], [one], value_float=1.0),
        make_node("Erf", node.input, [erf]),
        make_node("Sub", [one, erf], node.output),
    ]
