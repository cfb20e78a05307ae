"""Records each stack at which the job reads a made-up value, once."""

from __future__ import annotations

import os
import sys
from collections import Counter

import torch

from ...recorder.session import MADE_UP, contained, session
from ...recorder.writer import stacks
from ...recorder.writer.journal import Journal
from .origins import is_ours

_TORCH_FOLDER = os.path.dirname(torch.__file__) + os.sep
_PRINTING = f"{_TORCH_FOLDER}_tensor_str.py"
_STACKS = 256
_STACKS_PER_LINE_OF_TORCH = 16  # such as that in trunc_normal_, which every layer reaches
_TOO_MANY = f"read made-up values from over {_STACKS} stacks, so not all its branches are listed"

_reads: dict[tuple[tuple[stacks.Line, ...], bool], stacks.Stack] = {}
_seen: set[tuple[stacks.Stack, bool]] = set()
_counts: Counter[stacks.Line] = Counter()
_written_to: Journal | None = None


@contained(MADE_UP)
def on_read() -> None:
    caught_at = sys.exc_info()[2]
    raised = caught_at is not None and is_ours(caught_at.tb_frame.f_code)
    stack = stacks.here()
    if (stack, raised) not in _seen:
        if len(_seen) > 16 * _STACKS:
            _seen.clear()
        _seen.add((stack, raised))
        _add(stack, raised)
    if session.journal is not _written_to:
        write_all()


def _add(stack: stacks.Stack, raised: bool) -> None:
    key = tuple(stack.lines), raised
    if not stack.lines or key in _reads:
        return
    line = stack.lines[0]
    if line.file == _PRINTING or line.function == "__format__":
        return
    _counts[line] += line.file.startswith(_TORCH_FOLDER)
    if not raised and _counts[line] > _STACKS_PER_LINE_OF_TORCH:
        return
    if not raised and len(_reads) >= _STACKS:
        session.note_gap(_TOO_MANY)
        return
    _reads[key] = stack
    if session.journal and session.journal is _written_to:
        _write(session.journal, stack, raised)


@contained(MADE_UP)
def write_all() -> None:
    """A value may be read before there is a ring, and be used in any later world."""
    global _written_to
    if session.journal and session.journal is not _written_to:
        _written_to = session.journal
        for (_, raised), stack in list(_reads.items()):
            _write(session.journal, stack, raised)


def _write(journal: Journal, stack: stacks.Stack, raised: bool) -> None:
    journal.event("made_up", stack=journal.stack_id(stack), raised=raised)
