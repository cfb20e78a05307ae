"""Reads a job's logs into events."""
