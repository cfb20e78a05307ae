"""Combinations of versions and settings that are known to go wrong."""
