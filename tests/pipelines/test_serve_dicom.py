"""The DICOM node: what it takes, when a series is whole, and that nothing is lost."""

import copy
import errno
import os
import shutil
import signal
import socket
from contextlib import closing

import psutil
import pydicom
import pytest
from msgspec.structs import replace
from pydicom import uid

from pipelines.serve import node, receiver, spool
from pipelines.serve.model_process import ModelProcess
from pipelines.serve.series import NodeSettings, rules_for, segment_series, sort_instance
from pipelines.serve.spool import Instance, Stage, open_spool
from prep.core.findings import UsageError
from prep.core.storage import Storage
from prep.io.dicom.annotations import is_own_draft
from prep.sources.chosen_series import rule_of
from tests.dicom_files import Series
from tests.serving import IDENTITY, Site, die, slices, tiny_model, until
from train.predict.ensemble import open_ensemble
from train.predict.runtime import RunOptions, load_predictor
from train.predict.segmenter import Segmenter

RUNNING = RunOptions("openvino", precision="float32")
ANY = [rule_of("Modality=*")]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model") / "tiny")


@pytest.fixture(scope="module")
def segmenter(model):
    ensemble = open_ensemble(Storage(), [model])
    return Segmenter.of(ensemble, lambda: load_predictor(ensemble, RUNNING))


@pytest.fixture(scope="module")
def site(tmp_path_factory, model):
    site = Site(tmp_path_factory.mktemp("site"), model)
    allowed = ("SCANNER@127.0.0.0/8", "FAR@192.0.2.1")
    with closing(site.archive.start()), site.running(**site.node, allow=allowed):
        yield site


def folder_of(site, series):
    return site.spool / "series" / sort_instance(series[0], "", ANY)[0].code


def delivered(site, series, count=1):
    until(lambda: len(site.archive.of(series)) >= count and not folder_of(site, series).exists())
    assert len(site.archive.of(series)) == count
    return site.archive.of(series)[-1]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def contours(data):
    return [[c.ContourData for c in roi.ContourSequence] for roi in data.ROIContourSequence]


def judged(segmenter, folder, series, format="rtstruct", *, is_open=False, may_wait=False):
    (folder / "held/0").mkdir(parents=True)
    for number, data in enumerate(series):
        data.save_as(folder / f"held/0/{number}.dcm")
    settings = NodeSettings(ANY, format, False)
    verdict = segment_series(segmenter, folder / "held", settings, is_open, may_wait)
    shutil.rmtree(folder / "held")
    (folder / "result.dcm").write_bytes(verdict.content)
    return verdict


def test_mixed_series_over_several_associations_give_the_results_of_predict(
    site, segmenter, tmp_path
):
    first, second = slices(tmp_path, 1), slices(tmp_path, 2)
    for data in second:
        data.compress(uid.RLELossless, generate_instance_uid=False)
    mixed = [data for pair in zip(first, second, strict=True) for data in pair]
    assert site.send(mixed[:2] + mixed[10:]) + site.send(mixed[2:10]) == [0] * 16
    for patient, series in enumerate((first, second), 1):
        result, expected = delivered(site, series), segmenter.run(tmp_path / f"{patient}-1")
        assert contours(result) == contours(expected.rtstruct()) and all(contours(result))
        label = "voxshard CHECK" if expected.review.reasons else "voxshard"
        assert (result.ApprovalStatus, result.StructureSetLabel) == ("UNAPPROVED", label)
        assert all(r.text in result.StructureSetDescription for r in expected.review.reasons)
        assert "Made from 8 slices" in result.StructureSetDescription
        assert is_own_draft(result, None, "")
    page = site("GET", "/").text
    records = "".join(path.read_text() for path in (site.spool / "spool-records").iterdir())
    assert not [word for word in (*IDENTITY, first[0].SeriesInstanceUID) if word in page + records]


def test_only_allowed_callers_get_an_answer(site):
    link = site.associate([])
    assert link.send_c_echo().Status == 0
    link.release()
    assert all(site.associate([], title).is_rejected for title in ("STRANGER", "FAR"))


