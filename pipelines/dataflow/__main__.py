"""Builds the image and the Flex Template with gcloud, starts a conversion from them, and leaves."""

import argparse
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from pipelines.dataflow.template import IMAGE_PARAMETER, METADATA, add_parameters
from prep.commands.shell import COMMON, at_least, command_parser, run_command
from prep.core.findings import JobError, UsageError
from prep.core.scratch import scratch_folder
from prep.core.storage import scheme_of
from prep.job.dataflow import note_image, own_versions

_CHECKOUT = Path(__file__).parents[2]
_PATHS = ("input", "unlabelled", "masks", "output", "splits", "labels_file", "plan")


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    parser = command_parser(
        "python -m pipelines.dataflow",
        "--project P --region R --image TAG --work gs://... --input SOURCE --output DATA [options]",
        __doc__,
        "--project my-project --region europe-west4 \\\n"
        "    --image europe-west4-docker.pkg.dev/my-project/images/voxshard:1 \\\n"
        "    --work gs://bucket/work --input gs://bucket/scans --output gs://bucket/data --print",
    )
    add = parser.add_argument_group(COMMON).add_argument
    add("--project", required=True, help="the Google Cloud project")
    add("--region", required=True, help="that of the scans")
    add("--image", required=True, help="the tag to build, in Artifact Registry")
    add("--work", required=True, metavar="gs://...", help="for the template and temporary files")
    add("--machine-type", default="n2-standard-2", help="default: n2-standard-2")
    add("--max-workers", type=at_least(1), default=50, metavar="N", help="default: 50")
    add("--service-account", metavar="EMAIL", help="of the launcher and the workers")
    add("--skip-build", action="store_true", help="use the image and template of an earlier run")
    add("--print", action="store_true", help="show the gcloud commands, and run none")
    names = add_parameters(parser.add_argument_group("the conversion"), dash="-")
    options = parser.parse_args(argv)
    parameters = {name: value for name in names if (value := getattr(options, name))}
    return run_command(lambda: _launch(options, parameters))


def _launch(options: argparse.Namespace, parameters: dict[str, str]) -> int:
    for path in (parameters[name] for name in _PATHS if name in parameters):
        if scheme_of(path) not in ("gs", "s3"):
            raise UsageError(f"workers cannot reach {path}. Put it in a gs:// or s3:// bucket.")
    if scheme_of(options.work) != "gs":
        raise UsageError("--work must be a folder in Cloud Storage, such as gs://bucket/voxshard.")
    if not (options.print or shutil.which("gcloud")):
        raise UsageError("gcloud is not on the PATH. Install Google's command line, and log in.")
    with scratch_folder() as context:
        *building, running = _commands(options, parameters, context)
        if not options.skip_build:
            _copy_source(Path(context))
        for command in [running] if options.skip_build else [*building, running]:
            print(shlex.join(command), flush=True)
            if not options.print and subprocess.run(command, check=False).returncode:
                raise JobError("that command failed, and no job was started.")
            if command is building[0] and not options.print:
                note_image(options.image)
    return 0


def _commands(
    options: argparse.Namespace, parameters: dict[str, str], context: str
) -> list[list[str]]:
    """Makes the three gcloud commands: build the image, build the template, and start the job."""
    work = options.work.rstrip("/")
    project = f"--project={options.project}"
    template = f"{work}/template.json"
    flex = ["gcloud", "dataflow", "flex-template"]
    account = options.service_account
    return [
        # A user who may not read the usual place of the log gets a failure for a sound build.
        [
            *("gcloud", "builds", "submit", context, f"--tag={options.image}", project),
            f"--gcs-log-dir={work}/build-logs",
        ],
        [
            *(*flex, "build", template, f"--image={options.image}", "--sdk-language=PYTHON"),
            *(f"--metadata-file={METADATA}", project),
        ],
        [
            *(*flex, "run", time.strftime("voxshard-%Y%m%d-%H%M%S")),
            *(f"--template-file-gcs-location={template}", project, f"--region={options.region}"),
            *(f"--temp-location={work}/temp", f"--staging-location={work}/staging"),
            f"--worker-machine-type={options.machine_type}",
            f"--max-workers={options.max_workers}",
            *([f"--service-account-email={account}"] if account else []),
            _parameters_flag(parameters | {IMAGE_PARAMETER: options.image}),
        ],
    ]


def _parameters_flag(parameters: dict[str, str]) -> str:
    # gcloud splits a list at commas, unless it starts with another delimiter between carets.
    entries = [f"{name}={value}" for name, value in parameters.items()]
    delimiter = "~"
    while any(delimiter in entry for entry in entries):
        delimiter += "#"
    return f"--parameters=^{delimiter}^{delimiter.join(entries)}"


def _copy_source(context: Path) -> None:
    """Copies only the code, so that no scan which lies in the checkout is uploaded."""
    if not (_CHECKOUT / "pyproject.toml").is_file():
        raise UsageError("the image is built from source. Run this in a checkout of voxshard.")
    code = (
        path
        for package in ("prep", "train", "pipelines")
        for path in (_CHECKOUT / package).rglob("*")
        if path.suffix in (".py", ".jinja") or path.name in ("metadata.json", "requirements.txt")
    )
    others = "voxshard.py", "pyproject.toml", "README.md", "LICENSE"
    for path in (*code, *(_CHECKOUT / name for name in others)):
        target = context / path.relative_to(_CHECKOUT)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, target)
    (context / "Dockerfile").write_text(_dockerfile())


def _dockerfile() -> str:
    """Puts this Python and Beam into the Dockerfile, as `gcloud builds submit` cannot pass them."""
    text = (_CHECKOUT / "pipelines/dataflow/Dockerfile").read_text()
    for name, version in own_versions().items():
        argument = f"ARG {name.upper()}_VERSION="
        text = re.sub(f"(?m)^{argument}.*", f"{argument}{version}", text)
    return text


if __name__ == "__main__":
    sys.exit(main())
