"""`train export`: a model for programs that have none of voxshard's code."""
