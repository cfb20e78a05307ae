"""Tells which files belong to which job, where one folder holds several."""
