"""DDP waits in C++, where we cannot see it. These find points by which it must have waited."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import Work

from ..session import FINGERPRINTS, contained
from ..writer.journal import OpRef

_DDP_FILES = ("/torch/nn/parallel/distributed.py", "/torch/distributed/utils.py")
# Taken before our wrappers replace them.
_wait, _is_completed, _get_future = Work.wait, Work.is_completed, Work.get_future


def is_waited_at_once(ref: OpRef) -> bool:
    """DDP finishes synchronising parameters, buffers and buckets before it returns to Python."""
    lines, kind = ref.stack.lines, ref.signature.fields["kind"]
    return (
        kind in ("broadcast", "all_gather") and bool(lines) and lines[0].file.endswith(_DDP_FILES)
    )


def is_bucket(ref: OpRef) -> bool:
    """DDP's reducer issues its all_reduce from inside backward, with no Python frame between."""
    lines, kind = ref.stack.lines, ref.signature.fields["kind"]
    in_backward = torch._C._current_graph_task_id() != -1
    return (
        kind == "all_reduce"
        and in_backward
        and bool(lines)
        and lines[0].function == "_engine_run_backward"
    )


def after_backward(read: Callable[[], None]) -> None:
    """The reducer waits in a final callback, so `read` is queued from one, to run last."""
    queue = torch.autograd.Variable._execution_engine.queue_callback
    guard = contained(FINGERPRINTS)
    queue(guard(lambda: queue(guard(read))))


def finish(boxed: Any, may_wait: bool) -> bool:
    """Tell whether the results may now be read. On NCCL, a wait only orders the current stream."""
    work = Work.unbox(boxed)
    if work is None:
        return True
    # Gloo completes the future, which is what DDP waits on, a moment before the work itself.
    if not (may_wait or _is_completed(work) or _get_future(work).done()):
        return False
    try:
        _wait(work)
    except RuntimeError:
        return False  # DDP's own wait raises it again
    return True
