"""Functional collectives inside a compiled function."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol


@torch.compile(backend="aot_eager", fullgraph=True)
def layer(x, weight):
    summed = funcol.all_reduce(x @ weight, "sum", dist.group.WORLD)
    return funcol.all_gather_tensor(summed.relu(), 0, dist.group.WORLD) + 1


def main():
    timeout = timedelta(seconds=int(os.environ.get("PG_TIMEOUT_S", 600)))
    dist.init_process_group("gloo", timeout=timeout)
    world = dist.get_world_size()

    for _ in range(3):
        output = layer(torch.ones(2, 4), torch.ones(4, 4))
        assert torch.equal(output, torch.full((2 * world, 4), 4.0 * world + 1))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
