"""One dump as a few columns, a small fraction of the size of its dictionaries.

A dump has thousands of entries and a job thousands of dumps, so whatever is done for each entry
is done with `map` and friends, inside the interpreter.
"""

from array import array
from collections import defaultdict, deque
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress, count, repeat
from operator import add, itemgetter, lshift, lt
from typing import Any, NamedTuple, TypeVar

import msgspec

from commsan.model.backends import traits_of
from commsan.model.collector import without_collector
from commsan.model.ops import SYNCHRONISING
from commsan.readers.dumps.batches import Entry, may_hold_batches, resolve_batches
from commsan.readers.dumps.calls import FIELDS, MARK_BITS, DumpCall, GroupLabel, parse_call
from commsan.readers.dumps.decode import load
from commsan.readers.dumps.hooked import likely_batches, recorder_of, unconfirmed_tail
from commsan.readers.dumps.timings import Timings, host_timings, kernel_timings
from commsan.readers.source import Unreadable

Key = TypeVar("Key", bound=Hashable)
Stack = list[tuple[str, int, str]]

# These recorders' `status` also counts messages, and the hook's counts splits and captured calls.
COUNT_OP_IDS = ("hook", "gloo")
_RECENT_STACKS = 32

_pack = msgspec.msgpack.Encoder().encode
_frame = itemgetter("filename", "line", "name")
unpack_stack = msgspec.msgpack.Decoder(Stack).decode


class GroupCollectives(NamedTuple):
    """A rank's collectives in one group."""

    marks: "array[int]"  # ascending: the sequence number, then MARK_BITS of the call's mark
    positions: "array[int]"
    joint: int  # the last one that completed and that every member must have entered

    def seq(self, index: int) -> int:
        return self.marks[index] >> MARK_BITS


class Counters(NamedTuple):
    """The numbers of a group's last enqueued and last completed operations."""

    enqueued: int = 0
    completed: int = 0


@dataclass(slots=True)
class Dump:
    """One rank's entries as columns in the order of issue. A position is an index into them."""

    library: str  # the version of NCCL or its like
    groups: dict[str, tuple[str, str]]  # name to description and members, as a list's text
    status: dict[int, Counters]  # by pg_id
    names: dict[int, GroupLabel]  # by pg_id, where an entry tells
    backend: str
    recorder: str  # who wrote the entries, as in `Traits.flight_recorder`
    # pg_id to how far each number of `status` is ahead of the collectives', where it is an op_id
    leads: dict[int, Counters]
    calls: list[bytes]
    stacks: list[bytes]
    call_column: "array[int]"
    stack_column: "array[int]"
    records: "array[int]"
    seqs: "array[int]"
    times: "array[int]"
    lanes: dict[int, GroupCollectives]
    messages: "array[int]"  # positions
    pending: list[int]  # positions
    unconfirmed: list[int]  # positions that ended at issue, and may yet be unfinished
    overtaken: int  # how many of `pending` a later entry completed before
    batches: dict[int, int]  # a message's position to its batch
    messaging: dict[int, int]  # groups that have carried messages, to their last collective
    whole: bool  # holds every call since the job began
    active_only: bool
    timeout_ms: int
    timings: Timings | None
    has_untimed_messages: bool  # beside calls that have a duration

    def call(self, position: int) -> DumpCall:
        return parse_call(self.calls[self.call_column[position]])


def digest(data: bytes) -> Dump:
    try:
        with without_collector():
            return _digest(load(data))
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError) as error:
        raise Unreadable(f"has fields that no known dump has ({type(error).__name__})") from error
    except (MemoryError, RecursionError, msgspec.MsgspecError) as error:
        raise Unreadable("is damaged") from error


