"""Measures on two masks. Validation, clean-up and `evaluate` all use them."""
