"""Records what passes between this rank and the engine of its server, which is no rank."""

from __future__ import annotations

import sys
import time
from _thread import get_ident
from traceback import walk_tb
from types import CodeType, ModuleType
from typing import Any

import torch.distributed as dist

from ...model.lanes import EVERY_GROUP
from ..async_ops import tracking
from ..process import exits
from ..session import SERVERS, contained, session
from ..thread_state import thread_states
from ..training.patching import observe
from ..writer import frames, stacks

# vLLM's engine outlives a failure of any other request, such as one to load an adapter.
_VITAL = frozenset(
    (
        *("determine_available_memory", "initialize_from_config", "compile_or_warm_up_model"),
        *("execute_model", "sample_tokens", "execute_dummy_batch", "get_output"),
        *("worker_main", "run_scheduler_process"),
    )
)

_queue = 0  # the id of the queue that brings this worker its requests
_taken = 0
_is_dismissed = False


def follow_vllm_loop(module: ModuleType) -> None:
    worker, queue = module.WorkerProc, module.MessageQueue
    if not hasattr(worker, "worker_busy_loop") or not hasattr(queue, "dequeue"):
        raise AttributeError("its workers take their requests in another way")
    for function in ("worker_main", "worker_busy_loop", "enqueue_output"):
        exits.catchers[module.__file__ or "", function] = _note_caught
    observe(worker, "worker_busy_loop", _before_loop)
    observe(queue, "dequeue", _before_dequeue, _after_dequeue, _on_dequeue_error)
    observe(queue, "shutdown", _before_shutdown)


@contained(SERVERS)
def _note_worker(server: str, engine: int = 0) -> None:
    """`engine` tells apart the engines whose workers share a world."""
    if session.journal:
        session.journal.set_sticky("worker", "worker", server=server, engine=engine)


@contained(SERVERS)
def _note_caught(error: BaseException, catcher: CodeType) -> None:
    """A worker's loop logs an exception, and then exits quietly or takes the next request."""
    journal = session.journal
    if journal is None:
        return
    functions = (frame.f_code.co_name for frame, _ in walk_tb(error.__traceback__))
    if _VITAL.isdisjoint(functions):
        journal.event("task_failed", error=journal.encode_error(error))
        tracking.note_logged(error, catcher)
        return
    if not _is_dismissed:
        journal.event("raised", error=journal.encode_error(error))
    # It has left a step half done, which explains its open handles and its next calls.
    tracking.forget()
    session.note_uncounted(EVERY_GROUP)


@contained(SERVERS)
def _before_loop(worker: Any) -> None:
    global _queue
    _queue = id(worker.rpc_broadcast_mq)
    _note_worker("vLLM", engine=dist.get_rank() - worker.rank if dist.is_initialized() else 0)


@contained(SERVERS)
def _before_dequeue(queue: Any, *args: Any, **kwargs: Any) -> None:
    if id(queue) == _queue and session.journal:
        session.journal.idle_event("request", taken=_taken)


@contained(SERVERS)
def _after_dequeue(_: Any, queue: Any, *args: Any, **kwargs: Any) -> None:
    global _taken
    if id(queue) == _queue and session.journal:
        _taken += 1
        session.journal.idle_event("request", taken=_taken, at=time.monotonic_ns())


@contained(SERVERS)
def _on_dequeue_error(_: BaseException, queue: Any, *args: Any, **kwargs: Any) -> None:
    """The loop is over. A pipeline's stage would have waited for its sends in its next step."""
    if id(queue) == _queue:
        tracking.forget()


@contained(SERVERS)
def _before_shutdown(queue: Any) -> None:
    """A thread of vLLM's calls this when the engine lets its workers go, before any is killed."""
    global _is_dismissed
    journal, main = session.journal, session.main_thread
    if id(queue) == _queue and journal and get_ident() != main:
        _is_dismissed = True
        stack = stacks.of_positions(frames.positions_of_thread(main))
        journal.event(
            "dismissed",
            at=time.monotonic_ns(),
            stack=journal.stack_id(stack),
            in_call=bool(thread_states[main].waiting),
        )


@contained(SERVERS)
def note_sglang_scheduler(*args: Any, **kwargs: Any) -> None:
    """A scheduler takes its requests from a socket, so only its failures are followed."""
    for code, _ in frames.positions(sys._getframe()):
        if code.co_name == "run_scheduler_process":
            exits.catchers[code.co_filename, code.co_name] = _note_caught
            _note_worker("SGLang")
