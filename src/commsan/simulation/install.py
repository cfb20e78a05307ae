"""Stands in for the GPUs in a process that has just imported torch and started the recorder."""

from __future__ import annotations

import sys

from . import step_limit
from .launch import hooks as launch


def install() -> None:
    if hasattr(sys, "_commsan_simulation"):
        return
    sys._commsan_simulation = True  # type: ignore[attr-defined]
    step_limit.install()
    from .nccl import binding as nccl

    nccl.install_for_dry_run()
    launch.after_torch()
