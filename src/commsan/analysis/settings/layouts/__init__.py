"""Applies the rules of `knowledge.layouts` to a launch."""
