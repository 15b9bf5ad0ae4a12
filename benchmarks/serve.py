"""`voxshard serve` against real peers: Orthanc, DCMTK's storescu and MONAI Label's client.

    pip install --no-deps --target CLIENT monailabel
    python -m benchmarks.serve --data PUBLIC --client CLIENT --work DIR [peers loop warm soak]

Orthanc and DCMTK come from Debian. Orthanc cannot be told to listen on loopback alone, so this
program moves into a network namespace that has nothing else. It trains its own small models.
"""

import argparse
import importlib.util
import io
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import nibabel
import numpy as np
import psutil
import pydicom
import requests
import SimpleITK as sitk

from tests.serving import Site, slices, tiny_model, until
from train import Segmenter

ORTHANC = "http://127.0.0.1:8042"
SERIES = {
    "CT": ["dicom/CT/image"],
    "MR_T1": ["dicom/MR_T1/image", "rtstruct/STS_025_MR_T1/image"],
}
PET = "rtstruct/STS_019_PET/image"
# Each program that compresses, with the flag that has storescu propose its syntax.
CODECS = {"dcmcjpeg": "-xs", "dcmcjpls": "-xt", "dcmcrle": "-xr"}
SLICER = {"result_extension": ".nrrd", "result_dtype": "uint8"}


def run(*words):
    subprocess.run(list(map(str, words)), check=True, stdout=subprocess.DEVNULL)


def voxshard(*words):
    run(sys.executable, "-m", "voxshard", *words)


def sarcoma_model(options, kind):
    folder = options.work / f"sarcoma-{kind}"
    if not (folder / "export").exists():
        patterns = f"--image-pattern={kind}_image.nii.gz", f"--label-pattern={kind}_mask.nii.gz"
        source = options.data / "soft-tissue-sarcoma"
        voxshard("prep", "--input", source, "--output", folder / "data", *patterns, "--workers=1")
        size = "--steps=150", "--filters=8", "--patch=48,48,24", "--spacing=3,3,5"
        voxshard("train", "--data", folder / "data", "--output", folder / "model", *size)
        voxshard("export", "--model", folder / "model", "--output", folder / "export", "--no-onnx")
    return str(folder / "export")


def new_site(options, model):
    shutil.rmtree(folder := options.work / "site", ignore_errors=True)
    folder.mkdir()
    site = Site(folder, model)
    site.node |= {"send_to": "ORTHANC@127.0.0.1:4242", "quiet_seconds": 1}
    return site


@contextmanager
def orthanc(site):
    settings = {
        "StorageDirectory": str(site.folder / "orthanc"),
        "DicomModalities": {"voxshard": ["VOXSHARD", "127.0.0.1", site.dicom_port]},
        "RemoteAccessAllowed": False,
    }
    (site.folder / "orthanc.json").write_text(json.dumps(settings))
    program = shutil.which("Orthanc") or "/usr/sbin/Orthanc"
    child = subprocess.Popen([program, site.folder / "orthanc.json"], stderr=subprocess.DEVNULL)

    def answers():
        with suppress(requests.ConnectionError):
            return site.http.get(f"{ORTHANC}/system").ok

    try:
        until(answers)
        yield
    finally:
        child.terminate()
        child.wait()


def storescu(port, *arguments):
    words = ["storescu", "127.0.0.1", port, "+sd", *arguments]
    return subprocess.run(list(map(str, words)), capture_output=True).returncode == 0


def results_in_orthanc(site, patient="*"):
    query = {"Level": "Instance", "Query": {"PatientID": patient, "Modality": "RTSTRUCT\\SEG"}}
    ids = site.http.post(f"{ORTHANC}/tools/find", json=query).json()
    contents = (site.http.get(f"{ORTHANC}/instances/{id}/file").content for id in ids)
    return [pydicom.dcmread(io.BytesIO(content)) for content in contents]


def drawn(result):
    if result.Modality == "SEG":
        return result.pixel_array.tobytes() if result.pixel_array.any() else None
    rois = result.ROIContourSequence
    return [contour.ContourData for roi in rois for contour in roi.get("ContourSequence", ())]


def copy_of(source, folder, patient, codec=None):
    folder.mkdir()
    for path in source.iterdir():
        data = pydicom.dcmread(path)
        data.PatientID = patient
        data.save_as(folder / path.name)
        if codec:
            run(codec, folder / path.name, folder / path.name)
    return folder


