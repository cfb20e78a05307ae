"""How far each rank came in each group, and which of its entries never finished."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field

from commsan.model.ops import SYNCHRONISING
from commsan.model.report import Group
from commsan.readers.dumps.attempts import SLACK, messaging_groups
from commsan.readers.dumps.digest import Counters
from commsan.readers.dumps.ranks import RankDump
from commsan.readers.dumps.unconfirmed import still_open
from commsan.readers.dumps.windows import heads

_SMALLEST_RING = 8  # a shorter dump is active-only, and its watchdog has merely fallen behind


@dataclass(slots=True)
class RankProgress:
    """One rank's unfinished entries by position, and its counters by group."""

    pending: list[int]
    heads: list[int] = field(default_factory=list)
    issued: dict[str, int] = field(default_factory=dict)
    completed: dict[str, int] = field(default_factory=dict)
    lost: dict[str, int] = field(default_factory=dict)  # unfinished, and already overwritten


def measure(owners: Mapping[int, RankDump], groups: Mapping[str, Group]) -> dict[int, RankProgress]:
    messaging = messaging_groups(list(owners.values()))
    furthest: dict[str, int] = {}
    for owner in owners.values():
        for pg_id, key in owner.keys.items():
            if (issued := owner.issued(pg_id)) is not None:
                furthest[key] = max(furthest.get(key, 0), issued)
    reopened = still_open(owners)
    progress = {
        rank: _counters(owner, reopened[rank], messaging, furthest)
        for rank, owner in owners.items()
    }
    if on_gloo := any(owner.dump.recorder == "gloo" for owner in owners.values()):
        _find_unfinished_on_gloo(owners, groups, progress)
    for rank, owner in owners.items():
        own, dump = progress[rank], owner.dump
        for position in own.pending:
            call = dump.call(position)
            if not call.is_p2p and call.pg_id in dump.lanes:
                key = owner.keys[call.pg_id]
                own.completed[key] = min(own.completed.get(key, 0), dump.seqs[position] - 1)
        own.completed |= {key: seq - 1 for key, seq in own.lost.items()}
    if not on_gloo:
        _find_outrun(owners, progress)
    return progress


def _find_outrun(owners: Mapping[int, RankDump], progress: dict[int, RankProgress]) -> None:
    """Take a rank to be stuck in its first unfinished collective that half the members finished.

    They needed its part, so nothing earlier holds it up. After a device error a rank stops
    noticing completions, and its first unfinished entry is whichever happened to be next.
    An all_to_all may carry its part to one member only, so there it takes all the others.
    """
    reached: dict[str, list[int]] = defaultdict(list)
    for own in progress.values():
        for key, seq in own.completed.items():
            reached[key].append(seq)
    for seqs in reached.values():
        seqs.sort()
    halfway = {key: seqs[len(seqs) // 2] for key, seqs in reached.items()}
    all_but_one = {key: seqs[min(1, len(seqs) - 1)] for key, seqs in reached.items()}
    for rank, owner in owners.items():
        own, dump = progress[rank], owner.dump
        if own.lost or all(seq >= halfway[key] for key, seq in own.completed.items()):
            continue
        for position in own.pending:
            call = dump.call(position)
            exchanges = call.kind == "all_to_all" and any(each.numel for each in call.inputs or ())
            numbered = (exchanges or call.kind in SYNCHRONISING) and call.pg_id in dump.lanes
            passed = all_but_one if exchanges else halfway
            if numbered and dump.seqs[position] <= passed[owner.keys[call.pg_id]]:
                if position not in own.heads:
                    own.heads = [position]
                break


def _counters(
    owner: RankDump, reopened: set[int], messaging: set[str], furthest: dict[str, int]
) -> RankProgress:
    dump = owner.dump
    # What belongs to a group that was destroyed holds up nothing.
    pending = sorted(at for at in {*dump.pending, *reopened} if dump.call(at).pg_id in owner.keys)
    overtaken = len(set(dump.pending[: dump.overtaken]).intersection(pending))
    progress = RankProgress(pending, heads(dump, pending, overtaken))
    # A host that runs far enough ahead of its device fills the ring with unfinished entries.
    overrun = (
        len({*pending, *dump.unconfirmed}) == len(dump.records) >= _SMALLEST_RING
        and dump.pending
        and not overtaken
        and not dump.whole
    )
    for pg_id, key in owner.keys.items():
        issued = owner.issued(pg_id)
        enqueued, completed = owner.counters(pg_id, messaging)
        # A number far beyond every member's entries counts messages that no dump shows.
        if enqueued > furthest.get(key, enqueued) + SLACK:
            enqueued = completed = 0
        if issued is not None or enqueued > 0:
            progress.issued[key] = progress.completed[key] = max(issued or 0, enqueued)
        lane = dump.lanes.get(pg_id)
        oldest = lane.seq(0) if lane else enqueued + 1
        watched = completed > 0 or 0 < enqueued <= SLACK
        if overrun and watched and max(completed, 0) + 1 < oldest:
            progress.lost[key] = max(completed, 0) + 1
    if progress.lost:
        progress.heads = []
    return progress


def _find_unfinished_on_gloo(
    owners: Mapping[int, RankDump], groups: Mapping[str, Group], progress: dict[int, RankProgress]
) -> None:
    """Gloo retires a collective that failed too, and one that succeeded only a moment later.

    So a collective is unfinished if a member never issued it, or if no member counts it as
    completed and either it failed or a member has no dump.
    """
    counted: dict[str, int] = defaultdict(int)
    for owner in owners.values():
        for pg_id, key in owner.keys.items():
            counted[key] = max(counted[key], owner.dump.status.get(pg_id, Counters()).completed)
    failed = dict.fromkeys(groups, True)
    for owner in owners.values():
        for position in owner.dump.pending:
            failed[owner.keys.get(owner.dump.call(position).pg_id, "")] = False
    finished = {}
    for key, group in groups.items():
        known = [progress[rank] for rank in group.ranks if rank in progress]
        whole = [rank for rank in group.ranks if rank in owners and owners[rank].dump.whole]
        numbers = [each.issued[key] for each in known if key in each.issued]
        numbers += [0 for rank in whole if key not in progress[rank].issued]
        if failed[key] or len(known) < len(group.ranks):
            numbers += [counted[key]] * any(owner.dump.status for owner in owners.values())
        finished[key] = min(numbers, default=0)
    for rank, owner in owners.items():
        pending = [
            position
            for pg_id, lane in owner.dump.lanes.items()
            if pg_id in owner.keys
            for position in lane.positions[-SLACK:]
            if owner.dump.seqs[position] > finished[owner.keys[pg_id]]
        ]
        pending.sort()
        progress[rank].pending, progress[rank].heads, progress[rank].lost = pending, pending[:1], {}
