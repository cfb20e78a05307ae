"""Decides the root cause, for every source of evidence, and what to do about it."""
