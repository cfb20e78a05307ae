"""Entries that torch's generic hook wrote, as it does for nccl2 and, from torch 2.16, for Gloo.

The hook sees each call and its handle, and nothing of the backend. So no entry marks a batch,
and an entry ends when its handle says so, or at once if the handle cannot tell.
"""

from collections.abc import Sequence

from commsan.model.backends import traits_of
from commsan.readers.dumps.batches import Entry

_BATCHER = "batch_isend_irecv"
_AT_ISSUE_NS = 20_000_000  # the watchdog that notices real completions looks once a second


def recorder_of(backend: str, entries: Sequence[Entry]) -> str:
    """Return who wrote the entries. Only the hook counts `op_id` from 0."""
    usual = traits_of(backend).flight_recorder
    if usual == "gloo" and any(entry["state"] == "completed" for entry in entries):
        return "hook"
    if usual in ("", "gloo") and entries and "op_id" in entries[-1]:
        last = entries[-1]
        if last["op_id"] < last["collective_seq_id"] + last["p2p_seq_id"]:
            return "hook"
    return usual


def unconfirmed_tail(backend: str, entries: Sequence[Entry]) -> list[int]:
    """Return the positions that were retired when issued, since the last that really completed.

    nccl2 gives each message of a batch a handle that is complete from the start.
    """
    runs_ahead = traits_of(backend).runs_ahead
    found = []
    for position in reversed(range(len(entries))):
        entry = entries[position]
        if entry["state"] == "completed" and not (runs_ahead and _ended_at_issue(entry)):
            break
        if entry["retired"]:
            found.append(position)
    return found[::-1]


def _ended_at_issue(entry: Entry) -> bool:
    took = (entry.get("time_discovered_completed_ns") or 0) - entry["time_created_ns"]
    # A group's first message also waits for the connections to be made.
    return bool(entry["is_p2p"]) and (took < _AT_ISSUE_NS or entry["p2p_seq_id"] == 1)


def likely_batches(entries: Sequence[Entry], positions: Sequence[int]) -> dict[int, int]:
    """Return the position at which each message's batch begins.

    A group's adjacent messages are one batch unless their stacks show otherwise. Joining too many
    hides a wait, where parting too many would invent one.
    """
    batches: dict[int, int] = {}
    previous: object = None
    for position in positions:
        if (entry := entries[position])["is_p2p"]:
            frames = entry.get("frames") or []
            names = [frame["name"] for frame in frames]
            caller = frames[names.index(_BATCHER) + 1 :] if _BATCHER in names else None
            joins = position - 1 in batches and previous == (entry["pg_id"], caller)
            batches[position] = batches[position - 1] if joins else position
            previous = entry["pg_id"], caller
    return batches
