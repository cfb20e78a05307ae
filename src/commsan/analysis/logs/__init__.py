"""Explains a job from its logs."""
