"""A process that imports torch once, and forks a worker whenever it is sent a socket.

It never starts a thread or touches CUDA, so forking is safe, and a worker that had to be killed
is replaced in milliseconds. When the probe goes, however it goes, all the workers go too.

multiprocessing's fork server does not fit. A program has only one, whose environment and preloads
the first user fixes; it imports the caller's main module, hides a failed preload, has no deadline
for it, and leaves hung workers running when the caller is killed.
"""

import os
import signal
import socket
import traceback
from importlib import import_module
from multiprocessing.connection import Connection


def main(descriptor: int) -> None:
    requests = socket.socket(fileno=descriptor)
    import_module("torch.distributed.distributed_c10d")
    try:
        requests.sendall(b"!")
        while descriptors := socket.recv_fds(requests, 1, 2)[1]:
            # Workers are never reaped here, so the id of one cannot pass to another process.
            if os.fork() == 0:
                requests.close()
                _work(*descriptors)
            for passed in descriptors:
                os.close(passed)
    finally:
        os.killpg(os.getpid(), signal.SIGKILL)


def _work(calls: int, log: int) -> None:
    """Run tasks, which are generators in the package `tasks`, and pass on what they yield."""
    try:
        os.dup2(log, 1)
        os.dup2(log, 2)
        connection = Connection(calls)
        connection.send(os.getpid())
        while True:
            task, arguments = connection.recv()
            module, function = task.split(".")
            try:
                run = getattr(import_module(f"commsan.collect.fabric.tasks.{module}"), function)
                for item in run(*arguments) or ():
                    connection.send(("item", item))
            except Exception as error:
                connection.send(("error", "".join(traceback.format_exception_only(error))))
            else:
                connection.send(("done", None))
    finally:
        os._exit(0)
