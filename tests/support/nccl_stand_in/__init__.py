"""A stand-in for NCCL that runs on CPU tensors, with the host-side behaviour of torch's backends.

Run an unchanged program on it through the fault suite's launcher:

    NCCL_STAND_IN=nccl2 python tests/run/faults/launch.py RANKS PORT SCRIPT

or under any other launcher, with this package's folder on PYTHONPATH:

    NCCL_STAND_IN=nccl2 torchrun --nproc-per-node 2 -m nccl_stand_in SCRIPT

or call `install` in the program, before any group is made or any thread is started:

    import nccl_stand_in

    nccl_stand_in.install("nccl")  # or "nccl2"; under the launcher, a second call does nothing
    dist.init_process_group("nccl")  # device_id=nccl_stand_in.DEVICE connects at once
    dist.all_reduce(value)  # only queues the work
    value.item()  # blocks, as any use of a pending result does
    nccl_stand_in.synchronize()  # blocks as torch.cuda.synchronize() would

    with nccl_stand_in.stream("side"):  # this thread's current stream; all share one by default
        dist.send(value, 1)
    with nccl_stand_in.capture() as graph:
        dist.all_reduce(value)
    graph.replay()

The default group is the stand-in's even if it asks for "gloo". A later group that asks for "gloo"
by name is real Gloo. "nccl" is ProcessGroupNCCL as in torch 2.9 to 2.14. "nccl2" is torch 2.16's:
it always connects as a group is made, unless `pg_options=nccl_stand_in.Options(lazy_init=True)`.

docs/nccl-stand-in.md lists its variables, and what is and is not modelled.
"""

from typing import Any

__all__ = ["DEVICE", "Options", "capture", "install", "stream", "synchronize"]


def __getattr__(name: str) -> Any:
    """Import torch only on demand."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from . import api

    return getattr(api, name)
