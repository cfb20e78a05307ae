"""Jobs that a dry run has to end. The first argument names one."""

import itertools
import os
import sys
import time

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel


def training(model, last=None):
    """Yield each step's number once the optimizer has stepped."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in itertools.islice(itertools.count(1), last):
        model(torch.ones(2, 4, device="cuda")).sum().backward()
        optimizer.step()
        yield step


def ddp():
    return DistributedDataParallel(torch.nn.Linear(4, 4).cuda())


def endless(rank):
    for step in training(ddp()):
        dist.all_reduce(torch.ones(1, device="cuda"))
        os.write(1, f"rank {rank} logged step {step}\n".encode())


def two_optimizers(rank):
    first, second = (torch.nn.Linear(4, 4).cuda() for _ in range(2))
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in (first, second)]
    while True:
        for number, model in enumerate((first, second)):
            model(torch.ones(2, 4, device="cuda")).sum().backward()
            dist.all_reduce(torch.ones(1 + number * rank, device="cuda"))
            optimizers[number].step()


def logs_on_one_rank(rank):
    for step in training(ddp()):
        if step == 2 and rank == 0:
            dist.recv(torch.ones(1, device="cuda"), 1)  # nothing sends it


def hangs_on_the_device(rank):
    """No host ever waits, as nothing reads a result."""
    groups = [dist.new_group(), dist.new_group()]
    for step in training(torch.nn.Linear(4, 4).cuda()):
        for group in groups[::-1] if step == 2 and rank else groups:
            dist.all_reduce(torch.empty(1 << 20, device="cuda"), group=group)


def prefetches(rank):
    groups = [dist.new_group(), dist.new_group()]  # one for each direction

    def post(call, group):
        op = dist.P2POp(call, torch.ones(1, device="cuda"), 1 - rank, group)
        return dist.batch_isend_irecv([op])[0]

    for group in groups:
        dist.barrier(group)
    receive = post(dist.irecv, groups[rank])
    for _ in training(torch.nn.Linear(4, 4).cuda()):
        post(dist.isend, groups[1 - rank]).wait()
        receive.wait()
        receive = post(dist.irecv, groups[rank])


def pipeline(rank):
    model = torch.nn.Linear(4, 4).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    while True:
        passed = torch.ones(2, 4, device="cuda")
        if rank:
            dist.recv(passed, 0)
            model(passed.requires_grad_()).sum().backward()
            dist.send(passed.grad, 0)
        else:
            output = model(passed)
            dist.send(output.detach(), 1)
            dist.recv(gradient := torch.empty(2, 4, device="cuda"), 1)
            output.backward(gradient)
        optimizer.step()


def serves_without_optimizer(rank):
    while rank == 1:
        dist.recv(torch.ones(1, device="cuda"), 0)
    for _ in training(torch.nn.Linear(4, 4).cuda()):
        dist.send(torch.ones(1, device="cuda"), 1)


def overflows_in_every_step(rank):
    import deepspeed

    model = torch.nn.Linear(4, 4)
    config = {"train_micro_batch_size_per_gpu": 2, "fp16": {"enabled": True, "loss_scale": 1}}
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    while True:
        engine.backward(engine(torch.ones(2, 4).cuda().half()).sum() * float("inf"))
        engine.step()


def meets_a_gap(rank):
    from _commsan.simulation.ending import end_with_gap

    for step in training(ddp()):
        if step == 2 and rank == 1:
            try:
                end_with_gap("this kernel needs a GPU", "Turn it off.")  # gap
            finally:
                dist.barrier()


def waits_for_a_signal(rank, pause=time.sleep):
    for _ in training(ddp(), 2):
        pass
    os.write(2, f"rank {rank} is ready\n".encode())
    while rank:
        pause(1)
    try:
        dist.barrier()
    finally:
        dist.all_reduce(torch.ones(1, device="cuda"))


def computes_for_ever(rank):
    waits_for_a_signal(rank, pause=abs)


if __name__ == "__main__":
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    globals()[sys.argv[1]](dist.get_rank())
    dist.destroy_process_group()
