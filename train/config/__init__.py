"""What a run was asked for, what was settled, and the folder that holds both."""
