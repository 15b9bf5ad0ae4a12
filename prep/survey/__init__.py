"""What is measured in each case, and the cache that spares measuring it again."""
