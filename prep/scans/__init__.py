"""A file in any format becomes a scan: checked voxels on a grid."""
