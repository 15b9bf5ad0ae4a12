"""The flags of `voxshard serve`."""

import importlib.util
from dataclasses import dataclass

from prep.commands.shell import Command, at_least, flag
from prep.core.findings import UsageError
from train.options import InferenceOptions

_DICOM, _NETWORK = "the DICOM node", "other machines"


@dataclass(frozen=True)
class ServeOptions(InferenceOptions):
    """The flags of `serve`."""

    # It replaces no file, so it takes no such flag.
    overwrite: bool = False
    port: int = flag("for HTTP; default: 8000", "N", 8000, type=at_least(0))
    studies: str | None = flag("scans to label in 3D Slicer, and to train on", "FOLDER")
    align: bool = flag("resample a channel that lies on another grid", default=False)
    dicom_port: int | None = flag("receive series here", "N", type=at_least(0), group=_DICOM)
    send_to: str | None = flag("where the results go", "AET@HOST:PORT", group=_DICOM)
    format: str = flag(
        "default: rtstruct", default="rtstruct", choices=("rtstruct", "dicom-seg"), group=_DICOM
    )
    series: tuple[str, ...] = flag(
        "the series to take, as 'Modality=CT&BodyPartExamined=ABDOMEN'; one for each channel; "
        "default: all of the model's modality",
        "TAG=PATTERN",
        (),
        action="append",
        group=_DICOM,
    )
    quiet_seconds: float = flag(
        "a series counts as whole after so long a pause; default: 20",
        "S",
        20,
        type=float,
        group=_DICOM,
    )
    spool: str | None = flag(
        "keeps series until they are done; default: in the user's folder for state",
        "FOLDER",
        group=_DICOM,
    )
    ae_title: str = flag("the node's own; default: VOXSHARD", "AET", "VOXSHARD", group=_DICOM)
    host: str = flag(
        "the address to listen on; any but 127.0.0.1 needs a token in the variable "
        "VOXSHARD_TOKEN, and for DICOM --allow",
        "ADDRESS",
        "127.0.0.1",
        group=_NETWORK,
    )
    allow: tuple[str, ...] = flag(
        "a DICOM caller, as PACS, PACS@10.0.0.5 or PACS@10.0.0.0/24; repeat it for several",
        "AET[@ADDRESS]",
        (),
        action="append",
        group=_NETWORK,
    )
    tls_cert: str | None = flag("use TLS on every connection", "FILE.pem", group=_NETWORK)
    tls_key: str | None = flag("its key, if that is in another file", "FILE.pem", group=_NETWORK)
    tls_ca: str | None = flag(
        "DICOM callers and the destination must have a certificate from this authority",
        "FILE.pem",
        group=_NETWORK,
    )


def _serve(options: ServeOptions) -> int:
    if not all(map(importlib.util.find_spec, ("cheroot", "flask", "pynetdicom"))):
        raise UsageError(
            "serving needs the extra [serve]. In voxshard's folder, run pip install '.[serve]', "
            "or for the slim install pip install './pipelines/slim[serve]'."
        )
    from pipelines.serve.start import serve

    serve(options)
    return 0


SERVE = Command(
    _serve,
    ServeOptions,
    "serve a model as a DICOM node, and to 3D Slicer's MONAI Label plug-in",
    "--model export --dicom-port 11112 --send-to PACS@127.0.0.1:4242",
)
