"""Augmentation on the device. It uses `keras.ops` alone, so either back end runs it."""
