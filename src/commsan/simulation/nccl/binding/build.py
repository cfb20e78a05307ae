"""Makes torch.distributed believe that it was built with NCCL, and that there is a GPU."""

from __future__ import annotations

from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as native
from torch.distributed import device_mesh
from torch.distributed import distributed_c10d as c10d

from .backend import DEFAULT_TIMEOUT, NCCL_VERSION, Backend

_CUDA = torch.device("cuda")
_MOST_GPUS = 128  # making a group checks the index against what is known


class _View(ModuleType):
    """A module with some other attributes."""

    def __init__(self, module: ModuleType, **attributes: object) -> None:
        super().__init__(module.__name__)
        vars(self).update(attributes, _module=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._module, name)


def install() -> None:
    c10d._NCCL_AVAILABLE = True
    c10d.default_pg_nccl_timeout = DEFAULT_TIMEOUT
    # A CUDA build has the real ones, which must never be made.
    for module in (c10d, dist, native):
        module.ProcessGroupNCCL = Backend
        if hasattr(module, "ProcessGroupNCCL2"):
            module.ProcessGroupNCCL2 = Backend
    major, minor, patch = NCCL_VERSION
    torch._C._nccl_version = lambda: major << 32 | minor << 16 | patch  # logged with a failed call
    torch._C._nccl_version_suffix = lambda: b""
    # The rest of torch must see no GPU, but these check device_id and split groups only with one.
    accelerator = _View(
        torch.accelerator,
        is_available=lambda: True,
        current_accelerator=lambda check_available=False: _CUDA,
        device_count=lambda: _MOST_GPUS,
    )
    c10d.torch = device_mesh.torch = _View(torch, accelerator=accelerator)
