"""The result for one scan. Every mask file, volume and review is made here."""

import io
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import nibabel
import numpy as np

from prep.core.findings import BadCase, Finding, UsageError
from prep.core.pictures import busiest_point
from prep.io.nifti import mask_image, nifti_bytes, nifti_image
from prep.io.segments import Segments, seg_nrrd
from prep.voxels.components import Runs, runs_of
from train.predict.clean_up import Cleaned, clean_up
from train.predict.ensemble import Ensemble
from train.predict.expected_dice import signs_of_error
from train.predict.inputs import NetworkInput
from train.predict.picture import picture_of
from train.predict.predictor import Prediction
from train.predict.review import Review, review_of

if TYPE_CHECKING:
    from pydicom import Dataset

NIFTI, SEG_NRRD, DICOM_SEG, RTSTRUCT = "nifti", "seg.nrrd", "dicom-seg", "rtstruct"
# The names that `--format` takes, with the endings of their files.
ENDINGS = {
    NIFTI: ".nii.gz",
    SEG_NRRD: ".seg.nrrd",
    DICOM_SEG: ".seg.dcm",
    RTSTRUCT: ".rtstruct.dcm",
}
DICOM_FORMATS = (DICOM_SEG, RTSTRUCT)


class Segmentation:
    """Holds a model's mask for one scan, and gives it in each format. `Segmenter.run` makes it.

    Each part is worked out when it is first asked for, and nothing is written to the disk.

    Args:
        source: The preprocessed scan.
        prediction: The networks' answer for it, before the clean-up.
        ensemble: The model.
        findings: The warnings about the scan.
        with_probabilities: Predicts it again, for a `prediction` that lacks probabilities.

    Attributes:
        findings: The warnings, each with a `code`, a `cause` and a `remedy`.

    Example:
        >>> import train
        >>> result = train.Segmenter("export").run("c00.nii.gz")
        >>> result.nifti().to_filename("mask.nii.gz")
        >>> list(result.volumes)
        [1]
        >>> result.probabilities.shape
        (14, 12, 10, 2)
    """

    def __init__(
        self,
        source: NetworkInput,
        prediction: Prediction,
        ensemble: Ensemble,
        findings: Sequence[Finding],
        with_probabilities: Callable[[], Prediction],
    ) -> None:
        self.source = source
        self.prediction = prediction
        self.findings = tuple(findings)
        self._ensemble = ensemble
        self._targets = ensemble.targets
        self._with_probabilities = with_probabilities

    def nifti(self) -> nibabel.Nifti1Image:
        """Returns the mask as a nibabel image, with the scan's geometry and the labels' values."""
        return self._image(self._targets.values_of(self.cleaned.classes))

    def rtstruct(self) -> "Dataset":
        """Returns the mask as an unapproved RTSTRUCT, a pydicom data set in the scan's study.

        Raises:
            UsageError: The scan is no DICOM series, or its tags allow no DICOM result.
        """
        return self._dataset(RTSTRUCT)

    def seg(self) -> "Dataset":
        """Returns the mask as an unapproved DICOM SEG, a pydicom data set in the scan's study.

        Raises:
            UsageError: The scan is no DICOM series, or its tags allow no DICOM result.
        """
        return self._dataset(DICOM_SEG)

    @cached_property
    def probabilities(self) -> np.ndarray:
        """Gives each label's probability before the clean-up, as float32.

        It has the axes of `nifti()`, and then one for the labels, background first. Unless `run`
        was asked for probabilities, the networks run again on first use.
        """
        return np.asarray(self.probabilities_nifti().dataobj)

    @cached_property
    def volumes(self) -> dict[int, float]:
        """Gives each structure's volume in ml, by label value."""
        return volumes_ml(self.cleaned.classes, self._targets.values, self.source.grid.voxel_ml)

    @cached_property
    def review(self) -> Review:
        """Gives the mask's `expected_dice`, and the `reasons` to check it, if there are any."""
        return self.review_with(self.findings)

    def review_with(self, findings: Sequence[Finding]) -> Review:
        """Reviews the mask as if `findings` were the warnings about its scan."""
        grid, uncertainty = self.source.grid.cropped(self.source.box), self.prediction.uncertainty
        mask, configs = self.cleaned, self._ensemble.configs
        return review_of(mask, self._runs, grid, uncertainty, self.signs, findings, configs)

    @cached_property
    def cleaned(self) -> Cleaned:
        """Gives the classes on `source.grid` after the clean-up, and the pieces that it removed."""
        rules, voxel_ml = self._ensemble.clean_up, self.source.grid.voxel_ml
        return clean_up(self.prediction.classes, self._targets.values, rules, voxel_ml)

    def encode(self, format: str) -> bytes:
        """Encodes the mask as a file.

        Args:
            format: "nifti" (gzipped), "seg.nrrd", "dicom-seg" or "rtstruct".

        Returns:
            The file's content.

        Raises:
            UsageError: The format is unknown, or needs a DICOM scan.
            BadCase: The scan's tags allow no DICOM result.
        """
        scan = self.source.scan
        if format not in ENDINGS:
            raise UsageError(f"the format is {format!r}. Use one of {', '.join(ENDINGS)}.")
        if format == NIFTI:
            return nifti_bytes(self.nifti())
        if scan is None or (format in DICOM_FORMATS and not scan.frames):
            raise UsageError(
                f"{format} needs a DICOM scan. Give the original series, or use NIfTI."
            )
        in_ras_order = self.source.orientation.undo(self.cleaned.classes)
        in_file_order = scan.grid.orientation_to().undo(in_ras_order)
        model = self._ensemble
        segments = Segments(
            in_file_order, self._targets.labels, scan, model.id, model.name, model.code_table
        )
        if format == SEG_NRRD:
            return seg_nrrd(segments)
        # On demand, as highdicom takes longer to import than a small scan takes to predict.
        if format == DICOM_SEG:
            from prep.io.dicom.write_seg import dicom_seg

            return dicom_seg(segments)
        from prep.io.dicom.write_rtstruct import rtstruct

        return rtstruct(segments)

    def probabilities_nifti(self) -> nibabel.Nifti1Image:
        """Returns `probabilities` as a nibabel image with the scan's geometry."""
        probabilities = self.prediction.probabilities
        if probabilities is None:
            probabilities = self._with_probabilities().probabilities
        assert probabilities is not None
        return self._image(probabilities)

    @cached_property
    def signs(self) -> np.ndarray:
        """Gives each class's signs of error, from which the expected Dice follows."""
        uncertainty, config = self.prediction.uncertainty, self._ensemble.configs[0]
        return signs_of_error(self.cleaned, self._runs, self.source.grid, uncertainty, config)

    @cached_property
    def _runs(self) -> Runs:
        return runs_of(self.cleaned.classes[self.source.box])

    def picture(self, label: int = 0) -> bytes:
        """Draws three slices as a JPEG, through the structure with that value if there is one."""
        source, classes, values = self.source, self.cleaned.classes, self._targets.values
        shown = classes == values.index(label) if self.volumes.get(label) else classes
        point = busiest_point(shown)
        return picture_of(source.image, source.grid, source.box, [classes], values, point)

    def _image(self, voxels: np.ndarray) -> nibabel.Nifti1Image:
        """Puts voxels that lie on `source.grid` back into the scan's own axis order."""
        source = self.source
        if source.scan is None:
            image: Any = nifti_image(voxels, source.grid.affine)
        else:
            image = mask_image(source.orientation.undo(voxels), source.scan)
        # By this, `evaluate` knows a mask that was moved away from its `trained-on.json`.
        image.header["descrip"] = b"voxshard prediction"
        return image

    def _dataset(self, format: str) -> "Dataset":
        import pydicom

        try:
            return pydicom.dcmread(io.BytesIO(self.encode(format)))
        except BadCase as error:
            raise UsageError(str(error)) from None


def volumes_ml(classes: np.ndarray, values: Sequence[int], voxel_ml: float) -> dict[int, float]:
    """Measures each structure, by the label value that `classes` indexes."""
    flat = classes.ravel("K")
    counts = np.zeros(len(values))
    # By parts, as `bincount` makes a copy in 64 bits.
    for part in np.array_split(flat, flat.size // 2**20 + 1):
        counts += np.bincount(part[part != 0], minlength=len(values))
    return dict(zip(values[1:], (counts[1:] * voxel_ml).tolist(), strict=True))
