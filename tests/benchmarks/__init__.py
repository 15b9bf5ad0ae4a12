"""Benchmark programs. They run TensorFlow as the commands do."""

from train.backend.startup import prefer_onednn

prefer_onednn()
