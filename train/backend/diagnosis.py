"""What this machine has, why a card cannot be used, and the command that mends it.

The rules on versions are read from the makers' notes, and may be too strict. So a card that breaks
one is tried, in a process of its own, and is refused only if it fails there.
"""

import ctypes.util
import importlib.metadata
import logging
import os
import platform
import subprocess
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal, NamedTuple

from prep.core import machine
from prep.core.advice import as_typed
from prep.core.findings import UsageError
from prep.core.version import path_for_child
from train.backend.cards import Card, Cards, doctor_command, find_cards
from train.backend.memory import is_out_of_memory

logger = logging.getLogger(__name__)

_SHOWN_PACKAGES = ("voxshard", "keras", "tensorflow", "jax", "jaxlib", "numpy")
_CUDA_PACKAGES = (
    "nvidia-cudnn",
    "nvidia-cuda-runtime",
    "nvidia-cuda-nvcc",
    "nvidia-cublas",
    "jax-cuda",
)
_SHOWN_VARIABLES = ("CUDA_VISIBLE_DEVICES", "JAX_PLATFORMS", "TF_ENABLE_ONEDNN_OPTS")
# These hold paths, which may name the user.
_NAMED_VARIABLES = ("LD_LIBRARY_PATH", "XLA_FLAGS", "TF_XLA_FLAGS", "VOXSHARD_CACHE")

# What the trial came to: it ran on a GPU or on the CPU, or it failed.
Outcome = Literal["gpu", "cpu", "out of memory", "failed"]

_AGAIN_WITH_JAX = "pip install '.[jax-cuda]' && python -m train doctor --backend jax"
_JAX_FOR_CUDA_12 = "pip uninstall -y jax-cuda13-plugin jax-cuda13-pjrt && pip install 'jax[cuda12]'"
_ELSEWHERE = "The command is for Ubuntu; elsewhere, use your system's packages."
_NEW_DRIVER = "sudo ubuntu-drivers install && sudo reboot"
# The oldest driver for each major version of CUDA.
_DRIVERS = {12: 525, 13: 580}
# Above capability 8.9, TensorFlow's wheel has many kernels only as PTX, for the driver to compile.
_DRIVER_FOR_PTX = 555
# Compute capabilities.
_TENSORFLOW_CARDS = (6.0, 9.0)
_OLDEST_FOR_JAX = 5.2
# CUDA 13 and cuDNN 9.11 both dropped the cards before this.
_OLDEST_CURRENT = 7.5
_LAST_CUDNN_FOR_OLD_CARDS = "nvidia-cudnn-cu12==9.10.2.21"
_LEAST_FREE_MIB = 2048

_TRIAL_SECONDS = 120


@dataclass(frozen=True)
class Facts:
    """Holds what is known of the machine without loading a back end."""

    backend: str
    system: str
    cards: Cards
    # Versions by name.
    packages: Mapping[str, str]
    variables: Mapping[str, str]

    def lines(self) -> Iterator[str]:
        """Yields the head of the doctor's report, which names no user, host or path."""

        def versions(names: list[str]) -> str:
            return ", ".join(f"{name} {self.packages[name]}" for name in names) or "none"

        yield f"Back end: {self.backend}"
        yield (
            f"Machine: {platform.platform()}, {machine.cores()} cores, "
            f"{machine.total_bytes() / 1e9:.0f} GB; Python {platform.python_version()}"
        )
        yield f"Packages: {versions([name for name in _SHOWN_PACKAGES if name in self.packages])}"
        cuda = sorted(name for name in self.packages if name.startswith(_CUDA_PACKAGES))
        yield f"CUDA packages: {versions(cuda)}"
        if self.variables:
            yield "Variables: " + ", ".join(map("=".join, self.variables.items()))
        yield from map(_card_line, self.cards.listed)
        if not self.cards.listed:
            yield (
                "Card: an NVIDIA card, on the PCI bus" if self.cards.on_bus else "Card: none found"
            )
        drivers = {card.driver for card in self.cards.listed}
        yield f"Driver: {', '.join(drivers) or self.cards.complaint or 'none found'}"


class Problem(NamedTuple):
    """Names a cause, and the shell command that mends it."""

    cause: str
    command: str


def check_card(backend: str) -> None:
    """Refuses a card that fails, and warns of one that will lie idle, before long work begins."""
    for problem in require_usable_card(backend):
        logger.warning("training may run on the CPU. %s\n    %s", *problem)


@cache
def require_usable_card(backend: str) -> list[Problem]:
    """Refuses a card that fails, and returns the problems that will leave one idle."""
    cards = find_cards()
    if not (cards.listed or cards.on_bus):
        return []
    facts = gather(backend)
    problems = _foreseen(facts)
    if not (problems and cards.listed and _has_cuda_build(facts)):
        return problems
    outcome = _try_in_child(backend)
    if outcome == "failed":
        told = "".join(f"\n{one.cause}\n    {as_typed(one.command)}" for one in problems)
        raise UsageError(
            f"{backend} fails on this machine's card.{told}\nTo use the CPU instead, set "
            f"CUDA_VISIBLE_DEVICES=-1. For a full report, run: {doctor_command(backend)}"
        )
    return [] if outcome == "gpu" else problems


