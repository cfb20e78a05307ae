"""DDP waits in C++, where we cannot see it. These find points by which it must have waited."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import Work

from ..session import FINGERPRINTS, contained
from ..training.hooks import is_from_engine, is_in_backward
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
    is_all_reduce = ref.signature.fields["kind"] == "all_reduce"
    return is_all_reduce and is_in_backward() and is_from_engine(ref.stack)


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
