"""Tells the job's code, which sees GPUs, from torch's own, which sees none."""

from __future__ import annotations

import os
import sys

import torch

TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
OWN_FOLDER = os.path.dirname(os.path.dirname(__file__)) + os.sep
_INSIDE = (TORCH_FOLDER, OWN_FOLDER, f"<{__name__.rpartition('.')[0]}")
# The tests that torch ships are written for GPUs, like any job, and so is SyncBatchNorm.
_OUTSIDE = (
    os.path.join(TORCH_FOLDER, "testing"),
    os.path.join(TORCH_FOLDER, "nn", "modules", "batchnorm.py"),
)


def is_job(file: str) -> bool:
    return not file.startswith(_INSIDE) or file.startswith(_OUTSIDE)


def caller_file() -> str:
    """Return the file that called the function which asks."""
    caller = sys._getframe(1).f_back
    return caller.f_code.co_filename if caller else ""


def is_called_by_job() -> bool:
    """Tell whether the function which asks was called from outside torch and commsan."""
    caller = sys._getframe(1).f_back
    return caller is None or is_job(caller.f_code.co_filename)