def peers(options):
    for (kind, names), format in zip(SERIES.items(), ("rtstruct", "dicom-seg"), strict=True):
        site = new_site(options, sarcoma_model(options, kind))
        with orthanc(site), site.process(**site.node, format=format):
            run("echoscu", "127.0.0.1", site.dicom_port)
            assert storescu(site.dicom_port, options.data / "formats" / PET)
            site.shows("The model takes")
            for number, name in enumerate(names):
                source, masks = options.data / "formats" / name, site.folder / f"masks{number}"
                places = "--model", site.model, "--input", source, "--output", masks
                voxshard("predict", *places, "--format", format)
                expected = drawn(pydicom.dcmread(next(masks.glob("*.dcm"))))
                for way in ("storescu", "Orthanc", *CODECS):
                    result = sent(site, source, f"{way}-{number}", way)
                    verdict = "equals" if expected and drawn(result) == expected else "DIFFERS FROM"
                    print(f"{name} by {way}: the {format} {verdict} predict's", flush=True)
            until(lambda site=site: not list((site.spool / "series").iterdir()))
            (options.work / f"status-{kind}.html").write_text(site("GET", "/").text)


def sent(site, source, patient, way):
    folder = copy_of(source, site.folder / patient, patient, way if way in CODECS else None)
    if way == "Orthanc":
        for path in folder.iterdir():
            stored = site.http.post(f"{ORTHANC}/instances", data=path.read_bytes()).json()
        forward = f"{ORTHANC}/modalities/voxshard/store"
        site.http.post(forward, json=[stored["ParentSeries"]]).raise_for_status()
    else:
        assert storescu(site.dicom_port, folder, CODECS.get(way, "-x="))
    (result,) = until(lambda: results_in_orthanc(site, patient), 200)
    return result


