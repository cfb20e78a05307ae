"""The profiler plugin that NCCL loads, in `c/`, and what the Python recorder adds to it."""
