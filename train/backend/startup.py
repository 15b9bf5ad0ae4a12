"""Loads TensorFlow for a command, without the log lines that it prints on import."""

import importlib
import os
import platform
import sys


def prefer_onednn() -> None:
    """TensorFlow leaves oneDNN off on x86 without VNNI, where its own 3D convolutions are many
    times slower. It reads the variable once, so this must come before its import.
    """
    if platform.machine() == "x86_64":
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")


def load_tensorflow() -> None:
    """Set TF_CPP_MIN_LOG_LEVEL to see the log lines."""
    prefer_onednn()
    os.environ["KERAS_BACKEND"] = "tensorflow"
    if "TF_CPP_MIN_LOG_LEVEL" in os.environ:
        return
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    # Some are written before that variable is read, straight to the descriptor.
    sys.stderr.flush()
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        importlib.import_module("tensorflow")
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
