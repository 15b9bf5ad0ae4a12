"""`train evaluate`: any tool's masks against the truth. Nothing here imports TensorFlow."""
