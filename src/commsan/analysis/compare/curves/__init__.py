"""Compares the curves that two runs logged."""
