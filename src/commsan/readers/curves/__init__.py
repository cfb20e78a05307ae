"""Reads a run's loss curves and settings from its logs."""
