"""Looks closely at a call site's first few calls, and at those whose signature is new."""

from __future__ import annotations

from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

import torch

from ...model.backends import Accesses, accesses_of, traits_of
from ..async_ops.buffers import has_memory
from ..async_ops.pending import PendingOp, pending
from ..async_ops.tracking import TORCH_FOLDER
from ..flight_recorder import release_of
from ..groups.registry import GroupInfo, info_by_key
from ..misuses import Flaw, record
from ..operators import Operator
from ..session import ARGUMENTS, contained
from ..training import gradient_paths
from ..writer.journal import OpRef
from ..writer.stacks import Stack
from . import aliasing, temporaries
from .strides import Moves

_RELEASE = release_of(torch.__version__)
# For a site's new signatures, of which a job with varying shapes has no end.
_LOOKS_PER_SITE, _STRIDED_LOOKS_PER_SITE = 64, 1024

_looks_left = 20_000  # for the whole process, however many call sites it has


class Look(NamedTuple):
    """A call between its kernel and its return."""

    operator: Operator
    ref: OpRef
    group: GroupInfo
    inputs: list[Any]
    outputs: list[Any]
    may_be_temporary: bool


@contained(ARGUMENTS)
def on_new_signature(
    operator: Operator, args: tuple[Any, ...], fields: dict[str, Any], stack: Stack
) -> None:
    """Add the order of the elements to a signature's fields, and ask for a look at the call."""
    with torch._C.DisableTorchFunction():
        inputs, outputs = operator.buffers(args, is_root=True)
        is_strided = not all(tensor.is_contiguous() for tensor in (*inputs, *outputs))
        if is_strided:
            fields.update(_moves(operator, fields, inputs, outputs).fields())
    if stack.looks < (_STRIDED_LOOKS_PER_SITE if is_strided else _LOOKS_PER_SITE):
        stack.looks_left = stack.looks_left or 1


@contained(ARGUMENTS)
def begin(operator: Operator, ref: OpRef, args: tuple[Any, ...]) -> Look | None:
    """Note what can only be seen before the backend has taken the tensors."""
    global _looks_left
    stack, signature = ref.stack, ref.signature
    stack.looks, stack.looks_left = stack.looks + 1, max(stack.looks_left - 1, 0)
    _looks_left -= 1
    group = info_by_key(signature.fields["group"]) if _looks_left >= 0 else None
    if group is None or len(group.ranks) == 1 or not signature.traits.communicates:
        return None
    with torch._C.DisableTorchFunction():
        inputs, outputs = operator.buffers(args, signature.is_root)
        if not all(map(has_memory, (*inputs, *outputs))):
            return None
        has_result = operator.kind != "reduce" or signature.is_root
        is_temporary = has_result and temporaries.own_their_memory(_filled(outputs))
    return Look(operator, ref, group, inputs, outputs, is_temporary)


@contained(ARGUMENTS)
def finish(look: Look, batch: Iterable[PendingOp]) -> None:
    """Check a call that the backend has accepted. One that it refuses explains itself."""
    ref, call = look.ref, temporaries.plain_call()
    name = call[1] if call else ""
    with torch._C.DisableTorchFunction():
        if flaw := _flaw(look, batch):
            record(flaw, ref.stack, ref, name=name)
        if call and look.may_be_temporary:
            temporaries.count_on_return(*call, ref, _filled(look.outputs))
        if call and _is_the_jobs(call[0]):
            gradient_paths.note_call(ref, name, look.group, look.inputs, look.outputs)


def _is_the_jobs(call: FrameType) -> bool:
    return call.f_back is not None and not call.f_back.f_code.co_filename.startswith(TORCH_FOLDER)


def _flaw(look: Look, batch: Iterable[PendingOp]) -> Flaw | None:
    operator, ref, group, inputs, outputs, _ = look
    fields, results = ref.signature.fields, _filled(outputs)
    if len(operator.tensors_at) > 1 and ref.signature.traits.is_known:
        accesses, member = _accesses(operator, fields), group.ranks.index(group.own_rank)
        flaw = aliasing.among_outputs(results)
        if flaw := flaw or aliasing.with_inputs(fields, accesses, inputs, outputs, member):
            return flaw
    if flaw := _moves(operator, fields, inputs, outputs).flaw():
        return flaw
    if operator.kind == "recv" and results and ref.signature.traits.is_known:
        return aliasing.with_receives(ref, results[0], [*pending, *batch])
    return None


def _moves(
    operator: Operator, fields: dict[str, Any], inputs: list[Any], outputs: list[Any]
) -> Moves:
    # Each pair of tensors is on its own in a coalesced call, and in a list of unequal pieces.
    is_many = "coalesced" in operator.name and len(inputs) > 1
    is_uneven = any(len({t.shape[1:] for t in side}) > 1 for side in (inputs, outputs))
    accesses = _accesses(operator, fields)
    return Moves(accesses, _filled(inputs), _filled(outputs), not is_many and not is_uneven)


def _accesses(operator: Operator, fields: dict[str, Any]) -> Accesses:
    return accesses_of(traits_of(fields["backend"]), operator.name, _RELEASE)


def _filled(tensors: list[Any]) -> list[Any]:
    return [each for each in tensors if has_memory(each) and each.numel() and each.data_ptr()]
