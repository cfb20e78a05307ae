"""What an adapter uses to record a library's own groups and calls, as torch's are recorded.

    group = declare_group("tp", [2, 3], own_rank=3, backends={"cuda": "custom"})
    ref = issue(group, Call("all_reduce", [tensor], [tensor], reduce_op="sum"))
    result = run_blocking(ref, original, self, tensor)

A failure in here never reaches the job. The adapter's own code must be `contained` likewise.
"""

from __future__ import annotations

import zlib
from _thread import get_ident
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...model.ranks import runs_of
from ..calls import kernels
from ..operators import elements_for_each, meta_of
from ..session import CALLS, GROUPS, contained, session, uncompiled
from ..thread_state import thread_states
from ..training import hooks
from ..writer import stacks
from ..writer.journal import Journal, OpRef, Signature

_declared: Counter[str] = Counter()  # how many groups of this world had each name and ranks
hooks.on_new_world.append(_declared.clear)


class Call(NamedTuple):
    """One call. A tensor that is reduced or broadcast in place is both an input and an output."""

    kind: str  # one of model.collectives.KINDS
    inputs: Sequence[Any] = ()
    outputs: Sequence[Any] = ()
    peer: int | None = None  # or the root, counted within the group
    reduce_op: str | None = None  # as "sum"
    # For an all_to_all between two tensors: the rows for and from each member, () if all are equal.
    rows: tuple[tuple[int, ...], tuple[int, ...]] | None = None


class Group:
    """A group that is not torch's, within the world in which it was declared."""

    def __init__(
        self,
        journal: Journal,
        key: str,
        name: str,
        ranks: list[int],
        own_rank: int,
        backends: dict[str, str],
    ) -> None:
        self.journal: Journal | None = journal  # None once it is closed
        self.name, self.ranks, self.own_rank, self.backends = name, ranks, own_rank, backends
        self.key, self.group_rank, self.description = key, ranks.index(own_rank), ""
        self.torch_key = ""  # of the process group that it stands for, if torch made it
        self.timeout_s: float | None = None
        self.signatures: dict[tuple[Any, ...], Signature] = {}

    @property
    def is_open(self) -> bool:
        return self.journal is not None and self.journal is session.journal

    @property
    def is_from_earlier_world(self) -> bool:
        return self.journal is not None and self.journal is not session.journal


@contained(GROUPS)
def declare_group(
    name: str,
    ranks: Sequence[int],
    own_rank: int,
    backends: dict[str, str],
    timeout_s: float | None = None,
    scope: str = "",
    description: str = "",
) -> Group | None:
    """Record a group, given its global ranks in its own order, and its backend for each device.

    Every member must declare it, and groups with the same name and ranks in the same order.
    Where members may name it differently, `scope` takes the name's place in that.
    Reports give groups with the same `description` one row.
    """
    if session.journal is None:
        return None
    base = f"{scope or name}/{zlib.crc32(repr(list(ranks)).encode()):08x}"
    _declared[base] += 1
    group = Group(
        session.journal, f"{base}#{_declared[base]}", name, list(ranks), own_rank, backends
    )
    group.timeout_s, group.description = timeout_s, description
    record_group(group)
    return group


@contained(GROUPS)
def record_group(group: Group) -> None:
    """Write the group as it is now, as after a change to its description or its timeout."""
    if group.journal and group.is_open:
        group.journal.set_group(
            group.key,
            name=group.name,
            description=group.description,
            ranks=runs_of(group.ranks),
            backends=group.backends,
            timeout_s=group.timeout_s,
        )


@contained(GROUPS)
def withdraw_group(group: Group | None) -> None:
    """The group could not be made. Another try gets its key, as on the ranks that need none."""
    if group and group.is_open:
        _declared[group.key.rpartition("#")[0]] -= 1
        group.journal = None


@contained(GROUPS)
def close_group(group: Group | None) -> None:
    if group and group.journal and group.is_open:
        group.journal.close_group(group.key)
        group.journal = None


@contained(CALLS)
def issue(group: Group | None, call: Call) -> OpRef | None:
    """Record a call that is about to be made. Return None for one that is not recorded."""
    if group is None or group.journal is None:
        return None
    if group.is_from_earlier_world:
        session.note_unseen("a library's group that outlived its world")
        return None
    tensors = (*call.inputs, *call.outputs)
    device = tensors[0].device.type if tensors else next(iter(group.backends))
    if device == "meta" or (call.peer is not None and not 0 <= call.peer < len(group.ranks)):
        return None  # it is being traced, or will be refused
    shapes = tuple([(tensor.dtype, tensor.shape) for tensor in tensors])
    key = call.kind, device, len(call.inputs), shapes, *call[3:]
    signature = group.signatures.get(key)
    if signature is None:
        if len(group.signatures) >= kernels.SIGNATURES_PER_GROUP:
            group.signatures.clear()
        signature = group.signatures[key] = group.journal.signature(**_fields(group, call, device))
        signature.is_root = signature.fields.get("peer") == group.own_rank
        signature.may_be_captured = device == "cuda"
    if signature.may_be_captured and kernels.note_capture(signature):
        return None
    ref = group.journal.issue(signature, stacks.here(), subject=thread_states[get_ident()].subject)
    kernels.note_handling(group.journal, ref)
    return ref


def _fields(group: Group, call: Call, device: str) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "group": group.key,
        "kind": call.kind,
        "backend": group.backends.get(device) or next(iter(group.backends.values())),
        "device": device,
        "inputs": [meta_of(tensor) for tensor in call.inputs],
        "outputs": [meta_of(tensor) for tensor in call.outputs],
    }
    if call.peer is not None:
        fields["peer"] = group.ranks[call.peer]
    if call.kind in ("send", "recv"):
        fields["tag"] = 0
    if call.reduce_op is not None:
        fields["reduce_op"] = call.reduce_op
    if call.kind == "all_to_all":
        sent, received = call.rows or (None, None)
        fields["sends"] = elements_for_each(call.inputs, sent, len(group.ranks))
        fields["receives"] = elements_for_each(call.outputs, received, len(group.ranks))
    return fields


@uncompiled
def run_blocking(ref: OpRef | None, call: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Make a call that has no handle. On a backend that runs ahead, its return means "queued"."""
    journal = session.journal
    if ref is None or journal is None:
        return call(*args, **kwargs)
    result = start((ref,), False, call, *args, **kwargs)
    journal.finish(ref)
    return result


@uncompiled
def start(
    refs: tuple[OpRef, ...],
    may_time_out: bool,
    call: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Make the call that issues operations, which stay open until `kernels.wait_for` ends them."""
    journal, thread = session.journal, thread_states[get_ident()]
    thread.waiting, thread.may_time_out = refs, may_time_out
    try:
        return call(*args, **kwargs)
    except Exception as error:
        for ref in reversed(refs) if journal else ():
            journal.on_issue_error(ref, error)  # type: ignore[union-attr]
        raise
    finally:
        thread.waiting = ()
