"""A case's scans and its mask are fetched, checked against each other and loaded on one grid."""
