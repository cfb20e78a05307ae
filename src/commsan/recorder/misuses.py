"""Writes what the checks on a rank's own calls find, once for each call site."""

from __future__ import annotations

from typing import Any, NamedTuple

from .session import session
from .writer.journal import OpRef
from .writer.stacks import Stack


class Flaw(NamedTuple):
    """A kind from `model.misuses`, with the tensors or the other call that show it."""

    kind: str
    tensors: tuple[tuple[str, Any], ...] = ()  # each with its role
    other: Stack | None = None


def record(flaw: Flaw, stack: Stack, ref: OpRef | None = None, **fields: object) -> None:
    journal = session.journal
    if journal is None or flaw.kind in stack.noted:
        return
    stack.noted |= {flaw.kind}
    journal.event(
        "misuse",
        kind=flaw.kind,
        stack=journal.stack_id(stack),
        op=ref and journal.encode_ref(ref),
        other=flaw.other and journal.stack_id(flaw.other),
        layouts=[
            {"role": role, "shape": list(tensor.shape), "strides": tensor.stride()}
            for role, tensor in flaw.tensors
        ],
        **fields,
    )
