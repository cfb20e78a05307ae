"""What the ranks' timeouts say together that none says alone."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from commsan.analysis.logs.calls import without_ranks
from commsan.analysis.logs.root import TIMEOUT
from commsan.analysis.logs.wording import ranks_of
from commsan.analysis.matching.faults import find_mismatches
from commsan.model.finding import Fallout, Finding
from commsan.model.logs import LogEvent, LoggedAttempt
from commsan.model.ops import Op, RankState, TensorMeta, World
from commsan.model.ranks import name_ranks
from commsan.model.report import Group

_KINDS = {
    "ALLREDUCE": "all_reduce",
    "ALLGATHER": "all_gather",
    "_ALLGATHER_BASE": "all_gather",
    "REDUCE_SCATTER": "reduce_scatter",
    "_REDUCE_SCATTER_BASE": "reduce_scatter",
    "ALLTOALL": "all_to_all",
    "ALLTOALL_BASE": "all_to_all",
    "BROADCAST": "broadcast",
    "REDUCE": "reduce",
    "GATHER": "gather",
    "SCATTER": "scatter",
}
_SIZED = ("all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter")
_FIND_THEM = (
    "Find where it is: `commsan snapshot` while the job hangs, or `commsan run` next time. Usual "
    "causes are a branch that skips the call, fewer batches, and a stuck data loader or checkpoint."
)


@dataclass(frozen=True)
class _Wait:
    """One rank's timed-out collective. `group` is empty where no line names it."""

    event: LogEvent
    rank: int
    is_global: bool
    group: str
    seq: int  # 0 where an old torch printed none


def explain_timeouts(attempt: LoggedAttempt, live: Sequence[LogEvent], plain: Finding) -> Finding:
    """Return a cause that the timeouts show together, or else `plain` with what they add."""
    waits = _waits(live)
    found = _disagreement(waits, attempt) or _behind(live) or _silent(attempt, live, waits)
    if found is None:
        return replace(plain, context=(*_positions(waits), *plain.context))
    waiting = tuple(rank for rank in ranks_of(_timeouts(live)) if rank not in found.ranks)
    told = {*found.ranks, *waiting}
    fallout = tuple(each for each in plain.fallout if set(each.ranks).isdisjoint(told))
    if waiting and not found.sides:
        summary = f"timed out waiting for {name_ranks(found.ranks)}"
        fallout = (Fallout(summary=summary, ranks=waiting), *fallout)
    return replace(
        found,
        evidence=found.evidence or plain.evidence[:1],
        sites=found.sites or tuple(replace(site, label="waits here") for site in plain.sites),
        fallout=fallout,
        attempt=attempt.number,
    )


def _timeouts(live: Sequence[LogEvent]) -> list[LogEvent]:
    return [event for event in live if event.signature.cause == TIMEOUT]


def _waits(live: Sequence[LogEvent]) -> list[_Wait]:
    statuses: dict[tuple[int | None, str], set[str]] = defaultdict(set)
    for event in live:
        if "group" in event.fields and "seq" in event.fields:
            statuses[event.origin.rank, event.fields["seq"]].add(event.fields["group"])
    events = [e for e in live if e.fields.get("op") in _KINDS]
    labelled = any(e.origin.rank is not None and "default_pg" not in e.text for e in events)
    waits: dict[tuple[int, str, int, str], _Wait] = {}
    for event in events:
        rank = event.origin.rank if labelled else int(event.fields.get("group_rank", -1))
        if rank is not None and rank >= 0:
            groups = statuses.get((event.origin.rank, event.fields.get("seq", "")), set())
            group = next(iter(groups)) if len(groups) == 1 else ""
            wait = _Wait(event, rank, labelled, group, int(event.fields.get("seq", "0")[:20]))
            # Without labels, one number with two operations is two processes, of two groups.
            waits.setdefault((rank, group, wait.seq, "" if labelled else event.fields["op"]), wait)
    return list(waits.values())


def _disagreement(waits: list[_Wait], attempt: LoggedAttempt) -> Finding | None:
    named = {wait.group for wait in waits} - {""}
    # Lines that name no group are taken as one group's only while nothing speaks against it.
    if len(named) > 1 or not _one_group(waits):
        waits = [wait for wait in waits if wait.group]
    only = next(iter(named)) if len(named) == 1 else "?"
    ops: dict[int, list[Op]] = defaultdict(list)
    for wait in waits:
        kind = _KINDS[wait.event.fields["op"]]
        inputs, outputs = (_flat(wait.event, side, kind) for side in ("inputs", "outputs"))
        ops[wait.rank].append(
            Op(
                rank=wait.rank,
                index=wait.seq,
                group=wait.group or only,
                kind=kind,
                seq=wait.seq,
                inputs=inputs,
                outputs=outputs,
                backend="nccl",
                origin=wait.event.evidence(),
            )
        )
    names = {op.group for each in ops.values() for op in each}
    world = World(
        source="log",
        size=attempt.size,
        groups={name: Group(name="(unnamed)" if name == "?" else name) for name in names},
        ranks={
            rank: RankState(rank=rank, host=attempt.hosts.get(rank, ""), ops=tuple(each))
            for rank, each in ops.items()
        },
    )
    found = next((f for f in find_mismatches(world) if f.severity == "error"), None)
    if found is None:
        return None
    # The watchdog omits dtypes and cannot tell a barrier from an all_reduce of one element.
    found = replace(found, certainty="likely")
    if waits[0].is_global:
        return found
    if max([attempt.size or 0, *(rank + 1 for rank in attempt.hosts)]) > max(ops) + 1:
        return without_ranks(found)
    note = "the watchdog's numbers are taken as global ranks: the log shows no other group"
    return replace(found, context=(*found.context, note))


