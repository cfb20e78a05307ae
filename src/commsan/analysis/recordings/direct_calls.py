"""Makes the calls that ranks made directly to NCCL part of their summaries, like any others.

The plugin knows only a process's place in each communicator. Once every member has been heard
from, those places give the global ranks. Any other communicator is judged as a group that spans
worlds, in which ranks keep their places.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import dropwhile

from msgspec.structs import replace

from commsan.analysis.findings import at_most_likely, with_note
from commsan.analysis.recordings.comparison import Fetch
from commsan.analysis.recordings.unmatchable import unmatchable, with_unseen
from commsan.analysis.recordings.worlds import RecordedWorld, members_in, recorded_worlds
from commsan.model.backends import LIBNCCL
from commsan.model.finding import Finding
from commsan.model.frames import Frame, outside_torch
from commsan.model.lanes import LaneKey, is_communicator
from commsan.model.ops import ANY_SOURCE, Op, World
from commsan.model.ranks import runs_of
from commsan.model.recording import (
    CLOSED_GROUPS_KEPT,
    Communicator,
    Lane,
    NodeState,
    RankSummary,
    RecordedGroup,
    RecordedThread,
)
from commsan.model.tracks import TimedCall

_FIRST_INDEX = 1 << 48  # keeps the plugin's slots apart from those of the rank's own ring
_BINDING = re.compile(r"nccl[^/]*(/[^/]+)?\.py$", re.IGNORECASE)  # its name, or its package's
_HIDDEN_GRAPHS = "NCCL 2.27 does not tell of CUDA graph replays, which could explain a difference."

_Members = Mapping[str, Sequence[int]]  # by communicator, in its order


def with_direct_calls(nodes: Sequence[NodeState]) -> Sequence[NodeState]:
    summaries = [summary for node in nodes for summary in node.ranks]
    used = {key for summary in summaries if summary.nccl for key in summary.nccl.used}
    if not used:
        return nodes
    if traffic := unmatchable(summaries, used):
        used -= traffic.keys()
        nodes = [replace(n, ranks=tuple(with_unseen(s, traffic) for s in n.ranks)) for n in nodes]
    groups: dict[tuple[str, str], list[RecordedGroup]] = {}
    for recorded in recorded_worlds(nodes):
        places = {key: at for key, at in places_in(recorded).items() if key in used}
        runs = {key: runs_of([at[i] for i in sorted(at)]) for key, at in places.items()}
        has_forgotten = any(map(_may_have_forgotten, recorded.ranks.values()))
        for rank, summary in recorded.ranks.items():
            groups[recorded.nodes[rank].node, summary.recording] = [
                _group(each, summary, runs[each.key] if is_whole else None)
                for each in _communicators(summary, used)
                if (is_whole := len(places[each.key]) == each.size)
                or not (each.is_closed and has_forgotten)
            ]
    return [
        replace(node, ranks=tuple(_merged(s, groups[node.node, s.recording]) for s in node.ranks))
        for node in nodes
    ]


def places_in(recorded: RecordedWorld) -> dict[str, dict[int, int]]:
    """Return the global rank at each place of each communicator, as far as this world has them."""
    places: dict[str, dict[int, int]] = defaultdict(dict)
    for rank, summary in recorded.ranks.items():
        for each in summary.communicators:
            places[each.key][each.rank] = rank
    return dict(places)


def fetching_direct_calls(fetch: Fetch) -> Fetch:
    """Let `fetch` also read the lanes that are in the plugin's recording."""

    def fetch_from_both(
        node: NodeState, summary: RankSummary, after: Mapping[LaneKey, int]
    ) -> tuple[list[Op], dict[int, int]]:
        own = {key: seq for key, seq in after.items() if not is_communicator(key.group)}
        ops, finished = fetch(node, summary, own) if own else ([], {})
        if summary.nccl is None or len(own) == len(after):
            return ops, finished
        members = _members_of(summary.groups)
        wanted = {
            key._replace(peer=members[key.group].index(key.peer)) if key.direction else key: seq
            for key, seq in after.items()
            if key.group in members
        }
        direct, ended = fetch(node, replace(summary, recording=summary.nccl.recording), wanted)
        # A damaged segment may name any peer. The caller sees which calls are missing.
        direct = [op for op in direct if ANY_SOURCE <= (op.peer or 0) < len(members[op.group])]
        finished |= {_FIRST_INDEX + slot: _FIRST_INDEX + end for slot, end in ended.items()}
        return [*ops, *(_renumbered(op, summary, members) for op in direct)], finished

    return fetch_from_both


def with_global_ranks(calls: Iterable[TimedCall], summary: RankSummary) -> list[TimedCall]:
    """Put calls from the plugin's recording in the terms of a summary that has been merged."""
    members, found = _members_of(summary.groups), []
    ops: dict[int, Op] = {}
    for call in calls:
        op = call.op
        if op.group in members and ANY_SOURCE <= (op.peer or 0) < len(members[op.group]):
            if id(op) not in ops:
                ops[id(op)] = _renumbered(op, summary, members)
            found.append(replace(call, op=ops[id(op)], frames=outside_binding(call.frames)))
    return found


