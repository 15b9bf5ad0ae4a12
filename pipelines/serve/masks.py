"""What HTTP requests ask of the model's process: masks in MONAI Label's terms, and their scores."""

from collections.abc import Sequence
from typing import Any, Literal

import msgspec
import numpy as np

from prep.core.findings import BadCase, UsageError, first_few
from prep.core.plan import Label
from prep.core.storage import Storage
from prep.dataset.shard import find_record
from prep.io.formats import open_scan
from prep.io.identity import voxel_fingerprints
from prep.io.nifti import mask_image, nifti_bytes, nifti_image
from prep.io.nrrd import segments_in
from prep.io.segments import Segments, seg_nrrd, segment_names
from prep.sources.case import Choice, Pick
from prep.sources.spec import folded
from prep.voxels.load import faults_as_bad_case, open_case
from prep.voxels.preprocess import check_channels
from train.data.dataset import open_data
from train.evaluate.other_plan import input_for
from train.predict.ensemble import Ensemble
from train.predict.segmenter import Segmenter
from train.score.dice import confusion_matrix, score_case


class NumberedSegment(msgspec.Struct, frozen=True):
    """An entry of `label_info`: what a viewer calls a number in its mask."""

    name: str
    idx: int


class Parameters(msgspec.Struct, frozen=True):
    """The keys of a request's `params` that are heeded. Clients send others too."""

    client_id: str | None = None
    result_extension: Literal[".nii.gz", ".nii", ".nrrd", ".seg.nrrd"] = ".nii.gz"
    result_dtype: Literal["uint8", "int16", "uint16", "int32", "uint32", None] = None
    covariates: dict[str, str | float] = {}
    label_info: tuple[NumberedSegment, ...] = ()
    minutes: float = 10
    max_epochs: int = 0


def label_values(ensemble: Ensemble) -> dict[str, int]:
    """Gives each structure's value by a name that no other has."""
    labels = ensemble.targets.labels
    return dict(zip(segment_names(labels), (label.value for label in labels[1:]), strict=True))


def infer(
    segmenter: Segmenter, paths: Sequence[str], asked: Parameters, align: bool
) -> tuple[bytes, dict[str, Any]]:
    """Segments a scan, and returns the mask's file with the reply's `params`."""
    result = segmenter.run(paths, asked.covariates, align=align)
    ensemble, image, dtype = segmenter.ensemble, result.nifti(), asked.result_dtype
    values = label_values(ensemble)
    # Slicer's plug-in asks for this, and takes value n for the n-th name, whatever the names say.
    if (asked.result_extension, dtype) == (".nrrd", "uint8"):
        values = {name: number for number, name in enumerate(values, 1)}
    if dtype and max(values.values()) > np.iinfo(dtype).max:
        raise UsageError(f"{dtype} cannot hold the labels' values. Leave out result_dtype.")
    if asked.result_extension.endswith(".nrrd"):
        scan = result.source.scan
        assert scan
        classes = scan.grid.orientation_to().undo(
            result.source.orientation.undo(result.cleaned.classes)
        )
        labels = [Label(0, "background"), *(Label(value, name) for name, value in values.items())]
        segments = Segments(classes, labels, scan, ensemble.id, ensemble.name, ensemble.code_table)
        content = seg_nrrd(segments, dtype)
    else:
        image.set_data_dtype(dtype or image.get_data_dtype())
        content = image.to_bytes() if asked.result_extension == ".nii" else nifti_bytes(image)
    return content, {
        "label_names": values,
        "volumes_ml": dict(zip(values, result.volumes.values(), strict=True)),
        "expected_dice": result.review.expected_dice,
        "check": [reason.text for reason in result.review.reasons],
        "model_id": ensemble.id,
    }


def checked_scan(segmenter: Segmenter, path: str) -> object:
    """Refuses a scan that the model could not take, and returns what tells it from any other."""
    with faults_as_bad_case(path):
        opened = open_case([path])
        check_channels(opened.channels, segmenter.ensemble.plan)
        return voxel_fingerprints(opened.load().channels), opened.grid.affine.round(2).tolist()


def scan_as_nifti(_: Segmenter, path: str) -> bytes:
    """Encodes a scan of several files as one, which a viewer can download."""
    with faults_as_bad_case(path):
        scan = open_scan(path)
        voxels = scan.read()
    return nifti_bytes(
        nifti_image(voxels if scan.channels > 1 else voxels[..., 0], scan.grid.affine)
    )


def saved_mask(
    segmenter: Segmenter, scan: str, path: str, numbered: Sequence[NumberedSegment]
) -> bytes:
    """Encodes a corrected mask as NIfTI, on its scan's grid and with the model's label values.

    A viewer numbers its segments as they stand in its list, so names count wherever there are any.
    """
    with faults_as_bad_case(path):
        segments = segments_in(Storage(), path) if path.endswith(".nrrd") else []
        names = {number: segment.name for number, segment in enumerate(segments, 1)}
        picks = tuple(Pick(number, name, (folded(name),)) for number, name in names.items())
        choice = Choice(picks, by_name=True, smaller_wins=True) if picks else None
        opened = open_case([scan], path, choice)
        assert opened.mask
        mask = opened.mask.load(None, [], is_drawn=False)
    names = names or {segment.idx: segment.name for segment in numbered}
    known = {folded(name): value for name, value in label_values(segmenter.ensemble).items()}
    becomes = {number: known.get(folded(name)) for number, name in names.items()}
    becomes = (becomes or {value: value for value in known.values()}) | {0: 0}
    if unknown := [names.get(n, n) for n in mask.values if becomes.get(n) is None]:
        cause = f"the mask has {first_few(unknown)}, and the model has only {first_few(known, 30)}"
        raise BadCase("mask-values", cause, "Rename or delete that segment, and save again.")
    values = np.array([becomes[number] for number in mask.values])
    table = values.astype(np.min_scalar_type(values.max()))
    return nifti_bytes(mask_image(table[mask.classes], opened.first))


def dice_on(segmenter: Segmenter, path: str, id: str) -> float | None:
    """Scores the model on one labelled case of a data set."""
    data, targets = open_data(path), segmenter.ensemble.targets
    record = find_record(Storage(), path, data.manifest, id)
    result = segmenter.segment(input_for(record, data.plan, segmenter.ensemble.plan), {})
    truth = targets.class_table[record.source_label()]
    counts = confusion_matrix(truth, result.cleaned.classes, len(targets.labels))
    return score_case(id, counts, targets).mean_dice
