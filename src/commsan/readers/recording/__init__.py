"""Reads the recordings that `commsan run` makes."""
