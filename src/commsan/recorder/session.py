"""The recorder's state in this process, and how its own failures are kept from the job."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any, TypeVar, cast

from ..model.lanes import EVERY_GROUP
from ..model.secrets import mask
from .format import BROKEN_SUFFIX
from .options import Options
from .writer.exceptions import is_from_signal_handler
from .writer.journal import Journal

_Function = TypeVar("_Function", bound=Callable[..., Any])

# The parts that can fail on their own. Each value completes the gap "stopped recording ...".
BUFFERS = "buffers in flight"
FINGERPRINTS = "fingerprints"
GROUPS = "the making and destruction of groups"
THREADS = "where its threads are"
DEVICE = "its device's progress"
DUMPS = "Flight Recorder dumps"
ENDINGS = "exceptions and exits"
SETTINGS = "its settings"
CALLS = "some calls"
ARGUMENTS = "the strides and owners of its buffers"
GRADIENTS = "collectives on the path of its loss"
SAMPLERS = "its samplers"
SUBJECTS = "the modules that its calls serve"
TRAINING = "its training steps"
TIMES = "where its time goes"
SERVERS = "its server's groups and requests"
NATIVE = "natively"
COMPARING = "hashes of weights and batches"
MADE_UP = "where it reads made-up values"

PROTECT_THREAD = "commsan-protect"  # the name of our threads that wait for dropped sends

_REPORT_IT = "Please report this as a bug."
_INTERRUPTED = "A signal handler of the job raised this in the middle of the recorder's work."


class Session:
    """Holds the current world's journal, and knows which parts of the recorder have failed."""

    __slots__ = ("broken", "failed_parts", "gaps", "journal", "main_thread", "options")

    def __init__(self) -> None:
        self.options = Options("")
        self.journal: Journal | None = None
        self.broken = False
        self.failed_parts: set[str] = set()
        self.gaps: dict[str, str] = {}  # remedies by summary; repeated in each later world
        self.main_thread = threading.main_thread().ident or 0

    def stop_recording(self) -> None:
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

    def stop_part(self, part: str) -> None:
        """Disable the part that raised the exception being handled, and record a gap for it."""
        if part in self.failed_parts:
            return
        self.failed_parts.add(part)
        try:
            summary = f"stopped recording {part}: {_reason().splitlines()[-1]}"
            is_jobs = is_from_signal_handler(sys.exc_info()[1])
            self.note_gap(summary, _INTERRUPTED if is_jobs else _REPORT_IT)
        except Exception:
            self.stop_recording()

    def note_gap(self, summary: str, remedy: str = "") -> None:
        self.gaps[summary] = remedy
        self.write_gaps()

    def write_gaps(self) -> None:
        if journal := self.journal:
            for summary, remedy in list(self.gaps.items()):
                journal.set_sticky(("gap", summary), "gap", summary=summary, remedy=remedy)
            if not self.failed_parts.isdisjoint((CALLS, GROUPS)):
                self.note_uncounted(EVERY_GROUP)

    def note_unseen(self, traffic: str, is_only_loaded: bool = False) -> None:
        """Record that the job may also communicate in a way that is not intercepted."""
        if self.journal:
            fields = {"only_loaded": True} if is_only_loaded else {}
            self.journal.set_sticky(("unseen", traffic), "unseen", traffic=traffic, **fields)

    def note_uncounted(self, group: str) -> None:
        """From here on, a group may carry calls that are missing from this rank's counts."""
        if self.journal:
            self.journal.set_sticky(("uncounted", group), "uncounted", group=group)


session = Session()
_awaiting_torch: list[tuple[Callable[..., Any], bool]] = []  # arguments of `uncompiled`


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
            except Exception as error:
                session.stop_part(part) if part else session.stop_recording()
                if is_from_signal_handler(error):
                    raise
                return None

        return cast(_Function, uncompiled(contain))

    return decorate


def uncompiled(function: _Function, with_callees: bool = True) -> _Function:
    """Keep torch.compile out of a function of ours and its callees, without importing dynamo."""
    dynamo = getattr(sys.modules.get("torch._C"), "_dynamo", None)
    frames = getattr(dynamo, "eval_frame", None)
    if frames is None:
        _awaiting_torch.append((function, with_callees))
    elif hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        callees = skip if with_callees else frames._FrameAction.DEFAULT
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, callees))
    else:
        frames.skip_code(function.__code__)
    return function


def mark_uncompiled() -> None:
    """Now that torch is there, do what `uncompiled` was asked for without it."""
    asked, _awaiting_torch[:] = list(_awaiting_torch), ()
    for function, with_callees in asked:
        uncompiled(function, with_callees)
