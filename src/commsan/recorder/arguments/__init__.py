"""Checks on the tensors that one rank passes to a call. They read no values."""
