"""Runs trained networks on OpenVINO, which predicts with no TensorFlow, JAX or Keras."""

import copy
import importlib
import io
import math
import os
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from prep.core import machine
from prep.core.findings import UsageError, counted, first_few
from prep.core.grid import Shape, as_shape
from prep.core.machine import import_without
from train.backend.inference import Mirroring, head_of
from train.backend.openvino_graph import Ranges, build_model
from train.config.covariates import Row, encode
from train.config.run_folder import GRAPH_FILE, RunConfig

# Importing this part of OpenVINO sends a usage event to Google Analytics. The runtime itself sends
# nothing, and does without it.
_CONVERTER = "openvino.tools.ovc"

_DEVICE_VARIABLE = "VOXSHARD_DEVICE"
_TYPES = {"float32": "f32", "mixed_float16": "f16", "mixed_bfloat16": "bf16"}
# Each window that runs at once has its own activations, of some 600 bytes a voxel at 32 filters.
_BYTES_PER_FILTER_AND_VOXEL, _MOST_WORKING_BYTES = 20, 1 << 30


def import_openvino() -> Any:
    """Imports OpenVINO without its model converter."""
    try:
        openvino = import_without("openvino", _CONVERTER)
    except ImportError:
        raise UsageError("this needs OpenVINO. Run: pip install openvino") from None
    vars(openvino).setdefault("__getattr__", _converter_on_demand)
    return openvino


def _converter_on_demand(name: str) -> Any:
    """Keeps `openvino.convert_model` working for a program that asks for it itself."""
    if name != "convert_model":
        raise AttributeError(f"module 'openvino' has no attribute {name!r}")
    return importlib.import_module(_CONVERTER).convert_model


def _read_graph(core: Any, graph: bytes, window: Shape) -> Any:
    """Reads the ONNX of a user's own network."""
    try:
        model = core.read_model(io.BytesIO(graph))
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[-1]
        raise UsageError(f"OpenVINO cannot read the model's {GRAPH_FILE}: {cause}") from None
    if tuple(model.input(0).shape)[1:4] != window:
        raise UsageError(f"{GRAPH_FILE} does not fit config.json. Take both files from one run.")
    return model


@dataclass(frozen=True)
class Runtime:
    """Holds OpenVINO's core, with the device and the number of threads to use."""

    core: Any
    device: str
    threads: int

    @property
    def description(self) -> str:
        if self.device == "CPU":
            return f"CPU, {counted(self.threads, 'core')}"
        return str(self.core.get_property(self.device, "FULL_DEVICE_NAME"))

    @property
    def has_eight_bits(self) -> bool:
        """Tells whether sums of 8-bit products are exact: a processor with bfloat16 has VNNI."""
        return self.precision("auto") == "mixed_bfloat16"

    def precision(self, requested: str) -> str:
        """Returns the precision that is used: float32 if the device lacks the requested one."""
        able = self.core.get_property(self.device, "OPTIMIZATION_CAPABILITIES")
        fast = "mixed_bfloat16" if self.device == "CPU" else "mixed_float16"
        wanted = fast if requested == "auto" else requested
        needed = {"mixed_bfloat16": "BF16", "mixed_float16": "FP16"}.get(wanted)
        return wanted if needed in able else "float32"


@cache
def find_runtime(threads: int | None = None) -> Runtime:
    """Chooses an Intel GPU if there is one, and else the CPU. Other makers' GPUs run it badly."""
    core = import_openvino().Core()
    device = os.environ.get(_DEVICE_VARIABLE)
    if device and device != "CPU" and device not in core.available_devices:
        raise UsageError(
            f"{_DEVICE_VARIABLE} is {device}, and OpenVINO has {first_few(core.available_devices)}."
        )
    with suppress(RuntimeError):  # The plugin or its driver is missing.
        for number in () if device else core.get_property("GPU", "AVAILABLE_DEVICES"):
            if "Intel" in core.get_property(f"GPU.{number}", "FULL_DEVICE_NAME"):
                device = f"GPU.{number}"  # A card of its own comes after the processor's.
    return Runtime(core, device or "CPU", threads or machine.cores())


def window_bytes(config: RunConfig) -> int:
    """Estimates the memory that one running window takes."""
    settings = config.settings
    return _BYTES_PER_FILTER_AND_VOXEL * settings.network.filters * math.prod(settings.patch)


