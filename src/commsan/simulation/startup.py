"""Runs as each Python of a dry run starts, before the job has imported anything."""

from __future__ import annotations

import os

from .launch import hooks as launch

_VARIABLES = {
    # Compiled code would pass by the redirects, and its kernels need a GPU.
    "TORCHDYNAMO_DISABLE": "1",
    "PYTORCH_JIT": "0",
    "USE_HUB_KERNELS": "NO",  # those that transformers would download
    # Ranks outnumber cores, and a pool of threads does not survive a fork.
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "MKL_NUM_THREADS": "1",
}


def start() -> None:
    os.environ.update(_VARIABLES)
    launch.at_start()
