"""MONAI Label's routes, the health check and the status page."""

import io
import re
import secrets
import time
from collections import Counter, deque
from typing import Any

import msgspec
from flask import Blueprint, Flask, Response, abort, request, send_file

from pipelines.serve.guard import require_token
from pipelines.serve.labelling import LabellingLoop, can_train
from pipelines.serve.masks import Parameters, infer, label_values, scan_as_nifti
from pipelines.serve.model_process import ModelProcess
from pipelines.serve.node import Node
from pipelines.serve.uploads import WHOLE_FILES, Uploads, one_file, saved_channels
from prep.core.findings import UsageError
from prep.core.scratch import scratch_folder
from prep.core.text import html_text
from prep.core.version import release
from prep.io import files
from train.predict.review import validation_dice

MODEL = "segmentation"
_MOST_RECENT, _MOST_TICKETS, _MOST_MINUTES, _MOST_EPOCHS = 20, 32, 1440, 100_000
_TICKET = re.compile(r"~[0-9a-f]{32}$")


def add_routes(
    app: Flask,
    model: ModelProcess,
    uploads: Uploads,
    node: Node | None,
    loop: LabellingLoop | None,
    *,
    align: bool,
) -> None:
    """Adds the routes that every server has."""
    recent = deque[tuple[float, dict[str, Any]]](maxlen=_MOST_RECENT)

    @app.get("/health")
    def health() -> Any:
        if not model.is_usable:
            abort(503, "The model cannot be loaded. See the log.")
        stages = (
            Counter(series.stage.name.lower() for series in node.spool.listing()) if node else {}
        )
        return {"status": "ready", "series": stages}

    @app.get("/")
    def page() -> Any:
        context = {
            "model": model.ensemble,
            "node": node,
            "training": loop and loop.training,
            "requests": list(recent),
            "clock": lambda when: time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(when)),
        }
        return html_text("pipelines.serve", "status.html.jinja", context), {"Refresh": "10"}

    @app.get("/info/")
    def info() -> Any:
        ensemble = model.ensemble
        labels, about = label_values(ensemble), f"{ensemble.name}, id {ensemble.id}"
        scans, masks = (loop.studies.scans(), loop.studies.masks()) if loop else ({}, {})
        trainer = {"description": about, "config": {"minutes": Parameters().minutes}}
        dice = loop and loop.training.get("best_metric")
        return {
            "name": f"voxshard {ensemble.name}",
            "description": about,
            "version": release(),
            "labels": list(labels),
            "models": {
                MODEL: {"type": MODEL, "labels": labels, "dimension": 3, "description": about}
            },
            "trainers": {MODEL: trainer} if loop and can_train() else {},
            "strategies": {"suggest": {"description": "The most worth labelling"}} if loop else {},
            "scoring": {},
            "train_stats": {MODEL: {"best_metric": dice or validation_dice(ensemble.configs) or 0}},
            "datastore": {"total": len(scans), "completed": len(scans.keys() & masks.keys())},
        }

    @app.post(f"/infer/{MODEL}")
    def segment() -> Any:
        asked = _parameters()
        with scratch_folder() as folder:
            if parts := request.files.getlist("file"):
                paths = saved_channels(parts, folder)
            elif session := request.args.get("session_id"):
                paths = [_found(uploads.path_of(session))]
            elif not (id := _image_id()):
                raise UsageError("the request holds no whole scan. Send one as the part `file`.")
            else:
                paths = [_found(loop.studies.find(id) if loop else uploads.path_of(_key(asked)))]
            content, told = model.call(infer, paths, asked, align)
        recent.appendleft((time.time(), told))
        # The client saves it under this name, in a folder that other requests share.
        name = f"mask-{secrets.token_hex(8)}{asked.result_extension}"
        if request.args.get("output") == "json":
            return told
        if request.args.get("output") == "image":
            return _download(io.BytesIO(content), name)
        return _multipart(told, name, content)

    @app.put("/datastore/")
    def upload() -> Any:
        if not loop:
            uploads.add(_key(_parameters()), request.files.getlist("file"))
            return {"image": _image_id()}
        with scratch_folder() as folder:
            path = one_file(request.files.getlist("file"), folder)
            id = _image_id() or files.stem(request.files["file"].filename or "")
            loop.studies.add_scan(id, path)
        return {"image": id}

    @app.put("/session/")
    def open_session() -> Any:
        uploads.add(id := secrets.token_hex(16), request.files.getlist("files"))
        return {"session_id": id, "session_info": {"name": id}}

    @app.route("/session/<id>", methods=["GET", "DELETE"])
    def session(id: str) -> Any:
        _found(uploads.path_of(id))
        if request.method == "DELETE":
            uploads.remove(id)
        return {"name": id}


