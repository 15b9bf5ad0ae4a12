"""A budget and a device become a patch, a batch and a network."""
