"""Coalesced calls. Their members stay "scheduled" for ever, and a trailing entry holds the state.

An active-only dump keeps such members and drops the trailer once it completes, so that old
batches look unfinished.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from commsan.readers.dumps.calls import parse_name

Entry = dict[str, Any]
Status = Mapping[int, tuple[int, int]]  # pg_id to the last enqueued and completed numbers

_TRAILERS = (":coalesced", ":ALLGATHER_coalesced", ":REDUCE_SCATTER_coalesced")
_STALE_MEMBERS = 3  # more messages than a rank leaves open while later ones complete


def may_hold_batches(names: set[str]) -> bool:
    return any(name.endswith((*_TRAILERS, "_oop")) or _is_message(name) for name in names)


def resolve_batches(entries: list[Entry], status: Status, active_only: bool) -> list[Entry]:
    """Give members their batch's state and a "batch" number, and drop the trailers.

    The members of a collective batch become one entry, as they share one sequence number.
    """
    runs = list(_runs(entries))
    trailed = {run[-1]["pg_id"] for run in runs if _is_trailer(run[-1])}
    batching = trailed | _batching_groups(runs, status)
    resolved: list[Entry] = []
    for run, following in zip(runs, [*runs[1:], None], strict=True):
        last = run[-1]
        members = run[:-1] if _is_trailer(last) else run
        if not members:
            # At the start of a ring, it may be what is left of a batch of messages.
            if not last.get("is_p2p") and run is not runs[0]:
                resolved.append(last | _UNSEEN)
            continue
        message = _is_message(members[0]["profiling_name"])
        if members is not run:
            outcome = {key: last.get(key) for key in _OUTCOME}
        elif active_only and (len(run) > 1 or _lone_member(last, batching)):
            adjacent = following and following[0]["record_id"] == last["record_id"] + 1
            enqueued, completed = status.get(last["pg_id"], (0, 0))
            awaited = last["pg_id"] not in trailed and completed < _number(last) <= enqueued
            outcome = {} if adjacent or awaited else {"state": "completed"}
        else:
            outcome = {}
        if message:
            batch = {"batch": run[0]["record_id"]} if outcome or len(run) > 1 else {}
            resolved += [member | outcome | batch for member in members] if batch else members
        elif len(run) > 1 or outcome:
            resolved.append(members[0] | outcome | _UNSEEN)
        else:
            resolved.append(last)
    return resolved


_OUTCOME = ("state", "retired", "time_discovered_completed_ns", "duration_ms")
# A ring may begin within a batch, so its members say neither what nor how much was sent.
_UNSEEN = {"profiling_name": "nccl:coalesced", "input_sizes": None, "output_sizes": None}


def _runs(entries: list[Entry]) -> Iterator[list[Entry]]:
    """Yield each batch, and each other entry by itself."""
    run: list[Entry] = []
    shared: object = None
    for entry in entries:
        counter = bool(entry.get("is_p2p")), _number(entry)  # the two can show the same number
        numbers = entry["pg_id"], entry.get("collective_seq_id"), counter
        # A trailer need not be marked as a message, and then shows the other counter.
        closes = run and _is_trailer(entry) and _is_open_member(run[-1], entry)
        if run and not closes and (numbers != shared or _is_trailer(run[-1])):
            yield run
            run = []
        run.append(entry)
        shared = numbers
    if run:
        yield run


def _is_open_member(entry: Entry, trailer: Entry) -> bool:
    return (
        entry["pg_id"] == trailer["pg_id"]
        and entry["record_id"] + 1 == trailer["record_id"]
        and entry["state"] == "scheduled"
        and _is_message(entry["profiling_name"])
    )


def _batching_groups(runs: list[list[Entry]], status: Status) -> set[int]:
    """Return the groups that show signs of batched messages, although no trailer is left."""
    signs: Counter[int] = Counter()
    for run in runs:
        last = run[-1]
        if _is_message(last["profiling_name"]):
            calls = last.get("collective_seq_id", 0) + _number(last)
            _, completed = status.get(last["pg_id"], (0, 0))
            if len(run) > 1 or last.get("op_id", 0) > calls or _number(last) == completed:
                signs[last["pg_id"]] += _STALE_MEMBERS
            elif _number(last) < completed:
                signs[last["pg_id"]] += 1
    return {pg_id for pg_id, count in signs.items() if count >= _STALE_MEMBERS}


def _lone_member(entry: Entry, batching: set[int]) -> bool:
    name = entry["profiling_name"]
    return bool(name.endswith("_oop")) or (entry["pg_id"] in batching and _is_message(name))


def _number(entry: Entry) -> int:
    own = "p2p_seq_id" if entry.get("is_p2p") else "collective_seq_id"
    return int(entry[own] if own in entry else entry["seq_id"])


def _is_trailer(entry: Entry) -> bool:
    return bool(entry["profiling_name"].endswith(_TRAILERS))


def _is_message(name: str) -> bool:
    _, kind, _ = parse_name(name)
    return kind in ("send", "recv")
