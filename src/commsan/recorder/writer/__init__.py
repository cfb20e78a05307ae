"""Writes a rank's records to its ring buffer. It needs no torch."""
