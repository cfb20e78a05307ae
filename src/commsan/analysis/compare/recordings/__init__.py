"""Compares the operations that two runs recorded."""
