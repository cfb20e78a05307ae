"""Sorts ranks' summaries into worlds, and says how far each has come and how it has ended."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from commsan.analysis.recordings.numbering import attempt_numbers
from commsan.model.backends import traits_of
from commsan.model.fingerprints import FingerprintSummary
from commsan.model.frames import Frame
from commsan.model.lanes import EVERY_GROUP, GRAPH_REPLAYS, LaneKey, owning_group
from commsan.model.ops import Op, RankState, World
from commsan.model.python_source import ReadPython, as_of, no_python
from commsan.model.ranks import expand_runs
from commsan.model.recording import ANY_TAG, Lane, NodeState, RankSummary
from commsan.model.report import Group

_WATCHDOG_SLACK_S = 2.0


@dataclass(eq=False)
class RecordedWorld:
    """The ranks of one world."""

    name: str
    attempt: int
    ranks: dict[int, RankSummary] = field(default_factory=dict)
    nodes: dict[int, NodeState] = field(default_factory=dict)
    mismatched_at: dict[LaneKey, int] = field(default_factory=dict)  # where ranks differ, and wait
    stale: set[str] = field(default_factory=set)  # the nodes whose news is old
    may_succeed: bool = False  # the job still runs, or has ended well
    read_python: ReadPython = no_python
    _heard: dict[str, bool] = field(default_factory=dict)

    @cached_property
    def size(self) -> int:
        return max(summary.size for summary in self.ranks.values())

    @cached_property
    def lanes(self) -> dict[LaneKey, dict[int, Lane]]:
        lanes: dict[LaneKey, dict[int, Lane]] = defaultdict(dict)
        for rank, summary in self.ranks.items():
            for lane in summary.lanes:
                lanes[lane.key][rank] = lane
        return dict(lanes)

    @cached_property
    def groups(self) -> dict[str, Group]:
        by_key = {group.key: group for summary in self.ranks.values() for group in summary.groups}
        ops: dict[str, int] = defaultdict(int)
        for (group, direction, _, tag), lanes in self.lanes.items():
            counts = [lane.count for lane in lanes.values()]
            if tag != ANY_TAG and direction != "recv":
                ops[group] += sum(counts) if direction else max(counts)
        ids: dict[str, set[str]] = defaultdict(set)
        for summary in self.ranks.values():
            for each in summary.communicators:
                for key in (each.key, each.group):
                    ids[key].add(f"0x{each.id}")
        return {
            key: Group(
                name=group.name,
                description=group.description,
                ranks=members_in(group.ranks),
                backends=group.backends,
                ops=ops[key],
                timeout_s=group.timeout_s,
                communicators=tuple(sorted(ids[key])),
                implementations=group.implementations,
            )
            for key, group in by_key.items()
        }

    @cached_property
    def runs_ahead(self) -> bool:
        backends = {lane.backend for each in self.lanes.values() for lane in each.values()}
        return any(traits_of(backend).runs_ahead for backend in backends)

    @cached_property
    def fingerprints(self) -> dict[int, FingerprintSummary]:
        return {rank: s.fingerprints for rank, s in sorted(self.ranks.items()) if s.fingerprints}

    @property
    def signal(self) -> str:
        """The one from outside that ended the job, if any."""
        return next((node.signal for node in self.nodes.values() if node.signal), "")

    @cached_property
    def is_dry_run(self) -> bool:
        return any(node.dry_run for node in self.nodes.values())

    @cached_property
    def _uncounted_groups(self) -> set[str]:
        return {group for summary in self.ranks.values() for group in _uncounted(summary)}

    def is_counted(self, group: str) -> bool:
        """Tell whether every rank's count of its calls in a group is exact."""
        return self._uncounted_groups.isdisjoint((owning_group(group), EVERY_GROUP))

    def has_exact_place(self, op: Op) -> bool:
        limits = _uncounted(self.ranks[op.rank])
        return all(op.index <= limits.get(key, op.index) for key in (op.group, EVERY_GROUP))

    def is_heard(self, rank: int | None) -> bool:
        """Tell whether a rank's counts are up to date, so that a call missing from them is."""
        if rank is None or rank not in self.ranks:
            return False
        return not self.ranks[rank].broken and self.nodes[rank].node not in self.stale

    def is_group_heard(self, group: str) -> bool:
        if group not in self._heard:
            members = self.groups[group].ranks if group in self.groups else (None,)
            self._heard[group] = all(map(self.is_heard, members))
        return self._heard[group]

    def world(self, states: dict[int, RankState]) -> World:
        return World(
            source="recording",
            size=self.size,
            groups=self.groups,
            ranks=states,
            attempt=self.attempt,
            unreadable=frozenset(rank for rank, summary in self.ranks.items() if summary.broken),
            read_python=as_of(self.read_python, self._began_ns),
        )

    @cached_property
    def _began_ns(self) -> int:
        """The job's command may itself fetch or write its code, before any rank starts."""
        rank = min(self.ranks)
        return self.ranks[rank].began_ns or self.nodes[rank].started_ns

    def partner_lane(self, rank: int, key: LaneKey) -> Lane | None:
        group, direction, peer, tag = key
        other = "recv" if direction == "send" else "send"
        return self.lanes.get(LaneKey(group, other, rank, tag), {}).get(peer)

    def is_unmet(self, rank: int, lane: Lane) -> bool:
        """Tell whether some party has yet to do its part of a lane's last operation."""
        return self.met_up_to(rank, lane.key) < lane.count

    def met_up_to(self, rank: int, key: LaneKey) -> int:
        """Return the last place in a lane that every other party has issued."""
        if key in self.mismatched_at:
            return self.mismatched_at[key] - 1
        if key.direction:
            partner = self.partner_lane(rank, key)
            return partner.count if partner else 0
        return self._met_up_to.get(key, 0)

    @cached_property
    def _met_up_to(self) -> dict[LaneKey, int]:
        return {
            key: min(lane.count for lane in lanes.values())
            for key, lanes in self.lanes.items()
            if key.group not in self.groups or len(lanes) == len(self.groups[key.group].ranks)
        }


