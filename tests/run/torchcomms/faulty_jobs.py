"""Jobs on TorchComms' Gloo backend with one fault each: faulty_jobs.py FUNCTION [ROUTE]

The route is "direct", "mesh", or "mixed", in which rank 0 alone calls through the mesh.
"""

import os
import sys
import time
from datetime import timedelta

import like_ncclx
import torch
import torch.distributed as dist
import torchcomms
from torchcomms.device_mesh import init_device_mesh

CPU, RANK = torch.device("cpu"), int(os.environ["RANK"])
SUM = torchcomms.ReduceOp.SUM
ROUTE = sys.argv[2] if len(sys.argv) > 2 else "direct"
IS_DIRECT = ROUTE == "direct" or (ROUTE == "mixed" and RANK > 0)


def connect():
    comm = torchcomms.new_comm("gloo", CPU, name="main")
    comm.barrier(False)
    return comm, None if ROUTE == "direct" else init_device_mesh((comm,), ("dp",)).get_group("dp")


def all_reduce(comm, group, tensor, op="SUM"):
    if IS_DIRECT:
        comm.all_reduce(tensor, getattr(torchcomms.ReduceOp, op), False)  # direct
    else:
        dist.all_reduce(tensor, getattr(dist.ReduceOp, op), group)  # mesh


def size():
    all_reduce(*connect(), torch.ones(12 if RANK == 2 else 6))


def reduce_op():
    all_reduce(*connect(), torch.ones(6), "MAX" if RANK == 2 else "SUM")


def collective():
    comm, group = connect()
    if RANK != 2:
        all_reduce(comm, group, torch.ones(6))
    elif IS_DIRECT:
        comm.broadcast(torch.ones(6), 0, False)  # collective direct
    else:
        dist.broadcast(torch.ones(6), 0, group)  # collective mesh


def absent():
    comm, group = connect()
    if RANK == 2:
        time.sleep(600)  # absent
    all_reduce(comm, group, torch.ones(6))


def root_in_split():
    comm, _ = connect()
    part = comm.split([3, 2, 1] if RANK else [], "backwards")
    if part:
        part.broadcast(torch.ones(6), 1 if RANK == 1 else 0, False)  # root_in_split
    comm.barrier(False)


def message_dtype():
    comm, _ = connect()
    batch = comm.batch_op_create()
    batch.send(torch.ones(4, dtype=torch.int32 if RANK else torch.float32), 1 - RANK)
    batch.recv(torch.ones(4), 1 - RANK)
    batch.issue(True).wait()  # message_dtype


def crossed_waits():
    first, _ = connect()
    second = first.split([0, 1], "second")
    for comm in (second, first) if RANK else (first, second):
        handle = comm.all_reduce(torch.ones(4), SUM, True)  # crossed_waits
        handle.wait()


def raises():
    comm, group = connect()
    if RANK == 1:
        raise ValueError("bad sample")  # raises
    all_reduce(comm, group, torch.ones(6))


def times_out():
    comm, _ = connect()
    if RANK == 1:
        time.sleep(600)  # times_out
    comm.all_reduce(torch.ones(6), SUM, False, timeout=timedelta(seconds=2))


def late_for_new_comm():
    if RANK == 1:
        time.sleep(600)  # late_for_new_comm
    connect()


def named_differently():
    torchcomms.new_comm("gloo", CPU, name=f"world_{RANK}")  # named_differently


def splits_in_another_order():
    comm, _ = connect()
    for name in ("dp", "tp") if RANK else ("tp", "dp"):
        comm.split([0, 1], name)  # splits_in_another_order


def splits_after_other_splits():
    """Gloo's ranks meet under the number of splits that each has been a member of."""
    comm, _ = connect()
    comm.split([] if RANK else [0], "first")
    comm.split([0, 1], "both")


def barrier_after_some_messages():
    """Gloo's calls meet under the number of calls that each rank has made, messages included."""
    comm, _ = connect()
    if RANK < 2:
        (comm.recv if RANK else comm.send)(torch.ones(4), 1 - RANK, False)
    comm.barrier(False)


def late_for_second_dimension():
    dist.init_process_group("gloo")
    world = torchcomms.new_comm("gloo", CPU, name="world")
    dp = world.split([RANK % 2, RANK % 2 + 2], "dp")
    if RANK == 3:
        time.sleep(600)  # late_for_second_dimension
    tp = world.split([RANK // 2 * 2, RANK // 2 * 2 + 1], "tp")
    init_device_mesh((dp, tp), ("dp", "tp"), world)
    dist.barrier()


def late_for_init():
    comm, _ = connect()
    if RANK == 1:
        comm.barrier(False)  # late_for_init
    dist.init_process_group("gloo")


def through_torchs_own():
    """Under TORCH_DISTRIBUTED_USE_TORCHCOMMS."""
    dist.init_process_group("gloo")
    if RANK == 2:
        comm = dist.group.WORLD._get_backend(CPU).get_comm()
        comm.all_reduce(torch.ones(6), torchcomms.ReduceOp.MAX, False)  # through_torchs_own
    else:
        dist.all_reduce(torch.ones(6))


def late_for_torchs_mesh():
    """Under TORCH_DISTRIBUTED_USE_TORCHCOMMS."""
    dist.init_process_group("gloo")
    if RANK == 3:
        time.sleep(600)  # late_for_torchs_mesh
    dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    dist.barrier()


def left_out_of_nccls_split():
    world = like_ncclx.connect()
    if RANK == 2:
        time.sleep(600)  # left_out_of_nccls_split
    world.split([0, 1] if RANK < 2 else [], "pair")


def absent_behind_a_queue():
    world = like_ncclx.connect()
    if RANK == 2:
        time.sleep(600)  # absent_behind_a_queue
    world.all_reduce(torch.ones(6), SUM, False)
    world.all_reduce(torch.ones(6), SUM, False)
    time.sleep(600)  # as if it synchronised its device


globals()[sys.argv[1]]()
