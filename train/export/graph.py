"""The networks of an ensemble as one float32 function, saved for TensorFlow and for ONNX."""

import logging
from typing import Any

import keras
import tensorflow as tf

from train.model.weights import model_of, set_weights
from train.predict.ensemble import Ensemble

_OPSET = 17


class Graph:
    def __init__(self, ensemble: Ensemble) -> None:
        self._models = [model_of(config, "float32") for config in ensemble.configs]
        for model, weights in zip(self._models, ensemble.weights, strict=True):
            set_weights(model, weights)
        channels = len(ensemble.plan.channels)
        self._signature = [tf.TensorSpec((None, None, None, None, channels), name="image")]

    def _logits(self, image: Any) -> dict[str, Any]:
        return {"logits": tf.add_n([model(image) for model in self._models]) / len(self._models)}

    def write_saved_model(self, path: str) -> None:
        archive = keras.export.ExportArchive()
        for model in self._models:
            archive.track(model)
        archive.add_endpoint("serve", self._function())
        archive.write_out(path, verbose=False)

    def onnx(self) -> bytes:
        import tf2onnx

        logging.getLogger("tf2onnx").setLevel(logging.ERROR)
        model, _ = tf2onnx.convert.from_function(self._function(), self._signature, opset=_OPSET)
        return bytes(model.SerializeToString())

    def _function(self) -> Any:
        return tf.function(self._logits, input_signature=self._signature, autograph=False)
