"""What each thread is doing inside torch.distributed, shared by the wrappers and the kernels."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from .writer.journal import OpRef, Subject

if TYPE_CHECKING:  # the sampler reads these states in a process without torch too
    from .async_ops.pending import PendingOp
    from .groups.connections import Connection


class ThreadState:
    """Carries a call's details from its ProcessGroup wrapper down to its kernel, and back."""

    __slots__ = (
        "batch", "batch_group", "blocking", "blocking_work", "connection", "group", "issued",
        "keys", "look", "may_time_out", "options", "outer_subjects", "pending", "recorded",
        "subject", "waiting",
    )  # fmt: skip

    def __init__(self) -> None:
        # Both are set while a ProcessGroup method runs, so that the kernel need not unbox them.
        self.group: Any = None
        self.options: Any = None
        # The keys under which the native kernel has just looked for a signature and a call site.
        self.keys: tuple[int, int] | None = None
        self.recorded: OpRef | None = None  # what it has recorded, and left to be fingerprinted
        self.issued: OpRef | None = None  # the operation that the method has issued
        self.pending: PendingOp | None = None  # the same operation, if it is asynchronous
        self.look: Any = None  # the same operation, if its arguments are being inspected
        # A blocking operation, and the id of the Work on which torch is about to wait for it.
        self.blocking: OpRef | None = None
        self.blocking_work = 0
        self.batch: list[PendingOp] | None = None  # operations being coalesced into one handle
        self.batch_group = 0  # the id of the group that coalesces them
        self.connection: Connection | None = None  # set while a communicator's first call runs
        self.waiting: tuple[OpRef, ...] = ()  # the operations that the thread is blocked in
        self.may_time_out = False  # that wait has a timeout of its own
        self.subject: Subject | None = None  # what its calls serve at present
        self.outer_subjects: list[Subject | None] = []


class _ThreadStates(dict[int, ThreadState]):
    """The states by thread id. Unlike a thread-local, the sampler's thread can read it."""

    def __missing__(self, thread: int) -> ThreadState:
        state = self[thread] = ThreadState()
        return state


thread_states = _ThreadStates()
