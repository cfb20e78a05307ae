"""Tensors that cost nothing when large, and what is known of their values and places."""
