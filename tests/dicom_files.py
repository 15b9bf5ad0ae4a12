"""Writes DICOM series, RTSTRUCT, SEG and Slicer files, with none of the product's own code."""

from dataclasses import dataclass, field
from pathlib import Path

import contourpy
import numpy as np
import pydicom
import SimpleITK as sitk
from pydicom import Dataset, FileMetaDataset, uid

# From voxels to LPS mm.
LPS = np.array([[0.8, 0, 0, -12], [0, 0.9, 0, -14], [0, 0, 2.5, 30], [0, 0, 0, 1]])
SHAPE = (19, 15, 6)


def ras(affine=LPS):
    return np.diag([-1.0, -1, 1, 1]) @ affine


def two_organs(shape=SHAPE):
    """Neither is symmetric, so a flip shows."""
    mask = np.zeros(shape, np.uint8)
    mask[2:8, 3:11, 1:4], mask[4:6, 5:7, 2] = 1, 0
    mask[11:14, 2:5, 3:6] = mask[15:17, 9:12, 0] = 2
    return mask


def ct(seed=0, mask=None):
    mask = two_organs() if mask is None else mask
    noise = np.random.default_rng(seed).integers(-400, -300, mask.shape)
    return (noise + 200 * mask.astype(int)).astype(np.int16)


def item(**fields):
    data = Dataset()
    for key, value in fields.items():
        setattr(data, key, value)
    return data


def _uid(*parts):
    return uid.generate_uid("2.25.", [repr(parts)])[:44]


def _numbers(values, digits=5):
    return np.round(values, digits).ravel().tolist()


def _pixels(frames, bits=16):
    stack = np.stack([frame.T for frame in frames])
    content = (
        np.packbits(stack, bitorder="little")
        if bits == 1
        else stack.astype({8: "u1", 16: "<i2"}[bits])
    )
    return {
        "Rows": stack.shape[1],
        "Columns": stack.shape[2],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": bits,
        "BitsStored": bits,
        "HighBit": bits - 1,
        "PixelRepresentation": int(bits == 16),
        "PixelData": content.tobytes(),
    }


def outlines(inside):
    """For each closed outline of a boolean volume, rows of voxel coordinates."""
    for z in np.flatnonzero(inside.any(axis=(0, 1))):
        plane = np.pad(inside[:, :, z].T.astype(float), 1)
        for line in contourpy.contour_generator(z=plane).lines(0.5):
            yield np.column_stack([line[:-1] - 1, np.full(len(line) - 1, z)])


