"""Two ranks beside the libraries that a test has written: unseen_libraries.py SCENARIO"""

import contextlib
import sys

import deep_ep  # isort: skip  It is the first to import torch.
import horovod.torch.mpi_ops as horovod
import nvshmem.core
import rank_program
import torch
import torch.distributed as dist
import torch.distributed._symmetric_memory as symmetric_memory
from torch.distributed.fsdp._fully_shard import _fsdp_collectives as fsdp

TORCHS_RENDEZVOUS = torch._C._distributed_c10d._SymmetricMemory.rendezvous


def rendezvous(tensor, group):
    """torch has symmetric memory only on a GPU. Here, bytes stand for it."""
    return object() if tensor.dtype == torch.uint8 else TORCHS_RENDEZVOUS(tensor, group)


def only_imports(rank):
    import nixl._api  # noqa: F401

    with contextlib.suppress(RuntimeError):
        symmetric_memory.rendezvous(torch.ones(2), dist.group.WORLD)
    with contextlib.suppress(ValueError):
        deep_ep.Buffer(None)
    if hasattr(fsdp, "SymmMemAllGather"):
        gathered, own = (torch.ones(size, dtype=torch.uint8) for size in (4, 2))
        fsdp.SymmMemAllGather.__call__(None, gathered, own, dist.group.WORLD)
    rank_program.cycle(rank)


def uses(rank):
    import nixl._api

    if rank == 1:
        assert deep_ep.Buffer(group="ep").group == "ep"
        nixl._api.nixl_agent()
        horovod.init()
        nvshmem.core.init()
        symmetric_memory.rendezvous(torch.ones(2, dtype=torch.uint8), dist.group.WORLD)
    rank_program.cycle(rank)


torch._C._distributed_c10d._SymmetricMemory.rendezvous = staticmethod(rendezvous)
setattr(rank_program, sys.argv[1], globals()[sys.argv[1]])
rank_program.launch(sys.argv[1], 2, range(2))
