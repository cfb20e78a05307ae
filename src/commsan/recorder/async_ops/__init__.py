"""Follows asynchronous operations and their buffers from their issue to their wait."""
