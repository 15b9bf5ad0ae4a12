import importlib
import os
import re
import runpy
import sys
import threading
from pathlib import Path

import pydicom
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.util.tensor_util import make_ndarray

from tests.helpers import read_json, records

pytestmark = pytest.mark.slow


@pytest.fixture
def example(tmp_path, monkeypatch, capsys):
    def run(name):
        monkeypatch.setattr("sys.argv", [name, "--output", str(tmp_path)])
        importlib.import_module(f"pipelines.examples.{name}").main()
        return capsys.readouterr().out

    return run


def test_a_hand_written_loop_learns_from_covariates(example):
    assert float(example("covariates").split()[-1]) > 0.8


def test_a_database_is_converted_and_trained_on(example, tmp_path):
    example("database")
    converted = records(tmp_path / "data")
    assert len(converted) == 30 and converted["7"].covariates == {"age": "27"}
    metrics = read_json(tmp_path / "run/validation/metrics.json")
    assert metrics["mean_dice"] > 0.85 and len(metrics["cases"]) == 4


def test_a_queue_feeds_training_and_shows_on_tensorboard(example, tmp_path):
    example("queue_reader")
    assert read_json(tmp_path / "run/validation/metrics.json")["mean_dice"] > 0.85
    assert "reader" not in [thread.name for thread in threading.enumerate()]
    board = EventAccumulator(str(tmp_path / "run/tensorboard"), {"tensors": 0}).Reload()
    consumed, waits = (
        [float(make_ndarray(event.tensor_proto)) for event in board.Tensors(f"train/{name}")]
        for name in ("cases_consumed", "input_wait_share")
    )
    assert consumed == list(range(10, 101, 10)) and all(0 < share < 1 for share in waits)


def test_one_export_serves_volumes_of_two_sizes(example):
    served = dict(re.findall(r"Served \((.+)\): Dice (\S+)", example("any_size")))
    assert list(served) == ["1, 23, 17, 15", "3, 14, 19, 21"]
    assert min(map(float, served.values())) > 0.8


def test_thirty_lines_take_an_own_network_to_an_rtstruct(real_data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for folder in ("imagesTr", "labelsTr"):
        Path("source", folder).mkdir(parents=True)
        for path in sorted((real_data / "Task04_Hippocampus" / folder).glob("h*"))[:20]:
            os.symlink(path, Path("source", folder, path.name))
    monkeypatch.setattr(sys, "argv", ["", "source", "--steps=150"])
    script = runpy.run_module("pipelines.examples.own_network", run_name="__main__")
    assert len(Path(script["__file__"]).read_text().splitlines()) <= 30
    assert read_json("own/test/metrics.json")["mean_dice"] > 0.7
    structures = pydicom.dcmread(next(Path("rt").glob("*.rtstruct.dcm")))
    assert [len(roi.ContourSequence) > 3 for roi in structures.ROIContourSequence] == [True] * 2
