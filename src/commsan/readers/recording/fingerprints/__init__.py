"""Reads the fingerprints in a recording."""
