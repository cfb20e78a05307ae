"""The CUDA IPC test, which takes two workers."""

import time
from typing import Any, get_args

from commsan.collect.fabric.workers import Result, Worker
from commsan.model.probe import Memory, Sharing


class _Failed(Exception):
    pass


def share_memory(exporter: Worker, importer: Worker, local_rank: int, timeout_s: float) -> Result:
    deadline = time.monotonic() + timeout_s

    def run(worker: Worker, task: str, *arguments: object) -> list[Any]:
        result = worker.run(f"ipc.{task}", *arguments, timeout_s=deadline - time.monotonic())
        if failure := result.failure:
            reason = failure.text.removeprefix("RuntimeError: ")
            raise _Failed(reason or f"{failure.kind} in the attempt to {task}")
        return result.items

    try:
        (handle_bytes,) = run(exporter, "torch_handle_bytes", local_rank)
    except _Failed:
        handle_bytes = None
    exporter.stop()
    readings = []
    for memory in get_args(Memory):
        error, across_gpus = "", False
        try:
            ((handle, offset),) = run(exporter, "export", local_rank, memory)
            (across_gpus,) = run(importer, "write", local_rank, handle, offset)
            run(exporter, "verify")
        except _Failed as failure:
            error = str(failure)
        readings.append(Sharing(memory, error, across_gpus, handle_bytes))
        if time.monotonic() > deadline:
            break
    return Result(readings)
