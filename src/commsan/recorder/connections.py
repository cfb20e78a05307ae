"""NCCL makes a communicator in its first call, which blocks until all its ranks have come.

Each communicator is recorded as one more operation, "connect", so that the wait-for graph finds the
rank that is missing from it as it would for any collective.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ..model.lanes import BATCH_TAG, CONNECT, connection_key
from . import format
from .groups import GroupInfo, runs_of
from .journal import Journal, Ticket
from .stacks import Stack


class Connection(NamedTuple):
    ticket: Ticket
    # A thread that is blocked in the call waits for this, before the call's own partner.
    may_block: bool


def begin(
    journal: Journal, info: GroupInfo, fields: dict[str, Any], stack: Stack
) -> Connection | None:
    """Record the connection that a call is about to make, if it is its communicator's first."""
    device, is_message = fields["device"], fields["kind"] in ("send", "recv")
    if not info.traits_on(device).connects_lazily or fields.get("peer") == format.ANY_SOURCE:
        return None
    is_pair = is_message and fields["tag"] != BATCH_TAG and info.has_pair_communicators(device)
    members = sorted({info.own_rank, fields["peer"]} if is_pair else info.ranks)
    scope = f"{members[0]}-{members[-1]}" if is_pair else "all"
    group = connection_key(fields["group"], scope)
    if group in info.connected:
        return None
    info.connected.add(group)
    signature = journal.signature(group=group, kind=CONNECT, members=runs_of(members))
    may_block = is_pair or not info.is_eager(device)
    return Connection(journal.issue(signature, stack), is_message and may_block)
