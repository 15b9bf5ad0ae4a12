"""Cases are accepted or rejected, and given to folds and shards."""
