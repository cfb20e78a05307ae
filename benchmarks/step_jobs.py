"""The jobs that `step.py` times. A rank takes as many steps as it is told to, and then waits.

torchrun step_jobs.py SOCKET torchtitan|ddp|gpu [TORCHTITAN ARGUMENTS]
"""

import os
import runpy
import sys
import time
from multiprocessing.connection import Client
from pathlib import Path

TITAN = Path(__file__).parents[1] / "tests" / "run" / "frameworks" / "jobs" / "titan_llama.py"


class Turns:
    """Reports the wall time and the processor time, of all threads, that each turn took."""

    def __init__(self, address):
        self._benchmark, self._left, self._began = Client(address), 1, (0.0, 0.0)

    def goes_on(self):
        """Call it after each step."""
        self._left -= 1
        if not self._left:
            wall, cpu = self._began
            self._benchmark.send((time.perf_counter() - wall, time.process_time() - cpu))
            self._left = self._benchmark.recv()
            self._began = time.perf_counter(), time.process_time()
        return self._left > 0


def torchtitan(turns, arguments):
    runpy.run_path(str(TITAN))  # without training, it makes torchtitan fit to import
    from torchtitan.train import Trainer

    Trainer.should_continue_training = lambda trainer: not trainer.step or turns.goes_on()
    sys.argv = [str(TITAN), "--training.steps", "100000", *arguments]
    runpy.run_path(str(TITAN), run_name="__main__")


def ddp(turns, arguments):
    import torch
    import torch.distributed as dist
    from torch import nn
    from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(16384, 256), torch.randint(256, (16384,)))
    sampler = DistributedSampler(data)
    loader = DataLoader(data, batch_size=32, sampler=sampler)
    layers = (each for _ in range(5) for each in (nn.Linear(256, 256), nn.GELU()))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for epoch in range(100_000):
        sampler.set_epoch(epoch)
        for inputs, targets in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
            if not turns.goes_on():
                dist.destroy_process_group()
                return


def gpu(turns, arguments):
    """A transformer of 100 million parameters under DDP. The ranks share one GPU."""
    import torch
    import torch.distributed as dist
    from torch import nn

    os.environ["NCCL_HOSTID"] = f"host{os.environ['RANK']}"
    torch.cuda.set_device(0)
    dist.init_process_group("nccl")
    layer = nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True, device="cuda")
    model = nn.parallel.DistributedDataParallel(nn.TransformerEncoder(layer, 8))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    while True:
        optimizer.zero_grad()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(torch.randn(8, 1024, 1024, device="cuda")).square().mean()
        loss.backward()
        optimizer.step()
        dist.all_reduce(loss := loss.detach())
        loss.item()  # or a turn would end before its work on the device
        if not turns.goes_on():
            dist.destroy_process_group()
            return


if __name__ == "__main__":
    address, name, *arguments = sys.argv[1:]
    {"torchtitan": torchtitan, "ddp": ddp, "gpu": gpu}[name](Turns(address), arguments)
