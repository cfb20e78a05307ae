"""Follows the training loop: its steps, passes and batches, and the checks that depend on them."""
