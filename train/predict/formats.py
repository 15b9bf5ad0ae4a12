"""The kinds of file that `--format` names."""

import importlib
from collections.abc import Sequence

from prep.findings import UsageError, counted, first_few
from prep.scans import files
from prep.sources.case import Case
from prep.storage import Storage
from prep.writers.segments import Segments

NIFTI = "nifti"
ENDINGS = {
    NIFTI: ".nii.gz",
    "seg.nrrd": ".seg.nrrd",
    "dicom-seg": ".seg.dcm",
    "rtstruct": ".rtstruct.dcm",
}
# Loaded on demand, as highdicom takes longer to import than a small scan takes to predict.
_WRITERS = {
    "seg.nrrd": ("prep.writers.slicer", "seg_nrrd"),
    "dicom-seg": ("prep.writers.seg", "dicom_seg"),
    "rtstruct": ("prep.writers.rtstruct", "rtstruct"),
}


def encoded(name: str, segments: Segments) -> bytes:
    module, function = _WRITERS[name]
    return getattr(importlib.import_module(module), function)(segments)


def require_sources(storage: Storage, formats: Sequence[str], cases: Sequence[Case]) -> None:
    """A case that is rejected anyway has no say."""
    if not (wanted := [name for name in formats if ENDINGS[name].endswith(".dcm")]):
        return
    others = [
        case.id
        for case in cases
        if not case.fault
        and isinstance(scan := case.inputs[0], str)
        and storage.is_file(scan)
        and not files.is_dicom_file(storage, scan)
    ]
    if others:
        raise UsageError(
            f"--format {wanted[0]} refers to a DICOM series, and the input has "
            f"{counted(len(others), 'scan')} in another format: {first_few(others)}. Give the "
            "original series, or use --format nifti or seg.nrrd."
        )
