"""Finds bad values, bad names, conflicts and known bugs in a job's settings."""
