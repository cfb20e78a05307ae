"""Finds matched calls that look alike and mean different things."""
