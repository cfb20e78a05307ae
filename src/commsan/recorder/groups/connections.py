"""NCCL makes a communicator in its first call, which blocks until all its ranks have called.

Each communicator is recorded as one more operation, "connect", so that the wait-for graph finds the
rank that is missing from it as it would for any collective.
"""

from __future__ import annotations

from typing import Any, NamedTuple

from ...model.lanes import BATCH_TAG, CONNECT, connection_key
from ...model.ranks import runs_of
from .. import format
from ..writer.journal import Journal, OpRef, Signature
from ..writer.stacks import Stack
from .registry import GroupInfo


class Connection(NamedTuple):
    """The "connect" operation of a communicator whose first call is running."""

    ref: OpRef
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
    is_unbatched_p2p = fields.get("tag", BATCH_TAG) != BATCH_TAG
    has_own_communicator = is_unbatched_p2p and info.has_pair_communicators(fields["device"])
    return sorted({info.own_rank, fields["peer"]}) if has_own_communicator else []
