"""The network, its loss and the augmentation.

They use `keras.ops` alone, so any back end runs them.
"""
