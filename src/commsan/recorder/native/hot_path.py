"""Hands the recording of repeated calls to the native library, even while the job runs.

The library works on the Python recorder's own objects. It handles a call only if Python has seen
its signature and its site before and nothing about it is unusual, and passes on any other.
"""

from __future__ import annotations

import os
import threading
import weakref
from _thread import get_ident
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..async_ops import tracking, watch
from ..async_ops.buffers import Span
from ..async_ops.pending import PendingOp, pending
from ..calls import kernels, wrappers
from ..fingerprints import sketch
from ..known_calls import KnownCall, known_calls, known_sites
from ..session import CALLS, NATIVE, Session, contained, session, uncompiled
from ..subjects.ddp import known_buckets
from ..subjects.lookup import subject_of
from ..thread_state import ThreadState, thread_states
from ..writer import stacks
from ..writer.exceptions import is_from_signal_handler
from ..writer.journal import Journal, LaneCounter, OpRef, Signature, Subject
from ..writer.ring import Ring
from ..writer.stacks import Stack

_CLASSES = (
    *(Session, Journal, Ring, LaneCounter, Signature, Stack, Subject, OpRef, KnownCall, PendingOp),
    *(ThreadState, Span, torch.Tensor, torch.nn.Parameter, torch.distributed.Work),
)

_library: Any = None
_operators: Any = None  # its kernels last as long as it does


def offer(library: Any, on_start: Callable[[], None]) -> None:
    """Let a loaded library take over as soon as that is safe, and then call `on_start`.

    Any thread may call this, once in a process. If it raises, nothing has changed.
    """
    global _library
    library.bind({**{each.__name__: each for each in _CLASSES}, **_shared_objects()})
    _library, sketch.native_loop = library, library.sketch
    os.register_at_fork(after_in_child=library.after_fork)
    _prove_frame_layout()
    kernels.before_next_call.append(partial(_start, on_start))
    if kernels.installed and threading.current_thread() is threading.main_thread():
        kernels.run_before_call()


def calls() -> int:
    """Return how many calls have been recorded natively."""
    return int(_library.calls()) if _library else 0


def _shared_objects() -> dict[str, object]:
    return {
        "session": session,
        "thread_states": thread_states,
        "nothing": (),
        "torch_c": torch._C,
        "known_calls": known_calls,
        "known_sites": known_sites,
        "known_buckets": known_buckets.entries,
        "lookups": stacks.LOOKUPS,
        "awaited": kernels.awaited,
        "awaited_limit": kernels.AWAITED_LIMIT,
        "handles": tracking.handles,
        "repeated_drops": tracking.repeated_drops,
        "buffer_limit": tracking.BUFFERS_PER_OP,
        "pending": pending,
        "pending_limit": tracking.PENDING_LIMIT,
        "watched": watch.watched,
        "issue": uncompiled(Journal.issue),
        "subject_of": subject_of,
        "after_issue": wrappers.after_issue,
        "on_completed": tracking.on_completed,
        "on_handle_dropped": tracking.on_handle_dropped,
        "on_issue_error": _on_issue_error,
        "on_wait_error": kernels.on_wait_error,
        "on_failure": _on_failure,
    }


@uncompiled
def _prove_frame_layout(callers: int = 3) -> bool:
    """The library checks three frames. Without this proof it uses CPython's slower, public API."""
    return _prove_frame_layout(callers - 1) if callers else bool(_library.prove_frame_layout())


@contained(NATIVE)
def _start(on_start: Callable[[], None]) -> None:
    global _operators
    if _operators is None:
        _operators = _define_operators()
        # At exit, this runs before the finalizer in which torch removes those operators.
        weakref.finalize(_operators, _library.stop)
        _prove_frame_layout()  # which fails while any thread is inside torch.compile
    positions = [
        (op.name, op.group_at, op.at.get("reduce_op", -1), op.at.get("async_op", -1))
        for op in kernels.installed
    ]
    # torch changes its table of kernels without a lock, so no thread may be about to read it.
    others = (state for ident, state in list(thread_states.items()) if ident != get_ident())
    if any(state.group is not None for state in others):
        kernels.before_next_call.append(partial(_start, on_start))
        return
    _library.start(positions)
    for owner, name, original, wrapper in wrappers.on_hot_path:
        # If the job has wrapped the method since, our Python wrapper stays inside the job's.
        if vars(owner)[name] is wrapper:
            setattr(owner, name, _library.wrapper(name, wrapper.__doc__, (original, wrapper)))
    stacks.key_of_own_stack = _library.stack_key
    Ring.put_json = _library.as_method(_library.put_json)  # type: ignore[method-assign]
    on_start()


def _define_operators() -> Any:
    """Give each Python kernel an operator of its own, through which the library can reach it."""
    operators = torch.library.Library("commsan", "FRAGMENT")
    for operator, kernel in kernels.installed.items():
        operators.define(str(operator.overload._schema).removeprefix("c10d::"))
        operators.impl(operator.name, kernel, "BackendSelect", with_keyset=True)
    return operators


@contained(CALLS)
def _on_issue_error(ref: OpRef, cpp_type: str, message: str) -> None:
    """The exception has not reached Python yet, where torch's keep the names that they have."""
    if session.journal:
        error = type(cpp_type.rpartition("::")[2], (RuntimeError,), {})(message)
        session.journal.on_issue_error(ref, error)


@uncompiled
def _on_failure(error: BaseException) -> bool:
    """Return whether the exception is the job's own, which must still reach it."""
    _stop_calls(error)
    return is_from_signal_handler(error)


@contained(CALLS)
def _stop_calls(error: BaseException) -> None:
    raise RuntimeError(f"the native recorder failed: {error!r}")
