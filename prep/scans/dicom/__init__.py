"""DICOM files, through pydicom. It is imported on demand, as that takes a third of a second."""
