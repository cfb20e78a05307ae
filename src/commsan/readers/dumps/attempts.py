"""Sort dumps into the attempts that wrote them.

Clocks only suggest where to look. Counters decide: within one attempt, no rank has completed a
collective that another member has yet to issue.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from commsan.readers.dumps.names import series_of
from commsan.readers.dumps.ranks import RankDump

# How far a rank can seem ahead: a root need not wait, and Gloo counts failures as completed.
SLACK = 64


class _Bounds(NamedTuple):
    entered: int  # every member has issued this collective
    issued: int  # and some member has issued no later one
    sure: bool  # read off entries, rather than off a status that counts messages too


@dataclass
class Attempt:
    """The dumps, by rank, that one start of the job wrote."""

    dumps: dict[int, RankDump] = field(default_factory=dict)
    bounds: dict[str, _Bounds] = field(default_factory=dict)
    # Taken while the job still moved, so that they do not show where the rank stopped.
    outdated: list[RankDump] = field(default_factory=list)

    @property
    def backend(self) -> str:
        return next((each.dump.backend for each in self.dumps.values() if each.dump.backend), "")


def messaging_groups(owners: Sequence[RankDump]) -> set[str]:
    return {key for o in owners for pg_id, key in o.keys.items() if pg_id in o.dump.messaging}


def split_attempts(owners: Sequence[RankDump]) -> list[Attempt]:
    """Return the attempts, the latest first."""
    messaging = messaging_groups(owners)
    attempts: list[Attempt] = []
    for cluster in sorted(_clusters(owners), key=lambda each: -max(map(_end, each))):
        part = Attempt()
        _absorb(part, cluster, messaging)
        match = next((attempt for attempt in attempts if _fits(attempt, part)), None)
        if match is None:
            attempts.append(part)
        else:
            _absorb(match, cluster, messaging)
    for attempt in attempts:
        _set_aside_outdated(attempt, messaging)
    return attempts


def _end(owner: RankDump) -> int:
    return owner.dump.times[-1] if owner.dump.times else 0


def _clusters(owners: Sequence[RankDump]) -> Iterator[list[RankDump]]:
    """Yield the dumps of one folder and prefix whose entries overlap in time."""
    series: dict[tuple[str, str], list[RankDump]] = defaultdict(list)
    for owner in owners:
        if owner.dump.times:
            series[series_of(owner.name), owner.dump.backend].append(owner)
        else:
            yield [owner]
    for members in series.values():
        cluster: list[RankDump] = []
        end = 0
        for owner in sorted(members, key=lambda each: each.dump.times[0]):
            if cluster and owner.dump.times[0] > end:
                yield cluster
                cluster = []
            cluster.append(owner)
            end = max(end, _end(owner))
        yield cluster


def _bounds(owner: RankDump, messaging: set[str]) -> Iterator[tuple[str, _Bounds]]:
    dump = owner.dump
    for pg_id, key in owner.keys.items():
        issued = owner.issued(pg_id)
        enqueued, completed = owner.counters(pg_id, messaging)
        joint = dump.lanes[pg_id].joint if pg_id in dump.lanes else 0
        entered = max(joint - SLACK * (dump.recorder == "gloo"), completed - SLACK)
        hidden = dump.active_only and key in messaging and pg_id not in dump.messaging
        if issued is not None and not hidden:
            yield key, _Bounds(entered, max(issued, enqueued), sure=True)
        elif enqueued > 0:
            yield key, _Bounds(entered, enqueued, sure=False)


def _absorb(attempt: Attempt, cluster: list[RankDump], messaging: set[str]) -> None:
    for owner in cluster:
        earlier = attempt.dumps.get(owner.rank)
        if earlier and _completeness(earlier) >= _completeness(owner):
            continue
        attempt.dumps[owner.rank] = owner
        for key, new in _bounds(owner, messaging):
            old = attempt.bounds.get(key, new)
            if old.sure == new.sure:
                new = _Bounds(max(old.entered, new.entered), min(old.issued, new.issued), new.sure)
            attempt.bounds[key] = old if old.sure > new.sure else new


def _completeness(owner: RankDump) -> tuple[int, int, int, int]:
    dump = owner.dump
    return _end(owner), -len(dump.pending), len(dump.times), sum(map(len, dump.stacks))


def _fits(attempt: Attempt, part: Attempt) -> bool:
    ours, theirs = (next(iter(each.dumps.values())) for each in (attempt, part))
    worlds = {key for o in (ours, theirs) for key, (name, _) in o.labels.items() if name == "0"}
    if len(worlds) > 1 or len({attempt.backend, part.backend} - {""}) > 1:
        return False
    if pairs := [(attempt.dumps[r], each) for r, each in part.dumps.items() if r in attempt.dumps]:
        return all(_same_run(*pair) for pair in pairs)
    silence_ms = (_end(ours) - _end(theirs)) / 1e6
    if len(part.dumps) == 1 and theirs.dump.pending and silence_ms > 2 * theirs.dump.timeout_ms > 0:
        return False  # its operation would have timed out long before the others stopped
    shared = [(attempt.bounds[k], new) for k, new in part.bounds.items() if k in attempt.bounds]
    broken = [
        old.sure and new.sure
        for old, new in shared
        if old.entered > new.issued or new.entered > old.issued
    ]
    return not any(broken) and (len(broken) < 2 or 3 * len(broken) <= len(shared))


def _same_run(one: RankDump, other: RankDump) -> bool:
    """Return whether two dumps of one rank are of one process: copies, or taken in turn."""
    if one.dump.times and other.dump.times:
        return not set(one.dump.times).isdisjoint(other.dump.times)
    return one.dump.status == other.dump.status


def _set_aside_outdated(attempt: Attempt, messaging: set[str]) -> None:
    for owner in list(attempt.dumps.values()):
        if any(
            own.sure and attempt.bounds[key].sure and own.issued < attempt.bounds[key].entered
            for key, own in _bounds(owner, messaging)
        ):
            attempt.outdated.append(owner)