def client_of(options, site):
    """Loads the client's one file, as its package needs PyTorch."""
    path = options.client / "monailabel/client/client.py"
    spec = importlib.util.spec_from_file_location("client", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module.MONAILabelClient(site.url, str(site.folder), "user-xyz")


def loop(options):
    """Makes the calls of Slicer's plug-in, with the true masks for corrections."""
    site = new_site(options, sarcoma_model(options, "CT"))
    (studies := site.folder / "studies").mkdir()
    truths = {}
    for case in sorted((options.data / "soft-tissue-sarcoma").glob("STS*")):
        shutil.copy(case / "CT_image.nii.gz", studies / f"{case.name}.nii.gz")
        truths[case.name] = str(case / "CT_mask.nii.gz")
    client = client_of(options, site)
    with site.process(studies=studies):
        info = client.info()
        names = [{"name": name, "idx": n} for n, name in enumerate(info["labels"], 1)]
        assert not client.auth_enabled()
        while sample := client.next_sample(next(iter(info["strategies"])), {}):
            id = sample["id"]
            scan = site("GET", "/datastore/image", params={"image": id}).content
            assert scan == (studies / f"{id}.nii.gz").read_bytes()
            draft, _ = client.infer("segmentation", id, dict(SLICER))
            truth = sitk.ReadImage(truths[id], sitk.sitkUInt8)
            overlap = sitk.LabelOverlapMeasuresImageFilter()
            overlap.Execute(sitk.ReadImage(draft), truth)
            print(
                f"{id}: the draft has Dice {overlap.GetDiceCoefficient():.2f}; {sample['reason']}"
            )
            for mask in (draft, truths[id]):
                client.save_label(id, mask, params={"label_info": names})
            saved = sitk.ReadImage(client.download_label(id, "final"))
            assert np.array_equal(sitk.GetArrayFromImage(saved), sitk.GetArrayFromImage(truth))
        client.train_start("segmentation", {"max_epochs": 10})
        while client.train_status(check_if_running=True):
            time.sleep(1)
        print(client.train_status()["result"], client.info()["description"])
        session = client.create_session(str(studies / f"{id}.nii.gz"))["session_id"]
        assert client.infer("segmentation", "", {}, session_id=session)[0]
        client.remove_session(session)


def warm(options):
    site = new_site(options, options.model or sarcoma_model(options, "CT"))
    scan = options.scan or options.data / "soft-tissue-sarcoma/STS_008/CT_image.nii.gz"
    segmenter, client = Segmenter(site.model), client_of(options, site)
    ways = {
        "Segmenter.run": lambda: segmenter.run(scan).nifti(),
        "the client": lambda: client.infer("segmentation", "", dict(SLICER), file=str(scan)),
    }
    seconds = {name: [] for name in ways}
    with site.process():
        tree = [psutil.Process(), *psutil.Process().children(recursive=True)]

        def clocks():
            return np.array([time.perf_counter(), sum(sum(p.cpu_times()[:2]) for p in tree)])

        for _ in range(8):
            for name, way in ways.items():
                started = clocks()
                way()
                seconds[name].append(clocks() - started)
    medians = (np.median(times[1:], axis=0) for times in seconds.values())
    for clock, alone, served in zip(("clock", "processor"), *medians, strict=True):
        print(
            f"{nibabel.load(scan).shape}, {clock}: {alone:.3f} s alone, {served:.3f} s as a "
            f"request, {served - alone:+.3f} s"
        )


def soak(options):
    shutil.rmtree(options.work / "tiny", ignore_errors=True)
    site = new_site(options, tiny_model(options.work / "tiny"))
    count, draw, done = options.series, random.Random(0), []
    stopping = threading.Event()

    def send(patient):
        slices(site.folder / "sent", patient)
        while not storescu(site.dicom_port, site.folder / f"sent/{patient}-1", "-R"):
            if stopping.wait(1):
                return
        done.append(patient)

    def is_drained():
        time.sleep(0.5)
        return not list((site.spool / "series").iterdir())

    with ThreadPoolExecutor(8) as senders, ExitStack() as destination:
        try:
            destination.enter_context(orthanc(site))
            sending = senders.map(send, range(count))
            for kill, after in enumerate(sorted(draw.sample(range(count), options.kills))):
                if kill == options.kills // 3:
                    destination.close()
                if kill == 2 * options.kills // 3:
                    destination.enter_context(orthanc(site))
                with site.process(**site.node) as server:
                    until(lambda after=after: len(done) >= after, 600)
                    time.sleep(draw.uniform(0, 3))
                    (os.killpg if kill % 2 else os.kill)(server.pid, signal.SIGKILL)
                    server.wait()
            with site.process(**site.node) as server:
                list(sending)
                until(is_drained, 900)
                tree = [psutil.Process(server.pid), *psutil.Process(server.pid).children()]
                for start in range(count, 2 * count, count // 5):
                    list(senders.map(send, range(start, start + count // 5)))
                    until(is_drained, 900)
                    megabytes = sum(process.memory_info().rss for process in tree) / 1e6
                    print(f"After {len(done)} series: {megabytes:.0f} MB", flush=True)
        finally:
            stopping.set()
        each = Counter(Counter(result.PatientID for result in results_in_orthanc(site)).values())
    print(
        f"{count} series with {options.kills} kills, and {len(done) - count} with none: {each[1]} "
        f"gave one result, {each.total() - each[1]} several, and {len(done) - each.total()} none"
    )


def main():
    trials = {trial.__name__: trial for trial in (peers, loop, warm, soak)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("trials", nargs="*", help=f"of {', '.join(trials)}; default: all")
    for name in ("--data", "--client", "--work"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--model", help="for warm, with --scan; default: the sarcoma's")
    parser.add_argument("--scan")
    parser.add_argument("--series", type=int, default=500)
    parser.add_argument("--kills", type=int, default=20)
    options = parser.parse_args()
    if any(state.isup for name, state in psutil.net_if_stats().items() if name != "lo"):
        again = [sys.executable, "-m", "benchmarks.serve", *sys.argv[1:]]
        script = 'ip link set lo up && exec "$@"'
        os.execvp("unshare", ["unshare", "-rn", "sh", "-c", script, "-", *again])
    # pynetdicom installs programs with the names of DCMTK's.
    os.environ["PATH"] = os.pathsep.join([os.defpath, os.environ["PATH"]])
    os.environ["TCP_NODELAY"] = "1"  # DCMTK else waits 40 ms for each instance.
    options.work.mkdir(parents=True, exist_ok=True)
    for name in options.trials or trials:
        trials[name](options)


if __name__ == "__main__":
    main()
