"""GPU jobs that meet NCCL's rules, or break one. The arguments name the functions to run."""

import json
import os
import sys
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
GPU = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
LARGE = 1 << 28  # a gibibyte of float32

is_made_up = sys.modules["_commsan.simulation.tensors.marks"].is_made_up


def ones(*shape, **options):
    return torch.ones(shape, device=GPU, **options)


def resident_mb():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) >> 10


def identity():
    options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
    options.config.max_ctas = 4
    group = dist.new_group(pg_options=options)
    mesh = init_device_mesh("cuda", (1, SIZE)).get_group(1)
    dist.barrier(group, device_ids=[GPU.index])
    return [
        dist.is_nccl_available(),
        dist.get_default_backend_for_device("cuda"),
        dist.get_backend(),
        dist.get_backend(mesh),
        str(group.bound_device_id),
        group._get_backend(GPU).options.config.max_ctas,
        dist.distributed_c10d._get_object_coll_device(group),
    ]


def reductions():
    scaled, tiny = ones(1), ones(1, dtype=torch.float8_e4m3fn)
    dist.all_reduce(scaled, dist._make_nccl_premul_sum(0.25))
    dist.all_reduce(tiny)
    most = functional.all_reduce(ones(1) * RANK, "max", dist.group.WORLD)
    columns = ones(2, SIZE)
    dist.all_gather(list(columns.unbind(1)), ones(2) * RANK)
    with dist._coalescing_manager(device=GPU):
        dist.all_reduce(together := ones(1))
    return [scaled.item(), tiny.float().item(), most.item(), columns.tolist(), together.item()]


def made_up_values():
    """Only rank 0 has a made-up value at first."""
    value = ones(LARGE).sum().reshape(1) if RANK == 0 else ones(1)
    dist.all_reduce(value)
    seen = [(value + 0).tolist() and is_made_up(value)]
    fresh = ones(1) * 5 if RANK == 0 else value
    dist.broadcast(fresh, 0)
    seen += [fresh.item(), is_made_up(fresh)]
    share, whole = ones(6000), torch.empty(6000 * SIZE, device=GPU)
    dist.all_gather_into_tensor(whole, share)
    dist.reduce_scatter_tensor(share, whole)
    return [*seen, is_made_up(whole), share.sum().isfinite().item(), is_made_up(share)]


def uneven_exchange():
    """Rank 0 sends little and receives much."""
    sizes = [[1, 1], [LARGE, 1]]
    sent, received = sizes[RANK], [row[RANK] for row in sizes]
    output = torch.empty(sum(received), device=GPU)
    dist.all_to_all_single(output, ones(sum(sent)), received, sent)
    torch.cuda.synchronize()
    return is_made_up(output)


def large_tensors():
    before, gloo = resident_mb(), dist.new_group(backend="gloo")
    for group, device in ((None, GPU), (gloo, "cpu")):
        large, whole = (torch.empty(n * LARGE, device=device) for n in (1, SIZE))
        dist.all_reduce(large, group=group)
        dist.all_gather_into_tensor(whole, large, group=group)
        (dist.recv if RANK else dist.send)(large, 1 - RANK, group=group)
    model = nn.parallel.DistributedDataParallel(nn.Linear(8192, 8192), process_group=gloo)
    model(torch.ones(2, 8192)).sum().backward()
    dist.all_reduce(count := torch.tensor([1]), group=gloo)
    return [resident_mb() - before < 200, is_made_up(whole), count.item()]


def objects():
    texts = [None] * SIZE
    dist.all_gather_object(texts, str(RANK) * (9 << 20))
    return [(text[0], len(text) >> 20) for text in texts]


def both_backends():
    """Objects go over Gloo in an order of their own, and a host tensor is allowed."""
    group, names = dist.new_group(backend="cpu:gloo,cuda:nccl"), [None] * SIZE
    dist.all_reduce(on_host := torch.ones(1), group=group)
    saving = threading.Thread(target=dist.all_gather_object, args=(names, RANK, group))
    if RANK:
        saving.start(), saving.join()
    dist.all_reduce(value := ones(1), group=group)
    if not RANK:
        saving.start(), saving.join()
    return [on_host.item(), value.item(), names]


def batched_receives_first():
    mine, theirs = ones(1 << 22), ones(1 << 22)
    ops = [dist.P2POp(dist.irecv, theirs, 1 - RANK), dist.P2POp(dist.isend, mine, 1 - RANK)]
    for work in dist.batch_isend_irecv(ops):
        work.wait()
    torch.cuda.synchronize()


def side_stream():
    side, value = torch.cuda.Stream(), ones(1)
    with torch.cuda.stream(side):
        dist.all_reduce(value)
    torch.cuda.current_stream().wait_event(side.record_event())
    return value.item()


def slow_rank():
    """Rank 1 computes for longer than either timeout."""
    nccl, gloo = (dist.new_group(backend=b, timeout=timedelta(seconds=2)) for b in ("nccl", "gloo"))
    dist.barrier(nccl)
    end = time.monotonic() + 3
    while RANK and time.monotonic() < end:
        pass
    dist.all_reduce(value := ones(1), group=nccl)
    dist.monitored_barrier(gloo, timedelta(seconds=1))
    dist.barrier(gloo)
    return value.item()


def host_tensor():
    dist.all_reduce(torch.ones(1))  # host_tensor


def receives_first():
    mine, theirs = ones(1 << 22), ones(1 << 22)
    for work in [dist.irecv(theirs, 1 - RANK), dist.isend(mine, 1 - RANK)]:
        work.wait()
    torch.cuda.synchronize()


def device_never_set():
    dist.all_gather_object([None] * SIZE, RANK)  # device_never_set


if __name__ == "__main__":
    if "device_never_set" in sys.argv:
        dist.init_process_group()
    else:
        torch.cuda.set_device(GPU)
        dist.init_process_group(device_id=GPU)
    for name in sys.argv[1:]:
        os.write(1, f"{json.dumps([name, RANK, globals()[name]()])}\n".encode())
    dist.destroy_process_group()