@dataclass
class Series:
    """Its UIDs follow from the patient, the study and the number."""

    patient: int = 0
    study: int = 0
    number: int = 1
    modality: str = "CT"
    affine: np.ndarray = field(default_factory=LPS.copy)

    @property
    def series_uid(self):
        return _uid(self.patient, self.study, self.number)

    @property
    def frame(self):
        return _uid("frame", self.patient, self.study)

    def write(self, path, kind, **fields):
        data = item(
            SOPClassUID=kind,
            SOPInstanceUID=_uid(str(path)),
            Modality=self.modality,
            PatientName=f"Secretname{self.patient}^Given",
            PatientID=f"MRN7700{self.patient}",
            PatientBirthDate="19530607",
            PatientSex="O",
            StudyDate="20210304",
            StudyTime="101010",
            StudyID="1",
            AccessionNumber="ACC99881",
            StudyInstanceUID=_uid(self.patient, self.study),
            SeriesInstanceUID=self.series_uid,
            SeriesNumber=self.number,
            FrameOfReferenceUID=self.frame,
        )
        data.update(item(**fields))
        data.file_meta = FileMetaDataset()
        is_long = (
            kind == uid.RTStructureSetStorage
        )  # An explicit length cannot hold a long contour.
        data.file_meta.TransferSyntaxUID = (
            uid.ImplicitVRLittleEndian if is_long else uid.ExplicitVRLittleEndian
        )
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        data.save_as(path, enforce_file_format=True)
        return str(path)

    def _place(self, z, digits=5):
        return {"ImagePositionPatient": _numbers((self.affine @ [0, 0, z, 1])[:3], digits)}

    def _plane(self):
        spacing = np.linalg.norm(self.affine[:3, :3], axis=0)
        cosines = {"ImageOrientationPatient": _numbers((self.affine[:3, :2] / spacing[:2]).T, 7)}
        return cosines, {
            "PixelSpacing": _numbers(spacing[1::-1], 7),
            "SliceThickness": _numbers(spacing)[2],
        }

    def slices(self, folder, voxels, name="{z}.dcm", **fields):
        cosines, measures = self._plane()
        for z in range(voxels.shape[2]):
            tags = _pixels([voxels[:, :, z]]) | self._place(z) | cosines | measures | fields
            # Names in another order than the positions.
            self.write(
                Path(folder, name.format(z=f"{7 * z % 1000:03}"[::-1])), uid.CTImageStorage, **tags
            )
        return str(folder)

    def multiframe(
        self,
        path,
        frames,
        places,
        groups=None,
        bits=16,
        kind=uid.EnhancedCTImageStorage,
        digits=5,
        **fields,
    ):
        cosines, measures = self._plane()
        shared = item(
            PlaneOrientationSequence=[item(**cosines)], PixelMeasuresSequence=[item(**measures)]
        )
        each = [
            item(PlanePositionSequence=[item(**self._place(z, digits))], **more)
            for z, more in zip(places, groups or [{}] * len(places), strict=True)
        ]
        groups = {
            "SharedFunctionalGroupsSequence": [shared],
            "PerFrameFunctionalGroupsSequence": each,
        }
        return self.write(
            path, kind, NumberOfFrames=len(frames), **groups, **_pixels(frames, bits), **fields
        )

    def localiser(self, path):
        cosines = {"ImageOrientationPatient": [1, 0, 0, 0, 0, -1], "PixelSpacing": [1, 1]}
        kinds = ["ORIGINAL", "PRIMARY", "LOCALIZER"]
        return self.write(
            path,
            uid.CTImageStorage,
            ImageType=kinds,
            **cosines,
            **self._place(0),
            **_pixels([ct()[..., 0]]),
        )

    def dose(self, path):
        return self.write(
            path,
            uid.RTDoseStorage,
            Modality="RTDOSE",
            SeriesInstanceUID=_uid(str(path)),
            **_pixels([ct()[..., 0]]),
        )

    def rtstruct(self, path, structures, refers=True):
        """Each structure is a boolean volume, or a list of (geometric type, voxel coordinates)."""
        rois, drawn = [], []
        for number, (name, shape) in enumerate(structures.items(), 1):
            if isinstance(shape, np.ndarray):
                shape = [("CLOSED_PLANAR", points) for points in outlines(shape)]
            contours = [
                item(
                    ContourGeometricType=kind,
                    NumberOfContourPoints=len(points),
                    ContourData=_numbers(
                        np.asarray(points) @ self.affine[:3, :3].T + self.affine[:3, 3], 3
                    ),
                )
                for kind, points in shape
            ]
            rois.append(
                item(ROINumber=number, ROIName=name, ReferencedFrameOfReferenceUID=self.frame)
            )
            drawn.append(item(ReferencedROINumber=number, ContourSequence=contours))
        study = item(RTReferencedSeriesSequence=[item(SeriesInstanceUID=self.series_uid)])
        frame = item(FrameOfReferenceUID=self.frame, RTReferencedStudySequence=[study] * refers)
        return self.write(
            path,
            uid.RTStructureSetStorage,
            SpecificCharacterSet="ISO_IR 192",
            Modality="RTSTRUCT",
            SeriesInstanceUID=_uid(str(path)),
            ReferencedFrameOfReferenceSequence=[frame],
            StructureSetROISequence=rois,
            ROIContourSequence=drawn,
        )

    def seg(self, path, structures):
        """Binary, without its empty frames, and the last slice first."""
        masks = dict(enumerate(structures.values(), 1))
        found = [
            (n, z) for n, one in masks.items() for z in np.flatnonzero(one.any(axis=(0, 1)))[::-1]
        ]
        return self.multiframe(
            path,
            [masks[n][:, :, z] for n, z in found],
            [z for _, z in found],
            [
                {"SegmentIdentificationSequence": [item(ReferencedSegmentNumber=n)]}
                for n, _ in found
            ],
            bits=1,
            kind=uid.SegmentationStorage,
            Modality="SEG",
            SegmentationType="BINARY",
            SeriesInstanceUID=_uid(str(path)),
            ReferencedSeriesSequence=[item(SeriesInstanceUID=self.series_uid)],
            SegmentSequence=[
                item(SegmentNumber=n, SegmentLabel=name) for n, name in enumerate(structures, 1)
            ],
        )


def highdicom_seg(path, folder, mask, names, kind):
    """A SEG of a numbered mask, as another library writes it."""
    import highdicom
    from pydicom.sr.codedict import codes

    sources = sorted(
        map(pydicom.dcmread, Path(folder).iterdir()), key=lambda one: one.ImagePositionPatient[2]
    )
    segments = [
        highdicom.seg.SegmentDescription(n, name, codes.SCT.Organ, codes.SCT.Liver, "MANUAL")
        for n, name in enumerate(names, 1)
    ]
    pixels = mask.T
    if kind == "FRACTIONAL":
        pixels = np.stack([np.where(pixels == n, 0.6, 0.3) for n in range(1, len(names) + 1)], -1)
    maker = ["maker", "model", "1", "1"]
    highdicom.seg.Segmentation(
        sources, pixels, kind, segments, _uid("s"), 9, _uid("i"), 1, *maker
    ).save_as(path)
    return str(path)


def nrrd(path, voxels, segments=(), corner=(0, 0, 0)):
    """`segments` are (name, value, layer), as Slicer writes them. A fourth axis is the layer."""
    image = sitk.GetImageFromArray(np.swapaxes(voxels, 0, 2), isVector=voxels.ndim == 4)
    image.SetSpacing(np.diag(LPS)[:3].tolist())
    image.SetOrigin((LPS @ [*corner, 1])[:3].tolist())
    for index, (name, value, layer) in enumerate(segments):
        for key, text in (("Name", name), ("LabelValue", value), ("Layer", layer)):
            image.SetMetaData(f"Segment{index}_{key}", str(text))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(image, str(path))
    return str(path)


def planned_case(folder, patient, structures=None, study=0, mask=None):
    """A CT series and its RTSTRUCT, under names that say nothing."""
    series, mask = Series(patient, study), two_organs() if mask is None else mask
    series.slices(folder / "S1", ct(10 * patient + study, mask), "IM{z}")
    series.rtstruct(folder / "S2/IM0", structures or {"Liver": mask == 1, "GTV": mask == 2})
    return series
