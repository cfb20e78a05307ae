"""Explains a job from snapshots, RAS reports and stack dumps."""
