"""Benchmark programs. They run TensorFlow as the commands do."""

from train.startup import prefer_onednn

prefer_onednn()
