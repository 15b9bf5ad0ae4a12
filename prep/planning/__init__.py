"""Step 3: each case is surveyed, and the surveys decide the plan, the folds and the shards."""
