"""The asynchronous operations that have been issued and not yet waited for."""

from __future__ import annotations

import sys
import weakref
from typing import Any

import torch
import torch.distributed as dist

from ..session import session
from ..writer.exceptions import ExceptionSummary
from ..writer.journal import OpRef
from ..writer.stacks import Stack
from .buffers import Buffer
from .protect import SendCopy

# No rank finishes one of these before every rank has entered it.
_SYNCHRONISING = ("barrier", "all_reduce", "all_gather", "reduce_scatter", "all_to_all")
_is_completed = dist.Work.is_completed  # taken before our wrapper replaces it


class PendingOp:
    """An asynchronous operation with its buffers and its handle, none of which it keeps alive."""

    # native/cpp/tracking.h makes these too, and must fill every slot.
    __slots__ = (
        "answer", "buffers", "fields", "handle", "handled_at_issue", "is_dropped", "last_raised",
        "others_completed", "ref", "send_copy", "skipped_by", "traits",
    )  # fmt: skip

    def __init__(self, ref: OpRef) -> None:
        self.ref = ref
        self.fields, self.traits = ref.signature.fields, ref.signature.traits
        self.buffers: list[Buffer] = []
        self.handle: weakref.ref[Any] | None = None
        self.is_dropped = False  # the job let go of the handle without waiting
        self.send_copy: SendCopy | None = None
        self.others_completed = False
        # For a send: a later operation that has completed, and in which the receiver took part.
        self.answer: OpRef | None = None
        self.handled_at_issue = id(sys.exc_info()[1])
        # The last exception that passed through a function that issued it.
        self.last_raised: ExceptionSummary | None = None
        self.skipped_by: ExceptionSummary | None = None  # to blame if no wait follows

    @property
    def is_p2p(self) -> bool:
        return self.ref.signature.is_p2p

    def is_answered_by(self, other: OpRef) -> bool:
        """Tell whether another operation needs this send's receiver to take part."""
        fields = other.signature.fields
        from_receiver = fields["kind"] == "recv" and fields["peer"] == self.fields["peer"]
        return from_receiver or fields["kind"] in _SYNCHRONISING

    def record_hazard(self, hazard: str, stack: Stack | None) -> bool:
        """Record a hazard, with the stack of the line that caused it where that is known.

        Return whether it was left out because enough like it have been recorded.
        """
        journal = session.journal
        if self.is_dropped and hazard in ("freed", "swapped", "resized"):
            return False  # it may well have finished, and its result is not used
        if journal is None or (stack and hazard != "dropped" and self.device_has_finished()):
            return False
        covered = self.send_copy is not None
        lines = tuple(stack.lines[:1]) if stack else ()
        key = hazard, id(self.ref.stack), lines, covered, self.others_completed
        is_wanted = journal.under_rate_limit(key)
        if is_wanted:
            journal.event(
                "hazard",
                kind=hazard,
                op=journal.encode_ref(self.ref),
                stack=journal.stack_id(stack) if stack else None,
                dropped=self.is_dropped,
                covered=covered,
                others_completed=self.others_completed,
                answer=journal.encode_ref(self.answer) if self.answer else None,
                error=self.skipped_by and journal.encode_error(self.skipped_by),
            )
        return not is_wanted

    def device_has_finished(self) -> bool:
        """The job may have synchronised the device, which is as safe as a wait."""
        work = self.handle and self.handle()
        if not self.traits.runs_ahead or work is None:
            return False
        may_be_captured = self.ref.signature.may_be_captured
        is_capturing = may_be_captured and torch._C._cuda_isCurrentStreamCapturing()
        return not is_capturing and _is_completed(work)


pending: dict[PendingOp, None] = {}  # those whose buffers must still be left alone, oldest first
