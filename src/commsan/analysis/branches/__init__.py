"""Finds, in the job's source, the `if`, loop or `except` that sent ranks different ways."""
