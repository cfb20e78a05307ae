"""Two ranks record a library of their own, as an adapter does. Its last call differs."""

import sys
import types
from importlib import import_module

import torch
import torch.distributed as dist

calls = import_module("_commsan.recorder.libraries.calls")
handles = import_module("_commsan.recorder.libraries.handles")
adapters = import_module("_commsan.recorder.libraries.install")


def all_reduce(tensor, carry_out=lambda: None):
    ref = calls.issue(group, calls.Call("all_reduce", [tensor], [tensor], reduce_op="sum"))
    calls.run_blocking(ref, carry_out)


def refuse():
    raise ValueError("not contiguous")


class Handle:
    """A later release may take arguments that the adapter has never seen."""

    def wait(self, timeout=None):
        return timeout

    def poll(self, is_strict=False):
        return is_strict


handles.follow_class(Handle, ["wait"], "poll")
adapters.apply(adapters.Adapter("calls.missing", "a new library"), types.ModuleType("newer"))
extension = sys.modules["torchcomms._comms"] = types.ModuleType("torchcomms._comms")
extension.new_comm = lambda: None  # and none of the classes
adapters.apply(adapters.ADAPTERS[extension.__name__], extension)
dist.init_process_group("gloo")
dist.barrier()  # nothing else keeps one rank from leaving while the other still connects
rank = dist.get_rank()
if rank:
    extension.new_comm()
group = calls.declare_group("tp", [1, 0], rank, {"cpu": "mpi"}, timeout_s=30)
all_reduce(torch.ones(4))
if rank:
    all_reduce(torch.ones(9, device="meta"))
    try:
        all_reduce(torch.ones(7), refuse)
    except ValueError:
        print("refused")
handle = Handle()
handles.follow(handle, (calls.issue(group, calls.Call("barrier")),), True, False)
assert (handle.wait(timeout=3), handle.wait(4), handle.poll(True)) == (3, 4, True)
all_reduce(torch.ones(4))
all_reduce(torch.ones(5 + rank))
calls.close_group(group)
all_reduce(torch.ones(1 + rank))
dist.destroy_process_group()