def test_other_modalities_localisers_and_results_are_acknowledged_and_not_kept(site, tmp_path):
    other = slices(tmp_path, 3, "CT")
    scout = Series(3, number=2, modality="MR").localiser(tmp_path / "scout")
    result = Series(3, number=3).rtstruct(tmp_path / "result", {})
    assert site.send([other[0], *map(pydicom.dcmread, (scout, result))]) == [0] * 3
    assert not folder_of(site, other).exists()
    for why in ("The model takes Modality=MR", "It is a localiser", "It is an RTSTRUCT or a SEG"):
        site.shows(why)


def test_a_gap_fails_until_its_slice_comes(site, tmp_path):
    series = slices(tmp_path, 4)
    site.send(series[:3] + series[4:])
    site.shows("A slice is missing")
    assert site("GET", "/health").json()["series"]["failed"] == 1
    assert not site.archive.of(series) and len(list(folder_of(site, series).glob("0/*"))) == 7
    site.send(series[3:4])
    assert "8 slices" in delivered(site, series).StructureSetDescription


def test_a_damaged_last_slice_is_refused_and_missed(site, tmp_path):
    series = slices(tmp_path, 5)
    damaged = copy.deepcopy(series[-1])
    damaged.PixelData = damaged.PixelData[:100]
    assert site.send([damaged, *series[:-1]]) == [0xC000] + [0] * 7
    site.shows("It lacks 1 slice, refused")
    assert not site.archive.of(series)
    site.send(series[-1:])
    delivered(site, series)


def test_slices_after_a_result_are_never_segmented_alone(site, tmp_path):
    series = slices(tmp_path, 6)
    site.send(series[:6])
    early = delivered(site, series)
    site.send(series[6:])
    site.shows("2 more slices came after its result was sent")
    site.send(series[:6])
    whole = delivered(site, series, 2)
    assert "6 slices" in early.StructureSetDescription
    assert "8 slices" in whole.StructureSetDescription
    assert whole.SOPInstanceUID != early.SOPInstanceUID


@pytest.mark.slow
def test_a_series_sent_again_gives_the_same_uids_and_no_endless_echo(site, tmp_path, monkeypatch):
    monkeypatch.setattr(node, "MOST_DELIVERIES", 2)
    series = slices(tmp_path, 7)
    for sent, count in ((series, 1), (series[-1:], 1), (series, 2), (series, 2)):
        site.send(sent)
        delivered(site, series, count)
    assert len({(r.SOPInstanceUID, r.SeriesInstanceUID) for r in site.archive.of(series)}) == 1


def test_a_sender_that_pauses_or_is_cut_off_is_waited_for(site, tmp_path, monkeypatch):
    monkeypatch.setattr(node, "PATIENCE", 1000)
    series = slices(tmp_path, 8)
    site.send(series[:6], "abort")
    site.shows("So far, its sender has not ended the transfer")
    site.send(series[6:])
    assert "may be missing" not in delivered(site, series).StructureSetDescription


@pytest.mark.parametrize(
    "tags",
    [
        {"ImagesInAcquisition": 10},
        {"NumberOfSlices": 10},
        {"InConcatenationTotalNumber": 10},
        {"first number": 3},
        {"GE": 10},
    ],
)
def test_every_count_in_the_headers_delays_a_short_series_and_then_marks_it(
    segmenter, tmp_path, tags
):
    series = slices(tmp_path, 0)
    for number, data in enumerate(series, tags.get("first number", 1)):
        data.InstanceNumber = number
        data.update({key: tags[key] for key in tags if key not in ("first number", "GE")})
        if "GE" in tags:
            data.private_block(0x21, "GEMS_RELA_01", create=True).add_new(0x4F, "SS", tags["GE"])
    assert judged(segmenter, tmp_path, series, may_wait=True).stage == Stage.WAITING
    assert "slices may be missing" in judged(segmenter, tmp_path, series).note
    result = pydicom.dcmread(tmp_path / "result.dcm")
    assert result.StructureSetLabel == "voxshard CHECK" and "10" in result.StructureSetDescription
    assert result.SeriesDescription.startswith("CHECK, automatic, not approved: slices may be")


