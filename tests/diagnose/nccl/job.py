"""Ranks on the real libnccl that make the mistake named by the argument. Rank 1 is the odd one."""

import contextlib
import ctypes
import os
import resource
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

from real_nccl.library import Nccl, place

# The ranks share a log, and Python writes a traceback in pieces, which would mix theirs.
sys.excepthook = lambda *error: os.write(2, "".join(traceback.format_exception(*error)).encode())

fault = sys.argv[1]
rank, size = place()
odd = rank == 1
meeting = Path(os.environ["REAL_NCCL_MEETING"])


def announce_death():
    (meeting / "partial").write_text(str(os.getpid()))
    (meeting / "partial").replace(meeting / "dying")
    os.kill(os.getpid(), signal.SIGKILL)


def await_death():
    while not (meeting / "dying").exists():
        time.sleep(0.02)
    while Path("/proc", (meeting / "dying").read_text()).exists():
        time.sleep(0.02)


def die_while_joining():
    while not any(f"rank 1 nranks {size}" in log.read_text() for log in Path().glob("*.log")):
        time.sleep(0.02)
    # Once it has told the others its address, it spins.
    started = time.process_time()
    while time.process_time() < started + 0.3:
        time.sleep(0.02)
    announce_death()


def use_up_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
    with contextlib.suppress(OSError):
        while True:
            os.dup(0)


def join():
    if odd and fault == "interface":
        os.environ["NCCL_SOCKET_IFNAME"] = "nosuch0"
    if odd and fault == "transport":
        os.environ["NCCL_NET"] = "IB"
    if fault == "algorithm":
        os.environ["NCCL_ALGO"] = "NVLS"
    if fault == "lost-link":
        os.environ["NCCL_HOSTID"] = f"host{rank}"  # so that the ranks use sockets
    nccl = Nccl(0 if odd and fault == "one-device" else rank)
    shared = nccl.shared_id("world", rank == 0)
    if fault == "killed-joining" and odd:
        threading.Thread(target=die_while_joining).start()
    elif fault == "killed-joining":
        await_death()
    claimed_size = size + (odd and fault == "world-size")
    return nccl, nccl.init(claimed_size, shared, 0 if odd and fault == "one-rank" else rank)


def correct_calls():
    world.broadcast(2, root=1)
    world.reduce(3, root=2)
    world.all_gather(4, "bfloat16")
    world.reduce_scatter(5)
    world.all_to_all(6)
    world.all_reduce(0)
    with nccl.group():
        world.send(7 + rank, (rank + 1) % size, "int64")
        world.recv(7 + (rank - 1) % size, (rank - 1) % size, "int64")
    if rank == 0:
        world.send(8, 2)
    if rank == 2:
        world.recv(8, 0)
    world.split(rank % 2, -rank).all_reduce(9 + rank % 2)


nccl, world = join()
world.all_reduce(8)
match fault:
    case "none":
        correct_calls()
    case "size":
        world.all_reduce(16 + odd)
    case "dtype":
        world.all_reduce(16, "int64" if odd else "float32")
    case "operation":
        (world.all_gather if odd else world.all_reduce)(16)
    case "reduction":
        world.all_reduce(16, op="max" if odd else "sum")
    case "root":
        world.broadcast(16, root=int(odd))
    case "parts":
        world.all_to_all(16 + odd)
    case "size-after-split":
        world.split(0, (rank + 1) % size).all_reduce(16 + odd)
    case "message" if rank == 0:
        world.send(16, 1, "int64")
    case "message" if odd:
        world.recv(16, 0, "float32")
    case "absent" if not odd:
        world.all_reduce(16)
    case "absent-after-split":
        pair = world.split(rank % 2, -rank)
        if not odd:
            pair.all_reduce(16)
    case "killed":
        if odd:
            announce_death()
        await_death()
        world.send(8, 1)
    case "descriptors" if odd:
        use_up_descriptors()
        world.send(8, 0)
    case "no-such-peer" if odd:
        world.send(8, size)
    case "no-such-dtype" if odd:
        data = nccl.buffer, nccl.buffer, ctypes.c_size_t(8)
        nccl.call("ncclAllReduce", *data, 77, 0, world.handle, nccl.stream)

# Kernels do nothing here, so this stands for the wait that a mistake would cause on a GPU.
Path(f"pid{rank}").write_text(str(os.getpid()))
Path(f"ready{rank}").touch()
signal.pause()
