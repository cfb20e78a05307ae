"""Correct training loops that use what only a GPU has. The arguments name them."""

import gc
import os
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, DistributedSampler


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)).cuda()


def batches(count=6):
    torch.manual_seed(dist.get_rank() + 1)
    return torch.randn(count, 8, 32, device="cuda")


def step(forward, optimizer, batch):
    optimizer.zero_grad()
    loss = forward(batch).float().square().mean()
    loss.backward()
    optimizer.step()
    return loss.detach()


def train(model, forward=None):
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    return [step(forward or model, optimizer, batch).clone() for batch in batches()][-1]


def scaled_and_pinned():
    model, data = DDP(network()), torch.randn(64, 32)
    sampler = DistributedSampler(data)
    loader = DataLoader(data, 8, sampler=sampler, num_workers=1, pin_memory=True)
    optimizer, scaler = torch.optim.AdamW(model.parameters(), fused=True), torch.amp.GradScaler()
    for epoch in range(2):
        sampler.set_epoch(epoch)
        for batch in loader:
            optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = model(batch.cuda(non_blocking=True)).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
    return loss


def fsdp1():
    return train(FullyShardedDataParallel(network(), use_orig_params=True))


def fsdp2_recomputed():
    model, policy = network(), MixedPrecisionPolicy(torch.bfloat16, torch.float32)
    for module in (model[0], model[2], model):
        fully_shard(module, mp_policy=policy)
    return train(model, lambda batch: checkpoint(model, batch, use_reentrant=False))


def ordered_by_events():
    """The job's own stream and events order what no handle does."""
    side, total = torch.cuda.Stream(), torch.zeros(8, 32, device="cuda")
    for batch in batches():
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            dist.all_reduce(batch)
        torch.cuda.current_stream().wait_event(side.record_event())
        total += batch
    return total.sum()


def graphed():
    side, (batch, *rest) = torch.cuda.Stream(), batches()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        model = DDP(network())
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(11):  # DDP times its first ten steps, which a capture forbids
            step(model, optimizer, batch)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        loss = step(model, optimizer, batch)
    for each in rest:
        batch.copy_(each)
        graph.replay()
    return loss.cpu()


def compiled():
    torch._dynamo.config.error_on_recompile = True
    return train(torch.compile(DDP(network()), mode="reduce-overhead"))


if __name__ == "__main__":
    dist.init_process_group("nccl")
    for name in sys.argv[1:]:
        os.write(1, f"result {name} {dist.get_rank()} {globals()[name]().item().hex()}\n".encode())
        gc.collect()  # NCCL keeps a communicator for as long as a graph uses it
        dist.barrier()
    dist.destroy_process_group()
