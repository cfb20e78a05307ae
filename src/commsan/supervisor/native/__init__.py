"""Builds the native recorder's library for the job's Python and torch, outside the ranks."""
