"""A tiny model, series for it, a DICOM destination and sender, and a server, all on loopback."""

import io
import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import requests
from pynetdicom import AE, evt

from pipelines.serve.command import ServeOptions
from pipelines.serve.start import started
from tests.dicom_files import Series

_FIXTURE = Path(__file__).parent / "data/format-3"
LPS = np.diag([1.0, 1, 2, 1])
QUIET = 0.15
# What the series of tests/dicom_files.py say of their patient.
IDENTITY = "Secretname", "MRN7700", "19530607", "ACC99881"


def tiny_model(folder, *, blind_channel=False):
    """The stored model of format 3 without its covariate, and with 7 for its second label.

    With `blind_channel`, it takes a second channel, of which it makes no use.
    """
    config = json.loads((_FIXTURE / "run/config.json").read_text())
    config["encoding"] = config["settings"]["covariates"] = config["requested"]["covariates"] = []
    config["plan"]["labels"][2]["value"] = 7
    for by_value in (config["surveyed"]["labels"], config["validated"]["calibration"]["offsets"]):
        by_value["7"] = by_value.pop("2")
    with np.load(_FIXTURE / "run/weights.npz") as weights:
        kept = {name: weights[name] for name in weights if "_condition" not in name}
    if blind_channel:
        plan, first = config["plan"], kept["down0a_conv/kernel"]
        plan["channels"].append(plan["channels"][0] | {"name": "second"})
        plan["cohort"]["intensities"] *= 2
        config["surveyed"]["levels"] *= 2
        kept["down0a_conv/kernel"] = np.concatenate([first, 0 * first], axis=3)
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    np.savez(folder / "weights.npz", **kept)
    return str(folder)


def tiny_case(seed=0):
    """A scan like the model's own, and its mask."""
    mask = np.zeros((14, 12, 8), np.uint8)
    mask[2 : 6 + seed % 2, 3:9, 2:6] = 1
    mask[9:12, 2 + seed % 4 : 6 + seed % 4, 3:6] = 2
    image = 10 + 30 * mask + np.random.default_rng(seed).integers(12, size=mask.shape)
    return image.astype(np.int16), np.array([0, 7, 1], np.uint8)[mask]


def nifti(voxels):
    return nibabel.Nifti1Image(voxels, np.diag([-1.0, -1, 2, 1])).to_bytes()


def slices(folder, patient, modality="MR", number=1, **tags):
    """Writes a series, and returns its data sets from the feet up."""
    folder = Path(folder, f"{patient}-{number}")
    Series(patient, 0, number, modality, LPS).slices(folder, tiny_case(patient)[0], **tags)
    found = map(pydicom.dcmread, folder.iterdir())
    return sorted(found, key=lambda data: data.ImagePositionPatient[2])


def die(_segmenter):
    os.kill(os.getpid(), signal.SIGKILL)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it has not come about"
        time.sleep(0.02)
    return value


class Archive:
    """Keeps all that it is sent, and answers with `statuses` until they are used up."""

    def __init__(self):
        self.port, self.received, self.statuses = free_port(), [], []
        self._entity = AE("PACS")
        for kind in (pydicom.uid.RTStructureSetStorage, pydicom.uid.SegmentationStorage):
            self._entity.add_supported_context(kind)

    def start(self, tls=None):
        handlers = [(evt.EVT_C_STORE, self._store)]
        self._entity.start_server(("127.0.0.1", self.port), False, tls, handlers)
        return self

    def close(self):
        self._entity.shutdown()

    def of(self, series):
        return [data for data in self.received if data.PatientID == series[0].PatientID]

    def _store(self, event):
        self.received.append(pydicom.dcmread(io.BytesIO(event.encoded_dataset())))
        return self.statuses.pop(0) if self.statuses else 0


class Site:
    """A server's ports and folder, with the destination of its results."""

    def __init__(self, folder, model):
        self.folder, self.model, self.archive = folder, model, Archive()
        self.port, self.dicom_port = free_port(), free_port()
        self.url, self.spool = f"http://127.0.0.1:{self.port}", folder / "spool"
        self.http = requests.Session()
        self.http.trust_env = False
        self.node = {
            "dicom_port": self.dicom_port,
            "send_to": f"PACS@127.0.0.1:{self.archive.port}",
            "spool": str(self.spool),
            "quiet_seconds": QUIET,
        }

    def running(self, token="", **options):
        options |= {"port": self.port, "backend": "openvino", "precision": "float32"}
        return started(ServeOptions(model=(self.model,), **options), token)

    @contextmanager
    def process(self, **options):
        """Runs the command, and adds its output to `log.txt`."""
        options |= {"model": self.model, "port": self.port, "backend": "openvino"}
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
        with open(self.folder / "log.txt", "a") as log:
            words = [sys.executable, "-m", "pipelines.serve", *flags]
            child = subprocess.Popen(words, stdout=log, stderr=log, start_new_session=True)
        try:
            until(lambda: child.poll() is not None or self._is_ready())
            assert child.poll() is None, (self.folder / "log.txt").read_text()
            yield child
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
            child.wait()

    def __call__(self, method, route, **arguments):
        return self.http.request(method, self.url + route, timeout=200, **arguments)

    def associate(self, instances, title="SCANNER", **arguments):
        entity = AE(title)
        entity.add_requested_context("1.2.840.10008.1.1")
        for kind in {(data.SOPClassUID, data.file_meta.TransferSyntaxUID) for data in instances}:
            entity.add_requested_context(*kind)
        link = entity.associate("127.0.0.1", self.dicom_port, **arguments)
        if link.is_established:
            link.dul.socket.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return link

    def send(self, instances, ending="release", **arguments):
        link = self.associate(instances, **arguments)
        statuses = [link.send_c_store(data).get("Status") for data in instances]
        getattr(link, ending)()
        return statuses

    def shows(self, text):
        until(lambda: text in self("GET", "/").text)

    def _is_ready(self):
        try:
            return self("GET", "/health").ok
        except requests.ConnectionError:
            return False