def test_a_seg_has_the_warning_and_the_patients_own_bytes(segmenter, tmp_path):
    series = slices(tmp_path, 0, PatientName="Müller^Jörg".encode())
    judged(segmenter, tmp_path, series, "dicom-seg", is_open=True)
    result = pydicom.dcmread(tmp_path / "result.dcm")
    assert "Müller^Jörg".encode() in (tmp_path / "result.dcm").read_bytes()
    assert result.file_meta.MediaStorageSOPInstanceUID == result.SOPInstanceUID
    assert all("CHECK: slices" in item.SegmentDescription for item in result.SegmentSequence)
    assert (result.pixel_array == segmenter.run(tmp_path / "0-1").seg().pixel_array).all()


def test_an_untagged_localiser_waits_and_is_then_passed_over(segmenter, tmp_path):
    few = slices(tmp_path, 0)[:3]
    stages = [judged(segmenter, tmp_path, few, may_wait=waits).stage for waits in (True, False)]
    assert stages == [Stage.WAITING, Stage.PASSED_OVER]


@pytest.mark.parametrize(
    ("width_mm", "expected", "stage"),
    [(1.9, 0.1, Stage.PASSED_OVER), (1.9, 0.6, Stage.READY), (None, 0.1, Stage.READY)],
)
def test_an_unlike_scan_is_passed_over_only_if_its_mask_is_hopeless(
    segmenter, tmp_path, monkeypatch, width_mm, expected, stage
):
    monkeypatch.setattr("train.predict.review.expected_dice", lambda *_: expected)
    series = slices(tmp_path, 0)
    for data in series if width_mm else ():
        data.PixelSpacing = [width_mm, width_mm]
    assert judged(segmenter, tmp_path, series).stage == stage


@pytest.mark.filterwarnings("ignore:.*VR UI")
def test_uids_name_no_file_and_join_no_two_patients(site, tmp_path):
    shared = {"StudyInstanceUID": "1.2.3", "SeriesInstanceUID": "../../escaped"}
    first, second = slices(tmp_path, 9, **shared), slices(tmp_path, 10, **shared)
    assert site.send([first[0], second[0]]) == [0, 0]
    assert folder_of(site, first) != folder_of(site, second)
    assert len(list(folder_of(site, first).glob("0/*"))) == 1
    assert not list(site.folder.rglob("*escaped*"))
    assert site.spool.stat().st_mode & 0o077 == 0


@pytest.mark.slow
def test_a_refused_result_is_sent_again_and_a_warning_counts_as_stored(site, tmp_path):
    site.archive.statuses += [0xA700, 0xB007]
    series = slices(tmp_path, 11)
    site.send(series)
    assert delivered(site, series, 2) == site.archive.of(series)[0]
    site.shows("answered with status B007, and has stored it")


