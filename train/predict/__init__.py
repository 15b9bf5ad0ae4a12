"""A trained model writes masks onto each scan's own grid."""
