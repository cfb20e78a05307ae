"""Explains a run from its recordings: live, at its end, or long afterwards."""
