"""Stands in for the GPUs in a process that has just imported torch and started the recorder."""

from __future__ import annotations

import sys

from . import step_limit
from .launch import hooks as launch


def install() -> None:
    if hasattr(sys, "_commsan_simulation"):
        return
    sys._commsan_simulation = True  # type: ignore[attr-defined]
    from .nccl import binding as nccl
    from .redirects import install as redirects
    from .tensors import kernels

    kernels.install()
    redirects.install()
    step_limit.install()
    nccl.install_for_dry_run()
    launch.after_torch()