def gather(backend: str) -> Facts:
    """Collects the facts. Call it before the back end loads and takes the card's free memory."""
    packages = {
        (package.name or "").lower().replace("_", "-"): package.version
        for package in importlib.metadata.distributions()
    }
    variables = {name: os.environ[name] for name in _SHOWN_VARIABLES if name in os.environ}
    variables |= {name: "(set)" for name in _NAMED_VARIABLES if name in os.environ}
    return Facts(backend, platform.system(), find_cards(), packages, variables)


def diagnose(facts: Facts, outcome: Outcome) -> list[Problem]:
    """Explains a trial's outcome. A GPU that ran it has no problem, whatever its versions."""
    cards = facts.cards
    if outcome == "gpu":
        return []
    if outcome == "out of memory":
        return [_no_memory(facts)]
    if not cards.listed:
        return list(_no_driver(facts))
    if facts.system == "Windows":
        cause = "Neither back end has a GPU build for Windows. Install voxshard inside WSL2."
        return [Problem(cause, "wsl --install")]
    problems = [*_hidden(facts), *_of_versions(facts)]
    if any(card.free_mib is not None and card.free_mib < _LEAST_FREE_MIB for card in cards.listed):
        problems.append(_no_memory(facts))
    return list(dict.fromkeys(problems or _libraries_do_not_load(facts, outcome)))


def _foreseen(facts: Facts) -> list[Problem]:
    """Lists what speaks against the cards before any is tried, unless the user has hidden them."""
    if (facts.cards.listed and any(_hidden(facts))) or facts.system == "Windows":
        return []
    return list(dict.fromkeys(_of_versions(facts) if facts.cards.listed else _no_driver(facts)))


def _has_cuda_build(facts: Facts) -> bool:
    """Tells whether the back end may take a card. TensorFlow also finds a system's libraries."""
    if facts.backend == "jax":
        return any(name.startswith("jax-cuda") for name in facts.packages)
    return "nvidia-cudnn-cu12" in facts.packages or bool(ctypes.util.find_library("cudnn"))


def _card_line(card: Card) -> str:
    parts = [card.name, f"compute capability {card.capability or 'unknown'}"]
    if card.total_mib is not None and card.free_mib is not None:
        parts.append(f"{card.free_mib / 1024:.1f} of {card.total_mib / 1024:.1f} GiB free")
    return f"Card: {', '.join(parts)}"


def _of_versions(facts: Facts) -> Iterator[Problem]:
    for card in facts.cards.listed:
        yield from _unsupported(facts, card) or [
            *_old_driver(facts, card),
            *_libraries(facts, card),
        ]


def _no_driver(facts: Facts) -> Iterator[Problem]:
    # Of what pip installs, only our extras for a GPU bring these.
    wants_gpu = any(name.startswith(("jax-cuda", "nvidia-cuda-nvcc")) for name in facts.packages)
    if "mismatch" in facts.cards.complaint:
        yield Problem("The driver was updated, and the old one is still loaded.", "sudo reboot")
    elif facts.cards.on_bus or wants_gpu:
        sign = "There is an NVIDIA card" if facts.cards.on_bus else "A CUDA build is installed"
        cause = (
            f"{sign}, but no driver answers. In a container, start it with --gpus all; in WSL2, "
            f"install the driver on Windows. Otherwise install it here. {_ELSEWHERE}"
        )
        yield Problem(cause, _NEW_DRIVER)


def _hidden(facts: Facts) -> Iterator[Problem]:
    first = facts.variables.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
    is_index = first.isdecimal() and int(first) < len(facts.cards.listed)
    if not is_index and not first.startswith(("GPU-", "MIG-")):
        yield Problem("CUDA_VISIBLE_DEVICES hides every card.", "unset CUDA_VISIBLE_DEVICES")
    if facts.backend == "jax" and facts.variables.get("JAX_PLATFORMS", "").startswith("cpu"):
        yield Problem("JAX_PLATFORMS keeps JAX on the CPU.", "unset JAX_PLATFORMS")


def _unsupported(facts: Facts, card: Card) -> list[Problem]:
    capability = card.capability
    if capability is None:
        return []
    subject = f"{card.name} has compute capability {capability}"
    oldest, newest = _TENSORFLOW_CARDS
    if capability < _OLDEST_FOR_JAX:
        cause = f"{subject}, which neither back end supports. Train on the CPU."
        return [Problem(cause, "export CUDA_VISIBLE_DEVICES=-1")]
    if facts.backend == "tensorflow" and not oldest <= capability <= newest:
        cause = f"{subject}, and TensorFlow's wheel is built for {oldest} to {newest}. Use JAX."
        return [Problem(cause, _AGAIN_WITH_JAX)]
    if capability < _OLDEST_CURRENT and _cuda_version(facts, card) == 13:
        cause = f"{subject}, and CUDA 13 needs {_OLDEST_CURRENT}. Use JAX's build for CUDA 12."
        return [Problem(cause, f"{_JAX_FOR_CUDA_12} {_LAST_CUDNN_FOR_OLD_CARDS}")]
    return []


