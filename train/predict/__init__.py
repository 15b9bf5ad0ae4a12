"""Step 3: a trained model writes masks onto each scan's own grid."""
