"""`train doctor`, with nvidia-smi played by a script; and running out of memory."""

import os

import pytest
import tensorflow as tf

import train.cli
from prep import JobError, UsageError
from tests.helpers import save
from tests.train.runs import exhaust_memory, predict
from tests.train.test_predict import two_channels
from train.backend.cards import Card, Cards, find_cards, warn_of_unusable_card
from train.backend.diagnosis import Facts, diagnose
from train.backend.forward import Forward
from train.backend.memory import explained_if_out_of_memory
from train.backend.startup import find_backend
from train.fit import trial

CUDA_12 = {"nvidia-cudnn-cu12": "9.29.0.1"}
JAX_13 = {"nvidia-cudnn-cu13": "9.29.0.1", "jax-cuda13-plugin": "0.10.2"}


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    def install(script):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)
        monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")

    return install


def commands(backend, capability, driver, packages, outcome="cpu", free=9e3, **variables):
    cards = Cards((Card("The card", driver, 16e3, free, capability),))
    return [
        one.command
        for one in diagnose(Facts(backend, "Linux", cards, packages, variables), outcome)
    ]


@pytest.mark.parametrize(
    ("machine", "command"),
    [
        (("tensorflow", 8.0, "470.82", CUDA_12), "ubuntu-drivers install"),
        (("tensorflow", 9.0, "535.104.05", CUDA_12), "ubuntu-drivers install"),
        (("tensorflow", 8.0, "535.104.05", {}), "pip install '.[gpu]'"),
        (("tensorflow", 7.0, "535.1", {}), "pip install '.[gpu]' nvidia-cudnn-cu12==9.10.2.21"),
        (("tensorflow", 7.0, "535.1", CUDA_12), "pip install nvidia-cudnn-cu12==9.10.2.21"),
        (("tensorflow", 12.0, "580.1", CUDA_12, "failed"), "pip install '.[jax-cuda]' &&"),
        (("tensorflow", 3.7, "470.82", CUDA_12), "export CUDA_VISIBLE_DEVICES=-1"),
        (("tensorflow", 8.0, "580.1", CUDA_12), "pip install --force-reinstall '.[gpu]'"),
        (("tensorflow", 8.0, "580.1", CUDA_12, "out of memory"), "--query-compute-apps"),
        (("tensorflow", 8.0, "580.1", CUDA_12, "failed", 200), "--query-compute-apps"),
        (("jax", 9.0, "580.1", {}), "pip install '.[jax-cuda]'"),
        (("jax", 9.0, "550.1", {}), "pip install 'jax[cuda12]'"),
        (("jax", 9.0, "550.1", JAX_13), "jax-cuda13-pjrt && pip install 'jax[cuda12]'"),
        (("jax", 6.1, "580.1", JAX_13), "'jax[cuda12]' nvidia-cudnn-cu12==9.10.2.21"),
    ],
)
def test_each_usual_failure_has_its_one_command(machine, command):
    (found,) = commands(*machine)
    assert command in found


def test_hidden_cards_missing_drivers_and_windows_are_told_apart():
    sound = ("jax", 9.0, "580.1", JAX_13)
    for value in ("", "-1", "1"):
        assert commands(*sound, CUDA_VISIBLE_DEVICES=value) == ["unset CUDA_VISIBLE_DEVICES"]
    assert commands(*sound, JAX_PLATFORMS="cpu") == ["unset JAX_PLATFORMS"]
    assert commands(*sound, "failed", LD_LIBRARY_PATH="(set)") == ["unset LD_LIBRARY_PATH"]
    assert commands("tensorflow", 12.0, "470.1", {}, "gpu") == commands(*sound, "failed") == []
    for system, cards, expected in (
        ("Linux", Cards(), []),
        ("Linux", Cards(on_bus=True), ["sudo ubuntu-drivers install && sudo reboot"]),
        ("Linux", Cards((), "Driver/library version mismatch", True), ["sudo reboot"]),
        ("Windows", Cards((Card("RTX", "580.1", None, None),)), ["wsl --install"]),
    ):
        found = diagnose(Facts("tensorflow", system, cards, {}, {}), "cpu")
        assert [one.command for one in found] == expected
    (problem,) = diagnose(Facts("jax", "Linux", Cards(), JAX_13, {}), "cpu")
    assert "A CUDA build is installed, but no driver answers" in problem.cause