class Compiled:
    """Runs one network, from windows to logits or, with `before_head`, to the features before them.

    Cores get a window or a mirrored copy each, which is quicker than sharing out every layer.
    A user's own network is run from its `graph`. With the precision "auto", the convolutions in
    `ranges` run in 8 bits if the processor allows.
    """

    def __init__(
        self,
        config: RunConfig,
        weights: Mapping[str, np.ndarray],
        runtime: Runtime,
        precision: str,
        graph: bytes | None = None,
        ranges: Ranges | None = None,
        *,
        mirror: bool,
        before_head: bool,
    ) -> None:
        self.config = config
        self._weights = weights
        self._graph = graph
        self._ranges = ranges if ranges and precision == "auto" and runtime.has_eight_bits else {}
        self._runtime = runtime
        self._precision = runtime.precision(precision)
        self._before_head = before_head
        room = _MOST_WORKING_BYTES // window_bytes(config)
        self._at_once = max(1, min(room, runtime.threads if runtime.device == "CPU" else 2))
        self._set_mirroring(mirror=mirror)
        self._most_queues = max(2, room // self._at_once)
        self._queues: dict[tuple[Shape, int], Any] = {}
        self._in_use = threading.Lock()

    def _set_mirroring(self, *, mirror: bool) -> None:
        self._mirror = mirror
        self._mirroring = Mirroring(np, self.config, mirror=mirror, before_head=self._before_head)
        self.most_windows = max(1, self._at_once // len(self._mirroring.flips))

    def unmirrored(self) -> "Compiled":
        """Returns the same network with no mirrored copies. The two share what is compiled."""
        plain = copy.copy(self)
        vars(plain).pop("in_float32", None)
        plain._set_mirroring(mirror=False)
        return plain

    def __call__(
        self, windows: np.ndarray, covariates: Row, copies: list[Any] | None = None
    ) -> np.ndarray:
        """Returns each window's mean over its mirrored copies. `copies` gets a sample of each."""
        with self._in_use:
            try:
                return self._answer(windows, covariates, copies)
            except BaseException:
                self._queues.clear()  # Some may still be running.
                raise

    def _answer(self, windows: np.ndarray, covariates: Row, copies: list[Any] | None) -> np.ndarray:
        return np.asarray(self._mirroring.mean(self._answers(windows, covariates), copies))

    def _answers(self, windows: np.ndarray, covariates: Row) -> Iterator[np.ndarray]:
        """Yields the answer to each mirrored copy of the batch, while the next ones run."""
        row = [encode(self.config.encoding, covariates)[None]] if self.config.encoding else []
        jobs = [(axes, index) for axes in self._mirroring.flips for index in range(len(windows))]
        queue = self._queue(as_shape(windows.shape[1:4]), min(self._at_once, len(jobs)))

        def start(number: int) -> None:
            if number < len(jobs):
                axes, index = jobs[number]
                shown = self._mirroring.flipped(windows[index : index + 1], axes)
                inputs = [np.ascontiguousarray(shown, np.float32), *row]
                queue[number % len(queue)].start_async(inputs)

        for number in range(len(queue)):
            start(number)
        # In the order of the jobs, and not as they end, so that the sum is always the same.
        for number, (_, index) in enumerate(jobs):
            request = queue[number % len(queue)]
            request.wait()
            (values,) = self._output(request)
            if index == 0:
                answer = np.empty((len(windows), *values.shape), np.float32)
            answer[index] = values
            start(number + len(queue))
            if index == len(windows) - 1:
                yield answer

    def _output(self, request: Any) -> np.ndarray:
        return np.asarray(request.get_output_tensor(0).data)

    def head(self, covariates: Row) -> tuple[np.ndarray, np.ndarray]:
        """Returns the matrix and the bias that turn features into logits."""
        return head_of(self.config, self._weights, covariates)

    @cached_property
    def in_float32(self) -> "Compiled | None":
        """Gives the same network at full precision, or None if it has that already."""
        if self._precision == "float32":
            return None
        variant = {"mirror": self._mirror, "before_head": self._before_head}
        return Compiled(
            self.config, self._weights, self._runtime, "float32", self._graph, None, **variant
        )

    def _model(self, window: Shape) -> Any:
        if self._graph:
            return _read_graph(self._runtime.core, self._graph, window)
        network = self.config, self._weights, window, self._precision, self._ranges
        return build_model(import_openvino(), *network, before_head=self._before_head)

    def _queue(self, window: Shape, streams: int) -> list[Any]:
        """Returns so many inference requests for that window, and compiles them on first use."""
        if (window, streams) not in self._queues:
            if len(self._queues) >= self._most_queues:
                self._queues.popitem()
            core, device = self._runtime.core, self._runtime.device
            options = {"INFERENCE_PRECISION_HINT": _TYPES[self._precision], "NUM_STREAMS": streams}
            if device == "CPU":
                # Pinned, the threads of two commands on one machine would share the first cores.
                options |= {
                    "INFERENCE_NUM_THREADS": self._runtime.threads,
                    "ENABLE_CPU_PINNING": False,
                    "ENABLE_HYPER_THREADING": True,
                }
            model = self._model(window)
            compiled = core.compile_model(model, device, {k: _text(v) for k, v in options.items()})
            self._queues[window, streams] = [
                compiled.create_infer_request() for _ in range(streams)
            ]
        return self._queues[window, streams]


def _text(option: object) -> str:
    return ("YES" if option else "NO") if isinstance(option, bool) else str(option)