def _digest(content: dict[str, Any]) -> Dump:
    entries: list[Entry] = content.get("entries") or []
    status = {
        int(pg_id): Counters(
            int(row["last_enqueued_collective"]), int(row["last_completed_collective"])
        )
        for pg_id, row in (content.get("pg_status") or {}).items()
    }
    all_records = array("q", map(itemgetter("record_id"), entries))
    if entries and not entries[0].keys() >= set(FIELDS):
        entries = [dict.fromkeys(FIELDS) | entry for entry in entries]
    calls, parsed, call_column = _calls(entries)
    active_only = all(call.state != "completed" for call in parsed)
    records = all_records
    backend = next((call.backend for call in parsed if call.kind != "coalesced"), "")
    recorder = recorder_of(backend, entries)
    hooked = recorder == "hook"
    if not hooked and may_hold_batches({call.name for call in parsed}):
        entries = resolve_batches(entries, status, active_only)
        records = array("q", map(itemgetter("record_id"), entries))
        calls, parsed, call_column = _calls(entries)

    counter = "seq_id" if entries and "seq_id" in entries[0] else "collective_seq_id"
    seqs = array("q", map(itemgetter(counter), entries))
    messages = array("I", _where(call_column, [call.is_p2p for call in parsed]))
    unfinished = _where(call_column, [call.state != "completed" for call in parsed])
    unconfirmed = unconfirmed_tail(backend, entries) if hooked else []
    if hooked:
        unfinished = [at for at in unfinished if not entries[at]["retired"]]
        active_only = len(unfinished) == len(entries)
    pending = _pending(entries, unfinished)
    unsure = sorted({*pending, *unconfirmed})
    lanes = _lanes(parsed, call_column, seqs, set(unsure))
    latest = dict(zip(map([c.pg_id for c in parsed].__getitem__, call_column), count()))
    messaging = {pg: seqs[at] for pg, at in latest.items() if entries[at].get("p2p_seq_id")}
    for pg_id in {call.pg_id for call in parsed if call.is_p2p and not hooked}:
        if pg_id not in messaging or (not active_only and _has_holes(lanes.get(pg_id))):
            # Older releases count messages, or their batches, among the collectives. Ranks
            # differ in those, so that the numbers pair nothing.
            messaging[pg_id] = 0
            lanes.pop(pg_id, None)
    stacks, stack_column = _stacks(entries, call_column)
    if hooked:
        batches = likely_batches(entries, unconfirmed)
    else:
        batches = {at: int(entries[at]["batch"]) for at in messages if "batch" in entries[at]}
    if traits_of(backend).runs_ahead:
        timings = kernel_timings(entries, pending)
    else:
        timings = host_timings(entries, pending) if hooked else None
    ended = (entries[at] for at in messages if entries[at]["retired"])
    return Dump(
        library=str(content.get("comm_lib_version") or content.get("nccl_version") or ""),
        groups=_groups(content.get("pg_config") or {}),
        status=status,
        names={call.pg_id: call.group for call in parsed if call.group},
        backend=backend,
        recorder=recorder,
        leads=_leads(entries, lanes, status) if recorder in COUNT_OP_IDS else {},
        calls=calls,
        stacks=stacks,
        call_column=call_column,
        stack_column=stack_column,
        records=records,
        seqs=seqs,
        times=array("q", map(itemgetter("time_created_ns"), entries)),
        lanes=lanes,
        messages=messages,
        pending=pending,
        unconfirmed=unconfirmed,
        overtaken=_overtaken(unsure, records, all_records),
        batches=batches,
        messaging=messaging,
        whole=bool(all_records) and all_records[-1] + 1 == len(all_records),
        active_only=active_only,
        timeout_ms=int(entries[-1].get("timeout_ms") or 0) if entries else 0,
        timings=timings,
        has_untimed_messages=bool(timings) and any("duration_ms" not in each for each in ended),
    )


def _calls(entries: list[Entry]) -> tuple[list[bytes], list[DumpCall], "array[int]"]:
    calls, column = _tabulate(map(_pack, map(itemgetter(*FIELDS), entries)))
    return calls, [parse_call(packed) for packed in calls], column


def _tabulate(keys: Iterable[Key]) -> tuple[list[Key], "array[int]"]:
    """Return the distinct keys, and each key's index among them."""
    listed = list(keys)
    indexes = dict(zip(dict.fromkeys(listed), count()))
    return list(indexes), array("I", map(indexes.__getitem__, listed))


def _where(column: Sequence[int], wanted: list[bool]) -> list[int]:
    return list(compress(count(), map(wanted.__getitem__, column))) if any(wanted) else []


