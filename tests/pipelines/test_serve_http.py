"""MONAI Label's protocol, who may use it, and the labelling loop."""

import email
import gzip
import json
import shutil
import socket
import ssl
import subprocess
from contextlib import ExitStack, closing

import nibabel
import nrrd
import numpy as np
import pytest

from pipelines.command import main
from pipelines.serve import guard, labelling
from pipelines.serve.uploads import MOST_KEPT
from prep.core.storage import Storage
from tests.dicom_files import Series
from tests.helpers import read_csv
from tests.serving import LPS, Site, nifti, slices, tiny_case, tiny_model, until
from train.backend.startup import is_installed
from train.predict.ensemble import open_ensemble

TOKEN = "0123456789abcdef"
INFER = "/infer/segmentation"
# What Slicer's plug-in sends.
SLICER = {"result_extension": ".nrrd", "result_dtype": "uint8", "client_id": "user-xyz"}
IMAGE, MASK = tiny_case()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model") / "tiny")


@pytest.fixture(scope="module")
def site(tmp_path_factory, model):
    site = Site(tmp_path_factory.mktemp("site"), model)
    with site.running():
        yield site


@pytest.fixture(scope="module")
def studio(tmp_path_factory, model):
    """A server with a token and two studies, as on the slim install."""
    site = Site(tmp_path_factory.mktemp("studies"), model)
    (site.folder / "a.nii").write_bytes(nifti(IMAGE))
    Series(modality="MR", affine=LPS).slices(site.folder / "b", IMAGE)
    site.http.headers["Authorization"] = f"Bearer {TOKEN}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(labelling, "is_installed", lambda _: False)
        with site.running(TOKEN, studies=str(site.folder)):
            yield site


def form(params=None, **files):
    return {"files": {"params": (None, json.dumps(params or {})), **files}}


def voxels(content):
    return np.asarray(nibabel.Nifti1Image.from_bytes(gzip.decompress(content)).dataobj)


def parts_of(response):
    assert int(response.headers["Content-Length"]) == len(response.content)
    head = f"Content-Type: {response.headers['Content-Type']}\r\n\r\n".encode()
    params, image = email.message_from_bytes(head + response.content).get_payload()
    return json.loads(params.get_payload()), image.get_payload(decode=True)


def save(site, id, mask, name="m.nii", **params):
    content = mask if isinstance(mask, bytes) else nifti(mask)
    return site("PUT", f"/datastore/label?image={id}", **form(params, label=(name, content)))


def test_one_request_gives_the_mask_on_the_scans_grid_with_the_models_values(site, tmp_path):
    info = site("GET", "/info/").json()
    assert info["models"]["segmentation"]["labels"] == {"lesion": 1, "organ": 7}
    reply = site("POST", f"{INFER}?output=image", files={"file": ("../../x.nii", nifti(IMAGE))})
    assert np.array_equal(voxels(reply.content), MASK)
    slices(tmp_path, 0)
    series = [("file", ("IM", path.read_bytes())) for path in (tmp_path / "0-1").iterdir()]
    series.append(("params", (None, '{"result_dtype": "int16"}')))
    told, content = parts_of(site("POST", INFER, files=series))
    assert np.array_equal(voxels(content), MASK) and voxels(content).dtype == np.int16
    assert told["volumes_ml"]["organ"] == pytest.approx((MASK == 7).sum() * 0.002)


@pytest.mark.parametrize(("params", "organ"), [(SLICER, 2), ({"result_extension": ".nrrd"}, 7)])
def test_slicer_uploads_and_then_gets_labels_numbered_as_it_lists_them(
    site, tmp_path, params, organ
):
    for client, image in ((params.get("client_id"), IMAGE), ("other", tiny_case(1)[0])):
        upload = form({"client_id": client}, file=("t.nii", nifti(image)))
        assert site("PUT", "/datastore/?image=CT", **upload).ok
    told, content = parts_of(site("POST", f"{INFER}?image=CT", **form(params)))
    (tmp_path / "m.nrrd").write_bytes(content)
    mask, header = nrrd.read(str(tmp_path / "m.nrrd"))
    assert told["label_names"] == {"lesion": 1, "organ": organ} and mask.dtype == np.uint8
    assert np.array_equal(mask, np.where(MASK == 7, organ, MASK))
    assert np.array_equal(header["space directions"], LPS[:3, :3])


def test_a_session_lasts_until_it_is_removed_or_many_newer_ones_come(site):
    def opened():
        return site("PUT", "/session/", files={"files": ("t.nii", nifti(IMAGE))}).json()[
            "session_id"
        ]

    oldest, *_, newest = (opened() for _ in range(MOST_KEPT + 1))
    reply = site("POST", f"{INFER}?session_id={newest}&output=image")
    assert np.array_equal(voxels(reply.content), MASK)
    assert site("DELETE", f"/session/{newest}").ok
    assert [site("GET", f"/session/{id}").status_code for id in (oldest, newest)] == [404, 404]


