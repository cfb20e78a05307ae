"""NCCL makes a communicator in its first call, which blocks until all its ranks have come.

Each communicator is recorded as one more operation, "connect", so that the wait-for graph finds the
rank that is missing from it as it would for any collective.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ..model.lanes import BATCH_TAG, CONNECT, connection_key
from . import format
from .groups import GroupInfo, runs_of
from .journal import Journal, Signature, Ticket
from .stacks import Stack


class Connection(NamedTuple):
    ticket: Ticket
    # A thread that is blocked in the call waits for this, before the call's own partner.
    may_block: bool


def communicator_of(info: GroupInfo, fields: dict[str, Any]) -> str:
    """Name the communicator that runs a call, on a backend that has them."""
    device = fields["device"]
    if not info.traits_on(device).connects_lazily or fields.get("peer") == format.ANY_SOURCE:
        return ""
    pair = _pair(info, fields)
    return connection_key(fields["group"], f"{pair[0]}-{pair[-1]}" if pair else "all")


def begin(journal: Journal, info: GroupInfo, call: Signature, stack: Stack) -> Connection | None:
    """Record the connection that a call is about to make, if it is its communicator's first."""
    if not call.communicator or call.communicator in info.connected:
        return None
    info.connected.add(call.communicator)
    pair = _pair(info, call.fields)
    members = runs_of(pair or sorted(info.ranks))
    signature = journal.signature(group=call.communicator, kind=CONNECT, members=members)
    may_block = bool(pair) or not info.is_eager(call.fields["device"])
    return Connection(journal.issue(signature, stack), may_block and "tag" in call.fields)


def _pair(info: GroupInfo, fields: dict[str, Any]) -> list[int]:
    """Return the two ends of a message that has a communicator to itself."""
    is_plain_message = fields.get("tag", BATCH_TAG) != BATCH_TAG
    is_apart = is_plain_message and info.has_pair_communicators(fields["device"])
    return sorted({info.own_rank, fields["peer"]}) if is_apart else []
