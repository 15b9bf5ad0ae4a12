"""Annotations, in any format, become checked masks."""
