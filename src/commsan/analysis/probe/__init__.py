"""Explains what `commsan probe` measured."""
