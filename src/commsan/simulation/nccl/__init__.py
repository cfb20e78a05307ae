"""NCCL without a GPU, for dry runs and for commsan's tests. `binding` is its API.

This file imports nothing, since the device process does without torch.
"""
