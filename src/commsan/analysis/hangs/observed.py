"""Builds the wait-for graph from sources that show waits, but not the calls behind them.

Watchdog lines, RAS reports and stacks often give no global ranks, so a process here is any
hashable value, and the graph works on numbers that stand for them.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from commsan.analysis.describe import distinct
from commsan.analysis.hangs.graph import RootKind, WaitGraph
from commsan.analysis.hangs.roots import find_roots
from commsan.model.ops import Op, RankState, World
from commsan.model.report import Group
from commsan.model.sources import SourceKind

Who = TypeVar("Who", bound=Hashable)


@dataclass(frozen=True)
class ObservedWait(Generic[Who]):
    """Processes that wait in a group's collective number `seq`, and the group's other members."""

    waiters: Collection[Who]
    seq: int = 1
    issued: Mapping[Who, int] = field(default_factory=dict)  # how many each member has issued
    exited: Collection[Who] = ()
    unseen: Collection[Who] = ()  # the source shows nothing of these, here or in another wait

    @property
    def members(self) -> tuple[Who, ...]:
        return distinct([*self.waiters, *self.issued, *self.exited, *self.unseen])


def observed_roots(
    source: SourceKind, waits: Sequence[ObservedWait[Who]]
) -> dict[RootKind, list[Who]]:
    """Return the processes that the graph finds at each kind of root, in the order given."""
    processes = distinct(each for wait in waits for each in wait.members)
    world = _world(source, waits, {each: number for number, each in enumerate(processes)})
    numbers: dict[RootKind, set[int]] = defaultdict(set)
    for root in find_roots(WaitGraph(world)):
        numbers[root.kind] |= root.ranks
    return {kind: [processes[n] for n in sorted(found)] for kind, found in numbers.items()}


def _world(
    source: SourceKind, waits: Sequence[ObservedWait[Who]], numbers: Mapping[Who, int]
) -> World:
    groups = {}
    blocked_in: dict[int, list[Op]] = defaultdict(list)
    issued: dict[int, dict[str, int]] = defaultdict(dict)
    for index, wait in enumerate(waits):
        key = str(index)
        groups[key] = Group(name=key, ranks=tuple(numbers[each] for each in wait.members))
        for each, count in wait.issued.items():
            issued[numbers[each]][key] = count
        for rank in (numbers[each] for each in wait.waiters):
            blocked_in[rank].append(Op(rank=rank, index=index, group=key, kind="", seq=wait.seq))
    exited = {numbers[each] for wait in waits for each in wait.exited}
    # No rank is `settled`, so the graph proves nothing from such a world.
    ranks = {
        rank: RankState(
            rank=rank,
            issued=issued[rank],
            blocked_in=tuple(blocked_in[rank]),
            status="exited" if rank in exited else "unknown",
        )
        for rank in {*blocked_in, *issued, *exited}
    }
    return World(source=source, size=len(numbers), groups=groups, ranks=ranks)
