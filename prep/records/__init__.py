"""Step 5: records, the shards that hold them, and the manifest that indexes those."""
