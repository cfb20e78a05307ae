"""The job in docs/images/slow.png: rank 2's loader slows down, and rank 0 saves now and then."""

import time

import torch
import torch.distributed as dist

STEPS, SLOW_FROM, SAVE_EVERY = 80, 31, 20


def load_batch(step: int) -> torch.Tensor:
    time.sleep(0.4 if dist.get_rank() == 2 and step >= SLOW_FROM else 0.15)
    return torch.randn(8, 16)


def save_checkpoint() -> None:
    time.sleep(1.2)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        model(load_batch(step)).square().mean().backward()
        optimizer.step()
        if dist.get_rank() == 0 and step % SAVE_EVERY == 0:
            save_checkpoint()
    dist.barrier()
    dist.destroy_process_group()
