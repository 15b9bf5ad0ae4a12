"""The network, its loss and its optimiser, in `keras.ops` alone, for either back end."""
