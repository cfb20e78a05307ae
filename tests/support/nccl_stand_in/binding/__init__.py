"""Puts the model behind torch.distributed. It uses private parts of torch 2.13."""

from __future__ import annotations

import os

from ..model.settings import GENERATIONS
from . import dumps, frames, graphs, groups, handles, kernels, reads
from .backend import Options
from .graphs import capture
from .groups import DEVICE
from .host import host, stream, synchronize

__all__ = ["DEVICE", "Options", "capture", "install", "stream", "synchronize"]


def install(generation: str | None = None) -> None:
    """Stand in for "nccl" or "nccl2". The default is NCCL_STAND_IN's value, or else "nccl"."""
    if host.is_installed:
        if generation not in (None, host.generation.name):
            raise RuntimeError(f"{host.generation.name} is already installed")
        return
    generation = generation or os.environ.get("NCCL_STAND_IN") or "nccl"
    if generation not in GENERATIONS:
        raise ValueError(f"{generation!r} is not one of {', '.join(GENERATIONS)}")
    frames.disguise()
    host.install(GENERATIONS[generation])
    for part in (reads, kernels, handles, groups, dumps, graphs):
        part.install()
