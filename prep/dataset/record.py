"""Makes, encodes and decodes the record of one case. docs/formats.md lists its features."""

import hashlib
from dataclasses import dataclass

import numpy as np
from isal import isal_zlib

from prep.core.formats import PARTLY_LABELLED_VERSION, PLAIN_VERSION
from prep.core.grid import Box, Grid, Shape, as_shape
from prep.core.plan import Plan
from prep.dataset.tfrecord import decode_example, encode_example
from prep.sources.case import Case
from prep.voxels.components import sample_locations
from prep.voxels.line_up import lined_up
from prep.voxels.load import LoadedCase
from prep.voxels.preprocess import preprocess, row_major

_COVARIATE = "covariate/"
# The class of every voxel of an unlabelled scan. No label can have it, and training ignores it.
_NOT_LABELLED = 255


@dataclass(frozen=True)
class Record:
    """A stored case: the network's input on `grid`, and the user's mask on `source_grid`."""

    case_id: str
    patient: str
    fold: int
    covariates: dict[str, str]
    image: np.ndarray
    label: np.ndarray
    grid: Grid
    # Rows of class, x, y, z: a sample of each foreground class's voxels.
    locations: np.ndarray
    source_grid: Grid
    crop: Box
    compressed_source_label: bytes
    erased_classes: tuple[int, ...]
    # The classes that nobody annotated in this case, or only in part.
    unlabelled_classes: tuple[int, ...] = ()

    @property
    def scanned_shape(self) -> Shape:
        """Returns the shape of what the image covers, in the scan's own voxels."""
        return self.source_grid.cropped(self.crop).shape

    def source_label(self) -> np.ndarray:
        """Decompresses the user's mask, as classes on `source_grid`."""
        content = isal_zlib.decompress(self.compressed_source_label)
        return np.frombuffer(content, np.uint8).reshape(self.source_grid.shape)


def make_record(case: Case, fold: int, loaded: LoadedCase, plan: Plan) -> Record:
    """Lines up and preprocesses a loaded case. It empties `loaded.channels`."""
    loaded = lined_up(loaded, plan)
    prepared = preprocess(loaded, plan)
    mask, label = loaded.mask, prepared.label
    if mask is None or label is None:
        label = np.full(prepared.grid.shape, _NOT_LABELLED, np.uint8)
        source_label = np.full(loaded.grid.shape, _NOT_LABELLED, np.uint8)
        locations = np.zeros((0, 4), "<u2")
    else:
        source_label = row_major(mask.as_classes_of(plan.label_values))
        locations = sample_locations(label)
    before = set(map(plan.label_values.index, mask.values[1:] if mask else ()))
    return Record(
        case_id=case.id,
        # Listing has made `patient` the id of a case, so this hashes nothing that is not stored.
        patient=hashlib.sha256((case.patient or case.id).encode()).hexdigest()[:32],
        fold=fold,
        covariates=case.covariates,
        image=prepared.image,
        label=label,
        grid=prepared.grid,
        locations=locations,
        source_grid=loaded.grid,
        crop=loaded.box,
        compressed_source_label=isal_zlib.compress(source_label.data, 1),
        erased_classes=tuple(sorted(before - set(locations[:, 0].tolist()))),
        unlabelled_classes=tuple(map(plan.label_values.index, mask.unlabelled if mask else ())),
    )


def encode_record(record: Record) -> bytes:
    """Serialises a record as a `tf.train.Example`, always to the same bytes."""
    unlabelled = np.array(record.unlabelled_classes, np.int64)
    version = PARTLY_LABELLED_VERSION if unlabelled.size else PLAIN_VERSION
    return encode_example(
        {
            "format_version": np.array(version),
            **({"unlabelled_classes": unlabelled} if unlabelled.size else {}),
            **({} if record.source_grid.is_oriented else {"no_orientation": np.array(1)}),
            "case_id": record.case_id.encode(),
            "patient": record.patient.encode(),
            "fold": np.array(record.fold),
            "shape": np.array(record.image.shape),
            "image": record.image.tobytes(),
            "label": record.label.tobytes(),
            "affine": record.grid.affine + 0.0,  # Adding zero turns -0.0 into 0.0.
            "locations": record.locations.tobytes(),
            "source_shape": np.array(record.source_grid.shape),
            "source_affine": record.source_grid.affine + 0.0,
            "source_label": record.compressed_source_label,
            "crop": np.array([(side.start, side.stop) for side in record.crop]),
            "erased_classes": np.array(record.erased_classes, np.int64),
            **{_COVARIATE + name: value.encode() for name, value in record.covariates.items()},
        }
    )


def decode_record(content: bytes) -> Record:
    """Undoes `encode_record`."""
    features = decode_example(content)
    shape = features["shape"]
    is_oriented = "no_orientation" not in features
    x, y, z = (slice(start, stop) for start, stop in features["crop"].reshape(3, 2).tolist())
    return Record(
        case_id=features["case_id"].decode(),
        patient=features["patient"].decode(),
        fold=int(features["fold"][0]),
        covariates={
            name.removeprefix(_COVARIATE): value.decode()
            for name, value in features.items()
            if name.startswith(_COVARIATE)
        },
        image=np.frombuffer(features["image"], "<f2").reshape(shape),
        label=np.frombuffer(features["label"], np.uint8).reshape(shape[:3]),
        grid=Grid(as_shape(shape[:3]), features["affine"].reshape(4, 4), is_oriented),
        locations=np.frombuffer(features["locations"], "<u2").reshape(-1, 4),
        source_grid=Grid(
            as_shape(features["source_shape"]), features["source_affine"].reshape(4, 4), is_oriented
        ),
        crop=(x, y, z),
        compressed_source_label=features["source_label"],
        erased_classes=tuple(features["erased_classes"].tolist()),
        unlabelled_classes=tuple(map(int, features.get("unlabelled_classes", ()))),
    )
