"""Makes NIfTI files: masks on their scan's own grid, and stored records for viewing."""

import io
import re
from typing import Any

import nibabel
import numpy as np
from isal import igzip

from prep.scans.scan import Scan

_GEOMETRY_FIELDS = (
    "qform_code", "sform_code", "quatern_b", "quatern_c", "quatern_d",
    "qoffset_x", "qoffset_y", "qoffset_z", "srow_x", "srow_y", "srow_z",
)  # fmt: skip


def mask_file_name(case_id: str, ending: str = ".nii.gz") -> str:
    """`<id>.nii.gz`, with what would leave the folder or hide the file percent-encoded."""
    return re.sub(r"^\.|[/\\\x00-\x1f]", lambda found: f"%{ord(found[0]):02X}", case_id) + ending


def nifti_image(voxels: np.ndarray, affine: np.ndarray) -> nibabel.Nifti1Image:
    image: Any = nibabel.Nifti1Image(voxels, affine)
    image.set_sform(affine, code="scanner")
    image.set_qform(affine, code="scanner")
    image.header.set_xyzt_units("mm")
    return image


def mask_image(ras_values: np.ndarray, scan: Scan) -> nibabel.Nifti1Image:
    """A mask given in RAS order, in the scan's own axis order and with its geometry."""
    voxels = scan.grid.orientation_to().undo(ras_values)
    source: Any = scan.nifti_header
    if source is None:
        return nifti_image(voxels, scan.grid.affine)
    kind = nibabel.Nifti2Image if isinstance(source, nibabel.Nifti2Header) else nibabel.Nifti1Image
    # A fresh header: the scan's slope, intercept, display range and text do not describe a mask.
    header: Any = kind.header_class()
    header.set_data_dtype(voxels.dtype)
    header.set_data_shape(voxels.shape)
    for field in _GEOMETRY_FIELDS:
        header[field] = source[field]
    header["pixdim"][:4] = [-1 if source["pixdim"][0] < 0 else 1, *np.abs(source["pixdim"][1:4])]
    header["xyzt_units"] = source["xyzt_units"] & 7
    return kind(voxels, header.get_best_affine(), header)


def nifti_bytes(image: nibabel.Nifti1Image) -> bytes:
    """The content of a .nii.gz file."""
    content = io.BytesIO()
    with igzip.IGzipFile("", "wb", compresslevel=1, fileobj=content, mtime=0) as packed:
        image.to_stream(packed)
    return content.getvalue()
