"""Whose dump a file is, and how far that rank came in each of its groups.

A dump does not hold its own rank, and counts by a pg_id that means nothing to other processes.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from commsan.model.ranks import MAX_RANK
from commsan.readers.dumps.calls import GroupLabel, parse_call
from commsan.readers.dumps.digest import COUNT_OP_IDS, Counters, Dump
from commsan.readers.dumps.names import NUMBER, ranks_in_name, series_of


@dataclass(slots=True)
class RankDump:
    """A dump whose rank is known, with its groups under keys that the whole job shares."""

    name: str
    rank: int
    dump: Dump
    keys: dict[int, str] = field(default_factory=dict)  # pg_id to the group's key in the job
    members: dict[str, tuple[int, ...]] = field(default_factory=dict)  # by key; () is unknown
    labels: dict[str, GroupLabel] = field(default_factory=dict)  # by key

    def issued(self, pg_id: int) -> int | None:
        """Return the rank's last collective in a group, where entries show it."""
        lane = self.dump.lanes.get(pg_id)
        last = lane.seq(-1) if lane else None
        return max(last or 0, self.dump.messaging[pg_id]) if pg_id in self.dump.messaging else last

    def counters(self, pg_id: int, messaging: set[str]) -> Counters:
        """Return a group's status, unless the group has messages, which the status counts too."""
        is_mixed = self.keys[pg_id] in messaging
        return Counters() if is_mixed else self.dump.status.get(pg_id, Counters())


@lru_cache(maxsize=1 << 14)
def _members(text: str) -> tuple[int, ...]:
    ranks = tuple(map(int, NUMBER.findall(text)))
    return ranks if all(rank < MAX_RANK for rank in ranks) else ()


@lru_cache(maxsize=1 << 14)
def _member_set(text: str) -> frozenset[int]:
    return frozenset(_members(text))


def identify(name: str, dump: Dump) -> RankDump | None:
    """Take the rank from the name, where the groups agree, or else from the groups alone."""
    sets = sorted(filter(None, (_member_set(text) for _, text in dump.groups.values())), key=len)
    for rank in ranks_in_name(name):
        if all(rank in members for members in sets):
            return _with_groups(RankDump(name, rank, dump))
    possible = sets[0].intersection(*sets[1:]) if sets else frozenset()
    for call in map(parse_call, dump.calls):
        if call.group and call.ends:
            _, text = dump.groups.get(call.group.name, ("", ""))
            if call.ends.own < len(ranks := _members(text)):
                possible &= {ranks[call.ends.own]}
    return _with_groups(RankDump(name, min(possible), dump)) if len(possible) == 1 else None


def _with_groups(owner: RankDump) -> RankDump:
    dump = owner.dump
    names = {pg_id: name for pg_id, (name, _) in dump.names.items()}
    numbered = not names and (bool(dump.calls) or not dump.status)  # torch 2.3 has only pg_ids
    if numbered:
        names = {int(name): name for name in dump.groups if name.isdecimal()}
    else:
        names = _guess_names(dump, names) | names
    descriptions = dict(dump.names.values())
    ordinals: dict[str, int] = {}
    keys = {}
    for name in [*dump.groups, *(name for name in descriptions if name not in dump.groups)]:
        description, text = dump.groups.get(name) or (descriptions[name], "")
        ordinals[text] = ordinals.get(text, 0) + 1
        # Groups that were split from one parent can share a name.
        keys[name] = f"{ordinals[text] if numbered else name} {_fingerprint(text)}"
        owner.members[keys[name]] = _members(text)
        owner.labels[keys[name]] = GroupLabel(name, description)
    # A name that was used again, after its group was destroyed, means the later group.
    latest = {name: pg_id for pg_id, name in sorted(names.items())}
    owner.keys = {pg_id: keys[name] for name, pg_id in latest.items()}
    return owner


@lru_cache(maxsize=1 << 14)
def _fingerprint(text: str) -> str:
    members = _members(text)
    return f"{members[0]}+{len(members)}/{hash(members):x}" if members else ""


def _guess_names(dump: Dump, known: dict[int, str]) -> dict[int, str]:
    """Name the pg_ids that no entry shows. Both names and ids grow as groups are made."""
    if not all(name.isdecimal() and len(name) < 10 for name in dump.groups):
        return {0: "0"} if "0" in dump.groups else {}
    names, ids = sorted(dump.groups, key=int), sorted(dump.status)
    # Between two pairs that entries show, as many ids as names can only go together in order.
    anchors = [(ids.index(i), names.index(n)) for i, n in known.items() if i in ids and n in names]
    guessed = {0: "0"} if "0" in names else {}
    last_id = last_name = -1
    for next_id, next_name in [*sorted(anchors), (len(ids), len(names))]:
        free_ids, free_names = ids[last_id + 1 : next_id], names[last_name + 1 : next_name]
        if len(free_ids) == len(free_names):
            guessed |= dict(zip(free_ids, free_names, strict=True))
        last_id, last_name = next_id, next_name
    if not anchors and len(ids) < len(names) and max(ids, default=0) < len(names):
        guessed |= {pg_id: names[pg_id] for pg_id in ids if pg_id >= 0}  # every group is listed
    return guessed


def borrow_names(owners: Sequence[RankDump]) -> None:
    """Name what is left as members of the same group do, where they made as many groups."""
    known = {
        (key, frozenset(owner.dump.status)): pg_id
        for owner in owners
        for pg_id, key in owner.keys.items()
        if pg_id in owner.dump.names
    }
    for owner in owners:
        ids = frozenset(owner.dump.status)
        for key in owner.members.keys() - owner.keys.values():
            if (pg_id := known.get((key, ids))) is not None:
                owner.keys.setdefault(pg_id, key)


def align_counters(owners: Sequence[RankDump]) -> None:
    """Make `status` count collectives, by a group's entries in this dump or another member's."""
    recorders = {series_of(o.name): o.dump.recorder for o in owners if o.dump.recorder}
    seen = {o.keys[i]: lead for o in owners for i, (lead, _) in o.dump.leads.items() if i in o.keys}
    for owner in owners:
        dump = owner.dump
        recorder = dump.recorder or recorders.get(series_of(owner.name))
        for pg_id, (enqueued, completed) in dump.status.items() if recorder in COUNT_OP_IDS else ():
            # The hook counts from 0.
            usual = seen.get(owner.keys.get(pg_id, ""), -1 if recorder == "hook" else 0)
            leads = dump.leads.get(pg_id, Counters(usual, usual))
            dump.status[pg_id] = Counters(enqueued - leads.enqueued, completed - leads.completed)
