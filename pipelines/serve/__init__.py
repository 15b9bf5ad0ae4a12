"""`voxshard serve`: a model as a DICOM node, and behind MONAI Label's protocol."""
