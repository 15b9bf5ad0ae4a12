"""A model that is ready for scans. Every command that predicts goes through it."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, Self

import nibabel

from prep.core.findings import BadCase, UsageError
from prep.core.storage import Path, Storage, require_local
from prep.io.nifti import scan_of_image
from prep.io.scan import Scan
from prep.sources.arrays import covariate_texts
from train.backend.memory import LOWER_FOR_PREDICTION, explained_if_out_of_memory
from train.config.covariates import Row, require_columns
from train.config.settings import PRECISIONS
from train.predict.ensemble import Ensemble, model_paths, open_ensemble
from train.predict.inputs import NetworkInput, load_input
from train.predict.predictor import Prediction, Predictor
from train.predict.review import removals, validation_dice
from train.predict.runtime import RunOptions, load_predictor
from train.predict.segmentation import Segmentation

# An empty mask ranks with a poor one: a network that recognises nothing finds nothing.
_MERIT_OF_NOTHING = 0.5
# No further turn is tried once one is within the first figure of the held-out Dice, or of the
# second if there is none. A wrong turn takes many times as long as the right one.
_NEARLY, _ASSUMED_ENOUGH = 0.02, 0.9


class Segmenter:
    """Loads a model once, and gives the masks that `voxshard predict` writes. Threads may share it.

    Args:
        model: A run, a cross-validated model or an export. Several in a list are averaged.
        mirror: Whether to average mirrored copies (test-time augmentation), unless validation
            showed no gain from them.
        clean_up: Whether to remove the stray components that the model's rules name.
        precision: "auto", "float32", "mixed_float16" or "mixed_bfloat16".
        whole_scan: Whether to predict everywhere, and not only where a coarse view finds something.
        trust_code: Whether to import the function that the model names, if its network has layers
            of its own. Keras then runs it in place of OpenVINO, and so can use a GPU.

    Raises:
        UsageError: The model cannot be read, or the models cannot be combined.

    Example:
        >>> import train
        >>> segmenter = train.Segmenter("export")
        >>> list(segmenter.labels)
        [0, 1]
        >>> segmenter.run("c00.nii.gz").nifti().shape
        (14, 12, 10)
    """

    def __init__(
        self,
        model: Path | Sequence[Path],
        *,
        mirror: bool = True,
        clean_up: bool = True,
        precision: str = "auto",
        whole_scan: bool = False,
        trust_code: bool = False,
    ) -> None:
        if precision not in PRECISIONS:
            raise UsageError(f"precision is {precision!r}. Use one of {', '.join(PRECISIONS)}.")
        self.ensemble = open_ensemble(Storage(), model_paths(model), clean_up=clean_up)
        options = RunOptions(None, mirror, clean_up, precision, whole_scan, trust_code=trust_code)
        with explained_if_out_of_memory(LOWER_FOR_PREDICTION):
            predictor = load_predictor(self.ensemble, options)
        self._predictor: Callable[[], Predictor] = lambda: predictor

    @classmethod
    def of(cls, ensemble: Ensemble, load: Callable[[], Predictor]) -> Self:
        """Wraps a model that is open already. `load` is called when the first scan needs it."""
        segmenter = cls.__new__(cls)
        segmenter.ensemble = ensemble
        segmenter._predictor = cache(load)
        return segmenter

    @property
    def labels(self) -> dict[int, str]:
        """Gives the name of each value that a mask can hold."""
        return {label.value: label.name for label in self.ensemble.targets.labels}

    def run(
        self,
        scan: Any,
        covariates: Mapping[str, object] | None = None,
        *,
        align: bool = False,
        registrations: Sequence[Path] = (),
        probabilities: bool = False,
    ) -> Segmentation:
        """Segments one scan.

        Args:
            scan: A local file, a folder of DICOM slices or a nibabel image; or a list of those,
                with one for each channel in the model's order.
            covariates: The values by name, if the model was trained with covariates.
            align: Whether to resample channels that lie on other grids onto the first one's.
            registrations: The DICOM REG files that link series in several frames of reference.
            probabilities: Whether to keep the probabilities in the same pass. Otherwise they cost
                no memory, and a second pass if they are asked for.

        Returns:
            The `Segmentation`, with the mask in each format, its volumes, review and findings.

        Raises:
            UsageError: The scan is one that `predict` would reject, or a covariate is lacking.

        Example:
            >>> import nibabel, train
            >>> result = train.Segmenter("export").run(nibabel.load("c00.nii.gz"))
            >>> result.findings
            ()
        """
        row = covariate_texts(covariates or {})
        encoding = self.ensemble.configs[0].encoding
        require_columns(encoding, list(row), "Pass a dict of them after the scan.")
        channels = scan if isinstance(scan, list | tuple) and scan else [scan]
        try:
            source = load_input(
                list(map(_opened, channels)),
                self.ensemble.plan,
                align=align,
                registrations=list(map(_local, registrations)),
            )
            return self.segment(source, row, probabilities=probabilities)
        except BadCase as error:
            raise UsageError(str(error)) from None

    def __call__(
        self,
        scan: Any,
        covariates: Mapping[str, object] | None = None,
        *,
        align: bool = False,
        registrations: Sequence[Path] = (),
    ) -> nibabel.Nifti1Image:
        """Returns `run(...).nifti()`, and warns of the findings and of real pieces removed."""
        result = self.run(scan, covariates, align=align, registrations=registrations)
        removed = removals(result.cleaned, self.ensemble.targets.labels)
        for text in (*map(str, result.findings), *(reason.text for reason in removed)):
            warnings.warn(text, stacklevel=2)
        return result.nifti()

    def segment(
        self, source: NetworkInput, covariates: Row, *, probabilities: bool = False
    ) -> Segmentation:
        """Segments a scan that is preprocessed already. Raises `BadCase` if that fails.

        A scan in another plane than the training data's is tried in each of its turns, until the
        expected Dice is nearly as usual, and the best is kept. Its header cannot tell which that
        is: a short-axis cardiac scan must be lined up with the model's slices, in one of eight
        ways, and a coronal CT for a model of axial ones is better left as it lies.
        """
        best = self._segment_turn(source, covariates, probabilities)
        enough = (validation_dice(self.ensemble.configs) or _ASSUMED_ENOUGH) - _NEARLY
        for turn in source.other_turns:
            if _merit(best) >= enough and best.cleaned.classes.any():
                break
            best = max(best, self._segment_turn(turn(), covariates, probabilities), key=_merit)
        return best

    def _segment_turn(
        self, source: NetworkInput, covariates: Row, probabilities: bool
    ) -> Segmentation:
        findings = (*source.warnings, *self.ensemble.covariate_warnings(covariates))

        @explained_if_out_of_memory(LOWER_FOR_PREDICTION)
        def predict(probabilities: bool) -> Prediction:
            return self._predictor().predict(
                source.image, source.grid, source.box, covariates, probabilities=probabilities
            )

        prediction = predict(probabilities)
        return Segmentation(source, prediction, self.ensemble, findings, partial(predict, True))


def _merit(result: Segmentation) -> float:
    """Ranks the turns of one scan."""
    expected = result.review.expected_dice or 0.0
    return expected if result.cleaned.classes.any() else _MERIT_OF_NOTHING


def _local(path: Path) -> str:
    require_local(os.fspath(path))
    return os.fspath(path)


def _opened(scan: Any) -> str | Scan:
    if isinstance(scan, nibabel.spatialimages.SpatialImage):
        return scan_of_image(scan)
    if isinstance(scan, str | os.PathLike):
        return _local(scan)
    raise UsageError(
        f"a scan is a path or a nibabel image, not a {type(scan).__name__}. Give an array its "
        "geometry with nibabel.Nifti1Image(array, affine)."
    )
