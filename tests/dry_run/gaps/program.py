"""GPU programs, one to a function, that read made-up values or end for want of something."""

import ctypes
import os
import sys
import traceback

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record


def routed(x, rank, world):
    """Tokens go to experts, by counts that are computed from large tensors."""
    expert = (x @ torch.randn(512, world, device="cuda")).argmax(-1)
    sends = torch.bincount(expert, minlength=world)
    takes = torch.empty_like(sends)
    dist.all_to_all_single(takes, sends)
    out = x.new_empty(int(takes.sum()), 512)
    dist.all_to_all_single(out, x[expert.argsort()], takes.tolist(), sends.tolist())


def routed_by_sums(x, rank, world):
    """Here the counts are sums of a large tensor, and so do not add up to the tokens."""
    sends = torch.softmax(x[:, :world], -1).round().sum(0).long()
    takes = torch.empty_like(sends)
    dist.all_to_all_single(takes, sends)
    out = x.new_empty(int(takes.sum()), 512)
    dist.all_to_all_single(out, x, takes.tolist(), sends.tolist())  # routed_by_sums


def healthy(x, rank, world):
    layer = torch.nn.Linear(512, 512, device="cuda")
    torch.nn.init.trunc_normal_(layer.weight)
    optimizer, scaler = torch.optim.SGD(layer.parameters(), lr=0.1), torch.amp.GradScaler()
    loss = layer(x).square().mean()
    scaler.scale(loss).backward()
    scaler.step(optimizer)  # branch
    if rank == 0:
        print(loss, f"{loss:.2f}", loss.item())
    mean = (loss / world).clone() if world > 1 else loss  # this computes, and reads nothing
    torch.ones(2, device="cuda").masked_fill_(x[0, :2] > 0, mean.detach()) if rank else None
    if not torch.isfinite(x).all():  # branch
        raise FloatingPointError("NaN in the input")
    if loss.item() < 10:  # spike
        dist.all_reduce(x)
    routed(x, rank, world)


def self_test(x, rank, world):
    ones = torch.ones(1 << 20, device="cuda")
    dist.all_reduce(ones)
    assert ones[0].item() == world  # self_test


def checked_by_torch(x, rank, world):
    total = torch.ones_like(x).sum()
    torch.testing.assert_close(total, torch.full_like(total, x.numel()))  # checked_by_torch


def refused_by_an_operator(x, rank, world):
    table = torch.nn.Embedding(4, 4, device="cuda")
    table((x.mean() + 50).long())  # refused_by_an_operator


def masked(x, rank, world):
    chosen = torch.ones(4, device="cuda")[x[0, :4] > 50]
    chosen.view(2, 2)  # masked


def parted(x, rank, world):
    spike = x.square().mean().item() + 100 * rank > 50
    if not spike:  # parted
        dist.all_reduce(x)
    dist.broadcast(x, 0)


def gives_up(x, rank, world):
    if rank == 1 and x.mean() < 50:
        sys.exit(2)  # gives_up


@record
def lacks_a_package(x, rank, world):
    try:
        import a_package_of_the_cluster  # noqa: F401  # lacks_a_package
    except ImportError as error:
        raise RuntimeError("cannot build the model") from error


def lacks_data(x, rank, world):
    try:
        if rank == 1:
            open("shard-1.bin").close()  # lacks_data
    except OSError:
        sys.exit(1)


def own_bug(x, rank, world):
    for step in range(3):
        loss = x.mean()
        print(loss.item())
        if rank == 1 and step == 2:
            loss + x[0] + x[:, 0]  # own_bug


def bug_in_a_library(x, rank, world):
    torch.nn.Linear(3, 3, device="cuda")(x)  # bug_in_a_library


def own_mismatch(x, rank, world):
    metrics = torch.tensor([x.mean().item()] * (1 + rank), device="cuda")
    dist.all_reduce(metrics)  # own_mismatch


def host_tensor(x, rank, world):
    total = torch.tensor(x.sum().item())
    dist.all_reduce(total)  # host_tensor


def both_receive_first(x, rank, world):
    print(x.mean().item())
    received = torch.empty_like(x)
    works = [dist.irecv(received, 1 - rank), dist.isend(x, 1 - rank)]  # both_receive_first
    for work in works:
        work.wait()
    print(received.mean().item())


def uneven_by_value(x, rank, world):
    kept = x[: int(x.mean()) + rank].clone()
    dist.all_reduce(kept)  # uneven_by_value


def unknown_property(x, rank, world):
    print(torch.cuda.get_device_properties(rank).a_new_property)  # unknown_property


def prints_and_returns(x, rank, world):
    try:
        open("settings.json").close()  # prints_and_returns
    except OSError:
        traceback.print_exc()
    sys.exit(1)


def swallows(x, rank, world):
    try:
        dist.barrier()
        {}["loss"]  # swallows
    except Exception as error:
        print("training failed:", error)
    sys.exit(dist.destroy_process_group())


def swallows_on_one_rank(x, rank, world):
    try:
        dist.barrier()
        if rank == 1:
            open("shard-1.bin").close()  # swallows_on_one_rank
        dist.barrier()
    except Exception:
        traceback.print_exc()
    sys.exit(dist.destroy_process_group())


def leaves_a_call_queued(x, rank, world):
    if rank == 0:
        dist.all_reduce(x)  # leaves_a_call_queued
    sys.exit()


def own_crash(x, rank, world):
    if rank == 1:
        ctypes.string_at(0)  # own_crash


def crash_in_an_operator(x, rank, world):
    if rank == 1:
        nowhere = torch.frombuffer((ctypes.c_float * 4).from_address(8), dtype=torch.float32)
        nowhere.add_(1)  # crash_in_an_operator


def main(rank, world, name):
    dist.init_process_group("nccl", rank=rank, world_size=world)
    torch.cuda.set_device(rank)
    dist.barrier()
    globals()[name](torch.randn(4096, 512, device="cuda"), rank, world)
    dist.barrier()
    dist.destroy_process_group()


def before_its_group(rank, world, name):
    open("settings.json").close()  # before_its_group


if __name__ == "__main__":
    if "RANK" in os.environ:
        main(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), sys.argv[1])
    else:
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=sys.argv[2])
        start = before_its_group if sys.argv[1] == "before_its_group" else main
        torch.multiprocessing.spawn(start, (2, sys.argv[1]), nprocs=2)
