"""Finds corrupted data, and where NaN began, in one run's fingerprints."""
