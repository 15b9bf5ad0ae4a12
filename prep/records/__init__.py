"""Records, and the shards that hold them."""