def test_an_old_driver_and_a_broken_one_are_read(nvidia_smi):
    nvidia_smi('case "$1" in *compute_cap) exit 2;; esac; echo "Tesla T4, 470.82.01, 15109, [N/A]"')
    assert find_cards().listed == (Card("Tesla T4", "470.82.01", 15109, None, None),)
    nvidia_smi("echo 'Failed to initialize NVML: Driver/library version mismatch'; exit 18")
    assert find_cards()[:2] == ((), "Failed to initialize NVML: Driver/library version mismatch")


def test_the_doctor_takes_real_steps_and_says_why_a_card_is_unused(
    nvidia_smi, capsys, caplog, monkeypatch
):
    def doctor():
        return train.cli.main(["doctor"]), capsys.readouterr().out

    nvidia_smi("true")
    monkeypatch.setattr("train.backend.cards._on_bus", lambda: False)
    monkeypatch.setattr(trial, "_CPU_SIZE", (8, 4))
    status, output = doctor()
    assert status == 0 and "Training will run on the CPU" in output, output
    assert "float32: " in output and "patches/s" in output and os.getcwd() not in output

    monkeypatch.setattr(trial, "_GRADIENT_TOLERANCE", 1e-9)
    status, output = doctor()
    assert status == 1 and "WRONG" in output

    nvidia_smi("echo 'NVIDIA H100 80GB HBM3, 535.104.05, 81559, 81000, 9.0'")
    status, output = doctor()
    assert status == 1 and "compute capability 9.0, 79.1 of 79.6 GiB free" in output
    assert "The driver is 535.104.05, and this build needs 555 or later" in output
    warn_of_unusable_card(find_backend())
    warning = caplog.text
    assert "H100 80GB HBM3 is present" in warning
    assert "voxshard doctor --backend tensorflow" in warning


@pytest.mark.parametrize(
    "error",
    [
        tf.errors.ResourceExhaustedError(None, None, "anything"),
        tf.errors.InternalError(
            None, None, "Autotuning failed for HLO: Out of memory while trying"
        ),
        tf.errors.InternalError(None, None, "Failed copying input: Dst tensor is not initialized."),
        RuntimeError("RESOURCE_EXHAUSTED: while allocating 17179869184 bytes"),
        RuntimeError("INTERNAL: CUDA_ERROR_OUT_OF_MEMORY"),
        RuntimeError("UNKNOWN: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        ValueError("failed to create cublas handle: CUBLAS_STATUS_ALLOC_FAILED"),
        MemoryError(),
    ],
)
def test_every_form_of_exhausted_memory_gives_one_message(error):
    with (
        pytest.raises(JobError, match=r"ran out of memory\. Lower this"),
        explained_if_out_of_memory("Lower this"),
    ):
        raise error


def test_a_full_cache_is_not_taken_for_a_full_device():
    error = tf.errors.ResourceExhaustedError(None, None, "xla_compile_cache__1.pb; quota exceeded")
    with pytest.raises(JobError, match="export VOXSHARD_CACHE="), explained_if_out_of_memory(""):
        raise error


@pytest.mark.parametrize("error", [UsageError("case OOM is bad"), RuntimeError("no room to zoom")])
def test_other_errors_stay_as_they_are(error):
    with pytest.raises(type(error)) as raised, explained_if_out_of_memory(""):
        raise error
    assert raised.value is error


def test_prediction_that_runs_out_of_memory_says_what_to_do(run, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(Forward, "__call__", exhaust_memory)
    assert predict(run, save(tmp_path / "a.nii", two_channels(0)), tmp_path / "masks") == 1
    assert "ran out of memory. Close other programs" in capsys.readouterr().err
