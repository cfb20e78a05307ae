"""Groups whose members belong to different worlds, as when trainers push weights to engines.

Such a group is judged as a small world of its own, whose ranks are the members' places in it. Its
findings are then put in terms of who those members really are.
"""

import re
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from commsan.analysis.findings import at_most_likely
from commsan.analysis.recordings.worlds import RecordedWorld, without_groups
from commsan.model.finding import Finding, Gap, Site
from commsan.model.lanes import is_communicator, owning_group
from commsan.model.ops import Op
from commsan.model.recording import NodeState, RankSummary, RecordedGroup
from commsan.model.report import Group

_RANK = re.compile(r"\brank(s?) (?=\d)")
_MEMBERS_NAMED = 4


class CrossWorldGroup:
    """One such group in one attempt, with its members' calls numbered by their places in it."""

    def __init__(self, group: RecordedGroup, attempt: int) -> None:
        self.key = group.key
        self.name = (is_communicator(group.key) and group.description) or group.name
        self.size = sum(count for _, count, _ in group.ranks)
        self.recorded = RecordedWorld(f"across/{group.key}/{attempt}", attempt)
        self.members: dict[int, RankSummary] = {}  # as their own worlds know them
        self.is_ambiguous = False  # two processes claim one place

    def add(self, member: int, summary: RankSummary, node: NodeState) -> None:
        def renumbered(op: Op) -> Op:
            return replace(op, rank=member)

        self.is_ambiguous |= member in self.members
        keys = {owning_group(lane.key.group) for lane in summary.lanes}
        own = without_groups(summary, {*keys, *(each.key for each in summary.groups)} - {self.key})
        self.members[member], self.recorded.nodes[member] = summary, node
        self.recorded.ranks[member] = replace(
            own,
            rank=member,
            size=self.size,
            recent=tuple(map(renumbered, own.recent)),
            lanes=tuple(
                replace(
                    lane,
                    last=lane.last and renumbered(lane.last),
                    dropped=lane.dropped and renumbered(lane.dropped),
                )
                for lane in own.lanes
            ),
            threads=tuple(
                replace(t, waiting=tuple(map(renumbered, t.waiting))) for t in own.threads
            ),
            hazards=tuple(replace(hazard, op=renumbered(hazard.op)) for hazard in own.hazards),
            # Its own world holds calls that could release it, or lead to its failure.
            unseen=(*own.unseen, "its own world"),
        )

    @property
    def _spans_worlds(self) -> bool:
        """An NCCL communicator is also judged here if some of its members were not recorded."""
        worlds = {(each.world_name, each.size) for each in self.members.values()}
        return not is_communicator(self.key) or len(worlds) > 1

    def listed(self) -> Group:
        is_whole = len(self.members) == self.size and not self.is_ambiguous
        ranks = self._ranks(range(self.size)) if is_whole else ()
        description = f"{self.name}, across worlds" if self._spans_worlds else self.name
        return replace(self.recorded.groups[self.key], description=description, ranks=ranks)

    def gaps(self) -> list[Gap]:
        if self.is_ambiguous:
            why = "two processes claim one place in it, so it is not checked"
        elif missing := self.size - len(self.members):
            why = f"{missing} of its {self.size} members left no recording"
        else:
            return []
        remedy = "Record each side under commsan run, with the same --out and --run-id."
        what = "spans worlds" if self._spans_worlds else "is an NCCL communicator"
        return [Gap(summary=f"group {self.name} {what}, and {why}", remedy=remedy)]

    def translated(self, finding: Finding) -> Finding:
        """Two members can both be rank 0, so the text speaks of members and says who they are."""

        def site(each: Site) -> Site:
            return replace(each, rank=next(iter(self._ranks([each.rank or 0])), None))

        shown = [*finding.ranks, *(member for side in finding.sides for member in side.ranks)]
        who = [self._who(member) for member in dict.fromkeys(shown) if member in self.members]
        which = "which spans worlds" if self._spans_worlds else "which is recorded only in part"
        return replace(
            at_most_likely(finding),
            summary=f"in group {self.name}, {which}, {_as_members(finding.summary)}",
            ranks=tuple(sorted(set(self._ranks(finding.ranks)))),
            context=(*who[:_MEMBERS_NAMED], *map(_as_members, finding.context)),
            sites=tuple(map(site, finding.sites)),
            sides=tuple(
                replace(
                    side,
                    ranks=self._ranks(side.ranks),
                    action=f"{_as_members(side.action)} (member {side.ranks[0]})",
                    site=side.site and site(side.site),
                )
                for side in finding.sides
                if self._ranks(side.ranks)
            ),
            fix=tuple(map(_as_members, finding.fix)),
            fallout=(),
        )

    def _ranks(self, members: Iterable[int]) -> tuple[int, ...]:
        return tuple(self.members[member].rank for member in members if member in self.members)

    def _who(self, member: int) -> str:
        each = self.members[member]
        return (
            f"member {member} is rank {each.rank} in a world of {each.size} "
            f"(pid {each.pid} on {each.host})"
        )


def cross_world_groups(nodes: Sequence[NodeState]) -> list[CrossWorldGroup]:
    found: dict[tuple[str, int], CrossWorldGroup] = {}
    for node in nodes:
        for summary in node.ranks:
            for group in summary.groups:
                if group.member is not None:
                    new = CrossWorldGroup(group, summary.restart)
                    across = found.setdefault((group.key, summary.restart), new)
                    across.add(group.member, summary, node)
    return list(found.values())


def _as_members(text: str) -> str:
    return _RANK.sub(r"member\1 ", text)
