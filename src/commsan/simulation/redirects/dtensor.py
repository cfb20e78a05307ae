"""Has DTensor make the calls that it makes on GPUs, where a mesh of CPUs gets others or none."""

from __future__ import annotations

import contextlib
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...recorder.training.patching import when_imported
from .. import gpus
from .replacing import Function, returning, wrap

_RANDOM_STATE_BYTES = 16


def install() -> None:
    when_imported("torch.distributed.tensor._collective_utils", _use_all_to_all)
    when_imported("torch.distributed.tensor._random", _track_random_state)


def _use_all_to_all(module: ModuleType) -> None:
    wrap(module, "shard_dim_alltoall", _on_gpus(_all_to_all))


def _track_random_state(module: ModuleType) -> None:
    wrap(module, "is_rng_supported_mesh", _on_gpus(returning(True)))
    wrap(module.OffsetBasedRNGTracker, "__init__", _on_gpus(_start_tracker))


def _on_gpus(replacement: Function) -> Function:
    def make(original: Function) -> Function:
        return lambda *args, **kwargs: (replacement if gpus.is_in_use() else original)(
            *args, **kwargs
        )

    return make


def _all_to_all(input: Tensor, gather_dim: int, shard_dim: int, mesh: Any, mesh_dim: int) -> Any:
    group = mesh.get_group(mesh_dim).group_name
    return torch.ops._dtensor.shard_dim_alltoall(input, gather_dim, shard_dim, group)


def _start_tracker(self: Any, device_mesh: Any, run_state_sync: bool = True) -> None:
    """The first random operator broadcasts a state to the whole world. The CPU's has no offset."""
    self._use_distribute_region = False
    self._distribute_region = returning(contextlib.nullcontext())
    if run_state_sync:
        state = torch.zeros(_RANDOM_STATE_BYTES, dtype=torch.uint8, device="cuda")
        torch.distributed.broadcast(state, 0)
