"""Writes a made-up PACS export for the tutorial, with the untidiness of a real one."""

import argparse
import io
from pathlib import Path

import nibabel
import numpy as np
from pydicom import Dataset, FileMetaDataset, dcmread, uid

from pipelines.synthetic import make_scan
from prep.core.grid import LPS_TO_RAS, Grid
from prep.core.plan import Label
from prep.io.dicom.write_rtstruct import rtstruct
from prep.io.formats import open_scan
from prep.io.segments import Segments

_TRAINING, _TESTS, _NEW = range(30), range(30, 35), range(35, 41)
# One series loses a slice, and one new scan has another contrast than the rest.
_BROKEN, _UNUSUAL = 7, 38


def write_series(
    folder: Path, patient: int, voxels: np.ndarray, grid: Grid, modality: str = "CT"
) -> None:
    """Writes voxels as CT or MR slices. The grid must be in DICOM's own axis order."""
    affine = LPS_TO_RAS @ grid.affine
    data = Dataset()
    data.SOPClassUID = uid.CTImageStorage if modality == "CT" else uid.MRImageStorage
    data.Modality, data.SeriesNumber = modality, 2
    data.PatientName, data.PatientID = f"Phantom^{patient}", f"MADE-UP-{patient}"
    data.StudyDate, data.StudyTime, data.StudyID = "20240101", "120000", "1"
    for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID"):
        setattr(data, keyword, uid.generate_uid(entropy_srcs=[keyword, str(patient)]))
    data.ImageOrientationPatient, data.PatientPosition = [1, 0, 0, 0, 1, 0], "HFS"
    data.PixelSpacing, data.SliceThickness = list(grid.spacing_mm[1::-1]), grid.spacing_mm[2]
    data.RescaleSlope, data.RescaleIntercept = 1, 0
    data.file_meta = FileMetaDataset()
    data.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    folder.mkdir(parents=True, exist_ok=True)
    for z in range(grid.shape[2]):
        data.set_pixel_data(np.ascontiguousarray(voxels[:, :, z].T), "MONOCHROME2", 16)
        data.ImagePositionPatient = (affine @ [0, 0, z, 1])[:3].round(3).tolist()
        data.InstanceNumber = z + 1
        data.save_as(folder / f"IM{z:04}", enforce_file_format=True)


def write_as_mri(path: str, folder: str) -> None:
    """Writes a NIfTI scan that lies along the body's axes as the series that an RTSTRUCT needs."""
    image = _in_dicom_order(nibabel.Nifti1Image.from_filename(path))
    voxels = image.get_fdata()
    voxels = np.rint(voxels * 4095 / voxels.max()).astype(np.int16)
    write_series(Path(folder), 0, voxels, Grid(voxels.shape, image.affine), "MR")


def _in_dicom_order(image: nibabel.Nifti1Image) -> nibabel.Nifti1Image:
    to_lps = nibabel.orientations.ornt_transform(
        nibabel.io_orientation(image.affine), nibabel.orientations.axcodes2ornt("LPS")
    )
    return image.as_reoriented(to_lps)


def write_patient(folder: Path, patient: int) -> None:
    """Writes a patient's series and, unless the scan is new, its RTSTRUCT."""
    image, mask = map(_in_dicom_order, make_scan(patient))
    voxels, values = np.asarray(image.dataobj), np.asarray(mask.dataobj)
    if patient == _UNUSUAL:
        voxels = voxels - np.int16(70) * (values == 1)
    write_series(folder / "S1", patient, voxels, Grid(voxels.shape, image.affine))
    if patient not in _NEW:
        names = "", ("Liver", "LIVER")[patient % 2], ("GTV", "GTV_1", "GTVp")[patient % 3]
        labels = [Label(value, name) for value, name in enumerate(names)]
        segments = Segments(values.clip(0, 2), labels, open_scan(str(folder / "S1")), "made up")
        structures = dcmread(io.BytesIO(rtstruct(segments)))
        structures.ApprovalStatus = "APPROVED"  # Conversion passes over our own drafts.
        structures.save_as(folder / "RS.dcm")
    if patient == _BROKEN:
        (folder / "S1/IM0010").unlink()


def main() -> None:
    """Writes the export into the folder that --output names."""
    parser = argparse.ArgumentParser("python -m pipelines.examples.pacs", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(), help="gets pacs and new-scans")
    output = parser.parse_args().output
    for folder, patients in (("pacs/train", _TRAINING), ("pacs/test", _TESTS), ("new-scans", _NEW)):
        for patient in patients:
            write_patient(output / folder / f"case{patient:02}", patient)
    print(f"Wrote {len(_TRAINING) + len(_TESTS)} patients to pacs, and {len(_NEW)} to new-scans.")


if __name__ == "__main__":
    main()
