"""A loaded case becomes the voxels that the network sees, and its answer goes back."""
