"""A job that misbehaves as told: rank_program.py SCENARIO [SIZE RANK...]

Given ranks, it forks them after one import of torch, which is far cheaper than a launcher.
Files in the working folder are its gates: a test opens one by creating it.
"""

import ctypes
import gc
import os
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

TIMEOUT = timedelta(seconds=int(os.environ.get("TIMEOUT_S", 600)))


def wait_at(gate):
    while not Path(gate).exists():  # gate
        time.sleep(0.05)  # gate


def announce(news):
    draft = Path(f"draft{os.getpid()}")
    draft.write_text(str(os.getpid()))
    draft.replace(f"{news}{dist.get_rank()}")


def healthy(rank):
    for _ in range(5):
        dist.all_reduce(torch.ones(4))


def cycle(rank):
    if rank < 2:
        dist.recv(torch.ones(4), 1 - rank)
    dist.barrier()


def wide_cycle(rank):
    dist.recv(torch.ones(4), (rank + 1) % dist.get_world_size())


def wrong_dtype(rank):
    """Gloo lets this pass, and the job goes on."""
    is_last = rank == dist.get_world_size() - 1
    dist.all_reduce(torch.ones(4, dtype=torch.int32 if is_last else torch.float32))
    announce("past")
    wait_at("go")


def late(rank):
    healthy(rank)
    announce("ready")
    if rank == dist.get_world_size() - 1:
        wait_at("go")
    dist.barrier()
    announce("past")
    wait_at("end")


def looping(rank):
    stop = torch.zeros(1)
    while not stop.item():
        stop[0] = Path("go").exists()
        dist.all_reduce(stop)
        announce("ready")
        time.sleep(0.02)


def raising(rank):
    healthy(rank)
    if rank == dist.get_world_size() - 1:
        raise ValueError("bad sample")  # fault
    dist.barrier()


def flood(rank):
    announce("ready")
    wait_at("go")
    tensor = torch.ones(1)
    for _ in range(int(os.environ["CALLS"])):
        dist.all_reduce(tensor)
    announce("past")
    wait_at("end")
    healthy(rank)


def straggling(rank):
    """The last rank's data comes late, in a model of several buckets."""
    layers = torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(4)))
    model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=0.01)
    for _ in range(12):
        time.sleep(0.35 if rank == dist.get_world_size() - 1 else 0.02)
        model(torch.ones(2, 64)).sum().backward()
    del model
    gc.collect()  # torch can deadlock when DDP outlives its group


def pipeline(rank):
    """Each stage waits for the one before it, and then all meet."""
    for _ in range(12):
        if rank:
            dist.recv(torch.ones(4), rank - 1)
        time.sleep(0.15)
        if rank + 1 < dist.get_world_size():
            dist.send(torch.ones(4), rank + 1)
        dist.all_reduce(torch.ones(1))


def loading(rank):
    loader = torch.utils.data.DataLoader(range(8), num_workers=2, multiprocessing_context="fork")
    for batch in loader:
        dist.all_reduce(batch)


def fails_once(rank):
    is_first = not Path(f"tried{rank}").exists()
    announce("tried")
    (globals()[os.environ.get("FIRST_TRY", "raising")] if is_first else healthy)(rank)


def linger(how, seconds):
    if how == "frozen":
        ctypes.PyDLL(None).sleep(seconds)  # PyDLL keeps the GIL
    elif how == "busy":
        sys.setswitchinterval(1000)  # no other thread gets a turn
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            pass
    else:
        time.sleep(seconds)


def play(scenario, rank=-1, size=-1):
    if scenario == "absent" and rank == size - 1:
        wait_at("go")
    extra = {}
    if scenario == "fails_once":
        # torchrun keeps its store between attempts, with the last one's addresses in it.
        store, rank, size = next(dist.rendezvous("env://", timeout=TIMEOUT))
        tries = store.add(f"tries{rank}", 1)
        extra = {"store": dist.PrefixStore(str(tries), store)}
    backend = "fake" if scenario == "flood" else "gloo"
    if backend == "fake":
        from torch.testing._internal.distributed.fake_pg import FakeStore

        extra = {"store": FakeStore()}
    dist.init_process_group(backend, rank=rank, world_size=size, timeout=TIMEOUT, **extra)
    rank = dist.get_rank()
    globals().get(scenario, healthy)(rank)
    os.write(1, f"rank {rank} done\n".encode())
    dist.destroy_process_group()  # leaves
    if ending := os.environ.get(f"ENDING_OF_{rank}"):
        linger(ending, int(os.environ["ENDING_S"]))


def spawned(rank, scenario, size):
    play(scenario, rank, size)


def launch(scenario, size, ranks):
    """Fork the ranks, and as launchers do, end the rest once one has failed."""
    gc.freeze()  # or each rank would copy and scan all of torch's objects as it ends
    pids = set()
    for rank in ranks:
        if not (pid := os.fork()):
            return play(scenario, rank, size)
        pids.add(pid)
    while pids:
        pid, status = os.wait()
        pids.remove(pid)
        if status:
            for pid in pids:
                os.kill(pid, signal.SIGTERM)
            sys.exit(7)
    return None


if __name__ == "__main__":
    scenario, *numbers = sys.argv[1:]
    if numbers[:1] == ["spawn"]:
        torch.multiprocessing.spawn(spawned, (scenario, 2), nprocs=2)
    elif "OMPI_COMM_WORLD_RANK" in os.environ:
        play(scenario, *(int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE")))
    elif numbers == ["slurm"]:
        play(scenario, int(os.environ["SLURM_PROCID"]), int(os.environ["SLURM_NTASKS"]))
    elif numbers:
        launch(scenario, int(numbers[0]), map(int, numbers[1:]))
    else:
        play(scenario)
