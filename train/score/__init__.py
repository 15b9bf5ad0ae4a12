"""Step 4: masks are scored against the truth, on each scan's own grid."""
