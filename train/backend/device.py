"""Finds what there is to compute on, and the precision that suits it."""

import glob
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import tensorflow as tf
from tensorflow.python.client import device_lib

from prep import machine

_SMI_SECONDS = 10


@dataclass(frozen=True)
class Device:
    description: str
    # TensorFlow's logical devices; the batch is split over them.
    names: tuple[str, ...]
    is_gpu: bool
    memory_bytes: int
    auto_precision: str
    # See train/backend/convolution.py.
    gradients_by_planes: bool = False

    def precision(self, requested: str) -> str:
        return self.auto_precision if requested == "auto" else requested


def find_device() -> Device:
    if gpus := tf.config.get_visible_devices("GPU"):
        details = [tf.config.experimental.get_device_details(gpu) for gpu in gpus]
        found = [
            device for device in device_lib.list_local_devices() if device.device_type == "GPU"
        ]
        # Tensor cores came with compute capability 7.
        fast = all(one.get("compute_capability", (7, 0)) >= (7, 0) for one in details)
        return Device(
            description=f"{len(found)} × {details[0].get('device_name', 'GPU')}, with XLA",
            names=tuple(device.name for device in found),
            is_gpu=True,
            memory_bytes=min(device.memory_limit for device in found),
            auto_precision="mixed_float16" if fast else "float32",
        )
    # float16 is many times slower than float32 on a processor, and so is emulated bfloat16.
    flags = _processor_flags()
    precision = "mixed_bfloat16" if flags & {"avx512_bf16", "amx_bf16"} else "float32"
    return Device(
        f"CPU, {machine.cores()} cores",
        ("/device:CPU:0",),
        False,
        machine.available_bytes(),
        precision,
        gradients_by_planes="sse2" in flags and "avx512f" not in flags,
    )


def warn_of_unusable_card(device: Device) -> None:
    if not device.is_gpu and (card := _nvidia_card()):
        print(
            f"warning: {card} is present, but TensorFlow cannot use it, so this runs on the CPU. "
            "Install CUDA's libraries with pip install '.[gpu]', and check the driver and "
            "CUDA_VISIBLE_DEVICES.",
            file=sys.stderr,
        )


def _nvidia_card() -> str | None:
    if program := shutil.which("nvidia-smi"):
        with suppress(OSError, subprocess.SubprocessError):
            command = [program, "--query-gpu=name", "--format=csv,noheader"]
            names = subprocess.run(
                command, capture_output=True, text=True, check=True, timeout=_SMI_SECONDS
            )
            if names.stdout.strip():
                return names.stdout.splitlines()[0]
    # Without a driver there is no nvidia-smi, but the bus still shows a display-class NVIDIA
    # device.
    for folder in map(Path, glob.glob("/sys/bus/pci/devices/*")):
        with suppress(OSError):
            if (folder / "vendor").read_text().strip() == "0x10de" and (
                folder / "class"
            ).read_text().startswith("0x03"):
                return "An NVIDIA card"
    return None


def _processor_flags() -> set[str]:
    with suppress(OSError):
        return set(Path("/proc/cpuinfo").read_text().split())
    return set()
