"""A mask becomes a file that viewers and planning systems open, with named segments."""
