"""Cards that cannot be used, from made-up facts. No card is involved."""

import os

import pytest
import tensorflow as tf

from pipelines.command import main as voxshard
from prep import JobError, UsageError
from tests.helpers import cohort, write_csv
from train import doctor
from train.backend import diagnosis, memory, startup
from train.backend.cards import Card, Cards
from train.backend.diagnosis import Facts
from train.backend.interface import graphics_cards

CUDA_12 = {"nvidia-cudnn-cu12": "9.29.0.1"}
RTX_5090 = Card("RTX 5090", "580.1", 32e3, 31e3, 12.0)
V100 = Card("V100", "535.1", 16e3, 15e3, 7.0)
OLD_DRIVER = Card("H100", "535.1", 80e3, 79e3, 9.0)
A100 = Card("A100", "580.1", 80e3, 79e3, 8.0)


@pytest.fixture
def install(monkeypatch):
    """Puts a card into the machine, and says what becomes of trying it."""

    def install(card, outcome="failed", packages=CUDA_12, **variables):
        facts = Facts("tensorflow", "Linux", Cards((card,)), packages, variables)
        for module in (diagnosis, memory):
            monkeypatch.setattr(module, "find_cards", lambda: facts.cards)
        for module in (diagnosis, doctor):
            monkeypatch.setattr(module, "gather", lambda _: facts)
        monkeypatch.setattr(diagnosis, "_try_in_child", lambda _: outcome)
        diagnosis.require_usable_card.cache_clear()

    monkeypatch.setattr("ctypes.util.find_library", lambda _: None)
    yield install
    diagnosis.require_usable_card.cache_clear()


@pytest.mark.parametrize(
    ("card", "cause"),
    [
        (RTX_5090, "RTX 5090 has compute capability 12.0"),
        (V100, "cuDNN 9.29.0.1 no longer supports V100"),
        (OLD_DRIVER, "The driver is 535.1"),
    ],
)
def test_an_unusable_card_is_named_before_any_work(install, tmp_path, capsys, card, cause):
    install(card)
    source = write_csv(tmp_path / "cases.csv", cohort(tmp_path, 2))
    assert voxshard(["run", str(source), str(tmp_path / "out")]) == 2
    assert cause in capsys.readouterr().err and not (tmp_path / "out").exists()
    with pytest.raises(UsageError, match=cause):
        startup.find_backend()


def test_a_card_that_works_is_hidden_or_lies_idle_is_not_refused(install, caplog):
    for card, more in (
        (A100, {}),
        (OLD_DRIVER, {"outcome": "gpu"}),
        (V100, {"CUDA_VISIBLE_DEVICES": "-1"}),
    ):
        install(card, **more)
        diagnosis.check_card("tensorflow")
        assert not caplog.text
    install(A100, packages={})
    diagnosis.check_card("tensorflow")
    assert "CPU. CUDA's libraries are not installed" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_the_trial_passes_on_sound_devices(backend, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "-1")
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=2")
    assert diagnosis._try_in_child(backend) == "cpu"


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("CUDA_ERROR_INVALID_HANDLE", "failed with InternalError: CUDA_ERROR_INVALID_HANDLE"),
        ("DNN library initialization failed.", "probably ran out of memory"),
        ("UNKNOWN: CUDNN_STATUS_INTERNAL_ERROR", "probably ran out of memory"),
        ("Failed to get convolution algorithm", "probably ran out of memory"),
    ],
)
def test_a_back_ends_error_on_a_card_points_to_the_doctor(install, text, said):
    install(A100)
    error = tf.errors.InternalError(None, None, text)
    with pytest.raises(JobError, match=said) as raised, memory.explained_if_out_of_memory(""):
        raise error
    assert "voxshard doctor --backend tensorflow" in str(raised.value)
    assert memory.is_out_of_memory(error) == ("memory" in said)


def test_the_doctor_lets_the_back_end_log_and_tries_any_card(install, monkeypatch, capsys):
    install(RTX_5090)
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    monkeypatch.setattr("train.fit.trial.trial", lambda _: [])
    assert not doctor.doctor(None) and os.environ["TF_CPP_MIN_LOG_LEVEL"] == "1"
    assert "Device: CPU" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("names", "precision"),
    [
        (["NVIDIA GeForce GTX 1660 SUPER"], "float32"),
        (["NVIDIA GeForce RTX 2080", "NVIDIA T1000 8GB"], "float32"),
        (["Tesla T4", "NVIDIA RTX A1000"], "mixed_float16"),
    ],
)
def test_cards_without_tensor_cores_get_float32(names, precision):
    assert graphics_cards(names, [7.5] * len(names), 10**10).auto_precision == precision


@pytest.mark.parametrize(("backend", "calls"), [("jax", [([], "GPU")]), ("tensorflow", [])])
def test_beside_jax_tensorflow_leaves_the_card_alone(monkeypatch, backend, calls):
    seen = []
    monkeypatch.setattr(startup, "loaded_backend", lambda: backend)
    monkeypatch.setattr(tf.config, "set_visible_devices", lambda *given: seen.append(given))
    startup.require_tensorflow("load_dataset")
    assert seen == calls
