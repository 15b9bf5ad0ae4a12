"""Has the installed `voxshard serve` segment a compressed series, and a file sent with curl.

Run it in a folder that holds `export` and the example's `new-scans`.
"""

import queue
import socket
import subprocess
import sys
from pathlib import Path

import nibabel
import pydicom
from pydicom import uid
from pynetdicom import AE, evt

from pipelines.synthetic import make_scan

HOST, SECONDS = "127.0.0.1", 60


def free_ports(count):
    probes = [socket.create_server((HOST, 0)) for _ in range(count)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    return ports


def start_pacs(results):
    def keep(event):
        results.put(event.dataset)
        return 0

    pacs = AE("PACS")
    pacs.add_supported_context(uid.RTStructureSetStorage)
    return pacs.start_server((HOST, 0), block=False, evt_handlers=[(evt.EVT_C_STORE, keep)])


def send_compressed(folder, port):
    scanner = AE("SCANNER")
    scanner.add_requested_context(uid.CTImageStorage, uid.JPEGLSLossless)
    association = scanner.associate(HOST, port, ae_title="VOXSHARD")
    try:
        for data in map(pydicom.dcmread, folder.iterdir()):
            data.compress(uid.JPEGLSLossless)
            assert association.send_c_store(data).Status == 0
    finally:
        association.release()


def curl(*words):
    patient = ["--retry", str(SECONDS), "--retry-delay", "1", "--retry-connrefused"]
    quiet = ["--fail", "--silent", "--noproxy", "*", "--max-time", str(SECONDS)]
    subprocess.run(["curl", *patient, *quiet, *words], check=True)


def main():
    results = queue.Queue()
    pacs, (port, dicom_port) = start_pacs(results), free_ports(2)
    words = f"serve --model export --port {port} --dicom-port {dicom_port} --spool spool"
    words += f" --send-to PACS@{HOST}:{pacs.server_address[1]} --quiet-seconds 1"
    server = subprocess.Popen([Path(sys.executable).with_name("voxshard"), *words.split()])
    try:
        curl(f"http://{HOST}:{port}/health")
        image, truth = make_scan(0)
        nibabel.save(image, "scan.nii.gz")
        infer = f"http://{HOST}:{port}/infer/segmentation?output=image"
        curl("--form", "file=@scan.nii.gz", "--output", "mask.nii.gz", infer)
        found, liver = (mask.get_fdata() == 1 for mask in (nibabel.load("mask.nii.gz"), truth))
        assert 2 * (found & liver).sum() / (found.sum() + liver.sum()) > 0.5
        send_compressed(min(Path("new-scans").glob("*/S1")), dicom_port)
        assert results.get(timeout=SECONDS).ROIContourSequence[0].ContourSequence
        server.terminate()
        assert server.wait(SECONDS) == 0
    finally:
        server.kill()
        pacs.shutdown()


if __name__ == "__main__":
    main()
