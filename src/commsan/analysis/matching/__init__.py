"""Pairs the ranks' operations, and finds those on which they disagree."""