def labelling_routes(loop: LabellingLoop, model: ModelProcess, *, has_token: bool) -> Blueprint:
    """Makes the routes of `--studies`."""
    routes, studies = Blueprint("studies", __name__), loop.studies
    # Slicer downloads a scan without the token. So its id carries a ticket, good for one download.
    tickets = deque[str](maxlen=_MOST_TICKETS)

    @routes.post("/activelearning/<strategy>")
    def next_sample(strategy: str) -> Any:
        if not (pick := loop.next_case()):
            return {}
        id, reason = pick
        ending = files.suffix(_found(studies.find(id)))
        # Slicer would open any file of that name from its cache, though it were another project's.
        name = secrets.token_hex(8) + (ending if ending in WHOLE_FILES else ".nii.gz")
        sample = {"id": id, "name": name, "PatientID": id, "reason": reason}
        if has_token:
            sample["id"] += f"~{secrets.token_hex(16)}"
            tickets.append(sample["id"])
        return sample

    @routes.get("/datastore/")
    def listing() -> Any:
        scans, masks = studies.scans(), studies.masks()
        objects = {
            id: {
                "image": {"ext": files.suffix(path), "info": {}},
                "labels": {"final": {"ext": files.suffix(masks[id]), "info": {}}}
                if id in masks
                else {},
            }
            for id, path in scans.items()
        }
        return {"total": len(scans), "completed": len(scans.keys() & masks), "objects": objects}

    @routes.get("/datastore/image")
    def download_scan() -> Any:
        try:
            tickets.remove(request.args.get("image", ""))
        except ValueError:
            require_token()
        path = _found(studies.find(_image_id()))
        if files.suffix(path) in WHOLE_FILES:
            return _download(path, f"scan{files.suffix(path)}")
        return _download(io.BytesIO(model.call(scan_as_nifti, path)), "scan.nii.gz")

    @routes.get("/datastore/label")
    def download_mask() -> Any:
        id = files.stem(_found(studies.find(_image_id("label"))))
        path = _found(studies.masks().get(id) if _is_final() else None)
        return _download(path, f"mask{files.suffix(path)}")

    @routes.put("/datastore/label")
    def save_mask() -> Any:
        asked, scan = _parameters(), _found(studies.find(_image_id()))
        if not _is_final():
            raise UsageError("only finished masks are saved. Leave out the tag, or give `final`.")
        with scratch_folder() as folder:
            upload = one_file(request.files.getlist("label"), folder)
            studies.save_mask(scan, upload, asked.label_info)
        return {"image": files.stem(scan), "label": files.stem(scan)}

    @routes.post("/train/")
    @routes.post(f"/train/{MODEL}")
    def start_training() -> Any:
        asked = _parameters()
        if not 0 < asked.minutes <= _MOST_MINUTES or not 0 <= asked.max_epochs <= _MOST_EPOCHS:
            raise UsageError(f"give up to {_MOST_MINUTES} minutes, or {_MOST_EPOCHS} max_epochs.")
        steps = asked.max_epochs * len(studies.masks())
        loop.train([f"--steps={steps}" if steps else f"--minutes={asked.minutes}"])
        return loop.training

    @routes.route("/train/", methods=["GET", "DELETE"])
    def training() -> Any:
        if request.method == "DELETE" and loop.is_training:
            loop.stop()
        if request.args.get("check_if_running", "").lower() == "true" and not loop.is_training:
            abort(404, "No training is running.")
        return loop.training

    return routes


def _parameters() -> Parameters:
    """Reads a request's `params`, which are a form's part or the whole body."""
    if request.mimetype != "multipart/form-data":
        request.max_content_length = request.max_form_memory_size
    text = request.get_data() if request.is_json else request.form.get("params")
    try:
        return (
            msgspec.json.decode(text or "{}", type=Parameters | None, strict=False) or Parameters()
        )
    except (msgspec.DecodeError, RecursionError) as error:
        raise UsageError(f"the params cannot be used: {error}.") from None


def _image_id(key: str = "image") -> str:
    return _TICKET.sub("", request.args.get(key, ""))


def _key(asked: Parameters) -> tuple[object, ...]:
    """Tells uploads apart. Two people may each have a volume that is called CT."""
    return request.remote_addr, asked.client_id, _image_id()


def _is_final() -> bool:
    return request.args.get("tag", "") in ("", "final")


def _found(path: str | None) -> str:
    return path or abort(404, "The server has no such scan or mask. Upload it, or check its id.")


def _download(source: str | io.BytesIO, name: str) -> Response:
    # With the type that the name suggests, a client would unpack a .nii.gz.
    response = send_file(source, "application/octet-stream", conditional=False, etag=False)
    # MONAI Label's client needs the quotes, which Flask would leave out.
    response.headers["Content-Disposition"] = f'attachment; filename="{name}"'
    return response


def _multipart(told: dict[str, Any], name: str, content: bytes) -> Response:
    """Makes the reply to `/infer`, with a length, as the client cannot read one in chunks."""
    boundary = secrets.token_hex(16)
    start = f"--{boundary}\r\nContent-Disposition: form-data; name="
    body = [
        f'{start}"params"\r\nContent-Type: application/json\r\n\r\n'.encode(),
        msgspec.json.encode(told),
        f'\r\n{start}"image"; filename="{name}"\r\n'.encode(),
        b"Content-Type: application/octet-stream\r\n\r\n",
        content,
        f"\r\n--{boundary}--\r\n".encode(),
    ]
    return Response(b"".join(body), content_type=f"multipart/form-data; boundary={boundary}")
