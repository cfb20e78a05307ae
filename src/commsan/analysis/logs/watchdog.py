"""Turns the watchdogs' timeouts into operations for the matcher and waits for the graph."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from commsan.analysis.findings import errors_in, with_note
from commsan.analysis.grouping import grouped_by
from commsan.analysis.hangs.deadlocks import ORDER_FIX
from commsan.analysis.hangs.observed import ObservedWait, observed_roots
from commsan.analysis.logs.calls import match_logged_ops, without_ranks
from commsan.analysis.logs.wording import ranks_of
from commsan.model.collectives import plain_kind_of
from commsan.model.finding import Fallout, Finding
from commsan.model.log_signature import TIMEOUT
from commsan.model.logs import LogEvent, LoggedAttempt
from commsan.model.ops import Op, TensorMeta
from commsan.model.ranks import name_ranks
from commsan.model.report import Group

_UNMATCHED = (None, "barrier", "send", "recv")  # their lines cannot be compared between ranks
_SIZED = ("all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter")
_FEW_SILENT = 8  # at most one rank in this many may be silent, unless they share a host
_MANY_TIMEOUTS = 3  # with this many, a silent rank is likely at fault
_FIND_THEM = (
    "Find where it is: `commsan snapshot` while the job hangs, or `commsan run` next time. Usual "
    "causes are a branch that skips the call, fewer batches, and a stuck data loader or checkpoint."
)


@dataclass(frozen=True)
class _Timeout:
    """One rank's timed-out collective. `group` is empty where no line names it."""

    event: LogEvent
    rank: int
    is_global: bool
    group: str
    kind: str
    seq: int  # 0 where an old torch printed none


def explain_timeouts(attempt: LoggedAttempt, errors: Sequence[LogEvent], plain: Finding) -> Finding:
    """Return a cause that the timeouts show together, or else `plain` with what they add."""
    waits = _waits(errors)
    found = _mismatch(waits, attempt) or _by_counters(errors) or _by_silence(attempt, errors, waits)
    if found is None:
        return replace(plain, context=(*_positions(waits), *plain.context))
    waiting = tuple(rank for rank in _timed_out_ranks(errors) if rank not in found.ranks)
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


def _timed_out_ranks(errors: Sequence[LogEvent]) -> tuple[int, ...]:
    return ranks_of([event for event in errors if event.signature.cause == TIMEOUT])


def _waits(errors: Sequence[LogEvent]) -> list[_Timeout]:
    statuses: dict[tuple[int | None, str], set[str]] = defaultdict(set)
    for event in errors:
        if "group" in event.fields and "seq" in event.fields:
            statuses[event.origin.rank, event.fields["seq"]].add(event.fields["group"])
    events = [e for e in errors if plain_kind_of(e.fields.get("op", "")) not in _UNMATCHED]
    labelled = any(e.origin.rank is not None and "default_pg" not in e.text for e in events)
    waits: dict[tuple[int, str, int, str], _Timeout] = {}
    for event in events:
        rank = event.origin.rank if labelled else int(event.fields.get("group_rank", -1))
        if rank is not None and rank >= 0:
            groups = statuses.get((event.origin.rank, event.fields.get("seq", "")), set())
            group = next(iter(groups)) if len(groups) == 1 else ""
            kind, seq = plain_kind_of(event.fields["op"]), int(event.fields.get("seq", "0")[:20])
            wait = _Timeout(event, rank, labelled, group, kind or "", seq)
            # Without labels, one number with two operations is two processes, of two groups.
            waits.setdefault((rank, group, wait.seq, "" if labelled else event.fields["op"]), wait)
    return list(waits.values())


def _mismatch(waits: list[_Timeout], attempt: LoggedAttempt) -> Finding | None:
    named = {wait.group for wait in waits} - {""}
    # Lines that name no group are taken as one group's only while nothing speaks against it.
    if len(named) > 1 or not _one_group(waits):
        waits = [wait for wait in waits if wait.group]
    only = next(iter(named)) if len(named) == 1 else "?"
    ops: dict[int, list[Op]] = defaultdict(list)
    for wait in waits:
        inputs, outputs = (_flat(wait.event, side, wait.kind) for side in ("inputs", "outputs"))
        ops[wait.rank].append(
            Op(
                rank=wait.rank,
                index=wait.seq,
                group=wait.group or only,
                kind=wait.kind,
                seq=wait.seq,
                inputs=inputs,
                outputs=outputs,
                backend="nccl",
                origin=wait.event.evidence(),
            )
        )
    names = {op.group for each in ops.values() for op in each}
    groups = {name: Group(name="(unnamed)" if name == "?" else name) for name in names}
    found = next(iter(errors_in(match_logged_ops(attempt, groups, ops))), None)
    if found is None:
        return None
    # The watchdog omits dtypes and cannot tell a barrier from an all_reduce of one element.
    found = replace(found, certainty="likely")
    if waits[0].is_global:
        return found
    if max([attempt.size or 0, *(rank + 1 for rank in attempt.hosts)]) > max(ops) + 1:
        return without_ranks(found)
    note = "the watchdog's numbers are taken as global ranks: the log shows no other group"
    return with_note(found, note)


def _one_group(waits: list[_Timeout]) -> bool:
    printed = Counter((w.event.fields.get("group_rank"), w.seq) for w in waits)
    moved = any(str(w.rank) != w.event.fields.get("group_rank") for w in waits if not w.group)
    return not moved and max(printed.values(), default=0) < 2