def _one_group(waits: list[_Wait]) -> bool:
    places = Counter((w.event.fields.get("group_rank"), w.seq) for w in waits)
    moved = any(str(w.rank) != w.event.fields.get("group_rank") for w in waits if not w.group)
    return not moved and max(places.values(), default=0) < 2


def _flat(event: LogEvent, side: str, kind: str) -> tuple[TensorMeta, ...] | None:
    known = side in event.fields and kind in _SIZED
    return (TensorMeta(None, (int(event.fields[side][:20]),)),) if known else None


def _behind(live: Sequence[LogEvent]) -> Finding | None:
    """Find ranks whose own counters show that they never issued what the others wait in."""
    statuses = [e for e in live if "enqueued" in e.fields]
    awaited: dict[str, int] = {}
    for event in statuses:
        if "seq" in event.fields:
            group, seq = event.fields["group"], int(event.fields["seq"])
            awaited[group] = min(seq, awaited.get(group, seq))
    # Sends and receives have a counter of their own, which these lines mix with the collectives'.
    if any(event.fields.get("op") in ("SEND", "RECV", "COALESCED") for event in live):
        return None
    waiting = set(ranks_of([e for e in live if "seq" in e.fields]))
    for group, seq in awaited.items():
        late = [
            event
            for event in statuses
            if event.fields["group"] == group and "seq" not in event.fields
            if event.fields["enqueued"] == event.fields["completed"]
            if int(event.fields["enqueued"]) < seq and event.origin.rank not in waiting
        ]
        if ranks := ranks_of(late):
            waiter = next(e for e in statuses if e.fields.get("seq") == str(seq))
            return Finding(
                cause="collective.missing-rank",
                severity="error",
                certainty="likely",
                summary=f"{name_ranks(ranks)} never issued collective #{seq} while others wait",
                ranks=ranks,
                evidence=(late[0].evidence(), waiter.evidence()),
                fix=(_FIND_THEM,),
                context=(f"group {late[0].fields.get('description', group)}",),
            )
    return None


def _silent(attempt: LoggedAttempt, live: Sequence[LogEvent], waits: list[_Wait]) -> Finding | None:
    """Find the few ranks that say nothing while every other rank times out."""
    spoke = set(ranks_of([e for e in live if "code" not in e.fields]))
    exited = set(ranks_of([e for e in live if "code" in e.fields]))
    size = attempt.size or (max(attempt.hosts) + 1 if exited else 0)
    if size > 2 * len(spoke):
        return None
    timed_out = set(ranks_of(_timeouts(live)))
    silent = sorted(set(range(size)) - spoke)
    one_host = len({attempt.hosts.get(rank) or rank for rank in silent}) == 1
    few = len(silent) <= max(1, size // 8) or (one_host and 2 * len(silent) < size)
    # A log that covers only some hosts makes every other rank look silent.
    heard_of = all(rank in attempt.hosts for rank in silent) or len(silent) == 1
    if not (silent and timed_out and few and heard_of) or len({w.seq for w in waits}) > 1:
        return None
    if not exited and not all(rank in attempt.hosts for rank in silent):
        return None
    return Finding(
        cause="collective.missing-rank",
        severity="error",
        certainty="likely" if len(timed_out) > 2 else "possible",
        summary=f"{name_ranks(silent, 'is', 'are')} silent while every other rank fails waiting",
        ranks=tuple(silent),
        fix=(_FIND_THEM,),
        context=(*_positions(waits), "a rank that never makes the call has nothing to time out"),
    )


def _positions(waits: list[_Wait]) -> list[str]:
    places: dict[tuple[int, str], set[int]] = defaultdict(set)
    for wait in waits:
        if wait.is_global and wait.seq:
            places[wait.seq, _KINDS[wait.event.fields["op"]]].add(wait.rank)
    return [
        f"{name_ranks(ranks, 'waits', 'wait')} in {kind} #{seq}"
        for (seq, kind), ranks in sorted(places.items())[:3]
    ]
