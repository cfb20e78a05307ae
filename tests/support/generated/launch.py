"""Runs several programs side by side, each as a job of its own, after one import of torch.

python launch.py AT_ONCE SCRIPT:RANKS...

It prints how each job ended, and kills one that outlasts its deadline. NCCL_STAND_IN names the
generation that the programs use, if any, so that they can share its slow installation too.
"""

import atexit
import faulthandler
import gc
import os
import signal
import socket
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

import torch.distributed  # noqa: F401

DEADLINE_S = 100


@dataclass
class Job:
    script: Path
    size: int
    port: int
    pids: set
    deadline: float
    exits_in_full: bool
    ending: str = "ok"

    def fail(self, how):
        if self.ending == "ok":
            self.ending = how
            for pid in self.pids:
                os.kill(pid, signal.SIGKILL)


def reserve_port():
    """It stays bound and never listens, which keeps it from others and lets the store have it."""
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reserved.bind(("127.0.0.1", 0))
    port = reserved.getsockname()[1]
    reserved.detach()
    return port


def start(script, size, exits_in_full):
    job = Job(script, size, reserve_port(), set(), time.monotonic() + DEADLINE_S, exits_in_full)
    for rank in range(size):
        if not (pid := os.fork()):
            become_rank(job, rank)
        job.pids.add(pid)
    return job


def become_rank(job, rank):
    """There is no `try` or `with` on the way in, which might pass for a timeout's handler."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1")
    os.environ.update(WORLD_SIZE=str(job.size), LOCAL_WORLD_SIZE=str(job.size))
    os.environ["MASTER_PORT"] = str(job.port)
    os.environ["NCCL_STAND_IN_JOB"] = f"{os.getppid()}-{job.port}"
    faulthandler.register(signal.SIGUSR1)
    sys.argv = [str(job.script)]
    exec(compile(job.script.read_text(), job.script, "exec"), {"__name__": "__main__"})
    from inside_recorder import native_calls  # which `main` has put on the path

    os.write(2, f"native calls: {native_calls()}\n".encode())
    if job.exits_in_full:
        sys.exit()
    # Unloading torch costs four times as much as the rest of a program.
    threading._shutdown()
    atexit._run_exitfuncs()
    os._exit(0)


def is_over(job):
    if time.monotonic() > job.deadline and job.ending == "ok":
        for pid in job.pids:
            os.kill(pid, signal.SIGUSR1)
            time.sleep(0.5)  # for it to print its stacks
        job.fail(f"still running after {DEADLINE_S} s")
    for pid in list(job.pids):
        has_ended, status = os.waitpid(pid, os.WNOHANG)
        if has_ended:
            job.pids.remove(pid)
            if status:
                job.fail(f"status {os.waitstatus_to_exitcode(status)}")
    return not job.pids


def main(at_once, *words):
    waiting = [(Path(s).absolute(), int(n)) for s, n in (word.split(":") for word in words)]
    if any("DistributedDataParallel" in script.read_text() for script, _ in waiting):
        import torch._dynamo  # noqa: F401  Each rank would import it, slowly.
    sys.path[0] = str(Path(__file__).absolute().parent.parent)
    if os.environ.get("NCCL_STAND_IN"):
        import nccl_stand_in

        nccl_stand_in.install()
    gc.freeze()  # or each rank would copy most of this process's pages as it exits
    running, ended = [], []
    while waiting or running:
        while waiting and len(running) < int(at_once):
            running.append(start(*waiting.pop(0), exits_in_full=not running and not ended))
        time.sleep(0.05)
        for job in list(filter(is_over, running)):
            running.remove(job)
            ended.append(job)
            os.write(1, f"{job.script.stem} ended: {job.ending}\n".encode())
    return any(job.ending != "ok" for job in ended)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