def _flat(event: LogEvent, side: str, kind: str) -> tuple[TensorMeta, ...] | None:
    known = side in event.fields and kind in _SIZED
    return (TensorMeta(None, (int(event.fields[side][:20]),)),) if known else None


def _by_counters(errors: Sequence[LogEvent]) -> Finding | None:
    """Explain the timeouts by the counters that each rank prints for a group."""
    # Sends and receives have a counter of their own, which these lines mix with the collectives'.
    if any(event.fields.get("op") in ("SEND", "RECV", "COALESCED") for event in errors):
        return None
    counted = (event for event in errors if "enqueued" in event.fields)
    statuses = grouped_by(counted, lambda event: event.fields["group"])
    waits = {group: wait for group, lines in statuses.items() if (wait := _first_wait(lines))}
    # A rank that has timed out waits for something, even if no line says in which group.
    timed_out = ObservedWait[int | None]({e.origin.rank for e in errors if "seq" in e.fields})
    roots = observed_roots("log", [*waits.values(), timed_out])
    ranks = {rank for rank in roots.get("absent") or roots.get("cycle", []) if rank is not None}
    if not ranks:
        return None
    late = (
        (group, wait.seq, event)
        for group, wait in waits.items()
        for event in statuses[group]
        if event.origin.rank in ranks and event.origin.rank not in wait.waiters
        if wait.issued.get(event.origin.rank, wait.seq) < wait.seq
    )
    group, seq, status = next(late)
    waiter = next(event for event in statuses[group] if _timed_out_in(event) == seq)
    finding = Finding(
        cause="collective.missing-rank",
        severity="error",
        certainty="likely",
        summary=f"{name_ranks(ranks)} never issued collective #{seq} while others wait",
        ranks=tuple(sorted(ranks)),
        evidence=(status.evidence(), waiter.evidence()),
        fix=(_FIND_THEM,),
        context=(f"group {status.fields.get('description', group)}",),
    )
    if "absent" in roots:
        return finding
    return replace(
        finding,
        cause="deadlock.cycle",
        certainty="possible",  # a rank's lines on two groups are of different moments
        summary=f"{name_ranks(ranks)} timed out in another group, while others wait in "
        f"collective #{seq}",
        fix=(ORDER_FIX,),
    )


def _timed_out_in(status: LogEvent) -> int | None:
    return int(status.fields["seq"]) if "seq" in status.fields else None


def _first_wait(statuses: Sequence[LogEvent]) -> ObservedWait[int | None] | None:
    """Return a group's earliest timeout, which the later ones queue behind.

    All processes whose lines give no rank count as one, which is None.
    """
    seqs = [seq for seq in map(_timed_out_in, statuses) if seq is not None]
    if not seqs:
        return None
    issued: dict[int | None, int] = {}
    for event in statuses:
        rank, enqueued = event.origin.rank, int(event.fields["enqueued"])
        # A rank with unfinished work may be waiting too, so its counter does not count against it.
        if rank is not None and enqueued == int(event.fields["completed"]):
            issued[rank] = min(enqueued, issued.get(rank, enqueued))  # it may have arrived later
    return ObservedWait({e.origin.rank for e in statuses if "seq" in e.fields}, min(seqs), issued)


def _by_silence(
    attempt: LoggedAttempt, errors: Sequence[LogEvent], waits: list[_Timeout]
) -> Finding | None:
    """Explain the timeouts as one wait of the whole job, in which a few ranks printed nothing."""
    timed_out = _timed_out_ranks(errors)
    if not timed_out or len({wait.seq for wait in waits}) > 1:
        return None
    if {e.origin.local for e in errors if e.signature.cause == TIMEOUT} == {0}:
        return None  # --local-ranks-filter may hide the other ranks' output
    failed = ranks_of([e for e in errors if "code" not in e.fields])
    has_exits = bool(ranks_of([e for e in errors if "code" in e.fields]))
    size = attempt.size or (max(attempt.hosts) + 1 if has_exits else 0)
    unseen = sorted(set(range(size)).difference(failed))
    silent = unseen and observed_roots("log", [ObservedWait(failed, unseen=unseen)]).get("silent")
    if not silent:
        return None
    on_one_host = len({attempt.hosts.get(rank) or rank for rank in silent}) == 1
    are_few = len(silent) <= max(1, size // _FEW_SILENT) or (on_one_host and 2 * len(silent) < size)
    # A log that covers only some hosts makes every other rank look silent.
    are_covered = all(rank in attempt.hosts for rank in silent) or (has_exits and len(silent) == 1)
    if not are_few or not are_covered:
        return None
    return Finding(
        cause="collective.missing-rank",
        severity="error",
        certainty="likely" if len(timed_out) >= _MANY_TIMEOUTS else "possible",
        summary=f"{name_ranks(silent, 'is', 'are')} silent while every other rank fails waiting",
        ranks=tuple(silent),
        fix=(_FIND_THEM,),
        context=(*_positions(waits), "a rank that never makes the call has nothing to time out"),
    )


def _positions(waits: list[_Timeout]) -> list[str]:
    waiters = grouped_by((w for w in waits if w.is_global and w.seq), lambda w: (w.seq, w.kind))
    return [
        f"{name_ranks((w.rank for w in waiters[seq, kind]), 'waits', 'wait')} in {kind} #{seq}"
        for seq, kind in sorted(waiters)[:3]
    ]
