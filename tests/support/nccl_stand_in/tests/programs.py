"""Three ranks on the stand-in. Each function returns what its rank saw, and the job stores it.

Ranks take turns through a Gloo group, so that no outcome depends on timing.
"""

import json
import pickle
import sys
import threading
from datetime import timedelta

import nccl_stand_in
import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as native
from torch.distributed.device_mesh import init_device_mesh

CUDA = torch.device("cuda")


def dump(**choices):
    if dist.group.WORLD._get_backend(CUDA).name() == "nccl":
        return json.loads(native._dump_nccl_trace_json(**choices))
    return json.loads(native._dump_fr_trace_json(backend="nccl2", **choices))


def refusal(call, *args, **kwargs):
    try:
        call(*args, **kwargs)
    except (RuntimeError, ValueError) as error:
        return str(error)
    return None


def like_the_real_dump(rank, gloo):
    """The calls that open the dump of real NCCL in tests/run/gpu/h200.tar.gz."""
    value = torch.ones(1024)
    dist.all_reduce(value)
    ops = [
        dist.P2POp(dist.irecv, torch.ones(10), (rank - 1) % 3),
        dist.P2POp(dist.isend, torch.ones(10), (rank + 1) % 3),
    ]
    handles = dist.batch_isend_irecv(ops)
    handles[0].wait()
    dist.broadcast(value, 1)
    dist.reduce(value, 0)
    dist.all_gather([torch.ones(n + 1) for n in range(3)], torch.ones(rank + 1))
    dist.all_gather([torch.ones(4) for _ in range(3)], torch.ones(4))
    dist.reduce_scatter_single(torch.ones(4), torch.ones(12))
    dist.all_to_all_single(torch.ones(3 * rank + 3), torch.ones(6), [rank + 1] * 3, [1, 2, 3])
    pieces = [torch.ones(1024) for _ in range(3)] if rank == 0 else None
    dist.gather(value, pieces, 0)
    dist.scatter(value, pieces, 0)
    with dist._coalescing_manager():
        dist.all_reduce(value)
        dist.all_reduce(torch.ones(3))
    dist.barrier()
    return {"handles": len(handles), "dump": dump()}


def identity(rank, gloo):
    backend = dist.group.WORLD._get_backend(CUDA)
    return {
        "names": [dist.get_backend(), backend.name(), gloo._get_backend(CUDA).name()],
        "uid": getattr(backend, "uid", None),
        "timeout": backend.options._timeout.total_seconds(),
        "threads": len(sys._current_frames()),
    }


def running_ahead(rank, gloo):
    value, options = torch.ones(1), dist.AllreduceOptions()
    options.asyncOp = False
    if rank:
        dist.barrier(gloo)
    blocking = dist.group.WORLD.allreduce([value], options)
    handle = dist.all_reduce(value, async_op=True)
    handle.wait()
    seen = {"has_handle": blocking is not None, "is_work": type(handle) is dist.Work}
    seen["was_completed"] = handle.is_completed()
    if not rank:
        dist.barrier(gloo)
    return {**seen, "value": value.item(), "is_completed": handle.is_completed()}


def reads(rank, gloo):
    def reduced():
        dist.all_reduce(value := torch.ones(2))
        return value

    copied = pickle.loads(pickle.dumps(reduced()))
    dist.all_reduce(over_gloo := reduced(), group=gloo)
    return [reduced().tolist(), reduced().numpy().tolist(), copied.tolist(), over_gloo.tolist()]


def early_read(rank, gloo):
    value = torch.ones(1)
    if rank:
        dist.barrier(gloo)
    dist.all_reduce(value, async_op=True)
    early = value.item()
    if not rank:
        dist.barrier(gloo)
    nccl_stand_in.synchronize()
    return [early, value.item()]


def messages(rank, gloo):
    values = torch.zeros(2)
    if rank == 0:
        for tag in (1, 2):
            dist.isend(torch.tensor([float(tag)]), 1, tag=tag)
    elif rank == 1:
        for tag, value in zip((2, 1), values.split(1), strict=True):
            dist.recv(value, 0, tag=tag)
    names = [None] * 3
    dist.all_gather_object(names, "x" * rank)
    return {"values": values.tolist(), "any": refusal(dist.recv, values), "objects": names}


def other_threads(rank, gloo):
    """While the main thread waits for an answer, another takes a dump and sends the question."""
    seen, value = {}, torch.zeros(1)

    def ask():
        seen["active"] = dump(onlyActive=True)["entries"][-1]["profiling_name"]
        with nccl_stand_in.stream("side"):
            dist.send(torch.ones(1), 1, group=other)

    other = dist.new_group([0, 1])
    if rank == 0:
        dist.recv(value, 1)  # they have connected, for their earlier messages
        (thread := threading.Thread(target=ask)).start()
        seen["value"] = value.item()
        thread.join()
    elif rank == 1:
        dist.recv(value, 0, group=other)
        dist.send(value + 1, 0)
    return seen


def graph(rank, gloo):
    value = torch.ones(1)
    with nccl_stand_in.capture() as captured:
        is_capturing = torch._C._cuda_isCurrentStreamCapturing()
        dist.all_reduce(value, async_op=True).wait()
    before = value.item(), len(dump()["entries"])
    for _ in range(2):
        if rank:
            captured.replay()
        else:
            dist.all_reduce(value)
    after = value.item(), len(dump()["entries"]) - before[1]
    return [is_capturing, torch._C._cuda_isCurrentStreamCapturing(), before[0], *after]


def splitting(rank, gloo):
    value, group = torch.tensor([rank + 1.0]), dist.split_group(split_ranks=[[0, 2]])
    if rank != 1:
        dist.all_reduce(value, group=group)
    dist.all_reduce(value, group=init_device_mesh("cpu", (1, 3)).get_group(1))
    return [group is None, value.item()]


def first_batch(rank, gloo):
    """Ranks 0 and 1 open a group with a batch. Tell whether rank 2 had joined when it returned."""
    group, store = dist.new_group(), gloo.get_group_store()
    must_join = not group._get_backend(CUDA)._is_initialized()
    if rank < 2:
        op = dist.irecv if rank else dist.isend
        store.add("issuing", 1)
        dist.batch_isend_irecv([dist.P2POp(op, torch.ones(1), 1 - rank, group)])[0].wait()
        had_joined = store.check(["joining"])
    elif must_join:
        store.wait(["issuing"])
        store.set("joining", "")
    if not must_join:
        dist.barrier(gloo)
    dist.barrier(group)
    return had_joined if rank < 2 else None


def timing_out(rank, gloo):
    dist.barrier()
    if rank:
        dist.barrier(gloo)  # which rank 0 joins only if it survives
        return None
    dist.group.WORLD.set_timeout(timedelta(seconds=0.2))
    value = torch.ones(4)
    error = refusal(dist.all_reduce(value, async_op=True).wait)
    value.tolist()
    dist.barrier(gloo)
    return [error, refusal(dist.all_reduce, value)]


if __name__ == "__main__":
    device = nccl_stand_in.DEVICE if "splitting" in sys.argv else None
    dist.init_process_group("nccl", timeout=timedelta(seconds=100), device_id=device)
    gloo = dist.new_group(backend="gloo")
    for name in sys.argv[1:]:
        seen = globals()[name](dist.get_rank(), gloo)
        # A file each, since long lines from several ranks would mix on a pipe.
        with open(f"{name}.{dist.get_rank()}.json", "w") as file:
            json.dump(seen, file)
        dist.barrier(gloo)
    dist.destroy_process_group()