class _Member(NamedTuple):
    attempt: int  # the earliest that it can belong to
    summary: RankSummary
    node: NodeState


def recorded_worlds(nodes: Sequence[NodeState]) -> list[RecordedWorld]:
    """Return the worlds, oldest first. A rank that is already taken belongs to a later attempt."""
    found: dict[tuple[str, int], RecordedWorld] = {}
    members = [
        _Member(attempts[summary.generation], summary, node)
        for node, attempts in zip(nodes, attempt_numbers(nodes), strict=True)
        for summary in node.ranks
    ]
    for attempt, summary, node in sorted(members, key=lambda m: (m.attempt, m.node.started_ns)):
        name = summary.world_name
        while (name, attempt) in found and summary.rank in found[name, attempt].ranks:
            attempt += 1
        if (name, attempt) not in found:
            found[name, attempt] = RecordedWorld(f"{name}/{attempt}", attempt)
        recorded = found[name, attempt]
        if foreign := {group.key for group in summary.groups if group.member is not None}:
            summary = without_groups(summary, foreign)
        recorded.ranks[summary.rank], recorded.nodes[summary.rank] = summary, node
    return list(found.values())


def former_ranks(recorded: RecordedWorld, ranks: Collection[int]) -> dict[int, int]:
    """Return the numbers that some ranks had before their world shrank, where those differ.

    Their launcher, and the prefix of their tracebacks, still use the former numbers.
    """
    former = {}
    for rank in sorted(recorded.ranks.keys() & set(ranks)):
        now = recorded.ranks[rank]
        own = (
            s for s in recorded.nodes[rank].ranks if (s.pid, s.restart) == (now.pid, now.restart)
        )
        first = min(own, key=lambda summary: summary.recording, default=now)
        if first.size > now.size and first.rank != rank:
            former[rank] = first.rank
    return former


def without_groups(summary: RankSummary, keys: Collection[str]) -> RankSummary:
    """Leave out some groups, and all that was done in them."""

    def keeps(key: str) -> bool:
        return owning_group(key) not in keys

    return replace(
        summary,
        groups=tuple(group for group in summary.groups if keeps(group.key)),
        lanes=tuple(lane for lane in summary.lanes if keeps(lane.key.group)),
        recent=tuple(op for op in summary.recent if keeps(op.group)),
        hazards=tuple(hazard for hazard in summary.hazards if keeps(hazard.op.group)),
        ignored_timeouts=tuple(each for each in summary.ignored_timeouts if keeps(each.group)),
        threads=tuple(
            replace(thread, waiting=tuple(op for op in thread.waiting if keeps(op.group)))
            for thread in summary.threads
        ),
    )


