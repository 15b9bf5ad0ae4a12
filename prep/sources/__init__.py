"""SOURCE, in whichever layout, becomes a list of cases. No voxel is read."""
