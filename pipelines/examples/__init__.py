"""Short programs on the public API, with made-up scans. Run one with `python -m`."""