def test_no_request_names_a_path(site, tmp_path):
    (tmp_path / "a.nii").write_bytes(nifti(IMAGE))
    assert site("POST", f"{INFER}?image={tmp_path}/a.nii").status_code == 404
    header = f"NRRD0004\ntype: short\ndimension: 3\nsizes: 14 12 8\ndata file: {tmp_path}/a.nii\n\n"
    reply = site("POST", INFER, **form(file=("a.nrrd", header)))
    assert reply.status_code == 400 and "names another file" in reply.text


@pytest.mark.parametrize(
    ("request_", "why"),
    [
        (form(file=("a.nii", nifti(IMAGE)[:900])), "truncated"),
        (form(file=("a.png", b"picture")), "must end in"),
        (form({"result_extension": "/../x"}, file=("a.nii", nifti(IMAGE))), "result_extension"),
        (
            {"data": b"--x\r\n", "headers": {"Content-Type": "multipart/form-data; boundary=x"}},
            "no whole",
        ),
    ],
)
def test_a_broken_request_is_told_why(site, request_, why):
    reply = site("POST", INFER, **request_)
    assert reply.status_code == 400 and why in reply.json()["detail"]


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "pages.example"},
        {"Host": "127.0.0.1.pages.example"},
        {"Origin": "http://pages.example"},
        {"Origin": "http://127.0.0.1:1"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_no_web_page_reaches_it(site, headers):
    assert site("GET", "/info/", headers=headers).status_code == 403


def test_large_and_too_many_requests_are_refused_at_once_and_cut_ones_free_their_place(site):
    def begun(length):
        connection = socket.create_connection(("127.0.0.1", site.port), 30)
        kind = "Content-Type: multipart/form-data; boundary=x"
        head = f"POST {INFER} HTTP/1.1\r\nHost: localhost\r\n{kind}\r\nContent-Length: {length}"
        connection.sendall(f"{head}\r\n\r\n--x".encode())
        return connection

    with begun(guard.MOST_UPLOAD_BYTES + 1) as connection:
        assert b" 413 " in connection.recv(100)
    with ExitStack() as stack:
        for _ in range(2 * guard.MOST_REQUESTS):
            stack.enter_context(begun(1000))
        until(lambda: site("POST", INFER).status_code == 503)
        assert site("GET", "/health").ok
    until(lambda: site("POST", INFER).status_code == 400)


@pytest.mark.parametrize(
    ("flags", "token", "why"),
    [
        ("--host 0.0.0.0", "", "needs a token"),
        ("", "short", "needs a token"),
        ("--host 0.0.0.0 --dicom-port 1 --send-to A@127.0.0.1:2", TOKEN, "--allow"),
        ("--dicom-port 1", "", "needs both"),
        ("--dicom-port 1 --send-to 127.0.0.1:2", "", "is not like"),
        ("--dicom-port 1 --send-to A@localhost:1", "", "names this node"),
        ("--allow A@somewhere", "", "is not like"),
    ],
)
def test_unsafe_flags_stop_it_before_it_listens(monkeypatch, capsys, flags, token, why):
    monkeypatch.setenv("VOXSHARD_TOKEN", token)
    monkeypatch.setattr("pipelines.serve.start._keep_identities_private", lambda: None)
    assert main(["serve", "--model", "none", *flags.split()]) == 2
    assert why in capsys.readouterr().err


def test_the_token_guards_all_but_health_and_a_ticket_allows_one_download(studio):
    def status(route, authorization=None):
        return studio("GET", route, headers={"Authorization": authorization}).status_code

    assert [status(route) for route in ("/health", "/auth/")] == [200, 200]
    closed = ("/", "/info/", "/datastore/", "/datastore/image?image=a", "/auth/token/valid")
    assert {status(route, given) for route in closed for given in (None, "Bearer no")} == {401}
    assert studio("POST", "/auth/token", data={"password": "no"}).status_code == 401
    assert studio("POST", "/auth/token", data={"password": TOKEN}).json()["access_token"] == TOKEN
    samples = [studio("POST", "/activelearning/suggest", json={}).json() for _ in range(2)]
    assert [(s["PatientID"], s["name"][16:]) for s in samples] == [("a", ".nii"), ("b", ".nii.gz")]
    for id in (sample["id"] for sample in samples):
        assert [status(f"/datastore/image?image={id}") for _ in range(2)] == [200, 401]
        reply = studio("POST", f"{INFER}?output=image&image={id}")
        assert np.array_equal(voxels(reply.content), MASK)
    assert np.array_equal(voxels(studio("GET", "/datastore/image?image=b").content), IMAGE)


def test_a_saved_mask_goes_by_its_names_and_keeps_the_earlier_one(studio):
    swapped = np.select([MASK == 7, MASK == 1], [1, 2]).astype(np.uint8)
    names = [{"name": "Organ", "idx": 1}, {"name": "lesion", "idx": 2}, {"name": "x", "idx": 3}]
    assert save(studio, "a", swapped, label_info=names).ok
    saved = studio("GET", "/datastore/label?label=a")
    assert np.array_equal(voxels(saved.content), MASK)
    assert saved.headers["Content-Disposition"].endswith('filename="mask.nii.gz"')
    for wrong, params, why in (
        (swapped + 1, {"label_info": names}, "the mask has x"),
        (swapped, {}, "the mask has 2"),
        (np.zeros((3, 30, 5), np.uint8), {}, "the mask is 3"),
    ):
        assert why in save(studio, "a", wrong, **params).json()["detail"]
    assert save(studio, "a", MASK % 7).ok
    (earlier,) = studio.folder.glob("labels/earlier/*/a.nii.gz")
    assert np.array_equal(voxels(earlier.read_bytes()), MASK)
    draft = studio("POST", f"{INFER}?output=image&image=a", **form(SLICER)).content
    assert save(studio, "a", draft, "m.seg.nrrd", label_info=names).ok
    assert np.array_equal(voxels((studio.folder / "labels/final/a.nii.gz").read_bytes()), MASK)
    assert studio("GET", "/info/").json()["datastore"]["completed"] == 1
    assert "full install" in studio("POST", "/train/segmentation", json={}).text


def test_an_uploaded_scan_stays_in_the_studies_and_replaces_no_other(studio):
    def upload(id, image):
        return studio("PUT", f"/datastore/?image={id}", **form(file=("t.nii", nifti(image))))

    assert upload("a", IMAGE).ok and "another scan" in upload("a", tiny_case(1)[0]).text
    assert (studio.folder / "a.nii").read_bytes() == nifti(IMAGE)
    assert upload("../up", IMAGE).ok and save(studio, "../up", MASK).ok
    assert (studio.folder / "labels/final/%2E.%2Fup.nii.gz").is_file()


@pytest.mark.slow
def test_tls_covers_http_and_both_sides_of_dicom(model, tmp_path):
    if not shutil.which("openssl"):
        pytest.skip("no openssl on PATH")
    cert, key = str(tmp_path / "cert.pem"), str(tmp_path / "key.pem")
    words = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *words.split(), "-out", cert, "-keyout", key], check=True)
    calling, anonymous = (ssl.create_default_context(cafile=cert) for _ in range(2))
    answering = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    for context in (calling, answering):
        context.load_cert_chain(cert, key)
    site, series = Site(tmp_path, model), slices(tmp_path, 0)
    site.url, site.http.verify = site.url.replace("http", "https"), cert
    with (
        closing(site.archive.start(answering)),
        site.running(**site.node, tls_cert=cert, tls_key=key, tls_ca=cert),
        socket.create_connection(("127.0.0.1", site.port)),
        socket.create_connection(("127.0.0.1", site.dicom_port)),
    ):
        for tls in (None, (anonymous, "127.0.0.1")):
            assert not site.associate(series, tls_args=tls).is_established
        assert site.send(series, tls_args=(calling, "127.0.0.1")) == [0] * 8
        site.shows("delivered")


