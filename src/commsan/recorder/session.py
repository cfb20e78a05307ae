"""What the recorder knows about this process, and what it does when a part of it fails."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import traceback
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar, cast

from ..model.lanes import EVERY_GROUP
from ..model.secrets import mask
from .format import BROKEN_SUFFIX
from .journal import Journal, Ticket
from .options import Options

if TYPE_CHECKING:
    from .connections import Connection
    from .flights import Flight
    from .groups import GroupInfo

_Function = TypeVar("_Function", bound=Callable[..., Any])

# The parts that can fail alone, in the words of the gap that is left.
BUFFERS = "buffers in flight"
FINGERPRINTS = "fingerprints"
GROUPS = "the making and destruction of groups"
THREADS = "where its threads are"
DEVICE = "its device's progress"
DUMPS = "Flight Recorder dumps"
ENDINGS = "exceptions and exits"
SETTINGS = "its settings"
CALLS = "some calls"

_REPORT_IT = "Please report this as a bug."


class Call:
    """What a thread is doing inside torch.distributed right now."""

    def __init__(self) -> None:
        self.group: Any = None  # set while a method of this group runs, to spare an unboxing
        self.options: Any = None
        self.ticket: Ticket | None = None  # the latest operation that came through a method
        self.blocking: tuple[int, Ticket] | None = None  # a handle that torch waits on at once
        self.flight: Flight | None = None  # the same, where its handle needs following
        self.batch: list[Flight] | None = None  # operations being coalesced into one handle
        self.batch_group = 0  # the id of the group that coalesces them
        self.connection: Connection | None = None  # set while a communicator's first call runs
        self.waiting: tuple[Ticket, ...] = ()
        self.may_time_out = False


class Calls(dict[int, Call]):
    """By thread id. Unlike a thread-local, the sampler can read it."""

    def __missing__(self, thread: int) -> Call:
        call = self[thread] = Call()
        return call


class Session:
    def __init__(self) -> None:
        self.options = Options("")
        self.journal: Journal | None = None
        self.broken = False
        self.failed_parts: set[str] = set()
        self.gaps: dict[str, str] = {}  # remedies by summary, for every later world too
        self.groups: dict[int, GroupInfo] = {}  # by the id of the Python object
        self.calls = Calls()
        self.main_thread = threading.main_thread().ident or 0

    def give_up(self) -> None:
        """Stop recording because of the exception being handled. The job goes on."""
        journal, self.journal, self.broken = self.journal, None, True
        reason = _reason()
        with contextlib.suppress(Exception):
            if journal:
                journal.event("broken", reason=reason)
            else:
                self.note_unrecorded(reason)

    def note_unrecorded(self, reason: str) -> None:
        """Tell the supervisor why this process has no ring."""
        with open(os.path.join(self.options.spool, f"{os.getpid()}{BROKEN_SUFFIX}"), "w") as note:
            note.write(reason)

    def fail(self, part: str) -> None:
        """Leave a gap for the part that raised the exception being handled."""
        if part in self.failed_parts:
            return
        self.failed_parts.add(part)
        try:
            self.gap(f"stopped recording {part}: {_reason().splitlines()[-1]}", _REPORT_IT)
        except Exception:
            self.give_up()

    def gap(self, summary: str, remedy: str = "") -> None:
        self.gaps[summary] = remedy
        self.write_gaps()

    def write_gaps(self) -> None:
        if journal := self.journal:
            for summary, remedy in list(self.gaps.items()):
                journal.stand(("gap", summary), "gap", summary=summary, remedy=remedy)
            if not self.failed_parts.isdisjoint((CALLS, GROUPS)):
                self.uncounted(EVERY_GROUP)

    def unseen(self, traffic: str) -> None:
        if self.journal:
            self.journal.stand(("unseen", traffic), "unseen", traffic=traffic)

    def uncounted(self, group: str) -> None:
        """From here on, a group may carry calls that are missing from this rank's counts."""
        if self.journal:
            self.journal.stand(("uncounted", group), "uncounted", group=group)


session = Session()


def _reason() -> str:
    return mask(traceback.format_exc(limit=-1).strip())


def contained(part: str | None) -> Callable[[_Function], _Function]:
    """Make a failure of ours stop one part and return None, instead of reaching the job.

    With None for the part, nothing can be recorded without the function, so all recording stops.
    """

    def decorate(function: _Function) -> _Function:
        @functools.wraps(function)
        def contain(*args: Any, **kwargs: Any) -> Any:
            if session.broken or part in session.failed_parts:
                return None
            try:
                return function(*args, **kwargs)
            except Exception:
                session.fail(part) if part else session.give_up()
                return None

        return cast(_Function, uncompiled(contain))

    return decorate


def uncompiled(function: _Function) -> _Function:
    """Keep torch.compile out of a function of ours and its callees, without importing dynamo."""
    import torch

    frames = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    else:
        frames.skip_code(function.__code__)
    return function
