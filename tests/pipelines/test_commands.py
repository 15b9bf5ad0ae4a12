"""The one declaration of each flag agrees with everything that takes its value."""

import dataclasses
import inspect
import json
import re

import pytest

import prep
from pipelines.command import COMMANDS, main
from pipelines.dataflow.template import IMAGE_PARAMETER, KEYWORDS, METADATA
from prep.commands.options import ConvertOptions
from train.cli import requested_settings
from train.config.settings import Requested
from train.options import PredictOptions, TrainOptions
from train.predict.segmentation import ENDINGS


def fields_of(options):
    return {field.name: field for field in dataclasses.fields(options)}


@pytest.mark.parametrize("words", [*([name] for name in COMMANDS), ["train", "predict"]])
def test_each_help_starts_with_the_common_options_and_ends_with_an_example(words, capsys):
    with pytest.raises(SystemExit) as stop:
        main([*words, "--help"])
    text, program = capsys.readouterr().out, f"voxshard {' '.join(words)} "
    assert stop.value.code == 0 and text.startswith(f"usage: {program}")
    assert re.findall(r"^[a-z].*:$", text, re.M)[0] == "common options:"
    example = text.rpartition(f"\nexample:\n  {program}")[2]
    assert example.count("\n") == 1 and all(f"  {f}" in text for f in re.findall(r"--\S+", example))
    assert main([]) == 2 and f"  {words[0]} " in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("prep --input a", "required: --output"),
        ("check --input a --output b --plan p --replan", "not allowed with argument --plan"),
        ("run a b --minutes 1 --steps 1", "not allowed with argument --minutes"),
        ("cross-validate --data a --output b --fold 1", "unrecognized arguments: --fold"),
        ("train --data a --output b --patch 8,8", "is not three sizes"),
    ],
)
def test_wrong_flags_exit_with_2(line, message, capsys):
    with pytest.raises(SystemExit) as stop:
        main(line.split())
    assert stop.value.code == 2 and message in capsys.readouterr().err


def test_conversions_flags_are_the_arguments_of_convert():
    arguments = inspect.signature(prep.convert).parameters
    flags = fields_of(ConvertOptions)
    assert flags.keys() ^ arguments.keys() == {"max_rejected", "check_only", "keep_records"}
    for name in flags.keys() - {"max_rejected", "source", "output"}:
        assert flags[name].default == arguments[name].default, name


def test_no_flag_of_training_is_dropped_on_its_way_to_the_settings():
    others = fields_of(TrainOptions).keys() - set(Requested.__struct_fields__)
    assert others == {"data", "output", "config", "backend", "overwrite", "no_unlabelled"}
    assert not requested_settings(TrainOptions(no_unlabelled=True)).unlabelled
    for name in ("precision", "architecture"):
        allowed = repr(Requested.__annotations__[name])
        choices = fields_of(TrainOptions)[name].metadata["settings"]["choices"]
        assert re.findall(r"'(\w+)'", allowed) == list(choices)


def test_predict_offers_every_format():
    assert set(fields_of(PredictOptions)["formats"].metadata["settings"]["choices"]) == set(ENDINGS)


def test_dataflows_metadata_offers_every_flag_of_conversion():
    parameters = {
        KEYWORDS.get(parameter["name"], parameter["name"]): parameter
        for parameter in json.loads(METADATA.read_bytes())["parameters"]
    }
    flags = fields_of(ConvertOptions)
    # The service has its own setting for the workers, and nobody waits for an exit status.
    assert flags.keys() - parameters.keys() == {"workers", "beam_arguments", "max_rejected"}
    assert parameters.keys() - flags.keys() == {"check_only", IMAGE_PARAMETER}
    for name in flags.keys() & parameters.keys():
        settings = flags[name].metadata["settings"]
        assert parameters[name].get("isOptional", False) != settings.get("required", False)
        choices = ("true", "false") if flags[name].default is False else settings.get("choices")
        if choices:
            assert parameters[name]["regexes"] == [f"^({'|'.join(choices)})$"]