@pytest.mark.slow
def test_the_loop_serves_a_new_model_only_if_it_is_no_worse(model, tmp_path, monkeypatch):
    def trained(**params):
        assert site("POST", "/train/segmentation", json=params).json()["status"] == "RUNNING"
        until(lambda: not site("GET", "/train/?check_if_running=true").ok, 400)
        return site("GET", "/train/").json()["result"]

    def give_the_first_model(_, command, *flags):
        (output,) = (flag.partition("=")[2] for flag in flags if flag.startswith("--output"))
        if command != "prep":
            shutil.copytree(model if command == "export" else max(work.glob("*/*-run")), output)

    def served():
        return site("GET", "/info/").json()["description"]

    monkeypatch.setattr(labelling, "is_installed", is_installed)  # `studio` may have hidden it.
    site, work = Site(tmp_path, model), tmp_path / "voxshard"
    for seed in range(10, 17):
        (tmp_path / f"s{seed}.nii").write_bytes(nifti(tiny_case(seed)[0]))
    with site.running(studies=str(tmp_path)):
        first = served()
        ids = [site("POST", "/activelearning/suggest", json={}).json()["id"] for _ in range(5)]
        assert ids == [row["case"] for row in read_csv(work / "suggested/suggested.csv")][:5]
        for id in ids:  # This hospital calls all of it an organ.
            assert save(site, id, (tiny_case(int(id[1:]))[1] > 0) * np.uint8(7)).ok
        assert site("POST", "/train/", json={}).ok
        assert site("DELETE", "/train/").json()["status"] == "STOPPED"
        assert "The new model is served" in trained(max_epochs=20), (work / "log.txt").read_text()
        second = served()
        monkeypatch.setattr(labelling.LabellingLoop, "_run", give_the_first_model)
        assert "the new one is worse" in trained()
        assert served() == second != first
    given = open_ensemble(Storage(), [model])
    assert labelling.newest_model(str(tmp_path), given).id in second