def _pending(entries: list[Entry], unfinished: list[int]) -> list[int]:
    """Add what only ended when its timeout had passed: aborting a communicator ends its kernels."""
    aborted = []
    for position in reversed(range(len(entries))):
        entry = entries[position]
        ended, timeout = entry.get("time_discovered_completed_ns"), entry.get("timeout_ms")
        if ended and timeout:
            if ended - entry["time_created_ns"] < timeout * 950_000:
                break
            aborted.append(position)
    return sorted({*unfinished, *aborted})


def _overtaken(pending: list[int], records: Sequence[int], all_records: Sequence[int]) -> int:
    """Count the pending entries before the last that completed, whether it is listed or not."""
    listed = set(all_records[-2 * len(pending) - 1 :]) if pending else set()
    position, left = len(records) - 1, len(pending)
    while left and pending[left - 1] == position:
        left -= 1
        if records[position] - 1 not in listed:
            break
        position -= 1
    return left


def _lanes(
    calls: list[DumpCall], column: Sequence[int], seqs: Sequence[int], pending: set[int]
) -> dict[int, GroupCollectives]:
    shifted = map(lshift, seqs, repeat(MARK_BITS))
    marks = list(map(add, shifted, map([call.mark for call in calls].__getitem__, column)))
    lanes = {}
    for pg_id in {call.pg_id for call in calls if not call.is_p2p}:
        positions = _where(column, [call.pg_id == pg_id and not call.is_p2p for call in calls])
        own = list(map(marks.__getitem__, positions))
        # A counter that starts again belongs to a group that was made again.
        start = max(compress(count(1), map(lt, own[1:], own)), default=0)
        joint = (
            seqs[at]
            for at in reversed(positions)
            if calls[column[at]].kind in SYNCHRONISING and at not in pending
        )
        lanes[pg_id] = GroupCollectives(
            array("q", own[start:]), array("I", positions[start:]), next(joint, 0)
        )
    return lanes


def _leads(
    entries: list[Entry], lanes: dict[int, GroupCollectives], status: dict[int, Counters]
) -> dict[int, Counters]:
    leads = {}
    for pg_id in lanes.keys() & status.keys():
        own = map(entries.__getitem__, reversed(lanes[pg_id].positions))
        entry = next(own)
        lead, completed = entry["op_id"] - entry["collective_seq_id"], status[pg_id].completed
        while entry["op_id"] > completed and (earlier := next(own, None)):
            entry = earlier
        leads[pg_id] = Counters(lead, max(entry["op_id"], completed) - entry["collective_seq_id"])
    return leads


def _has_holes(lane: GroupCollectives | None) -> bool:
    return lane is not None and lane.seq(-1) - lane.seq(0) >= len(lane.marks)


def _stacks(entries: list[Entry], calls: Sequence[int]) -> tuple[list[bytes], "array[int]"]:
    """Compare each stack with the last few of the same call.

    torch's pickles share their frames, and lists are compared by identity first, so this is far
    cheaper than hashing.
    """
    if not entries or "frames" not in entries[0]:
        return [_pack([])], array("I", [0]) * len(entries)
    distinct: list[list[Entry]] = []
    column = []
    recent: dict[int, deque[int]] = defaultdict(lambda: deque(maxlen=_RECENT_STACKS))
    for stack, call in zip(map(itemgetter("frames"), entries), calls, strict=True):
        for index in recent[call]:
            if distinct[index] == stack:
                break
        else:
            recent[call].appendleft(index := len(distinct))
            distinct.append(stack)
        column.append(index)
    stacks, merged = _tabulate(_pack(list(map(_frame, stack))) for stack in distinct)
    for packed in stacks:
        unpack_stack(packed)  # checks the types here, where a failure still names the file
    return stacks, array("I", map(merged.__getitem__, column))


def _groups(config: dict[Any, Any]) -> dict[str, tuple[str, str]]:
    return {
        str(name): (str(row.get("desc", "")), str(row["ranks"]))
        if isinstance(row, dict)
        else ("", str(list(map(int, row))))  # torch 2.3: a pg_id and a list
        for name, row in config.items()
        if name != ""
    }
