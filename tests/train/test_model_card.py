"""What a model tells of itself: on its card, and in its DICOM results."""

import shutil
from dataclasses import replace
from unittest import mock

import msgspec
import pydicom
import pytest
from pydicom.sr.codedict import codes

import voxshard
from pipelines.command import main
from prep.core.storage import Storage
from tests.dicom_files import Series, ct
from tests.helpers import cohort, convert, read_json
from tests.train.runs import TINY, predict, run_train
from train.config.settings import AUGMENTATIONS, LOSSES, SAVED_NETWORK, OwnNetwork
from train.export.methods import methods
from train.predict.ensemble import open_ensemble


def exported(model, output, *flags):
    with mock.patch("train.export.run.is_installed", return_value=False):
        return main(["export", *map(str, ("--model", model, "--output", output, *flags))])


def methods_with(run, *changes):
    """Gives the methods of an ensemble of that run, once with each change of its settings."""
    ensemble = open_ensemble(Storage(), [str(run)])
    (config,) = ensemble.configs
    settings = (msgspec.structs.replace(config.settings, **change) for change in changes)
    configs = tuple(msgspec.structs.replace(config, settings=one) for one in settings)
    return methods(replace(ensemble, configs=configs))


@pytest.mark.slow
def test_a_fine_tuned_models_card_and_results_say_where_it_came_from(run, tmp_path, capsys):
    rows = cohort(tmp_path, 7)
    for row in rows[:2]:
        row["split"] = "test"
    data, parent, child, scores = (tmp_path / n for n in ("data", "first", "second", "scores"))
    assert convert(rows, data) == 0
    assert run_train(data, parent, *TINY, "--steps", 2) == 0
    assert run_train(data, child, "--init", parent, "--steps", 3) == 0
    assert main(["test", *map(str, ("--model", child, "--data", data, "--output", scores))]) == 0
    assert exported(parent, tmp_path / "wrong", "--scores", scores) == 2
    assert "are not those of this model" in capsys.readouterr().err

    table = "name,meaning,colour\nlabel 1,left kidney,"
    (child / "structures.csv").write_text(f"{table}red")
    assert exported(child, tmp_path / "kidneys", "--scores", scores) == 0
    card = (tmp_path / "kidneys/model-card.md").read_text()
    assert f"| 1 | voxshard {voxshard.__version__} | 4 |" in card and "| first |" in card
    dice = read_json(scores / "metrics.json")["mean_dice"]
    assert f"| Mean of labels | {dice:.4f} | 2 |" in card.partition("| Test set |")[2]
    assert "on 4 labelled cases" in card and "took 3 steps" in card and "an earlier model" in card

    shutil.rmtree(child)
    Series().slices(tmp_path / "new/ct", ct())
    for colour in ([255, 0, 0], [0, 0, 255]):
        flags = "--format", "rtstruct"
        assert predict(tmp_path / "kidneys", tmp_path / "new/ct", tmp_path / "masks", *flags) == 0
        result = pydicom.dcmread(next((tmp_path / "masks").glob("*.dcm")))
        assert result.ROIContourSequence[0].ROIDisplayColor == colour
        (tmp_path / "kidneys/structures.csv").write_text(f"{table}blue")
    maker, id = result.StructureSetROISequence[0].ROIGenerationDescription.split(", id ")
    assert maker == "voxshard kidneys" and f"Its id is `{id}`" in card
    (code,) = result.RTROIObservationsSequence[0].RTROIIdentificationCodeSequence
    assert code.CodeValue == codes.SCT.Kidney.value


def test_an_export_has_its_runs_id_version_and_cases(run, export):
    card = (export / "model-card.md").read_text()
    ids = {open_ensemble(Storage(), [str(model)]).id for model in (run, export)}
    assert len(ids) == 1 and f"Its id is `{ids.pop()}`" in card
    assert f"| 1 | voxshard {voxshard.__version__} | 8 |" in card and "| random weights |" in card


def test_the_methods_say_only_what_the_run_did(run):
    plain = methods_with(run, {"augmentation": AUGMENTATIONS["none"], "mirror_axes": ()})
    assert "U-Net" in plain and "200 steps, each of" in plain and "14 × 12 × 10 voxels" in plain
    assert not any(word in plain for word in ("augmented", "Mirrored", "earlier", "unlabelled"))
    assert len({methods_with(run, {"loss": loss}) for loss in LOSSES}) == len(LOSSES)
    assert "user's" not in methods_with(run, *({"loss": loss} for loss in LOSSES))


def test_the_methods_name_a_users_code_and_claim_nothing_of_their_loop(run):
    own = OwnNetwork("/home/me/nets.py:vnet", (None, None, None), (1, 1, 1), (), None)
    theirs = methods_with(run, {"own": own, "loss": "/home/me/nets.py:boundary"})
    assert "own, nets.py:vnet." in theirs and "own, nets.py:boundary" in theirs
    assert not any(word in theirs for word in ("U-Net", "Dice", "/home"))
    own = msgspec.structs.replace(own, function=SAVED_NETWORK)
    saved = methods_with(run, {"own": own, "own_network": SAVED_NETWORK})
    assert "own loop" in saved and "up to 8 labelled cases" in saved
    assert not any(word in saved for word in ("voxshard", "step", "optimiser", "loss", "augment"))


def test_the_methods_of_an_ensemble_tell_where_its_networks_differ(run):
    text = methods_with(run, {}, {"steps": 50, "init": "parent"})
    assert "200 steps or 50 steps" in text and "earlier model (for 1 of the networks)" in text
    assert text.count("The architecture was") == 1
