"""The training run: its loop, checkpoints, curves and validation."""