def test_no_room_gives_out_of_resources(site, tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    series = slices(tmp_path, 12)
    for patch in ((os, "fsync", fail), (spool, "MOST_QUEUED", 0)):
        with monkeypatch.context() as patched:
            patched.setattr(*patch)
            assert site.send(series[:1]) == [0xA700]
    assert not list((site.spool / "incoming").iterdir())
    assert site.send(series) == [0] * 8
    delivered(site, series)


def test_rubbish_and_an_instance_over_the_limit_cost_only_their_connection(
    site, tmp_path, monkeypatch
):
    with socket.create_connection(("127.0.0.1", site.dicom_port)) as connection:
        connection.sendall(b"\x01\0\0\0\x10\0cut short")
    series = slices(tmp_path, 13)
    large = copy.deepcopy(series[0])
    large.PixelData = bytes(400_000)
    monkeypatch.setattr(receiver, "MOST_INSTANCE_BYTES", 100_000)
    assert site.send([large]) == [None]
    assert site.send(series) == [0] * 8


def test_a_spool_has_one_server_and_is_no_folder_of_other_files(site, tmp_path):
    (tmp_path / "thesis.txt").touch()
    for folder, why in ((site.spool, "another job"), (tmp_path, "holds other files")):
        with pytest.raises(UsageError, match=why), open_spool(str(folder), 1):
            pass


def test_a_result_is_dropped_if_an_instance_came_while_it_was_made(tmp_path):
    with open_spool(str(tmp_path), 0) as held:
        held.store(Instance("c", "", 0, "a", "a"), b"1")
        (before,) = held.due(Stage.RECEIVED)
        held.store(Instance("c", "", 0, "b", "b"), b"2")
        held.update(before, stage=Stage.DELIVERED)
    with open_spool(str(tmp_path), 0) as held:
        (after,) = held.due(Stage.RECEIVED)
        assert held.places(after) == {"a", "b"} and after.is_open


def test_a_model_of_several_channels_needs_a_rule_for_each(segmenter):
    plan = segmenter.ensemble.plan
    assert list(map(str, rules_for(plan, ()))) == ["Modality=MR"]
    pet = replace(plan, channels=(replace(plan.channels[0], units="SUV"),))
    assert list(map(str, rules_for(pet, ()))) == ["Modality=PT"]
    with pytest.raises(UsageError, match="one --series for each"):
        rules_for(plan, ("Modality=CT", "Modality=PT"))


@pytest.mark.slow
def test_the_series_of_a_study_become_the_models_channels(segmenter, tmp_path):
    site = Site(tmp_path, tiny_model(tmp_path / "two", blind_channel=True))
    first, second = slices(tmp_path, 0, number=1), slices(tmp_path, 0, number=2)
    for data in second:
        data.PixelData = data.pixel_array[::-1].tobytes()
    rules = ("SeriesNumber=1", "SeriesNumber=2")
    with closing(site.archive.start()), site.running(**site.node, series=rules):
        site.send(second)
        site.shows("The study has no series with SeriesNumber=1")
        site.send(first)
        (result,) = until(lambda: site.archive.received)
    assert contours(result) == contours(segmenter.run(tmp_path / "0-1").rtstruct())


@pytest.mark.slow
def test_a_series_that_kills_the_model_each_time_fails_alone(segmenter, model, tmp_path):
    class Poisoned(ModelProcess):
        def call(self, function, folder, *arguments):
            if folder == folder_of(site, bad):
                return super().call(die)
            return super().call(function, folder, *arguments)

    site, bad, good = Site(tmp_path, model), slices(tmp_path, 1), slices(tmp_path, 2)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("pipelines.serve.start.ModelProcess", Poisoned)
        with closing(site.archive.start()), site.running(**site.node):
            site.send(bad + good)
            site.shows("It was tried 3 times. The model&#39;s process ended")
            delivered(site, good)
    assert len(list(folder_of(site, bad).glob("0/*"))) == 8


@pytest.mark.slow
def test_work_goes_on_after_kills_and_a_destination_that_was_down(model, tmp_path):
    site, first, second = Site(tmp_path, model), slices(tmp_path, 1), slices(tmp_path, 2)
    for data in second:  # pydicom would quote this in a warning.
        with pytest.warns(UserWarning):
            data.SOPInstanceUID = f"Secretname.{data.SOPInstanceUID}"
    with site.process(**site.node):
        site.send(first)
        site.shows("does not answer")
        made = pydicom.dcmread(folder_of(site, first) / "result.dcm")
    with site.process(**site.node | {"quiet_seconds": 1000}) as server:
        with pytest.warns(UserWarning):
            assert site.send(second) == [0] * 8
        children = psutil.Process(server.pid).children()
        server.kill()
        until(lambda: all(map(has_ended, children)))
    assert not [path for path in site.spool.rglob("*.dcm") if path.stat().st_mode & 0o077]
    with closing(site.archive.start()), site.process(**site.node) as server:
        assert delivered(site, first).SOPInstanceUID == made.SOPInstanceUID
        delivered(site, second)
        os.killpg(server.pid, signal.SIGTERM)
        assert server.wait(30) == 0
    log = (tmp_path / "log.txt").read_text()
    assert "Stopped" in log and not [word for word in (*IDENTITY, "Traceback") if word in log]