def allowing_for_graphs(
    mismatches: list[Finding], differing: World, recorded: RecordedWorld
) -> list[Finding]:
    """A rank that replays a graph where another makes the calls only seems to differ from it."""
    hiding = {
        each.key
        for rank in differing.ranks
        for each in recorded.ranks[rank].communicators
        if each.hides_graphs
    }
    if hiding.isdisjoint(op.group for state in differing.ranks.values() for op in state.ops):
        return mismatches
    return [with_note(at_most_likely(each), _HIDDEN_GRAPHS) for each in mismatches]


def _communicators(summary: RankSummary, used: set[str]) -> list[Communicator]:
    return [each for each in summary.communicators if each.key in used]


def _may_have_forgotten(summary: RankSummary) -> bool:
    return len(summary.communicators) >= CLOSED_GROUPS_KEPT


def _group(
    communicator: Communicator, summary: RankSummary, runs: Sequence[tuple[int, int, int]] | None
) -> RecordedGroup:
    """`runs` are its global ranks, where they are known."""
    served = next((group for group in summary.groups if group.key == communicator.group), None)
    torchs = served and f"{served.description or served.name}, called directly"
    return RecordedGroup(
        key=communicator.key,
        name=f"0x{communicator.id}",
        description=torchs or communicator.name,
        ranks=tuple(runs or [(0, communicator.size, 1)]),
        backends={"cuda": LIBNCCL},
        timeout_s=None,
        member=None if runs else communicator.rank,
    )


def _members_of(groups: Sequence[RecordedGroup]) -> _Members:
    return {group.key: members_in(group.ranks) for group in groups if is_communicator(group.key)}


def _merged(summary: RankSummary, groups: Sequence[RecordedGroup]) -> RankSummary:
    calls = summary.nccl
    if calls is None or not groups:
        return summary
    members = _members_of(groups)
    own = [*summary.recent, *(lane.last for lane in summary.lanes if lane.last)]

    def placed(op: Op) -> Op:
        earlier = (each.index for each in own if (each.time_ns or 0) <= (op.time_ns or 0))
        return replace(_renumbered(op, summary, members), follows=max(earlier, default=-1))

    def lane(each: Lane) -> Lane:
        key = each.key
        key = key._replace(peer=members[key.group][key.peer]) if key.direction else key
        return replace(each, key=key, last=each.last and placed(each.last))

    recent = [placed(op) for op in calls.recent if op.group in members]
    in_use = [each for each in calls.communicators if each.key in members and not each.is_closed]
    busy = [each.key for each in in_use if each.is_busy]
    # A job may use torch only to pass NCCL's id around, and then destroy its groups.
    goes_on = any(not each.is_torchs for each in in_use)
    return replace(
        summary,
        groups=(*summary.groups, *groups),
        lanes=(*summary.lanes, *(lane(each) for each in calls.lanes if each.key.group in members)),
        recent=tuple(sorted((*summary.recent, *recent), key=lambda op: op.turn)),
        threads=_with_waits(summary, recent, busy),
        device_busy=(*summary.device_busy, *busy),
        uncounted=summary.uncounted | {k: _FIRST_INDEX + n for k, n in calls.uncounted.items()},
        has_left=summary.has_left and not goes_on,
    )


def _renumbered(op: Op, summary: RankSummary, members: _Members) -> Op:
    ranks, peer = members[op.group], op.peer
    if peer is not None and peer != ANY_SOURCE:
        peer = ranks[peer]
    elif peer is not None and len(ranks) == 2:
        # NCCL has not told a first message's peer yet, but only one is to be connected.
        own = next(each.rank for each in summary.communicators if each.key == op.group)
        peer = ranks[1 - own]
    batch = None if op.batch is None else _FIRST_INDEX + op.batch
    index, frames = _FIRST_INDEX + op.index, outside_binding(op.frames)
    return replace(op, rank=summary.rank, index=index, peer=peer, batch=batch, frames=frames)


def outside_binding(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """Leave out the module that wraps NCCL's functions, as all calls go through its few lines."""
    if not frames or not _BINDING.search(frames[0].file):
        return frames
    callers = tuple(dropwhile(lambda frame: frame.file == frames[0].file, frames))
    return callers if outside_torch(callers) else frames


def _with_waits(
    summary: RankSummary, recent: Sequence[Op], busy: Sequence[str]
) -> tuple[RecordedThread, ...]:
    """Show a thread as waiting in the calls from which NCCL has not returned.

    NCCL may be waiting for a peer to connect, or only loading its kernels. So unless the device
    confirms the wait, it may end by itself.
    """
    inside = tuple(op for op in recent if op.state == "issued")
    if not inside or not summary.waited_s:
        return summary.threads
    threads = list(summary.threads) or [RecordedThread(is_main=True, frames=inside[0].frames)]
    free = [thread for thread in threads if not thread.waiting]
    same_line = (thread for thread in free if set(inside[0].frames[:1]) & set(thread.frames))
    caller = next(same_line, None) or next((thread for thread in free if thread.is_main), None)
    if caller is None:
        threads.append(caller := RecordedThread(is_main=False, frames=inside[0].frames))
    waiting = replace(caller, waiting=inside, may_time_out=inside[0].group not in busy)
    return tuple(waiting if thread is caller else thread for thread in threads)
