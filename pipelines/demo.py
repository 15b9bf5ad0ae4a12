"""Makes synthetic scans, converts them, trains, predicts on new scans, and draws the result."""

import io
import json
import os
import shlex
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from prep.commands.options import OverwriteOptions
from prep.commands.shell import Command, flag
from prep.core.advice import as_typed
from prep.core.storage import Storage, require_local

# The seeds of the synthetic scans.
_TRAINING, _UNSEEN = range(30), range(100, 104)
_INPUTS = ("scans", "new-scans", "labels.json")
_PIXELS = 170


@dataclass(frozen=True)
class DemoOptions(OverwriteOptions):
    """The flags of `demo`. The budget stays text, as it is passed on to `python -m train`."""

    output: str = flag("default: demo", "DIR", "demo")
    minutes: str = flag("of training; default: 1.5", "M", "1.5", exclusive="budget")
    steps: str | None = flag("of training, in place of --minutes", "N", exclusive="budget")


def _demo(options: DemoOptions) -> int:
    """Runs each step as a command of its own, and shows it as a user would type it."""
    from pipelines.synthetic import LABELS, write_cohort
    from prep.core.version import path_for_child
    from prep.outputs import Outputs, locked

    require_local(options.output)
    folder = Path(options.output)
    data, run, masks = (folder / name for name in ("data", "run", "masks"))
    scans, unseen, labels = (folder / name for name in _INPUTS)
    picture = folder / "result.png"
    outputs = Outputs(Storage(), "demo", options.overwrite)
    outputs.claim([str(labels), str(picture)], folders=[str(scans), str(unseen)])
    with locked(outputs.storage, str(folder)), outputs.together(str(folder), _INPUTS) as new:
        write_cohort(Path(new, scans.name), _TRAINING)
        write_cohort(Path(new, unseen.name), _UNSEEN)
        Path(new, labels.name).write_text(json.dumps(LABELS))
    length = ("--steps", options.steps) if options.steps else ("--minutes", options.minutes)
    variables = os.environ | path_for_child()
    for command in (
        ("prep", "--input", scans / "cases.csv", "--output", data, "--labels", labels),
        ("train", "--data", data, "--output", run, *length),
        ("predict", "--model", run, "--input", unseen / "cases.csv", "--output", masks),
    ):
        name, *words = map(str, command)
        if options.overwrite:
            words.append("--overwrite")
        print(f"\n$ {as_typed(f'voxshard {name}')} {shlex.join(words)}", flush=True)
        words = [sys.executable, "-m", "voxshard", name, *words]
        if status := subprocess.run(words, check=False, env=variables).returncode:
            return status
    dice, png = _score_and_draw(unseen, masks)
    outputs.write(str(picture), png)
    print(f"\nMean Dice on {len(_UNSEEN)} new scans: {dice:.3f}")
    print(f"Picture: {picture}")
    return 0


def _score_and_draw(scans: Path, masks: Path) -> tuple[float, bytes]:
    """Returns the mean Dice, and a PNG of each new scan's true mask beside the predicted one."""
    import numpy as np
    from PIL import Image, ImageDraw

    from pipelines.synthetic import LABELS
    from prep.core.pictures import box_around, busiest_point, stacked, three_views
    from prep.voxels.load import open_case
    from train.score.dice import confusion_matrix, dice_of

    values = (0, *LABELS)
    scores = []
    rows = []
    for name in (f"case_{seed:03}" for seed in _UNSEEN):
        image = [str(scans / f"{name}_ct.nii.gz")]
        cases = [
            open_case(image, str(path)).load()
            for path in (scans / f"{name}_mask.nii.gz", masks / f"{name}.nii.gz")
        ]
        truth, predicted = (
            case.mask.as_classes_of(values)[case.box] for case in cases if case.mask
        )
        confusion = confusion_matrix(truth, predicted, len(values))
        scores.append(
            np.mean([dice_of(confusion, [number]) or 0 for number in range(1, len(values))])
        )
        grid = cases[0].grid.cropped(cases[0].box)
        box = box_around([truth, predicted], grid)
        point = busiest_point(truth[box] == len(values) - 1)
        views = []
        for title, classes in (
            (f"{name}: truth", truth),
            (f"prediction, Dice {scores[-1]:.3f}", predicted),
        ):
            view = three_views(
                cases[0].channels[0][box], classes[box], values, grid, _PIXELS, point
            )
            ImageDraw.Draw(view).text((4, _PIXELS - 18), title, font_size=13)
            views.append(np.pad(np.asarray(view), [(2, 2), (4, 4), (0, 0)], constant_values=255))
        rows.append(Image.fromarray(np.hstack(views)))
    png = io.BytesIO()
    stacked(rows).save(png, "PNG")
    return float(np.mean(scores)), png.getvalue()


DEMO = Command(
    _demo,
    DemoOptions,
    "run everything on synthetic scans. It converts, trains, predicts and draws the result",
    "--output demo",
)

if __name__ == "__main__":
    sys.exit(DEMO.main(None, "python -m pipelines.demo"))
