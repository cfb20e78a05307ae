"""The threads of a quiet rank that could still communicate, and what each is blocked in."""

from __future__ import annotations

import _thread
import linecache
import threading

from ..session import PROTECT_THREAD, THREADS, contained, session
from ..thread_state import ThreadState, thread_states
from ..writer import frames, stacks
from ..writer.journal import Journal

# Threads that never communicate: (the end of a file name, a function on the stack).
_HELPERS = (
    ("multiprocessing/queues.py", "_feed"),
    ("multiprocessing/resource_sharer.py", "_serve"),
    ("torch/utils/data/_utils/pin_memory.py", "_pin_memory_loop"),
    ("torch/_inductor/compile_worker/subproc_pool.py", "_read_thread"),
    ("tqdm/_monitor.py", "run"),
    ("summary/writer/event_file_writer.py", "run"),
)

_lost_in_fork = 0  # the parent's threads, which Python goes on counting in the child


@contained(THREADS)
def describe(journal: Journal) -> list[dict[str, object]] | None:
    """Leave out only the threads that are known to be idle: any other may release a wait."""
    innermost = {ident: frames.positions_of_thread(ident) for ident in frames.thread_idents()}
    # A thread whose target is written in C has no frame until it calls back into Python.
    frameless = _thread._count() - _lost_in_fork - len(innermost.keys() - {session.main_thread})
    del innermost[_thread.get_ident()]
    for thread in threading.enumerate():
        if thread.name == PROTECT_THREAD:
            innermost.pop(thread.ident or 0, None)
    described: list[dict[str, object]] = []
    for ident, positions in innermost.items():
        stack, state = stacks.of_positions(positions), thread_states.get(ident) or ThreadState()
        waiting, connection = state.waiting, state.connection
        # A thread that is blocked in a half-issued batch may still make calls that release peers.
        may_end = state.may_time_out or state.batch is not None
        if waiting and connection and connection.may_block:
            waiting, may_end = (connection.ref, *waiting), False
        is_main = ident == session.main_thread
        if waiting or is_main or not _is_idle(stack):
            described.append(
                {
                    "main": is_main,
                    "native": not is_main and not _was_started_by_python(stack),
                    "stack": journal.stack_id(stack),
                    "waiting": [journal.encode_ref(ref) for ref in waiting],
                    "may_time_out": bool(waiting and may_end),
                }
            )
    unknown = {"main": False, "stack": 0, "waiting": [], "may_time_out": False}
    return [*described, unknown] if frameless > 0 else described


def after_fork() -> None:
    global _lost_in_fork
    _lost_in_fork = _thread._count()


def _is_idle(stack: stacks.Stack) -> bool:
    for file, line, function in stack.lines[:1]:
        # A task or an initializer that is written in C leaves the pool's own frame innermost too.
        if file.endswith("concurrent/futures/thread.py"):
            return function == "_worker" and "work_queue.get(" in linecache.getline(file, line)
    return any(
        line.function == name and line.file.endswith(ending)
        for line in stack.lines
        for ending, name in _HELPERS
    )


def _was_started_by_python(stack: stacks.Stack) -> bool:
    return any(line.file.endswith("/threading.py") for line in stack.lines[-1:])
