"""Lays out the last operations of some ranks, so that the parts of one collective share a column.

Clocks differ between hosts, so the columns come from each rank's own order and nothing else.
"""

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from commsan.model.report import Call, Report
from commsan.render import phrases

WIDTH, HEIGHT, GAP_X, GAP_Y = 138, 54, 20, 14
_MAX_RANKS, _MAX_CALLS = 16, 24
_BLOCKED_CAUSES = ("deadlock.cycle", "device.stalled", "p2p.unmatched")


class Box(NamedTuple):
    """One call and its position. `flag` labels a call that the verdict is about."""

    call: Call
    group: str
    x: int
    y: int
    flag: str = ""
    absent: bool = False  # the call that a rank at fault never made


class Timeline(NamedTuple):
    """The last calls of a few ranks, one row for each rank."""

    ranks: list[int]
    boxes: list[Box]
    ties: list[str]  # SVG paths that join the parts of a collective
    arrows: list[str]  # SVG paths from a send to its receive
    width: int
    height: int


class _Step(NamedTuple):
    """A call, with the identity of the operation that it is part of."""

    operation: Hashable  # equal for all the calls that make up one collective or message
    call: Call


def timeline(report: Report) -> Timeline | None:
    rows = _rows(report)
    if not rows:
        return None
    columns = _columns(rows)
    names = {group.name: phrases.group_name(group) for group in report.groups}
    top = {rank: row * (HEIGHT + GAP_Y) for row, rank in enumerate(rows)}
    flags = _flags(report)
    operations: dict[Hashable, list[Box]] = {}
    for column_index, column in enumerate(columns):
        for operation, call in column:
            group = names.get(call.group, call.group)
            box = Box(
                call, group, column_index * (WIDTH + GAP_X), top[call.rank], flags.get(call, "")
            )
            operations.setdefault(operation, []).append(box)
    boxes = [box for parts in operations.values() for box in parts]
    ties, arrows = [], []
    for parts in operations.values():
        for first, second in pairwise(sorted(parts, key=lambda b: (b.call.kind == "recv", b.y))):
            if _is_message(first.call):
                arrows.append(_arrow(first, second))
            else:
                ties.append(_tie(first, second))
    return Timeline(
        ranks=list(rows),
        boxes=boxes + _missing_calls(report, boxes, top),
        ties=ties,
        arrows=arrows,
        width=len(columns) * (WIDTH + GAP_X) - GAP_X,
        height=len(rows) * (HEIGHT + GAP_Y) - GAP_Y,
    )


def _is_message(call: Call) -> bool:
    return call.kind in ("send", "recv")


def _flags(report: Report) -> dict[Call, str]:
    """Mark the calls that the verdict is about, or else those that failed."""
    root, calls = report.root_cause, report.timeline
    own = [call for call in calls if root and call.rank in root.ranks]
    if mismatched := [c for c in own if c.mismatched] or [c for c in calls if c.mismatched]:
        return dict.fromkeys(mismatched, "first mismatch")
    if root and root.cause in _BLOCKED_CAUSES:
        pending = {c.rank: c for c in reversed(own) if c.state in ("issued", "started")}
        return dict.fromkeys(pending.values(), "first unfinished")
    if root and root.cause.startswith("async."):
        lines = {(site.file, site.line) for site in root.sites}
        named = (c for c in own if c.site and (c.site.file, c.site.line) in lines)
        return dict.fromkeys(named, "line at fault")
    return {call: "failed" for call in calls if call.state == "failed"}


def _involved(report: Report) -> set[int]:
    root = report.root_cause
    return {*root.ranks, *(rank for side in root.sides for rank in side.ranks)} if root else set()


def _rows(report: Report) -> dict[int, list[_Step]]:
    """Return each rank's calls, the ranks that the verdict is about first."""
    rows: dict[int, list[_Step]] = {}
    seen: Counter[Hashable] = Counter()
    for index, call in enumerate(report.timeline):
        ends = (call.rank, call.peer) if call.kind == "send" else (call.peer, call.rank)
        name = index if call.seq is None else (call.group, call.seq, _is_message(call) and ends)
        seen[call.rank, name] += 1  # messages with different tags share a number
        rows.setdefault(call.rank, []).append(_Step((name, seen[call.rank, name]), call))
    involved = _involved(report)
    order = sorted(rows, key=lambda rank: (rank not in involved, rank))
    return {rank: rows[rank][-_MAX_CALLS:] for rank in order[:_MAX_RANKS]}


def _columns(rows: Mapping[int, Sequence[_Step]]) -> list[list[_Step]]:
    """Work backwards from where each rank stopped, so that the ends of the rows line up."""
    left = {rank: list(steps) for rank, steps in rows.items()}
    unplaced = Counter(step.operation for steps in rows.values() for step in steps)
    columns = []
    while last := [steps[-1] for steps in left.values() if steps]:
        present = Counter(step.operation for step in last)
        ready = [step for step in last if _can_place(step, present, unplaced)]
        columns.append(ready or last)  # in a deadlock, no order suits every rank
        for step in columns[-1]:
            left[step.call.rank].pop()
            unplaced[step.operation] -= 1
    return columns[::-1]


def _can_place(step: _Step, present: Counter[Hashable], unplaced: Counter[Hashable]) -> bool:
    if _is_message(step.call):
        return step.call.kind == "recv" or unplaced[step.operation] == 1
    return present[step.operation] == unplaced[step.operation]


def _missing_calls(report: Report, boxes: Sequence[Box], top: Mapping[int, int]) -> list[Box]:
    root = report.root_cause
    if root is None or root.cause != "collective.missing-rank":
        return []
    members = {group.name: set(group.ranks) for group in report.groups}
    involved, absent = _involved(report), []
    for rank in sorted(top.keys() & set(root.ranks)):
        own = [box for box in boxes if box.call.rank == rank]
        made = {box.call.group: box.call.seq for box in own if not _is_message(box.call)}
        end = max(box.x for box in own)
        awaited = [
            box
            for box in boxes
            if box.x > end
            and box.call.seq is not None
            and not _is_message(box.call)
            and box.call.state != "completed"
            and rank in members.get(box.call.group, ())
            and box.call.seq > (made.get(box.call.group) or 0)
        ]
        if awaited:
            first = min(awaited, key=lambda box: (box.call.rank not in involved, box.x))
            absent.append(first._replace(y=top[rank], flag="never called", absent=True))
    return absent


def _tie(upper: Box, lower: Box) -> str:
    if lower.y - upper.y == HEIGHT + GAP_Y:
        return f"M{upper.x + WIDTH // 2} {upper.y + HEIGHT}L{lower.x + WIDTH // 2} {lower.y}"
    # Go around the side, since a line behind another rank's call would seem to join that too.
    return f"M{upper.x} {upper.y + HEIGHT - 12}h-8V{lower.y + 12}H{lower.x}"


def _arrow(send: Box, receive: Box) -> str:
    left, start = send.x + WIDTH, send.y + HEIGHT // 2
    right, end = receive.x - 2, receive.y + HEIGHT // 2
    return f"M{left} {start}C{left + 14} {start} {right - 20} {end} {right} {end}"
