"""Puts the model behind torch.distributed, through private parts of torch.

Streams go by name, and each thread has a current one. All the functions that wait or order do
nothing while this process has no call in flight.
"""

from __future__ import annotations

import os

from torch.distributed import distributed_c10d as c10d

from ..model.settings import NCCL, NCCL2, Generation
from . import build, dumps, gloo, graphs, groups, handles, kernels, objects, reductions
from .graphs import capture
from .host import host
from .streams import (
    current_stream,
    is_done,
    record_event,
    set_stream,
    settle,
    synchronize,
    synchronize_event,
    synchronize_stream,
    wait_event,
)

__all__ = [
    "capture",
    "current_stream",
    "install",
    "install_for_dry_run",
    "is_done",
    "record_event",
    "set_stream",
    "settle",
    "synchronize",
    "synchronize_event",
    "synchronize_stream",
    "wait_event",
]


def install(generation: Generation, is_dry_run: bool = False) -> None:
    host.install(generation, is_dry_run)
    for part in (build, reductions, kernels, handles, groups, dumps, graphs):
        part.install()


def install_for_dry_run() -> None:
    """Stand in for the backend that "nccl" means in this release of torch."""
    is_nccl2 = hasattr(c10d, "_register_builtin_nccl_legacy_backend")
    gloo.install()
    install(NCCL2 if is_nccl2 and os.environ.get("TORCH_DIST_USE_NCCL2") != "0" else NCCL, True)
    objects.install()
