"""Step 1: records become batches of patches, with `tf.data`."""
