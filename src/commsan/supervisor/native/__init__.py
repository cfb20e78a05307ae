"""Builds the native recorder and NCCL's plugin, outside the ranks."""
