"""All that knows TensorFlow or JAX: devices, the compiled step and the forward call."""
