"""Step 2: the files of one case become checked arrays on one RAS grid."""