def _old_driver(facts: Facts, card: Card) -> Iterator[Problem]:
    cuda = _cuda_version(facts, card)
    driver = _numbers(card.driver)[:1]
    needed = _DRIVERS[cuda]
    if facts.backend == "tensorflow" and (card.capability or 0) > 8.9:
        needed = _DRIVER_FOR_PTX
    if driver and driver < (needed,):
        cause = f"The driver is {card.driver}, and this build needs {needed} or later."
        if cuda == 13 and driver >= (_DRIVERS[12],):
            yield Problem(f"{cause} JAX's build for CUDA 12 works with it.", _JAX_FOR_CUDA_12)
        else:
            yield Problem(f"{cause} Install a newer one. {_ELSEWHERE}", _NEW_DRIVER)


def _libraries(facts: Facts, card: Card) -> Iterator[Problem]:
    cuda = _cuda_version(facts, card)
    is_old = (card.capability or 99) < _OLDEST_CURRENT
    cudnn = facts.packages.get(f"nvidia-cudnn-cu{cuda}")
    has_plugin = facts.backend == "tensorflow" or f"jax-cuda{cuda}-plugin" in facts.packages
    if not (cudnn and has_plugin):
        pin = f" {_LAST_CUDNN_FOR_OLD_CARDS}" if is_old else ""
        yield Problem(
            "CUDA's libraries are not installed.", f"pip install {_extra(facts, card)}{pin}"
        )
    elif is_old and _numbers(cudnn) >= (9, 11):
        cause = f"cuDNN {cudnn} no longer supports {card.name}."
        yield Problem(cause, f"pip install {_LAST_CUDNN_FOR_OLD_CARDS}")


def _libraries_do_not_load(facts: Facts, outcome: Outcome) -> Iterator[Problem]:
    """Yields the causes that are left when every version is in order."""
    if "LD_LIBRARY_PATH" in facts.variables:
        cause = "LD_LIBRARY_PATH may put other CUDA libraries before those that pip installed."
        yield Problem(cause, "unset LD_LIBRARY_PATH")
    if outcome == "cpu":
        cause = "The card and its driver are in order, but CUDA's libraries do not load."
        extra = _extra(facts, facts.cards.listed[0])
        yield Problem(cause, f"pip install --force-reinstall {extra}")


def _no_memory(facts: Facts) -> Problem:
    if not facts.cards.listed:
        cause = "The machine has too little free memory. See what holds it, and end that."
        return Problem(cause, "ps -eo pid,rss,comm --sort=-rss | head")
    cause = (
        "The card has too little free memory. See what holds it, and end that, or choose another "
        "card with CUDA_VISIBLE_DEVICES."
    )
    return Problem(cause, "nvidia-smi --query-compute-apps=pid,name,used_memory --format=csv")


def _cuda_version(facts: Facts, card: Card) -> int:
    """Returns the installed build's CUDA version, or else the one that would suit the card."""
    if facts.backend == "tensorflow":
        return 12
    for version in (13, 12):
        if f"jax-cuda{version}-plugin" in facts.packages:
            return version
    is_current = (card.capability or 0) >= _OLDEST_CURRENT
    return 13 if is_current and _numbers(card.driver) >= (_DRIVERS[13],) else 12


def _extra(facts: Facts, card: Card) -> str:
    if facts.backend == "tensorflow":
        return "'.[gpu]'"
    return "'.[jax-cuda]'" if _cuda_version(facts, card) == 13 else "'jax[cuda12]'"


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".") if part.isdecimal())


def _try_in_child(backend: str) -> str:
    """Runs `_try_here` in a new process, and returns "gpu", "cpu", "failed" or "unknown"."""
    variables = {
        "KERAS_BACKEND": backend,
        **path_for_child(),
        # The calling program may hold most of the card already.
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    }
    try:
        done = subprocess.run(
            [sys.executable, "-c", f"import {__name__} as trial; print(trial._try_here())"],
            env=os.environ | variables,
            capture_output=True,
            timeout=_TRIAL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return "unknown"
    return "failed" if done.returncode else done.stdout.split()[-1].decode()


class _TrialBatch(NamedTuple):
    windows: Any


def _try_here() -> str:
    """Runs one of the back end's own kernels and one of cuDNN's on every device."""
    import numpy as np
    from keras import ops

    try:
        backend = importlib.import_module(f"train.backend.on_{os.environ['KERAS_BACKEND']}").find()
        ones = np.ones((backend.device.count, 8, 8, 8, 8), np.float32)
        convolve = backend.compile(
            lambda kernel, share: ops.sum(ops.conv(share.windows, kernel)),
            with_matrix_products=True,
        )
        kernel = ops.cast(backend.put(np.ones((3, 3, 3, 8, 8), np.float16)), "float32")
        shares = backend.split(_TrialBatch(ones))
        float(backend.summed_over_devices(convolve)(kernel, shares))
    except Exception as error:
        if is_out_of_memory(error, surely=True):
            return "unknown"
        raise
    return "gpu" if backend.device.is_gpu else "cpu"
