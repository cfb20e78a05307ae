"""Reads the files that launch a job, and never runs them."""