def left_behind(worlds: Sequence[RecordedWorld]) -> set[str]:
    """Return the nodes that an elastic job went on without. Their statuses are not the job's."""
    last = max(worlds, key=lambda recorded: (recorded.attempt, recorded.size), default=None)
    if not last or len(last.ranks) < last.size or not last.ranks[min(last.ranks)].max_restarts:
        return set()
    earlier, staying = set[str](), set[str]()
    for recorded in worlds:
        names = staying if recorded.attempt == last.attempt else earlier
        names.update(node.node for node in recorded.nodes.values())
    return earlier - staying


def is_victim(summary: RankSummary) -> bool:
    """Tell whether a rank was failed by its peers, or stopped by somebody else."""
    ending, failure = summary.ending, summary.failure
    if lost_its_peers(summary):
        return True
    if failure and failure.type in ("KeyboardInterrupt", "SignalException"):
        return True
    if ending is None or ending.how == "moved-on":
        return False
    if summary.worker and ending.how == "vanished" and not failure:
        # An engine kills the workers that are slow to leave, even in an orderly shutdown.
        return summary.worker.is_dismissed or summary.is_stopped or ending.in_teardown
    is_clean = (ending.how == "exited" or ending.at_shutdown) and not failure
    is_clean = is_clean and not summary.exit_code
    return (ending.how == "terminated" and not failure) or (ending.in_teardown and not is_clean)


def lost_its_peers(summary: RankSummary) -> bool:
    if summary.failure:
        return summary.failure.from_peers and not _first_failure_is_own(summary)
    is_over = summary.ending is not None or summary.has_left
    if is_over and any(op.state == "failed" for op in summary.recent[-1:]):
        return not _first_failure_is_own(summary)
    # Gloo aborts on a message that is too long, and NCCL's watchdog on a timeout.
    ending = summary.ending
    is_aborted = ending is not None and ending.detail == "Aborted" and not ending.at_shutdown
    return is_aborted and bool(
        summary.device_busy or unfinished_last(summary) or _outwaited_watchdog(summary)
    )


def _outwaited_watchdog(summary: RankSummary) -> bool:
    """The counters do not show every wait, but the watchdog strikes just as a timeout runs out."""
    watched = {lane.key.group for lane in summary.lanes if traits_of(lane.backend).has_watchdog}
    timeouts = (group.timeout_s for group in summary.groups if group.key in watched)
    return any(timeout and summary.quiet_s >= timeout - _WATCHDOG_SLACK_S for timeout in timeouts)


def has_caught_its_error(summary: RankSummary) -> bool:
    """Tell whether a rank's last call failed, and it has shown no sign of failing because of it."""
    return _shows_no_failure(summary) and lost_its_peers(summary)


def has_ended_well(recorded: RecordedWorld) -> bool:
    is_whole = len(recorded.ranks) == recorded.size
    return is_whole and all(s.ending and _shows_no_failure(s) for s in recorded.ranks.values())


def _shows_no_failure(summary: RankSummary) -> bool:
    is_clean = summary.ending is None or summary.ending.how in ("exited", "moved-on")
    return is_clean and not summary.failure and not summary.exit_code


def _first_failure_is_own(summary: RankSummary) -> bool:
    """Clean-up code can run into a communication error while it handles the rank's own."""
    handled = (summary.handling.get(op.index) for op in summary.recent[-1:])
    return any(failure and not failure.from_peers for failure in handled)


def has_failed(summary: RankSummary) -> bool:
    ending = summary.ending
    if summary.broken:
        return False  # its end was not recorded
    abrupt = ending is not None and ending.how in ("crashed", "vanished") and not ending.at_shutdown
    return (abrupt or summary.failure is not None) and not is_victim(summary)


def main_stack(summary: RankSummary) -> tuple[Frame, ...]:
    if summary.ending and summary.ending.frames:
        return summary.ending.frames
    return next((thread.frames for thread in summary.threads if thread.is_main), ())


@lru_cache(maxsize=65536)
def members_in(runs: tuple[tuple[int, int, int], ...]) -> tuple[int, ...]:
    """Thousands of ranks name the same few groups."""
    return expand_runs(runs)


def _uncounted(summary: RankSummary) -> dict[str, int]:
    """The first release did not record which groups a graph had captured."""
    is_unknown = GRAPH_REPLAYS in summary.unseen and not summary.uncounted
    return {EVERY_GROUP: -1} if is_unknown else summary.uncounted


def unfinished_last(summary: RankSummary) -> tuple[Op, ...]:
    last = summary.recent[-1:]
    return tuple(op for op in last if op.state == "issued" and op.index == summary.position)
