"""Finds the subject of a call that no wrapped function has given one."""

from __future__ import annotations

from typing import Any

import torch

from ..session import SUBJECTS, contained
from ..training.hooks import is_in_backward
from ..writer.journal import Subject
from ..writer.stacks import LOOKUPS, Stack
from . import ddp, dtensor, fsdp, models, parameters

# By operation, the kind of its subject's identity. A root may send one parameter into another.
_ON_A_PARAMETER = {"all_reduce": "tensor", "broadcast": "", "reduce": ""}


@contained(SUBJECTS)
def install() -> None:
    for part in (models, ddp, fsdp, dtensor):
        part.install()


@contained(SUBJECTS)
def subject_of(kind: str, tensors: Any, stack: Stack) -> Subject | None:
    """A line whose calls keep having none is soon left alone, so that they cost nothing."""
    if kind == "all_reduce" and len(tensors) == 1 and (bucket := ddp.known_buckets.get(tensors[0])):
        stack.lookups_left = LOOKUPS
        return bucket
    node = torch._C._current_autograd_node()
    parameter = getattr(node, "variable", None)  # only a node that accumulates a gradient has one
    subject: Subject | None = None
    if parameter is None:
        subject = getattr(node, dtensor.TAG, None)
    elif kind == "all_reduce" and len(tensors) == 1:
        subject = ddp.bucket_of(parameter, tensors[0], stack)
    if subject is None and kind in _ON_A_PARAMETER and len(tensors) == 1:
        subject = parameters.subject_of(tensors[0], _ON_A_PARAMETER[kind])
    if subject is not None:
        stack.lookups_left = LOOKUPS
    elif not _may_be_the_reducer(node):
        stack.lookups_left = max(stack.lookups_left - 1, 0)
    return subject


def _may_be_the_reducer(node: Any) -> bool:
    """All of its calls have one stack, and a static graph's first pass makes them in no node."""
    return is_in_backward() if node is None else hasattr(node, "variable")
